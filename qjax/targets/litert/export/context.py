"""The state of one export: the operators so far, and the file's tensors for each of the graph's.

Codes travel in int8, uint8 or int16, whichever a kernel takes. Between those, a QUANTIZE at an unchanged
scale only moves the zero point, which is exact.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.size import Size
from qjax.readings.integer import IntegerModel
from qjax.targets.exporting import Export
from qjax.targets.litert import LITERT
from qjax.targets.litert.constraints import has_zero_point, is_16_bit
from qjax.targets.litert.file.flatbuffer import CLIPS, INT32, Operator, Tensor, type_limits
from qjax.targets.litert.file.guards import saturating

# The operator of each function of two or three tensors, in a `Size` or in an elementwise program.
OPERATOR_OF_FUNCTION = {
    **{name: name.upper() for name in ("add", "sub", "mul", "div", "pow")},
    **{"floordiv": "FLOOR_DIV", "mod": "FLOOR_MOD", "max": "MAXIMUM", "min": "MINIMUM", "where": "SELECT_V2"},
}


class LitertExport(Export):
    """`specs` has each tensor's shape as the file stores it, with a batch of one if the graph takes that."""

    target = LITERT
    lacks: ClassVar[frozenset[str]] = frozenset()  # operators to do without, and "uint8" for its kernels
    without_float_operator = "Quantize this node with target='litert', which makes it a table."

    def __init__(self, model: IntegerModel, edges: str | None) -> None:
        super().__init__(model, edges)
        self.taken |= model.graph.tensors
        self.operators: list[Operator] = []
        self._written: dict[str, dict[str, Tensor]] = {}
        self._of_loops: dict[Any, Tensor] = {}

    def signed_type(self, name: str) -> str:
        """The type that a tensor travels in unless a kernel wants another."""
        scheme = self.plan.scheme(name)
        return self.specs[name].dtype.name if scheme is None else f"int{8 * scheme.dtype.itemsize}"

    def offset(self, name: str, dtype: str) -> int:
        """What is added to a tensor's codes when they travel in a type."""
        params = self.qparams[name]
        if dtype == "int16":
            return -int(params.zero_point.flat[0])
        return int(np.iinfo(dtype).min) - int(np.iinfo(params.scheme.dtype).min)

    def describe(self, name: str, dtype: str) -> Tensor:
        """A new record of a graph tensor: its codes in an integer type, or its real values in "float32"."""
        shape = self.specs[name].shape
        free = tuple(axis for axis, size in enumerate(self.shapes[name]) if isinstance(size, Size))
        if name not in self.qparams or dtype == "float32":
            return Tensor(name, shape, self.specs[name].dtype.name, free=free)
        scale, zero_point = self.qparams[name].scale.ravel(), self.qparams[name].zero_point.ravel()
        zero_point = zero_point.astype(np.int64) + self.offset(name, dtype)
        return Tensor(name, shape, dtype, None, scale, zero_point, len(shape) - 1, free)

    def stored(self, name: str, dtype: str) -> Tensor:
        """A constant, with its codes if it has any."""
        tensor, data = self.describe(name, dtype), np.asarray(self.model.weights[name])
        if tensor.scale is not None:
            data = (data.astype(np.int32) + self.offset(name, dtype)).astype(dtype)
        return tensor.replace(data=data)

    def record(self, name: str, tensor: Tensor) -> None:
        self._written.setdefault(name, {})[tensor.dtype] = tensor

    def read(self, name: str, dtype: str) -> Tensor:
        """A graph tensor in a type, converted if need be. One that is not quantized keeps its own."""
        wanted = self.describe(name, dtype)
        if name not in self._written:
            self.record(name, self.stored(name, self.signed_type(name)))
        forms = self._written[name]
        if wanted.dtype not in forms:
            source = next(iter(forms.values()))
            if source.data is not None and wanted.scale is not None:
                data = (source.data + (wanted.zero_point - source.zero_point)[0]).astype(dtype)
                forms[dtype] = wanted.replace(name=self.fresh(name), data=np.asarray(data))
            else:
                forms[dtype] = self.convert(source, wanted)
        return forms[wanted.dtype]

    def add(self, code: str, inputs: Sequence[Tensor | None], like: Tensor, **options: Any) -> Tensor:
        """Appends an operator whose output has the shape, type and quantization of `like`."""
        output = like.replace(name=self.fresh(f"{self.scope}:{code.lower()}"), data=None)
        self.operators.append(Operator(code, [*map(self._stored_once, inputs)], [output], options))
        return output

    def _stored_once(self, x: Tensor | None) -> Tensor | None:
        """All the steps of a loop read the constants that the first one made."""
        if x is None or x.data is None or self.scope not in self.originals:
            return x
        arrays = (np.asarray(a).tobytes() for a in (x.data, x.scale, x.zero_point) if a is not None)
        return self._of_loops.setdefault((self.original(self.scope), x.dtype, x.shape, x.axis, *arrays), x)

    def constant(self, value: Any, dtype: str = "int32") -> Tensor:
        return Tensor.constant(self.fresh(f"{self.scope}:constant"), value, dtype)

    def codes_like(self, like: Tensor, value: Any) -> Tensor:
        """A constant with the type and quantization of `like`."""
        return self.constant(value, like.dtype).replace(scale=like.scale, zero_point=like.zero_point)

    def convert(self, x: Tensor, like: Tensor) -> Tensor:
        """`x` with the type and quantization of `like`."""
        if x.has_grid_of(like):
            return x
        result = self.add("DEQUANTIZE" if like.scale is None else "QUANTIZE", [x], x.on_grid_of(like))
        if x.scale is None:
            self.guard(saturating)
        return result

    def guard(self, guard: Callable[[Operator], list[Operator]]) -> None:
        """Puts the last operator inside a guard."""
        self.operators += guard(self.operators.pop())

    def quantized(self, name: str, x: Tensor) -> Tensor:
        """Real values, or codes that are too wide, on the grid of a graph tensor."""
        scheme, dtype = self.plan.scheme(name), self.signed_type(name)
        if scheme is None:
            return x
        codes, offset = self.convert(x, self.describe(name, dtype)), self.offset(name, dtype)
        return self.clamp(codes, (scheme.qmin + offset, scheme.qmax + offset), type_limits(codes))

    def clamp(self, x: Tensor, limits: Sequence[Any], within: Sequence[Any]) -> Tensor:
        """`x`, which is known to lie `within` two bounds, cut to `limits`."""
        if limits[0] > within[0]:
            x = self.add("MAXIMUM", [x, self.codes_like(x, limits[0])], x)
        if limits[1] < within[1]:
            x = self.add("MINIMUM", [x, self.codes_like(x, limits[1])], x)
        return x

    def vector(self, sizes: Sequence[Any]) -> Tensor:
        """An int32 vector, computed when the model runs if it depends on a free axis."""
        sizes = self.settled(tuple(sizes))
        if not any(isinstance(size, Size) for size in sizes):
            return self.constant(sizes)
        return self.add("CONCATENATION", [self._entry(size) for size in sizes], _vector(len(sizes)))

    def scalar(self, size: Any) -> Tensor:
        size = self.settled(size)
        if not isinstance(size, Size):
            return self.constant(size)
        return self.add("SQUEEZE", [self._entry(size)], Tensor("", (), "int32"), squeezeDims=[0])

    def _entry(self, size: Any) -> Tensor:
        def measure(name: str, axis: int) -> Tensor:
            shape = self.shape_of(next(iter(self._written[name].values())))
            return self.add("GATHER", [shape, self.constant([axis])], _vector(1))

        def combine(function: str, *operands: Any) -> Tensor:
            return self.add(OPERATOR_OF_FUNCTION[function], [*map(as_tensor, operands)], _vector(1))

        def as_tensor(value: Any) -> Tensor:
            return value if isinstance(value, Tensor) else self.constant([value])

        return as_tensor(self.evaluated(size, measure, combine))

    def shape_of(self, x: Tensor) -> Tensor:
        return self.add("SHAPE", [x], _vector(len(x.shape)), outType=INT32)

    def reshape(self, x: Tensor, sizes: Sequence[Any], like: Tensor) -> Tensor:
        """`x` with these sizes, which give it the shape of `like`."""
        return self.add("RESHAPE", [x, self.vector(self.new_shape(sizes))], like.on_grid_of(x))


