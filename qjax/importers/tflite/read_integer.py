"""Makes an `IntegerModel` of a file whose activations are quantized."""

import dataclasses
import warnings

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Node
from qjax.importers.canonical import canonicalize_quantized
from qjax.importers.placer import Placer
from qjax.importers.tflite.context import Sources
from qjax.importers.tflite.detection import unordered_ties
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.targets.litert import LITERT
from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor
from qjax.targets.litert.file.interpreter import tabulate
from qjax.targets.litert.softmax import kernel_grid
from qjax.targets.litert_micro import LITERT_MICRO

_ACTIVATIONS = {"int8": "int8-asym", "uint8": "uint8", "int16": "int16-full", "int4": "int4-asym"}


def is_quantized(subgraph: Subgraph) -> bool:
    computed = (tensor for operator in subgraph.operators for tensor in operator.outputs)
    return any(tensor.scale is not None for tensor in (*subgraph.inputs, *computed))


def join_lookups(subgraph: Subgraph) -> Subgraph:
    """Makes one operator of CAST, ADD and GATHER where they look codes up in a table."""
    producers = {tensor: operator for operator in subgraph.operators for tensor in operator.outputs}
    replaced: dict[int, Operator | None] = {}
    for gather in subgraph.operators:
        is_gather = gather.code == "GATHER" and len(gather.inputs) == 2
        add = producers.get(gather.inputs[1]) if is_gather else None
        cast = producers.get(add.inputs[0]) if add and add.code == "ADD" and len(add.inputs) == 2 else None
        if add and cast and cast.code == "CAST" and cast.inputs[0].scale is not None:
            table, offset = gather.inputs[0], add.inputs[1]
            if np.ndim(table.data) == 1 and offset.data is not None and offset.data.size == 1:
                lookup = Operator("LOOKUP", [cast.inputs[0], table, offset], gather.outputs)
                replaced |= {id(cast): None, id(add): None, id(gather): lookup}
    operators = (replaced.get(id(operator), operator) for operator in subgraph.operators)
    return dataclasses.replace(subgraph, operators=[operator for operator in operators if operator])


def integer_model(model: Model, sources: Sources, subgraph: Subgraph) -> IntegerModel:
    """`model` is the file's graph on real values."""
    placer = _TflitePlacer(canonicalize_quantized(model, rounds_in_nodes=False), sources)
    placer.place(placer.graph.live_nodes)
    # Converters clip a dead channel's bias to the end of int32, where its multiplier makes wrapping harmless.
    target = LITERT_MICRO if subgraph.target == LITERT_MICRO.name else LITERT
    integer, inexact = placer.assemble(plan := placer.plan(target), wraps=True), [*unordered_ties(subgraph)]
    operators = {tensor: operator for operator in subgraph.operators for tensor in operator.outputs}
    for node in plan.graph.nodes:
        operator, is_integer = operators.get(sources[node.output]), node.name in plan.integer_nodes
        has_own_table = target is LITERT and is_integer and node.op.kind == "elementwise"
        if operator and has_own_table and operator.code != "LOOKUP":
            scheme = plan.site(node).scheme(0)
            if (table := tabulate(operator, np.arange(scheme.qmin, scheme.qmax + 1))) is not None:
                integer.constants[node.name]["table"] = jax.device_put(table)
        if operator and _differs(operator, is_integer):
            inexact.append(f"{node.name} ({operator.code})")
    if inexact:
        warnings.warn(
            f"qjax only approximates LiteRT's arithmetic for {', '.join(inexact)}, so codes may differ.",
            QjaxWarning,
            stacklevel=4,
        )
    return integer


