"""Makes an `IntegerModel` of a file whose activations are quantized."""

import dataclasses
import warnings
from collections.abc import Mapping

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Node
from qjax.graph.op import Role
from qjax.readings.integer import IntegerModel, assemble
from qjax.readings.lowering import accumulator_bounds
from qjax.readings.model import Model, constant_values
from qjax.readings.plan import Plan, make_plan
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.targets.litert import LITERT
from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor
from qjax.targets.litert.file.interpreter import tabulate
from qjax.targets.litert.softmax import kernel_grid

_ACTIVATIONS = {"int8": "int8-asym", "uint8": "uint8", "int16": "int16-full", "int4": "int4-asym"}


def is_quantized(subgraph: Subgraph) -> bool:
    computed = (tensor for operator in subgraph.operators for tensor in operator.outputs)
    return any(tensor.scale is not None for tensor in (*subgraph.inputs, *computed))


def join_lookups(subgraph: Subgraph) -> Subgraph:
    """Makes one operator of CAST, ADD and GATHER where they look codes up in a table."""
    producers = {tensor: operator for operator in subgraph.operators for tensor in operator.outputs}
    replaced: dict[int, Operator | None] = {}
    for gather in subgraph.operators:
        add = (
            producers.get(gather.inputs[-1]) if gather.code == "GATHER" and len(gather.inputs) == 2 else None
        )
        cast = producers.get(add.inputs[0]) if add and add.code == "ADD" and len(add.inputs) == 2 else None
        if add and cast and cast.code == "CAST" and cast.inputs[0].scale is not None:
            table, offset = gather.inputs[0], add.inputs[1]
            if np.ndim(table.data) == 1 and offset.data is not None and offset.data.size == 1:
                lookup = Operator("LOOKUP", [cast.inputs[0], table, offset], gather.outputs)
                replaced |= {id(cast): None, id(add): None, id(gather): lookup}
    operators = (replaced.get(id(operator), operator) for operator in subgraph.operators)
    return dataclasses.replace(subgraph, operators=[operator for operator in operators if operator])


def integer_model(model: Model, sources: Mapping[str, Tensor], subgraph: Subgraph) -> IntegerModel:
    """`model` is the file's graph on real values, and `sources` the file's record of each of its tensors."""
    qparams, shared = _quantizers(model, sources)
    plan = make_plan(model, LITERT, {name: params.scheme for name, params in qparams.items()}, shared)
    qparams |= {name: qparams[owner] for name, owner in shared.items()}
    weights = jax.device_put(_weights(model, plan, qparams, sources))
    integer = assemble(_with_widths(plan, qparams, weights), qparams, weights)
    operators = {tensor: operator for operator in subgraph.operators for tensor in operator.outputs}
    inexact = []
    for node in model.graph.live_nodes:
        operator = operators.get(sources[node.output])
        if operator and node.name in plan.integer_nodes and node.op.kind == "elementwise":
            scheme = plan.site(node).scheme(0)
            table = (
                None
                if operator.code == "LOOKUP"
                else tabulate(operator, np.arange(scheme.qmin, scheme.qmax + 1))
            )
            integer.constants[node.name] |= {} if table is None else {"table": jax.device_put(table)}
        if operator and _differs(operator, node.name in plan.integer_nodes):
            inexact.append(f"{node.name} ({operator.code})")
    if inexact:
        warnings.warn(
            f"qjax only approximates LiteRT's arithmetic for {', '.join(inexact)}, so codes may differ.",
            QjaxWarning,
            stacklevel=4,
        )
    return integer


def _with_widths(plan: Plan, qparams: dict[str, QuantParams], weights: dict[str, jax.Array]) -> Plan:
    """A sum that outgrows LiteRT's accumulator wraps around as it does there.

    Converters clip the bias of a dead channel to the end of int32, where its multiplier makes that harmless.
    """
    bounds = accumulator_bounds(plan, qparams, weights)
    layers = (node for node in plan.graph.live_nodes if node.name in bounds)
    widths = {
        node.name: min(bounds[node.name][1], LITERT.accumulator_bits(plan.site(node))) for node in layers
    }
    return plan.replace(accumulator_bits=widths)


def _quantizers(model: Model, sources: Mapping[str, Tensor]) -> tuple[dict[str, QuantParams], dict[str, str]]:
    """The tensors with parameters of their own, and those that take another's."""
    graph = model.graph
    shared: dict[str, str] = {}
    qparams = {
        name: _activation(sources[name]) for name in graph.input_names if sources[name].scale is not None
    }
    for node in graph.live_nodes:
        for index, name in enumerate(node.inputs):
            tensor, role = sources[name], node.op.role(index)
            if not graph.is_constant(name) or tensor.scale is None:
                continue
            if role is Role.WEIGHT and shared.get(node.inputs[0], node.inputs[0]) in qparams:
                qparams[name] = _weight(tensor)
            elif role is Role.ACTIVATION and tensor.scale.size == 1:
                qparams[name] = _activation(tensor)
        owner = shared.get(node.inputs[0], node.inputs[0]) if node.inputs else None
        result = sources[node.output]
        if owner in qparams and _keeps_params(node) and result.has_grid_of(sources[owner]):
            shared[node.output] = owner
        elif result.scale is not None:
            qparams[node.output] = _activation(result)
    return qparams, shared


