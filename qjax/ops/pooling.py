"""Pooling over windows of `[batch, *spatial, channels]`, and reductions over whole axes."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.axes import Axes, Order, aligned, places, without
from qjax.graph.op import AccumulatingOp, ForwardingOp, Op, Range
from qjax.graph.size import Shape, largest, smallest
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.kernels import fixed_point
from qjax.kernels.windows import pad_codes, pad_spatial, window_slices
from qjax.limits import check_tensor
from qjax.ops.elementwise import quotient
from qjax.ops.weighted import code_span
from qjax.ops.window import Padding, Pads, explicit_padding, spans, window_counts
from qjax.promotion import lifted

# Shifted slices beat reduce_window, but each adds to the program's size.
_MAX_SLICES = 25
# A mean of 16-bit codes with this many fractional bits still fits an int32.
_FRACTION_BITS = 14


@dataclass(frozen=True)
class Pool:
    """A window's geometry. With `ceil_mode`, a last window that overhangs the padding is kept."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Padding = "VALID"
    dilation: tuple[int, ...] | None = None
    ceil_mode: bool = False

    @property
    def gaps(self) -> tuple[int, ...]:
        return self.dilation or (1,) * len(self.window)

    def pads(self, sizes: Sequence[int], overhang: bool = True) -> Pads:
        """The padding of each spatial axis, with or without what `ceil_mode` adds."""
        reach = spans(self.window, self.gaps)
        pads = explicit_padding(self.padding, sizes, reach, self.strides)
        if not (self.ceil_mode and overhang):
            return pads
        extended = []
        for size, span, stride, (before, after) in zip(sizes, reach, self.strides, pads, strict=True):
            last = -(-(size + before + after - span) // stride)
            last -= last * stride >= size + before  # a window may not start in the padding
            extended.append((before, max(after, last * stride + span - size - before)))
        return tuple(extended)

    def result_axes(self, x: Shape) -> Axes:
        sizes, reach = x[1:-1], spans(self.window, self.gaps)
        counts = window_counts(self.padding, sizes, reach, self.strides)
        if self.ceil_mode and self.padding not in ("SAME", "SAME_LOWER"):
            pads = ((0, 0),) * len(sizes) if isinstance(self.padding, str) else self.padding
            for axis, ((before, after), stride) in enumerate(zip(pads, self.strides, strict=True)):
                last = -((reach[axis] - sizes[axis] - before - after) // stride)
                counts[axis] = largest(counts[axis], smallest(last, (sizes[axis] + before - 1) // stride) + 1)
        batch, *_, channels = aligned(x)
        return [batch, *counts, channels]

    def reduce(self, x: Array, combine: Any, identity: Any) -> Array:
        """Combines each window with `lax.add` or `lax.max`, padding with `identity`."""
        pads = ((0, 0), *self.pads(x.shape[1:-1]), (0, 0))
        identity = np.asarray(identity, x.dtype)
        if math.prod(self.window) <= _MAX_SLICES:
            pad = pad_codes if jnp.issubdtype(x.dtype, jnp.integer) else pad_spatial
            padded = pad(x, pads[1:-1], identity)
            return reduce(
                combine, window_slices(padded, self.window, strides=self.strides, dilation=self.gaps)
            )
        window, strides, gaps = ((1, *sizes, 1) for sizes in (self.window, self.strides, self.gaps))
        return lax.reduce_window(x, identity, combine, window, strides, pads, window_dilation=gaps)


@dataclass(frozen=True)
class MaxPool(Pool, ForwardingOp):
    kind = "max_pool"
    homogeneous = True
    keeps_offsets = True

    def apply(self, x: Array) -> Array:
        return self.reduce(
            x, lax.max, -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
        )


class Averaging(AccumulatingOp):
    """The sum is divided by its count in fixed point and then rescaled, so that any size of input works."""

    def total(self, x: Array) -> Array:
        """The sum over each window, with zeros as padding."""
        raise NotImplementedError

    def count(self, shape: tuple[int, ...]) -> np.ndarray:
        """The divisor of each window."""
        raise NotImplementedError

    def apply(self, x: Array) -> Array:
        return quotient(self.total(x), self.count(x.shape).astype(np.float32))

    def static_range(self, *inputs: Range) -> Range:
        return inputs[0]

    def scales(self, site: Site, operands: Sequence[Operand]) -> list[Array]:
        return [operands[0].params.scale, jnp.float32(2.0**-_FRACTION_BITS)]

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        count = lifted(self.count(inputs[0].values.shape).astype(np.int64), inputs[0].values.ndim)
        total = self.total(_summable(site, inputs[0], int(count.max()))).astype(jnp.int64) << _FRACTION_BITS
        return fixed_point.round_to_odd(total // count, total % count).astype(jnp.int32)


def _summable(site: Site, codes: Codes, count: int) -> Array:
    return codes.steps.astype(jnp.int32 if count * code_span(site.scheme(0)) < 2**31 else jnp.int64)


@dataclass(frozen=True)
class AveragePool(Pool, Averaging):
    """`count_padding` says whether padded zeros count towards the divisor."""

    kind = "average_pool"
    homogeneous = True
    takes_clip = True

    count_padding: bool = False

    def total(self, x: Array) -> Array:
        return self.reduce(x, lax.add, 0)

    def count(self, shape: tuple[int, ...]) -> np.ndarray:
        sizes, counts = shape[1:-1], np.ones((), np.int64)
        if set(self.pads(sizes)) == {(0, 0)}:
            return np.asarray(math.prod(self.window))
        for axis, (before, after) in enumerate(self.pads(sizes)):
            starts = (before + sizes[axis] + after) // self.strides[axis]
            check_tensor("Its table of windows", (starts, self.window[axis]))
            taps = np.arange(self.window[axis]) * self.gaps[axis]
            positions = np.arange(-before, sizes[axis] + after - taps[-1], self.strides[axis])[:, None] + taps
            first, extra = self.pads(sizes, overhang=False)[axis] if self.count_padding else (0, 0)
            counts = counts[..., None] * ((positions >= -first) & (positions < sizes[axis] + extra)).sum(
                axis=1
            )
        counts = np.maximum(counts, 1)
        return np.asarray(counts.max()) if counts.min() == counts.max() else counts[..., None]


@dataclass(frozen=True)
class Reduction:
    axes: tuple[int, ...]
    keepdims: bool = False

    def terms(self, shape: tuple[Any, ...]) -> Any:
        return math.prod(shape[axis] for axis in self.axes)

    def result_axes(self, x: Shape) -> Axes:
        reduced = {axis % len(x) for axis in self.axes}
        kept = enumerate(aligned(x))
        return [1 if axis in reduced else own for axis, own in kept if self.keepdims or axis not in reduced]

    def reordered(self: Any, order: Order, result_rank: int) -> tuple[Op, Order]:
        axes = [axis % len(order) for axis in self.axes]
        moved = dataclasses.replace(self, axes=tuple(sorted(places(axes, order))))
        return moved, order if self.keepdims else without(order, axes)


@dataclass(frozen=True)
class Mean(Reduction, Averaging):
    kind = "mean"
    homogeneous = True
    keeps_offsets = True

    def total(self, x: Array) -> Array:
        return x.sum(self.axes, x.dtype, keepdims=self.keepdims)

    def count(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(self.terms(shape))


@dataclass(frozen=True)
class Sum(Reduction, AccumulatingOp):
    kind = "sum"
    homogeneous = True

    def apply(self, x: Array) -> Array:
        return x.sum(self.axes, x.dtype, keepdims=self.keepdims)

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self.apply(_summable(site, inputs[0], self.terms(inputs[0].values.shape)))


@dataclass(frozen=True)
class ReduceMax(Reduction, ForwardingOp):
    kind = "reduce_max"
    homogeneous = True

    def apply(self, x: Array) -> Array:
        return x.max(self.axes, keepdims=self.keepdims)


@dataclass(frozen=True)
class ReduceMin(Reduction, ForwardingOp):
    kind = "reduce_min"
    homogeneous = True

    def apply(self, x: Array) -> Array:
        return x.min(self.axes, keepdims=self.keepdims)
