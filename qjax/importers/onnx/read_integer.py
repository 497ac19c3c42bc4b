"""Imports a quantized ONNX model, in the QDQ form or with QLinear operators, as an `IntegerModel`."""

import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Node, unique_name
from qjax.graph.op import Role, WeightedOp
from qjax.importers.onnx.biases import BiasUse, bias_uses
from qjax.importers.onnx.context import OPERATORS, Context
from qjax.importers.onnx.quantizer import Quantizer
from qjax.importers.onnx.read_float import look_up, rounded_constant
from qjax.importers.onnx.reader import convert
from qjax.importers.onnx.strip import Stripped
from qjax.importers.onnx.values import Value
from qjax.ops.arithmetic import Add
from qjax.ops.movement import Identity
from qjax.ops.requantize import Requantize
from qjax.passes.free_batch import free_batch
from qjax.passes.fuse import fuse_activations
from qjax.passes.layout import channels_last
from qjax.passes.tidy import attach_biases, drop_identities, fold_constants, prune
from qjax.readings import encoding
from qjax.readings.integer import IntegerModel, assemble
from qjax.readings.lowering import accumulator_bounds
from qjax.readings.model import Model, constant_values, infer_specs
from qjax.readings.plan import Plan, make_plan
from qjax.schemes import QuantParams, scaling
from qjax.targets.generic import GENERIC
from qjax.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_INT8

# In float, IEEE 754 fixes every bit of these.
_EXACT_IN_FLOAT = ("add", "cast", "identity", "requantize", "reshape", "transpose")


@dataclass(frozen=True)
class _Round(Requantize):
    """Where the file rounds. It stands in the graph while the passes run, so that none of them crosses it."""

    grid: Quantizer
    bounds: tuple[float, float] | None


def import_quantized(stripped: Stripped, int8_activations: bool) -> IntegerModel:
    model = convert(stripped.proto, OPERATORS | _converters(stripped))
    for rewrite in (prune, channels_last, drop_identities, fold_constants, attach_biases, fuse_activations):
        model = rewrite(model)
    placer = _Placer(model, stripped)
    model, qparams = placer.run()
    schemes = {name: params.scheme for name, params in qparams.items()}
    inexact = [*stripped.inexact, *placer.inexact]
    signed = {scheme.signed for name, scheme in schemes.items() if not model.graph.is_constant(name)}
    target = ONNXRUNTIME_INT8 if int8_activations or signed == {True} else ONNXRUNTIME
    try:
        plan = make_plan(model, target, schemes, placer.shared)
    except QjaxError:  # schemes that the runtime has no integer kernels for
        plan = make_plan(model, GENERIC, schemes, placer.shared)
    if plan.target is GENERIC or any(scheme.bits != 8 for scheme in schemes.values()):
        inexact.append("its 4- or 16-bit types or per-channel zero points")
    plan = plan.replace(preserve_type=not stripped.integer_edges)
    qparams |= {name: qparams[owner] for name, owner in plan.shared.items()}
    weights = jax.device_put(_stored(plan, qparams, model.params, placer.biases))
    widths = {name: bits for name, (_, bits) in accumulator_bounds(plan, qparams, weights).items()}
    for node in plan.graph.live_nodes:
        if node.name in plan.float_ops and node.op.kind not in _EXACT_IN_FLOAT:
            inexact.append(node.name)
        elif widths.get(node.name, 0) > 32 and _overflow_shows(plan, node, qparams, weights):
            inexact.append(f"{node.name}, where its 32-bit accumulator overflows")
    if inexact:
        warnings.warn(
            f"Codes may differ, since qjax does not reproduce ONNX Runtime for: {', '.join(inexact)}.",
            QjaxWarning,
            stacklevel=6,
        )
    return assemble(plan.replace(accumulator_bits=widths), qparams, weights)


def _overflow_shows(plan: Plan, node: Node, qparams: dict[str, QuantParams], weights: Any) -> bool:
    """The runtime's sum wraps and ours does not. In a dead channel, both are under half an output step."""
    assert isinstance(node.op, WeightedOp)
    site, operands = plan.site(node), encoding.operands(node, qparams, weights)
    with jax.enable_x64(True):
        reach = np.asarray(node.op.accumulator_reach(site, operands))
    step = float(qparams[node.output].scale) if node.output in qparams else 0
    return bool(((reach >= 2**31) & (reach * np.asarray(node.op.unit(site, operands)) >= step / 2)).any())