def _keeps_params(node: Node) -> bool:
    return LITERT.form(node.op).keeps_params(node.op)


def _activation(tensor: Tensor) -> QuantParams:
    if (
        tensor.dtype not in _ACTIVATIONS
        or tensor.scale.size != 1
        or (tensor.dtype == "int16" and tensor.zero_point[0])
    ):
        raise QjaxError(
            f"the {tensor.dtype} tensor {tensor.name!r} is quantized in a way that qjax does not read. "
            "It reads int8, uint8 and symmetric int16, with one scale."
        )
    scheme = Scheme.parse(f"{_ACTIVATIONS[tensor.dtype]}/tensor/half_away")
    return _checked(tensor, scheme, tensor.scale[0], tensor.zero_point[0])


def _weight(tensor: Tensor) -> QuantParams:
    family = tensor.dtype + (
        "" if tensor.dtype == "uint8" else "-asym" if tensor.zero_point.any() else "-full"
    )
    # Converters leave a scale of 0 on a channel whose weights are all 0.
    scale = np.where(tensor.scale >= 0, np.maximum(tensor.scale, scaling.MIN_SCALE), tensor.scale)
    if scale.size == 1:
        return _checked(tensor, Scheme.parse(f"{family}/tensor"), scale[0], tensor.zero_point[0])
    if tensor.axis != len(tensor.shape) - 1:
        raise QjaxError(f"the scales of the weight {tensor.name!r} do not lie along its output channels.")
    return _checked(tensor, Scheme.parse(f"{family}/channel"), scale, tensor.zero_point)


def _checked(tensor: Tensor, scheme: Scheme, scale: np.ndarray, zero_point: np.ndarray) -> QuantParams:
    valid = (
        np.isfinite(scale)
        & (scale >= scaling.MIN_SCALE)
        & (scheme.qmin <= zero_point)
        & (zero_point <= scheme.qmax)
    )
    if not valid.all():
        raise QjaxError(
            f"tensor {tensor.name!r} has an invalid scale or zero point. Convert the model again."
        )
    return QuantParams(scheme, scale, zero_point)


def _weights(
    model: Model, plan: Plan, qparams: Mapping[str, QuantParams], sources: Mapping[str, Tensor]
) -> dict[str, np.ndarray]:
    graph, values = model.graph, constant_values(model)
    read = (*(name for node in graph.live_nodes for name in node.reads), *graph.outputs)
    weights = {name: np.asarray(values[name]) for name in read if graph.is_constant(name)}
    for name in weights.keys() & qparams.keys():
        codes = sources[name].data
        weights[name] = np.asarray(qparams[name].quantize(values[name])) if codes is None else codes
    for node in graph.live_nodes:
        if node.name in plan.integer_nodes and node.op.role(2) is Role.BIAS and len(node.inputs) == 3:
            bias = sources[node.inputs[2]].data
            if bias is None or bias.dtype not in (np.int32, np.int64):
                raise QjaxError(
                    f"the bias {node.inputs[2]!r} of a quantized layer must be an integer constant."
                )
            weights[node.inputs[2]] = (
                bias.reshape(-1, 1).view(np.int32) if bias.dtype == np.int64 else bias.ravel()
            )
    return weights


def _differs(operator: Operator, is_integer: bool) -> bool:
    """Whether LiteRT runs this operator in a rarer kernel than the `litert` target describes."""
    code, output = operator.code, operator.outputs[0]
    inputs = [tensor for tensor in operator.inputs if tensor is not None]
    if output.scale is None or code == "QUANTIZE":
        return False
    if not is_integer:
        return True
    if code in ("MAXIMUM", "MINIMUM", "CONCATENATION", "PACK", "SELECT", "SELECT_V2", "PADV2"):
        return not all(tensor.has_grid_of(output) for tensor in inputs if tensor.scale is not None)
    if code == "SOFTMAX":
        return output.scale[0] != kernel_grid(wide=inputs[0].dtype == "int16")[0]
    if output.dtype == "int16" and code in ("ADD", "SUB") and operator.options.get("potScaleInt16"):
        return all(np.frexp(tensor.scale[0])[0] == 0.5 for tensor in (*inputs, output))
    if output.dtype == "int16" and code in ("CONV_2D", "TRANSPOSE_CONV"):
        return inputs[-1].dtype == "int32"
    return (code, output.dtype) in (("RESIZE_BILINEAR", "uint8"), ("PRELU", "int16"))
