"""Imports a quantized ONNX model, in the QDQ form or with QLinear operators, as an `IntegerModel`."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Node
from qjax.graph.op import Range, WeightedOp
from qjax.importers.canonical import canonicalize_quantized
from qjax.importers.inputs import Pinning
from qjax.importers.onnx.context import OnnxContext
from qjax.importers.onnx.convert import LOOPS, convert
from qjax.importers.onnx.norms import layer_norm_in_pieces
from qjax.importers.onnx.read_float import converters
from qjax.importers.onnx.strip import Quantizer, Stripped
from qjax.importers.placer import Placer
from qjax.importers.values import Value
from qjax.ops.arithmetic import Add
from qjax.ops.movement import Identity
from qjax.ops.requantize import Requantize
from qjax.passes.pinning import refuse_constants
from qjax.readings import encoding
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model, infer_specs
from qjax.readings.plan import Plan
from qjax.schemes import QuantParams, scaling
from qjax.targets.generic import GENERIC
from qjax.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_INT8
from qjax.targets.onnxruntime.ports import is_free

# In float, IEEE 754 fixes every bit of these.
_EXACT_IN_FLOAT = ("add", "cast", "identity", "requantize", "reshape", "transpose")
# The runtime computes these in float, and so must we. Whole, they would run in our integer form.
_IN_PIECES = dict.fromkeys(("LayerNormalization", "RMSNormalization"), layer_norm_in_pieces)


@dataclass(frozen=True)
class _Round(Requantize):
    """Where the file rounds. It stands in the graph while the passes run, so that none of them crosses it."""

    grid: Quantizer
    bounds: Range | None


def import_quantized(stripped: Stripped, int8_activations: bool, pinning: Pinning) -> IntegerModel:
    def rounded(g: OnnxContext, x: Value, name: str) -> Value:
        return g.add(_Round(stripped.grids[name], stripped.clips.get(name)), x)

    refuse_constants(pinning.constants)
    graph = stripped.proto.graph
    if loops := [node.op_type for node in graph.node if node.op_type in LOOPS]:
        raise QjaxError(f"it runs {loops[0]} in float. Load it with as_float=True, and quantize that.")
    model = convert(stripped.proto, converters(stripped, rounded) | _IN_PIECES, pinning)
    # The runtime chooses its kernels by the file's shapes, and knows of no pin.
    is_pinned = pinning.shapes and any(
        is_free(dim) for x in graph.input for dim in x.type.tensor_type.shape.dim
    )
    is_fixed = not is_pinned and all(None not in spec.shape for spec in model.graph.inputs)
    placer = _OnnxPlacer(model, stripped, is_fixed)
    placer.place(placer.without_roundings())
    signed = {own.scheme.signed for name, own in placer.qparams.items() if not placer.graph.is_constant(name)}
    try:
        plan = placer.plan(ONNXRUNTIME_INT8 if int8_activations or signed == {True} else ONNXRUNTIME)
    except QjaxError:  # schemes that the runtime has no integer kernels for
        plan = placer.plan(GENERIC)
    integer = placer.assemble(plan.replace(preserve_type=not stripped.integer_edges), wraps=False)
    inexact = [*stripped.inexact, *placer.inexact]
    if plan.target is GENERIC or any(scheme.bits < 8 for scheme in plan.schemes.values()):
        inexact.append("its 4- or 16-bit types or per-channel zero points")
    for node in plan.graph.live_nodes:
        if node.name in plan.float_ops and node.op.kind not in _EXACT_IN_FLOAT:
            inexact.append(node.name)
        elif integer.plan.accumulator_bits.get(node.name, 0) > 32 and placer.overflow_shows(plan, node):
            inexact.append(f"{node.name}, where its 32-bit accumulator overflows")
    if inexact:
        warnings.warn(
            f"Codes may differ, since qjax does not reproduce ONNX Runtime for: {', '.join(inexact)}.",
            QjaxWarning,
            stacklevel=6,
        )
    return integer


class _OnnxPlacer(Placer):
    """Replaces each `_Round` by a quantizer on the tensor before it, or else by a `Requantize`."""

    def __init__(self, model: Model, stripped: Stripped, has_fixed_shapes: bool) -> None:
        self.has_fixed_shapes = has_fixed_shapes
        super().__init__(model := canonicalize_quantized(model, rounds_in_nodes=True))
        self.stripped, self.bias_uses, self.specs = stripped, _bias_uses(stripped), infer_specs(model)
        self.inexact: list[str] = []
        self.grids: dict[str, Quantizer] = {}  # of the computed tensors
        self.names: dict[str, str] = {}
        self.nodes: list[Node] = []
        self.stored_as = {name: name for name in self.values}  # the file's constant behind each of its views
        for node in self.graph.constant_nodes:
            self.stored_as[node.output] = self.stored_as[node.inputs[0]]

    def grid(self, tensor: str) -> Quantizer | None:
        grid = (
            self.stripped.grids.get(self.stored_as[tensor])
            if tensor in self.values
            else self.grids.get(tensor)
        )
        return grid if grid and len(grid.scale) == 1 else None

    def activation(self, tensor: str) -> QuantParams | None:
        return grid.params() if (grid := self.grid(tensor)) else None

    def weight(self, layer: Node) -> QuantParams | None:
        """The file's grid, if a kernel can take that."""
        grid = self.stripped.grids.get(self.stored_as.get(layer.inputs[1], ""))
        if not grid or len(grid.scale) not in (1, (value := self.values[layer.inputs[1]]).shape[-1]):
            return None
        if grid.dtype == "uint8" and set(grid.zero_point) == {128}:  # signed codes, as we store them
            grid = Quantizer(grid.scale, (0,) * len(grid.scale), "int8")
        params = grid.params(symmetric=set(grid.zero_point) == {scaling.centre(grid.scheme)})
        # Otherwise the scales lie along another axis.
        return params if np.array_equal(params.fake_quantize(value), value) else None

    def bias(self, tensor: str, unit: jax.Array) -> np.ndarray | None:
        stored = self.stripped.biases.get(self.stored_as[tensor])
        return stored[0] if stored and np.allclose(stored[1], unit, rtol=1e-4, atol=0) else None

    def without_roundings(self) -> list[Node]:
        for name in self.graph.input_names:
            rounding = self.rounding_ahead(name)
            if rounding and not rounding.bounds:
                self.grids[name] = rounding.grid
        for node in self.graph.live_nodes:
            if isinstance(node.op, _Round):
                self.add_rounding(node.renamed(self.names), node.op)
            else:
                self.add(node)
        return self.nodes

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in self.graph.consumers(tensor) if tensor in node.inputs]

    def rounding_ahead(self, tensor: str) -> _Round | None:
        """The rounding that every use of a tensor comes to, past ops that only move it."""
        found = set()
        for node in self.readers(tensor):
            moves = self.keeps_params(node) and node.inputs[0] == tensor and node.clip is None
            further = self.rounding_ahead(node.output) if moves else None
            found.add(node.op if isinstance(node.op, _Round) else further)
        return found.pop() if len(found) == 1 and tensor not in self.graph.outputs else None

    def add_rounding(self, node: Node, op: _Round) -> None:
        x = node.inputs[0]
        if x == node.output:  # the node before it took its place
            return
        self.grids[node.output] = op.grid
        if self.grid(x) != op.grid or (op.bounds and self.clip_of(x) != op.bounds):
            self.nodes.append(node.replace(op=Requantize(), clip=op.bounds))
        elif node.output in self.graph.outputs:
            self.nodes.append(node.replace(op=Identity()))
        else:
            self.names[node.output] = x

    def clip_of(self, tensor: str) -> Range | None:
        return next((node.clip for node in reversed(self.nodes) if node.output == tensor), None)

    def add(self, original: Node) -> None:
        node, readers = original.renamed(self.names), self.readers(original.output)
        rounding, keeps = self.rounding_ahead(node.output), self.keeps_params(node)
        if rounding and len(readers) == 1 and readers[0].op is rounding and not keeps:
            # The codes keep the name that they have in the file.
            self.names[node.output], node = readers[0].output, node.replace(output=readers[0].output)
        if node.op.kind == "add" and self.is_spread(original, 0) and not self.is_spread(original, 1):
            node = node.replace(inputs=node.inputs[::-1])  # as QLinearAdd does
        if keeps and (grid := self.grid(node.inputs[0])):
            self.grids[node.output] = grid
        elif rounding:
            self.grids[node.output] = rounding.grid
            node = node.replace(clip=_both(node.clip, rounding.bounds))
        self.nodes += self.with_bias_placed(node, rank=self.specs[original.output].ndim)

    def with_bias_placed(self, node: Node, rank: int) -> list[Node]:
        """A product of codes; and the addition of its bias, if the runtime does that in float."""
        is_biased = isinstance(node.op, WeightedOp) and len(node.inputs) == 3
        if not (is_biased and self.grid(node.inputs[0]) and self.weight(node) is not None):
            return [node]
        use = self.bias_uses[self.stored_as.get(node.inputs[2], node.inputs[2])]
        # The runtime joins a MatMul and an Add on matrices, or at fixed shapes.
        is_operand = use.own or (use.product == "MatMul" and (self.has_fixed_shapes or rank == 2))
        if is_operand and use.whole:
            return [node]
        if is_operand or node.op.kind == "conv":  # then the product is computed in float as well
            self.inexact.append(node.name)
        product = node.replace(inputs=node.inputs[:2], output=f"{node.output}:product", clip=None)
        addition = node.replace(name=f"{node.name}:add", op=Add(), inputs=(product.output, node.inputs[2]))
        return [product, addition]

    def is_spread(self, node: Node, index: int) -> bool:
        """Whether an input is broadcast along the last axis of the result that is longer than 1."""
        shape, result = self.specs[node.inputs[index]].shape, self.specs[node.output].shape
        last = next((place for place, size in enumerate(reversed(result), 1) if size > 1), None)
        return last is not None and (len(shape) < last or shape[-last] == 1)

    def overflow_shows(self, plan: Plan, node: Node) -> bool:
        """The runtime's sum wraps and ours does not. In a dead channel, both are under half a step."""
        assert isinstance(node.op, WeightedOp)
        site, operands = plan.site(node), encoding.operands(plan, node, self.qparams, self.weights)
        with jax.enable_x64(True):
            reach = np.asarray(node.op.accumulator_reach(site, operands))
        step = float(self.qparams[node.output].scale) if node.output in self.qparams else 0
        return bool(((reach >= 2**31) & (reach * np.asarray(node.op.unit(site, operands)) >= step / 2)).any())


