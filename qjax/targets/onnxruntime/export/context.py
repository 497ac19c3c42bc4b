"""The tensors of an integer model inside an ONNX graph: their types, their layouts and their quantizers.

A tensor of at most 8 bits is held as codes. An op that computes reads them through DequantizeLinear and ends
in QuantizeLinear, which is the pattern that ONNX Runtime fuses; one that only moves values runs on the codes.
A tensor of one of ONNX's 4- or 16-bit types is held as the real values of its codes.

Our ops are channels-last and ONNX's channels-first, so each tensor is held with its axes in whichever order
its producer left them, and is transposed only for a reader that needs another.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.axes import Order
from qjax.graph.graph import Node
from qjax.graph.op import Role
from qjax.graph.size import Size
from qjax.readings.integer import IntegerModel
from qjax.schemes import Scheme
from qjax.schemes.file_values import real_bias
from qjax.schemes.params import encode
from qjax.targets.exporting import Export
from qjax.targets.onnxruntime import ONNXRUNTIME, SAFE_INT8, takes_16_bits
from qjax.targets.onnxruntime.forms import byte_shift, is_wide
from qjax.targets.onnxruntime.ports import CODES_SUFFIX, onnx

RUNTIME_DOMAIN = "com.microsoft"

# A tensor's name, a constant, or None for an optional input that is left out.
Argument = str | np.ndarray | np.generic | None


def element_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def int64s(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


class Held(NamedTuple):
    name: str
    order: Order


class Storage(NamedTuple):
    """The type of a tensor's codes in the file, and what is added to ours to get them."""

    dtype: np.dtype
    shift: int = 0

    @property
    def limits(self) -> tuple[int, int]:
        return int(jnp.iinfo(self.dtype).min), int(jnp.iinfo(self.dtype).max)

    def of(self, codes: Any) -> np.ndarray:
        return (np.asarray(codes).astype(np.int32) + self.shift).astype(self.dtype)


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


