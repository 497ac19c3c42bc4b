"""The state of one import: which graph tensor or known value each tensor of the file has become."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import unique_name
from qjax.graph.op import ForwardingOp, Op
from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Maximum, Minimum
from qjax.targets.litert.file.flatbuffer import CLIPS, Operator, Tensor

# The size to try on a free axis that the file stores as 1, which is too small for most windows.
_EXAMPLE_SIZE = 256

# Arrays that hold sizes are NumPy object arrays. The other ops of shape arithmetic take those as they are.
_ON_SIZES: dict[str, Any] = {
    "concat": lambda op, *parts: np.concatenate(parts, op.axis),
    "gather": lambda op, x, indices: np.take(x, indices, op.axis),
    "maximum": lambda op, a, b: np.frompyfunc(partial(_extreme, max), 2, 1)(a, b),
    "minimum": lambda op, a, b: np.frompyfunc(partial(_extreme, min), 2, 1)(a, b),
    "cast": lambda op, x: x if x.dtype == object or op.dtype == "int32" else x.astype(op.dtype),
    "quotient": lambda op, a, b: a // b if op.floored else np.frompyfunc(_towards_zero, 2, 1)(a, b),
    "remainder": lambda op, a, b: a % b,
    **dict.fromkeys(("reshape", "slice", "add", "subtract", "multiply"), lambda op, *xs: op.apply(*xs)),
}


class Importer:
    """`sources` has the file's record of each graph tensor: its quantization, and a constant's codes.

    `on_codes` says that the graph is for an integer model, in which each use of a constant has its own copy.
    """

    def __init__(self, free_axes: bool, on_codes: bool) -> None:
        self.builder = Builder()
        self.sources: dict[str, Tensor] = {}
        self._free_axes, self.on_codes = free_axes, on_codes
        self._names: dict[Tensor, str] = {}
        self._known: dict[Tensor, Tensor] = {}

    def add_input(self, tensor: Tensor) -> None:
        free = tensor.free if self._free_axes else ()
        shape = [None if axis in free else size for axis, size in enumerate(tensor.shape)]
        example = [
            (_EXAMPLE_SIZE if axis else 2) if axis in free and size <= 1 else size
            for axis, size in enumerate(tensor.shape)
        ]
        name = unique_name(tensor.name, self.builder.specs)
        self._record(tensor, self.builder.input(name, shape, working_dtype(tensor), example))

    def resolved(self, tensor: Tensor) -> Tensor:
        """The tensor, with its value if that has been worked out."""
        return self._known.get(tensor, tensor)

    def example(self, size: int | Size) -> int:
        """A size on the example inputs."""
        return size.evaluate(self.builder.specs) if isinstance(size, Size) else size

    def define(self, tensor: Tensor, value: Any) -> Tensor:
        """Records that a tensor is known without data. `value` may hold sizes."""
        data = np.asarray(value)
        if data.dtype == object and not any(isinstance(item, Size) for item in data.flat):
            data = data.astype(np.int64)
        self._known[tensor] = Tensor.constant(tensor.name, data)
        return self._known[tensor]

    def name(self, tensor: Tensor) -> str:
        """The graph tensor. A constant enters the graph, as real values, when it is first asked for."""
        if tensor.data is None:
            if tensor not in self._names:
                raise QjaxError(f"it reads {tensor.name!r}, which nothing has written.")
            return self._names[tensor]
        if tensor.data.dtype == object:
            raise QjaxError(f"it computes with {tensor.name!r}, which depends on an input's size.")
        if tensor not in self._names or self.on_codes:
            _check_int32(tensor)
            self._record(tensor, self.builder.constant(tensor.name, tensor.real_values()))
        return self._names[tensor]

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape on the example inputs."""
        return tensor.data.shape if tensor.data is not None else self.builder.specs[self.name(tensor)].shape

    def sizes(self, tensor: Tensor) -> list[Any]:
        """The shape, with a `Size` on each free axis."""
        free = tensor.free if self._free_axes and tensor.data is None else ()
        return [
            Size.of(self.name(tensor), axis) if axis in free else size
            for axis, size in enumerate(self.shape(tensor))
        ]

    def emit(
        self,
        op: Op,
        *inputs: Tensor | None,
        output: Tensor | None = None,
        clip: tuple[float, float] | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Adds a node, or works it out if it is shape arithmetic. `output` defaults to a new tensor."""
        given = [tensor for tensor in inputs if tensor is not None]
        if clip and output is not None and is_whole(output):
            # A node's own clip has float bounds.
            x = self.emit(op, *given, name=name)
            bounds = (
                Tensor.constant("bound", min(end, np.iinfo(np.int32).max), output.dtype) for end in clip
            )
            return self.emit(Minimum(), self.emit(Maximum(), x, next(bounds)), next(bounds), output=output)
        result = output or Tensor("")
        integers = all(t.data is not None and t.scale is None and t.data.dtype.kind in "iO" for t in given)
        if integers and op.kind in _ON_SIZES and (output is None or "int" in output.dtype):
            return self.define(result, _ON_SIZES[op.kind](op, *(tensor.data for tensor in given)))
        if output is None and isinstance(op, ForwardingOp) and np.size(given[0].scale) == 1:
            result = result.on_grid_of(given[0])
        names = [self.name(tensor) for tensor in given]
        self._record(result, self.builder.add(op, *names, name=name, output=result.name, clip=clip))
        return result

    def _record(self, tensor: Tensor, name: str) -> None:
        self._names[tensor], self.sources[name] = name, tensor


Converter = Callable[[Importer, Operator], Any]


def _extreme(function: Callable[[int, int], int], a: Any, b: Any) -> Any:
    return Size(function.__name__, (a, b)) if isinstance(a, Size) or isinstance(b, Size) else function(a, b)


def _towards_zero(a: Any, b: Any) -> Any:
    """`a / b` as C rounds it, in the arithmetic that sizes have."""
    a_sign, b_sign = (_extreme(max, _extreme(min, x, 1), -1) for x in (a, b))
    return a * a_sign // (b * b_sign) * a_sign * b_sign


def _check_int32(constant: Tensor) -> None:
    if (
        constant.scale is None
        and constant.data.dtype == np.int64
        and (constant.data != np.int32(constant.data)).any()
    ):
        raise QjaxError(
            f"its constant {constant.name!r} does not fit the 32 bits in which qjax computes with integers. "
            "Convert the model without that part, and run it outside."
        )


def working_dtype(tensor: Tensor) -> str:
    """The type of a tensor's real values."""
    if tensor.dtype in ("string", "resource", "variant") or tensor.dtype.startswith("complex"):
        raise QjaxError(
            f"tensor {tensor.name!r} has the type {tensor.dtype}, which qjax does not compute with."
        )
    return tensor.dtype if tensor.scale is None else "float32"


def is_whole(tensor: Tensor) -> bool:
    """Whether a tensor holds integers that are no codes."""
    return tensor.scale is None and "int" in tensor.dtype


def known(tensor: Tensor) -> Any:
    """The value of an operand such as an axis or a shape, as Python numbers and sizes in nested lists."""
    if tensor.data is None:
        raise QjaxError(
            f"its operand {tensor.name!r} depends on the data, but must be a constant or a shape."
        )
    return tensor.real_values().tolist()


def fused_clip(operator: Operator) -> tuple[float, float] | None:
    activation = operator.options.get("fusedActivationFunction", 0)
    if activation not in CLIPS:
        raise QjaxError("its fused activation is TANH or SIGN_BIT, which LiteRT's own kernels ignore.")
    return CLIPS[activation]