def _both(first: Range | None, second: Range | None) -> Range | None:
    """One clip after another."""
    if first is None or second is None:
        return first or second
    return min(max(first[0], second[0]), second[1]), max(min(first[1], second[1]), second[0])


class _BiasUse(NamedTuple):
    """How a file adds a constant to a product. The runtime adds it to the accumulator, or else in float."""

    product: str = ""  # the operator
    own: bool = True  # as the product's third input, and not by an Add
    whole: bool = False  # it is stored in int32, or the runtime rounds it to that


def _bias_uses(stripped: Stripped) -> dict[str, _BiasUse]:
    """By the name of the constant. The runtime only rounds a vector, and only if a quantizer comes next."""
    graph = stripped.proto.graph
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    makers = {node.output[0]: node.op_type for node in graph.node}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node.domain)
    uses: dict[str, _BiasUse] = defaultdict(_BiasUse)
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and len(node.input) == 3:
            product, bias = node.op_type, node.input[2]
        elif node.op_type == "Add":
            x, bias = sorted(node.input, key=lambda name: name in ranks)
            product = makers.get(x, "")
        else:
            continue
        whole = bias in stripped.biases or (ranks.get(bias) == 1 and readers[node.output[0]] == ["qjax"])
        uses[bias] = _BiasUse(product, node.op_type != "Add", whole)
    return uses
