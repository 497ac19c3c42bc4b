"""Ops that rearrange values. Their output keeps the input's scale and zero point."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from qjax.graph.axes import Along, Axes, Order, aligned, broadcast_size, picked, with_axis
from qjax.graph.graph import BATCH
from qjax.graph.op import ForwardingOp, Op, Range
from qjax.graph.size import Dim, Shape, Size, at_least, largest, smallest
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.limits import check_pad_copies
from qjax.ops.requantize import prepare_each, rescale_one, union
from qjax.schemes import QuantParams
from qjax.schemes.params import encode

_WHOLE = (None, None, None)


@dataclass(frozen=True)
class Identity(ForwardingOp):
    """Gives a tensor a second name."""

    kind = "identity"
    homogeneous = True
    keeps_offsets = True
    pointwise = True

    def apply(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Reshape(ForwardingOp):
    """Row-major reshape. One entry may be -1, and takes the place of a lone free size."""

    kind = "reshape"
    keeps_offsets = True

    shape: tuple[int | Size, ...]

    def __post_init__(self) -> None:
        if sum(isinstance(size, Size) or size == -1 for size in self.shape) == 1:
            object.__setattr__(self, "shape", tuple(-1 if isinstance(s, Size) else s for s in self.shape))

    def apply(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def result_axes(self, x: Shape) -> Axes:
        if -1 not in self.shape:
            return list(self.shape)
        # Equal factors cancel first, since a quotient of products need not simplify.
        given, taken = list(x), [size for size in self.shape if size != -1]
        for size in list(taken):
            if size in given:
                given.remove(size), taken.remove(size)  # type: ignore[func-returns-value]
        return [math.prod(given) // math.prod(taken) if size == -1 else size for size in self.shape]

    def commutes_with_scaling(self, *shapes: Any) -> bool:
        """After flattening, a channel lies at every index that is its own modulo their number."""
        sizes: Any = self.result_axes(*shapes)
        return bool(sizes) and sizes[-1] % shapes[0][-1] == 0

    def batched(
        self, shapes: Sequence[Shape], result: Shape, axes: Mapping[int, int]
    ) -> tuple[Op, int] | None:
        """In row-major order, the batch stays the outermost part of an axis with as many values before it."""
        before = math.prod(shapes[0][: axes[0]])
        for place in (place for place in range(len(result)) if math.prod(result[:place]) == before):
            sizes = [
                new if isinstance(new, int) else old for old, new in zip(self.shape, result, strict=True)
            ]
            if -1 not in (others := (*sizes[:place], *sizes[place + 1 :])):
                return Reshape((*others[:place], -1, *others[place:])), place
            return Reshape((*sizes[:place], sizes[place] * Size.named(BATCH), *sizes[place + 1 :])), place
        return None


@dataclass(frozen=True)
class Transpose(ForwardingOp):
    """Output axis i is input axis `permutation[i]`."""

    kind = "transpose"
    homogeneous = True
    keeps_offsets = True

    permutation: tuple[int, ...]

    def apply(self, x: Array) -> Array:
        return x.transpose(self.permutation)

    def result_axes(self, x: Shape) -> Axes:
        return list(picked(aligned(x), self.permutation))


@dataclass(frozen=True)
class Broadcast(ForwardingOp):
    """Broadcasts against `shape`, as NumPy would."""

    kind = "broadcast"

    shape: tuple[int | Size, ...]

    def apply(self, x: Array) -> Array:
        shape: Any = self.shape
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape))

    def _sizes(self, rank: int) -> Shape:
        return (*(1,) * (rank - len(self.shape)), *self.shape)

    def result_axes(self, x: Shape) -> Axes:
        rank = max(len(x), len(self.shape))
        kept = zip(
            [1] * (rank - len(x)) + aligned(x), (*(1,) * rank, *x)[-rank:], self._sizes(rank), strict=False
        )
        return [axis if wanted == 1 else broadcast_size(size, wanted) for axis, size, wanted in kept]

    def batched(
        self, shapes: Sequence[Shape], result: Shape, axes: Mapping[int, int]
    ) -> tuple[Op, int] | None:
        place, sizes = axes[0] + len(result) - len(shapes[0]), self._sizes(len(result))
        op = Broadcast((*sizes[:place], 1, *sizes[place + 1 :]))
        return (op, place) if result[place] == shapes[0][axes[0]] else None

    def reordered(self, order: Order, result_rank: int) -> tuple[Op, Order] | None:
        return (
            (Broadcast(picked(self._sizes(result_rank), order)), order) if result_rank == len(order) else None
        )


@dataclass(frozen=True)
class Slice(ForwardingOp):
    """`x[start:stop:step, ...]` with Python's rules, one triple for each leading axis."""

    kind = "slice"

    bounds: tuple[tuple[int | Size | None, int | Size | None, int | None], ...]

    def apply(self, x: Array) -> Array:
        return x[tuple(slice(*triple) for triple in self.bounds)]

    def _all_bounds(self, rank: int) -> list[Any]:
        return [*self.bounds, *(_WHOLE,) * (rank - len(self.bounds))]

    def result_axes(self, x: Shape) -> Axes:
        rows = zip(aligned(x), x, self._all_bounds(len(x)), strict=True)
        return [axis if bounds == _WHOLE else _slice_length(size, *bounds) for axis, size, bounds in rows]

    def batched(
        self, shapes: Sequence[Shape], result: Shape, axes: Mapping[int, int]
    ) -> tuple[Op, int] | None:
        axis, bounds = axes[0], self._all_bounds(len(result))
        if result[axis] != shapes[0][axis] or bounds[axis][2] not in (None, 1):
            return None
        bounds[axis] = _WHOLE
        return Slice(tuple(bounds[: len(self.bounds)])), axis

    def reordered(self, order: Order, result_rank: int) -> tuple[Op, Order]:
        return Slice(picked(self._all_bounds(len(order)), order)), order