class _TflitePlacer(Placer):
    def __init__(self, model: Model, sources: Sources) -> None:
        super().__init__(model)
        self.sources = sources

    def activation(self, tensor: str) -> QuantParams | None:
        source = self.sources[tensor]
        if source.scale is None or (tensor in self.values and source.scale.size != 1):
            return None
        is_shifted_int16 = source.dtype == "int16" and source.zero_point.any()
        if source.dtype not in _ACTIVATIONS or source.scale.size != 1 or is_shifted_int16:
            raise QjaxError(
                f"the {source.dtype} tensor {source.name!r} is quantized in a way that qjax does not read. "
                "It reads int8, uint8 and symmetric int16, with one scale."
            )
        return _checked(source, f"{_ACTIVATIONS[source.dtype]}/tensor/half_away", source.scale)

    def weight(self, layer: Node) -> QuantParams | None:
        x, weight = (self.sources[name] for name in layer.inputs[:2])
        if x.scale is None or weight.scale is None:
            return None
        if weight.scale.size > 1 and weight.axis != self.values[layer.inputs[1]].ndim - 1:
            raise QjaxError(f"the scales of the weight {weight.name!r} do not lie along its output channels.")
        codes = "" if weight.dtype == "uint8" else "-asym" if weight.zero_point.any() else "-full"
        # Converters leave a scale of 0 on a channel whose weights are all 0.
        scale = np.where(weight.scale >= 0, np.maximum(weight.scale, scaling.MIN_SCALE), weight.scale)
        return _checked(weight, f"{weight.dtype}{codes}/{'channel' if scale.size > 1 else 'tensor'}", scale)

    def bias(self, tensor: str, unit: jax.Array) -> np.ndarray:
        steps = self.sources[tensor].data
        if steps is None or steps.dtype not in (np.int32, np.int64):
            raise QjaxError(f"the bias {tensor!r} of a quantized layer must be an integer constant.")
        return steps.reshape(-1, 1).view(np.int32) if steps.dtype == np.int64 else steps.ravel()

    def keeps_params(self, node: Node) -> bool:
        return LITERT.form(node.op).keeps_params(node.op)


def _checked(tensor: Tensor, name: str, scale: np.ndarray) -> QuantParams:
    scheme, zero_point = Scheme.parse(name), tensor.zero_point
    holds_zero = (scheme.qmin <= zero_point) & (zero_point <= scheme.qmax)
    if not (np.isfinite(scale) & (scale >= scaling.MIN_SCALE) & holds_zero).all():
        raise QjaxError(
            f"tensor {tensor.name!r} has an invalid scale or zero point. Copy or download the file again."
        )
    return QuantParams(scheme, np.squeeze(scale), np.squeeze(zero_point))


def _differs(operator: Operator, is_integer: bool) -> bool:
    """Whether LiteRT runs this operator in a rarer kernel than the `litert` target describes."""
    code, output = operator.code, operator.outputs[0]
    inputs = [tensor for tensor in operator.inputs if tensor is not None]
    if output.scale is None or code == "QUANTIZE":
        return False
    if not is_integer:
        return True
    if code in (
        "MAXIMUM",
        "MINIMUM",
        "CONCATENATION",
        "PACK",
        "SELECT",
        "SELECT_V2",
        "PADV2",
        "DYNAMIC_UPDATE_SLICE",
    ):
        return not all(tensor.has_grid_of(output) for tensor in inputs if tensor.scale is not None)
    if code == "FULLY_CONNECTED":
        return inputs[1].sparse
    if code == "SOFTMAX":
        return output.scale[0] != kernel_grid(wide=inputs[0].dtype == "int16")[0]
    if output.dtype == "int16" and code in ("ADD", "SUB") and operator.options.get("potScaleInt16"):
        return all(np.frexp(tensor.scale[0])[0] == 0.5 for tensor in (*inputs, output))
    if output.dtype == "int16" and code in ("CONV_2D", "TRANSPOSE_CONV"):
        return inputs[-1].dtype == "int32"
    return (code, output.dtype) in (("RESIZE_BILINEAR", "uint8"), ("PRELU", "int16"))