def _converters(stripped: Stripped) -> dict[str, Any]:
    def round_(g: Context, x: Value) -> Value:
        name = g.node.output[0]
        if x.constant:  # the result takes this node's name, and so its grid
            return rounded_constant(stripped, name, x)
        return g.add(_Round(stripped.grids[name], stripped.clips.get(name)), x)

    return {"qjax.Round": round_, "qjax.Lookup": look_up}


class _Placer:
    """Replaces each `_Round` by a quantizer on the tensor before it, or else by a `Requantize`."""

    def __init__(self, model: Model, stripped: Stripped) -> None:
        self.has_fixed_shapes = all(None not in spec.shape for spec in model.graph.inputs)
        model = free_batch(model)
        self.graph, self.stripped, self.bias_uses = model.graph, stripped, bias_uses(stripped)
        self.inexact: list[str] = []
        self.values, self.specs = constant_values(model), infer_specs(model)
        self.grids: dict[str, Quantizer] = {}  # of the activations that own one
        self.shared: dict[str, str] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.qparams: dict[str, QuantParams] = {}
        self.biases: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.names: dict[str, str] = {}
        self.nodes: list[Node] = []

    def run(self) -> tuple[Model, dict[str, QuantParams]]:
        for name in self.graph.input_names:
            rounding = self.rounding_ahead(name)
            if rounding and not rounding.bounds:
                self.grids[name] = rounding.grid
        for node in self.graph.live_nodes:
            if isinstance(node.op, _Round):
                self.add_rounding(node.renamed(self.names), node.op)
            else:
                self.add(node)
        for name in filter(self.graph.is_constant, self.graph.outputs):
            self.constants[name] = np.asarray(self.values[name])
        graph = self.graph.replace(self.nodes, origins=())
        self.qparams |= {name: grid.params() for name, grid in self.grids.items()}
        return Model(graph, self.constants), self.qparams  # type: ignore[arg-type]

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in self.graph.consumers(tensor) if tensor in node.inputs]

    def rounding_ahead(self, tensor: str) -> _Round | None:
        """The rounding that every use of a tensor comes to, past ops that only move it."""
        found = {
            node.op
            if isinstance(node.op, _Round)
            else self.rounding_ahead(node.output)
            if _keeps_params(node) and node.inputs[0] == tensor and node.clip is None
            else None
            for node in self.readers(tensor)
        }
        return found.pop() if len(found) == 1 and tensor not in self.graph.outputs else None

    def grid(self, tensor: str) -> Quantizer | None:
        return self.grids.get(self.shared.get(tensor, tensor))

    def share(self, tensor: str, source: str) -> None:
        self.shared[tensor] = self.shared.get(source, source)

    def add_rounding(self, node: Node, op: _Round) -> None:
        x = node.inputs[0]
        if x == node.output:  # the node before it took its place
            return
        applied = self.grid(x) == op.grid and (op.bounds is None or self.clip_of(x) == op.bounds)
        if not applied:
            self.nodes.append(node.replace(op=Requantize(), clip=op.bounds))
            self.grids[node.output] = op.grid
        elif node.output in self.graph.outputs:
            self.nodes.append(node.replace(op=Identity()))
            self.share(node.output, x)
        else:
            self.names[node.output] = x

    def clip_of(self, tensor: str) -> tuple[float, float] | None:
        return next((node.clip for node in reversed(self.nodes) if node.output == tensor), None)

    def add(self, original: Node) -> None:
        node, readers = original.renamed(self.names), self.readers(original.output)
        rounding = self.rounding_ahead(node.output)
        if rounding and len(readers) == 1 and readers[0].op is rounding and not _keeps_params(node):
            # The codes keep the name that they have in the file.
            self.names[node.output], node = readers[0].output, node.replace(output=readers[0].output)
        inputs = [
            self.constant(node, index) if name in self.values else name
            for index, name in enumerate(node.inputs)
        ]
        self.constants |= {
            name: np.asarray(self.values[name]) for name in node.reads[len(inputs) :] if name in self.values
        }
        if node.op.kind == "add" and self.is_spread(original, 0) and not self.is_spread(original, 1):
            inputs.reverse()  # as QLinearAdd does
        if _keeps_params(node) and (self.grid(inputs[0]) or inputs[0] in self.qparams):
            self.share(node.output, inputs[0])
        elif rounding:
            self.grids[node.output] = rounding.grid
            node = node.replace(clip=_both(node.clip, rounding.bounds))
        self.nodes += self.with_bias_placed(node.replace(inputs=tuple(inputs)), original)

    def with_bias_placed(self, node: Node, original: Node) -> list[Node]:
        """A product of codes; and the addition of its bias, if the runtime does that in float."""
        is_biased = isinstance(node.op, WeightedOp) and len(node.inputs) == 3
        if not (is_biased and self.grid(node.inputs[0]) and node.inputs[1] in self.qparams):
            return [node]
        use = self.bias_uses.get(self.stored_as(original.inputs[2]), BiasUse("", own=True, whole=False))
        is_operand = use.is_operand(self.has_fixed_shapes or self.specs[original.inputs[0]].ndim == 2)
        if is_operand and use.whole:
            return [node]
        if is_operand or node.op.kind == "conv":  # then the product is computed in float as well
            self.inexact.append(node.name)
        product = node.replace(inputs=node.inputs[:2], output=f"{node.output}:product", clip=None)
        return [
            product,
            node.replace(name=f"{node.name}:add", op=Add(), inputs=(product.output, node.inputs[2])),
        ]

    def stored_as(self, constant: str) -> str:
        while constant in self.graph.producers:
            constant = self.graph.producers[constant].inputs[0]
        return constant

    def is_spread(self, node: Node, index: int) -> bool:
        """Whether an input is broadcast along the last axis of the result that is longer than 1."""
        shape, result = self.specs[node.inputs[index]].shape, self.specs[node.output].shape
        last = next((place for place, size in enumerate(reversed(result), 1) if size > 1), None)
        return last is not None and (len(shape) < last or shape[-last] == 1)

    def constant(self, node: Node, index: int) -> str:
        """A copy of a constant for this use alone, with the file's grid if a kernel can take that."""
        source, role = node.inputs[index], node.op.role(index)
        value = np.asarray(self.values[source])
        name = unique_name(source, self.constants)
        self.constants[name] = value
        source = self.stored_as(source)
        if role is Role.BIAS and source in self.stripped.biases:
            self.biases[name] = self.stripped.biases[source]
        grid = self.stripped.grids.get(source)
        if grid and role is Role.ACTIVATION and len(grid.scale) == 1:
            self.grids[name] = grid
        elif grid and role is Role.WEIGHT and len(grid.scale) in (1, value.shape[-1]):
            if grid.dtype == "uint8" and set(grid.zero_point) == {128}:  # signed codes, as we store them
                grid = Quantizer(grid.scale, (0,) * len(grid.scale), "int8")
            centre = scaling.centre(grid.scheme)
            params = grid.params(symmetric=set(grid.zero_point) == {centre})
            if np.array_equal(params.fake_quantize(value), value):  # else the scales lie along another axis
                self.qparams[name] = params
        return name


def _keeps_params(node: Node) -> bool:
    return node.op.keeps_params(node.op)


def _both(
    first: tuple[float, float] | None, second: tuple[float, float] | None
) -> tuple[float, float] | None:
    """One clip after another."""
    if first is None or second is None:
        return first or second
    return min(max(first[0], second[0]), second[1]), max(min(first[1], second[1]), second[0])


def _stored(plan: Plan, qparams: dict[str, QuantParams], floats: Any, biases: Any) -> dict[str, Any]:
    """Each constant as an integer model holds it. Biases keep their integers, which floats cannot hold."""
    stored = jax.jit(encoding.encode_constants, static_argnums=0)(plan, qparams, floats, {})
    for node, op in encoding.biased_nodes(plan):
        if node.inputs[2] in biases:
            steps, scale = biases[node.inputs[2]]
            unit = op.unit(plan.site(node), encoding.operands(node, qparams, stored))
            if np.allclose(scale, unit, rtol=1e-4, atol=0):
                stored[node.inputs[2]] = steps
    return stored