def _slice_length(size: Dim, start: Dim | None, stop: Dim | None, step: int | None) -> Dim | None:
    """`len(range(size)[start:stop:step])`, or None if a bound may have either sign."""
    step = step or 1
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)
    ends = [lowest, highest][:: 1 if step > 0 else -1]
    for index, bound in enumerate((start, stop)):
        if bound is not None and at_least(bound, 0):
            ends[index] = smallest(bound, highest)
        elif bound is not None and at_least(-1, bound):
            ends[index] = largest(bound + size, lowest)
        elif bound is not None:
            return None
    return largest(-((ends[0] - ends[1]) // step), 0)


@dataclass(frozen=True)
class Gather(ForwardingOp):
    """`take(x, indices, axis)`. Negative indices count from the end, and those out of range are clamped."""

    kind = "gather"
    homogeneous = True

    axis: int = 0

    def apply(self, x: Array, indices: Array) -> Array:
        indices = indices.astype(jnp.int32)
        return jnp.take(
            x, jnp.where(indices < 0, indices + x.shape[self.axis], indices), self.axis, mode="clip"
        )

    def result_axes(self, x: Shape, indices: Shape) -> Axes:
        return with_axis(aligned(x), self.axis, *(Along(((1, axis),)) for axis in range(len(indices))))

    def reordered(self, order: Order, result_rank: int) -> tuple[Op, Order]:
        taken, added = self.axis % len(order), result_rank - len(order)
        grown = (range(axis + added * (axis > taken), axis + added * (axis >= taken) + 1) for axis in order)
        return self.along(order), tuple(axis for axes in grown for axis in axes)


@dataclass(frozen=True)
class Embedding(Gather):
    """The rows of a stored `table [tokens, width]` for some ids, quantized as `Recipe.constants` says."""

    kind = "embedding"


@dataclass(frozen=True)
class Pad(ForwardingOp):
    """`numpy.pad` with mode "constant", "reflect", "symmetric", "edge" or "wrap".

    Every grid holds zero. Any other fill value may lie outside the input's range, so that it is rescaled.
    """

    kind = "pad"
    homogeneous = True

    widths: tuple[tuple[int | Size, int | Size], ...]
    mode: str = "constant"
    value: float = 0.0

    def apply(self, x: Array) -> Array:
        return self._pad(x, self.value)

    def _pad(self, x: Array, fill: Array | float) -> Array:
        widths: Any = self.widths
        if self.mode not in ("constant", "edge"):
            check_pad_copies(x.shape, widths)
        if self.mode != "constant":
            return jnp.pad(x, widths, self.mode)
        return jnp.pad(x, widths, constant_values=jnp.asarray(fill).astype(x.dtype))

    def result_axes(self, x: Shape) -> Axes:
        rows = zip(aligned(x), x, self.widths, strict=True)
        return [axis if widths == (0, 0) else size + sum(widths) for axis, size, widths in rows]

    def reordered(self, order: Order, result_rank: int) -> tuple[Op, Order]:
        return dataclasses.replace(self, widths=picked(self.widths, order)), order

    def commutes_with_scaling(self, *shapes: Any) -> bool:
        return self.keeps_params(self) and super().commutes_with_scaling(*shapes)

    def keeps_params(self, op: Any) -> bool:
        return self.mode != "constant" or self.value == 0

    def static_range(self, *inputs: Range) -> Range:
        return union([inputs[0], (self.value, self.value)]) if self.mode == "constant" else inputs[0]

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        if self.keeps_params(self):
            return {}
        return prepare_each(site, operands, output) | {"fill": encode(output, jnp.float32([self.value]))}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        if self.keeps_params(self):
            return self._pad(inputs[0].values, constants["zero_point"])
        return self._pad(rescale_one(site, constants, 0, inputs[0].steps), constants["fill"][0])