class OnnxExport(Export):
    """New names start with `scope`. Those of the graph and of the edges are only given out by `rename`."""

    target = ONNXRUNTIME
    node: Node  # the one that is being written

    def __init__(self, model: IntegerModel, edges: str | None, types: str) -> None:
        super().__init__(model, edges)
        graph = self.model.graph
        self.taken |= {*graph.activations, *graph.outputs, *(node.name for node in graph.nodes)}
        self.native_types, self.vnni = types == "native", types == "vnni"
        self.weights = {node.inputs[1] for node in graph.nodes if node.op.role(1) is Role.WEIGHT}
        self.nodes: dict[str, Any] = {}  # ONNX's, by output
        self.initializers: list[Any] = []
        self.held: dict[str, Held] = {}
        self.needs_opset_21 = False
        self.copies: dict[tuple[str, Order], str] = {}
        self._quantizers: dict[str, tuple[str, str]] = {}
        self._of_loops: dict[Any, str] = {}
        self.tables: dict[str, str] = {}  # by the original name of their node
        self.packed: dict[str, Any] = {}  # by the original name of their weight

    def constant(self, value: Any, wanted: str | None = None) -> str:
        """All the steps of a loop read the constants that the first one made."""
        value = np.asarray(value)
        key = self.scope in self.originals and (
            *(self.original(self.scope), wanted),
            *(value.dtype, value.shape, value.tobytes()),
        )
        if key in self._of_loops:
            return self._of_loops[key]
        name = self.fresh(wanted or f"{self.scope}/constant")
        self.initializers.append(onnx.numpy_helper.from_array(value, name))
        if key:
            self._of_loops[key] = name
        return name

    def op(self, op_type: str, *arguments: Argument, **attributes: Any) -> str:
        """Appends a node and returns its output. Attributes that are None are left out."""
        inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in arguments]
        while not inputs[-1]:
            inputs.pop()
        output = self.fresh(f"{self.scope}/{op_type}")
        self.nodes[output] = onnx.helper.make_node(op_type, inputs, [output], output, **attributes)
        return output

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=element_type(dtype))

    def rename(self, x: str, name: str) -> str:
        """Calls a node's output otherwise, before anything reads it."""
        self.nodes[name] = self.nodes.pop(x)
        self.nodes[name].output[0] = name
        return name

    def order(self, tensor: str) -> Order:
        return self.held[tensor].order if tensor in self.held else tuple(range(self.rank(tensor)))

    @cached_property
    def _is_exact_at_16_bits(self) -> bool:
        nodes = self.plan.graph.live_nodes
        return all(takes_16_bits(node.op) for node in nodes if is_wide(self.plan.site(node)))

    def storage(self, tensor: str) -> Storage:
        scheme = self.qparams[tensor].scheme
        if scheme.bits > 8 and not (self.native_types or self._is_exact_at_16_bits):
            raise QjaxError(
                f"{tensor!r} is {scheme.name}, and ONNX Runtime computes 16-bit types in float. Use 8 bits "
                'or fewer for an exact file, or pass types="native" for an inexact one.'
            )
        if (self.native_types or scheme.bits > 8) and not 4 < scheme.bits <= 8:
            self.needs_opset_21 = True
            nibble = np.dtype(jnp.int4 if scheme.signed else jnp.uint4)
            return Storage(scheme.dtype if scheme.bits > 8 else nibble)
        is_weight = tensor in self.weights and self.plan.graph.is_constant(tensor)
        if is_weight and (max(-scheme.qmin, scheme.qmax) <= SAFE_INT8 or (self.vnni and scheme.signed)):
            return Storage(np.dtype(np.int8))
        return Storage(np.dtype(np.uint8), byte_shift(scheme))

    def is_coded(self, tensor: str) -> bool:
        """Whether a tensor is held as codes, on which ONNX's operators can run."""
        scheme = self.plan.scheme(tensor)
        plain = scheme is not None and scheme.uniform and scheme.granularity == "tensor"
        return plain and self.storage(tensor).dtype.name in ("uint8", "int8")

    def quantizer(self, tensor: str) -> tuple[str, str]:
        """The initializers that hold a tensor's scale and zero point."""
        owner = self.original(self.plan.owner(tensor))
        if owner not in self._quantizers:
            params = self.qparams[owner]
            self._quantizers[owner] = (
                self.constant(params.scale, f"{owner}/scale"),
                self.constant(self.storage(owner).of(params.zero_point), f"{owner}/zero_point"),
            )
        return self._quantizers[owner]

    def zero(self, tensor: str) -> str | None:
        """What to pad a held tensor with; None for the default, which is a real zero."""
        return self.quantizer(tensor)[1] if self.is_coded(tensor) else None

    def stored(self, tensor: str, order: Order | None = None) -> str:
        """A tensor as it is held, with its axes in `order`. Missing leading axes are added."""
        order = tuple(range(self.rank(tensor))) if order is None else order
        if (tensor, order) not in self.copies:
            arranged = self._arranged if tensor in self.held else self._initializer
            self.copies[tensor, order] = arranged(tensor, order)
        return self.copies[tensor, order]

    def _arranged(self, tensor: str, order: Order) -> str:
        x, held = self.held[tensor]
        if missing := len(order) - len(held):
            if order == tuple(sorted(order)) == tuple(range(missing)) + tuple(a + missing for a in held):
                return x  # broadcasting adds the axes
            x = self.op("Unsqueeze", x, int64s(range(missing)))
            held = (*range(missing), *(axis + missing for axis in held))
        return x if held == order else self.op("Transpose", x, perm=[held.index(axis) for axis in order])

    def _initializer(self, tensor: str, order: Order) -> str:
        value, scheme = np.asarray(self.model.weights[tensor]), self.plan.scheme(tensor)
        attributes = {} if scheme is None else self._scale_axis(scheme, order)
        if attributes is None:  # ONNX cannot describe this scheme
            self.widen(self.qparams[tensor].scheme)
            value, scheme = np.asarray(self.qparams[tensor].dequantize(value)), None
        if value.ndim and order != tuple(sorted(order)):
            value = value.reshape((1,) * (len(order) - value.ndim) + value.shape).transpose(order)
        if scheme is None:
            return self.constant(value, tensor)
        codes = self.constant(self.storage(tensor).of(value), tensor)
        if self.is_coded(tensor):
            return codes
        if attributes and "axis" in attributes and order == tuple(sorted(order)) and not scheme.group_size:
            attributes = {"axis": value.ndim - 1}
        return self.op("DequantizeLinear", codes, *self.quantizer(tensor), **attributes or {})

    def _scale_axis(self, scheme: Scheme, order: Order) -> dict[str, int] | None:
        if not scheme.uniform or (scheme.group_size and order != (0, 1)):
            return None
        if scheme.group_size:
            self.needs_opset_21 = True
            return {"axis": 0, "block_size": scheme.group_size}
        return {"axis": order.index(len(order) - 1)} if scheme.granularity == "channel" and order else {}

    def bias(self, name: str, steps: np.ndarray, unit: np.ndarray) -> str:
        """The real values of an integer layer's bias."""
        if (steps != steps.astype(np.int32)).any():
            return self.constant(real_bias(steps, unit), name)
        codes, scale = self.constant(steps.astype(np.int32), name), self.constant(unit, f"{name}/scale")
        return self.op("DequantizeLinear", codes, scale, axis=0 if unit.ndim else None)

    def fenced(self, x: str) -> str:
        """`x`, which the runtime cannot fuse across. It would remove an Identity, but not this."""
        return self.op("Max", x)

    def dequantized(self, tensor: str, x: str) -> str:
        """The real values of `x`, which is held as `tensor` is."""
        return self.op("DequantizeLinear", x, *self.quantizer(tensor)) if self.is_coded(tensor) else x

    def real(self, tensor: str, order: Order | None = None) -> str:
        return self.dequantized(tensor, self.stored(tensor, order))

    def quantized(self, tensor: str, x: str, clip: tuple[float, float] | None = None) -> str:
        """Real values, clipped and then held as `tensor` is."""
        scheme = self.plan.scheme(tensor)
        if scheme is None:
            return x if clip is None else self._clip(x, np.asarray(clip, np.float32), (-np.inf, np.inf))
        if not scheme.uniform or scheme.granularity != "tensor":
            raise QjaxError(
                f"ONNX has no {scheme.name} activations, as {tensor!r} is. Use activations='uint8'."
            )
        if self.is_coded(tensor):
            # A float Clip before QuantizeLinear would keep the runtime from fusing.
            return self.clamped(tensor, self.op("QuantizeLinear", x, *self.quantizer(tensor)), clip)
        limits = self._limits(tensor, clip)
        if tuple(limits) != self.storage(tensor).limits:
            x = self._clip(x, np.asarray(self.qparams[tensor].dequantize(limits)), (-np.inf, np.inf))
        codes = self.op("QuantizeLinear", x, *self.quantizer(tensor))
        return self.op("DequantizeLinear", codes, *self.quantizer(tensor))

    def clamped(self, tensor: str, codes: str, clip: tuple[float, float] | None) -> str:
        storage = self.storage(tensor)
        return self._clip(codes, storage.of(self._limits(tensor, clip)), storage.limits)

    def _limits(self, tensor: str, clip: tuple[float, float] | None) -> np.ndarray:
        params = self.qparams[tensor]
        return np.asarray(encode(params, jnp.float32(clip)) if clip else params.scheme.format.code_range)

    def _clip(self, x: str, bounds: Any, whole: tuple[float, float]) -> str:
        if tuple(bounds) == whole:
            return x
        return self.op("Clip", x, *(bound if np.isfinite(bound) else None for bound in bounds))

    def keep(self, x: str, order: Order | None = None) -> None:
        """Records `x`, which is already in the form to be held, as the node's result."""
        name, is_last = self.node.output, x == next(reversed(self.nodes), None)
        if is_last and x.startswith(f"{self.scope}/") and x not in self.copies.values():
            is_edge = name in self.model.outputs or any(
                name == e.port.name for e in self.inputs + self.outputs
            )
            x = self.rename(x, self.fresh(name + CODES_SUFFIX) if is_edge else name)
        self.held[name] = Held(x, self.order(name) if order is None else order)

    def named(self, x: str) -> str:
        """Gives the operator that made `x` the node's name, which the runtime's profiles then show."""
        if x in self.nodes and x.startswith(f"{self.scope}/"):
            self.nodes[x].name = self.node.name
        return x

    def rounded(self, real: str) -> str:
        """What the node's own operator computes, in the form to be held."""
        return self.quantized(self.node.output, self.named(real), self.node.clip)

    def finish(self, real: str, order: Order | None = None) -> None:
        """Records real values as the node's result."""
        self.keep(self.rounded(real), order)

    def moves_codes(self) -> bool:
        return self.node.output in self.plan.shared and self.is_coded(self.node.output)

    def movable(self, order: Order | None = None) -> str:
        """The first input of an op that only moves values: its codes if it can, else its real values."""
        return (self.stored if self.moves_codes() else self.real)(self.node.inputs[0], order)

    def moved(self, x: str, order: Order | None = None) -> None:
        """Records what such an op made of `movable`."""
        if not self.moves_codes():
            self.finish(x, order)
        elif self.node.clip:
            self.keep(self.clamped(self.node.output, self.named(x), self.node.clip), order)
        else:
            self.keep(self.named(x), order)

    def vector(self, sizes: Sequence[int | Size]) -> Argument:
        """An int64 vector, computed from shapes at run time where it has to be."""
        sizes = self.settled(tuple(sizes))
        if not any(isinstance(size, Size) for size in sizes):
            return int64s(sizes)
        return self.op("Concat", *map(self._entry, sizes), axis=0)

    def _entry(self, size: Any) -> Argument:
        def measure(tensor: str, axis: int) -> str:
            place = self.order(tensor).index(axis)
            return self.op("Shape", self.held[tensor].name, start=place, end=place + 1)

        def combine(function: str, *operands: Any) -> str:
            a, b = map(as_argument, operands)
            if function == "floordiv":  # Div rounds towards zero, but Mod has the sign of b, as ours does
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
            return self.op(function.capitalize(), a, b)

        def as_argument(value: Any) -> Argument:
            return value if isinstance(value, str) else int64s([value])

        return as_argument(self.evaluated(size, measure, combine))

    def reshape(self, x: str, sizes: Sequence[int | Size]) -> str:
        return self.op("Reshape", x, self.vector(self.new_shape(sizes)))

    def sliced(self, x: str, cuts: Sequence[tuple[Any, Any, int, int]]) -> str:
        """Each cut is a start, an end, an axis and a step."""
        return self.op("Slice", x, *map(self.vector, zip(*cuts, strict=True))) if cuts else x


Emitter = Callable[[OnnxExport, Node, Any], None]