def _vector(length: int) -> Tensor:
    return Tensor("", (length,), "int32")


class Call:
    """A node, as its emitter sees it.

    Attributes:
        name: what the user's overrides call the node.
        dtype: the type that the node's kernel computes in.
        output: the shape and quantization that its result must have, in that type.
        within: the codes (or real values) that the result is known to stay between.
    """

    def __init__(self, file: LitertExport, node: Node) -> None:
        self.file, self.node, self.site = file, node, file.plan.site(node)
        self.op, self.name = file.settled(node.op), file.original(node.name)
        self.input_sizes = file.sizes(node.inputs[0]) if node.inputs else []  # of the first input
        self.sized_op: Any = node.sized_op(file.specs)  # at the shapes that the file stores
        self.dtype = self._kernel_type()
        self.output = file.describe(node.output, self.dtype)
        self.within = type_limits(self.output)

    def _kernel_type(self) -> str:
        site, kind = self.site, self.op.kind
        gives_floats = site.output is None and self.file.specs[self.node.output].dtype == np.float32
        if not self.file.is_integer(self.node) or gives_floats:
            return "float32"
        if is_16_bit(site):
            return "int16"
        if "uint8" in self.file.lacks:
            return "int8"
        # Only the old uint8 kernels take weights with a zero point, and pooling rounds by the codes' sign.
        if kind in ("conv", "dense") and has_zero_point(site.scheme(1)):
            return "uint8"
        return "uint8" if kind == "average_pool" and not site.scheme(0).signed else "int8"

    def input(self, index: int = 0) -> Tensor:
        return self.file.read(self.node.inputs[index], self.dtype)

    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.node.inputs))]

    def constant(self, name: str) -> np.ndarray:
        """A table or a code that was derived for this node."""
        return np.asarray(self.file.model.constants[self.node.name][name]).astype(np.int32)

    def carried(self, codes: Any) -> Any:
        """Codes of the node's output, as they are in the kernel's type."""
        return codes + self.file.offset(self.node.output, self.dtype)

    @property
    def limits(self) -> tuple[Any, Any]:
        """What the result must be clamped to: the fused clip, and the ends of the output's grid."""
        scheme = self.site.output
        if scheme is None or self.dtype == "float32":
            return self.node.clip or (-math.inf, math.inf)
        lowest, highest = self.constant("limits") if self.node.clip else (scheme.qmin, scheme.qmax)
        return self.carried(lowest), self.carried(highest)

    def fuse_clip(self) -> dict[str, int]:
        """The option that has an operator apply the node's clip, if the format has a name for that."""
        number = next((number for number, clip in CLIPS.items() if clip == self.node.clip), 0)
        if number and self.dtype == "float32":
            self.within = self.limits
        elif number and self.site.output:
            # Where the grid ends before the clip does, the operator does not know of it.
            ends = self.carried(self.site.output.qmin), self.carried(self.site.output.qmax)
            lowest, highest = (
                wide if limit == end else limit
                for limit, end, wide in zip(self.limits, ends, self.within, strict=True)
            )
            self.within = lowest, highest
        return {"fusedActivationFunction": number}

    def emit(self, code: str, *inputs: Tensor, **options: Any) -> Tensor:
        """The operator that makes the node's output. By default it reads the node's inputs."""
        return self.file.add(code, inputs or self.inputs(), self.output, **options)

    def move(self, code: str, x: Tensor, *arguments: Tensor, **options: Any) -> Tensor:
        """The same for an operator that only moves or selects the codes of `x`."""
        return self.kept(self.file.add(code, [x, *arguments], self.output.on_grid_of(x), **options))

    def aligned(self, *inputs: Tensor) -> list[Tensor]:
        """On the output's grid, for a kernel that only compares or copies codes."""
        return [self.file.convert(x, self.output) for x in inputs]

    def kept(self, result: Tensor) -> Tensor:
        """Finishes a node whose kernel leaves the codes on the grid of its input."""
        scheme = self.site.output
        if result.scale is not None and result.has_grid_of(self.output) and scheme == self.site.scheme(0):
            self.within = self.carried(scheme.qmin), self.carried(scheme.qmax)
        return self.file.convert(result, self.output)


Emitter = Callable[[Call], Tensor]
