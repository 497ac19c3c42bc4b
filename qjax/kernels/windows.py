"""Sliding windows over channels-last arrays [N, *spatial, C]."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

Padding = Sequence[tuple[int, int]]

# Compilation time grows with the number of slices, so larger windows are taken an axis at a time.
MAX_UNROLLED_TAPS = 49


def pad_spatial(x: jax.Array, padding: Padding, value: jax.Array | int = 0) -> jax.Array:
    """Put (before, after) copies of `value` around each spatial axis. A negative count crops."""
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)])


def pad_codes(x: jax.Array, padding: Padding, value: jax.Array | int) -> jax.Array:
    """`pad_spatial`, in the form that is fastest for integers on each platform."""
    return lax.platform_dependent(
        cpu=lambda: pad_by_rows(x, padding, value), default=lambda: pad_spatial(x, padding, value)
    )


def pad_by_rows(x: jax.Array, padding: Padding, value: jax.Array | int) -> jax.Array:
    """`pad_spatial` for the CPU, by copying whole rows. XLA's pad tests each element, and slows its loop."""
    x = lax.optimization_barrier(x)
    # JAX 0.10 fuses through the barriers, and then the reshapes stop the loops from being vectorized.
    if jax.__version_info__ < (0, 12) or any(min(pair) < 0 for pair in padding):
        return pad_spatial(x, padding, value)
    for axis, pair in reversed(list(enumerate(padding, 1))):
        if any(pair):
            outer, (size, *inner) = x.shape[:axis], x.shape[axis:]
            run = math.prod(inner)
            before, after = (jnp.full((*outer, count * run), value, x.dtype) for count in pair)
            parts = [part for part in (before, x.reshape(*outer, size * run), after) if part.shape[-1]]
            rows = lax.optimization_barrier(jnp.concatenate(lax.optimization_barrier(parts), -1))
            x = lax.optimization_barrier(rows.reshape(*outer, size + sum(pair), *inner))
    return x


def tap_offsets(window: Sequence[int], dilation: Sequence[int]) -> list[tuple[int, ...]]:
    """How far each position of the window (a tap) lies from the first, in row-major order."""
    return list(itertools.product(*(range(0, k * d, d) for k, d in zip(window, dilation, strict=True))))


def window_starts(x: jax.Array, window: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """In how many places along each spatial axis the window fits, at stride 1."""
    return [n - (k - 1) * d for n, k, d in zip(x.shape[1:-1], window, dilation, strict=True)]


def window_slices(
    x: jax.Array, window: Sequence[int], *, strides: Sequence[int], dilation: Sequence[int]
) -> list[jax.Array]:
    """The shifted, strided views [N, *out, C] of `x`, one for each tap in row-major order. No padding."""
    starts = window_starts(x, window, dilation)
    views = []
    for offset in tap_offsets(window, dilation):
        stop = [first + count for first, count in zip(offset, starts, strict=True)]
        views.append(lax.slice(x, (0, *offset, 0), (x.shape[0], *stop, x.shape[-1]), (1, *strides, 1)))
    return views


def patches(
    x: jax.Array, window: Sequence[int], *, strides: Sequence[int], dilation: Sequence[int]
) -> jax.Array:
    """Every window as a row [N, *out, prod(window) * C], ordered as `w.reshape(-1, O)` is. No padding."""
    if math.prod(window) <= MAX_UNROLLED_TAPS:
        return jnp.concatenate(window_slices(x, window, strides=strides, dilation=dilation), axis=-1)
    # One axis at a time takes sum(window) slices rather than prod(window).
    for axis in reversed(range(len(window))):
        length, step = ([n if i == axis else 1 for i, n in enumerate(sizes)] for sizes in (window, strides))
        x = jnp.concatenate(window_slices(x, length, strides=step, dilation=dilation), axis=-1)
    return x


def space_to_depth(x: jax.Array, w: jax.Array, strides: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """Operands whose convolution at stride 1 is that of `x` and `w` [*window, C, O] at `strides`.

    Each block of `strides` pixels becomes one pixel, and the window is filled up with zeros to whole blocks.
    """
    window = [-(-size // stride) for size, stride in zip(w.shape, strides, strict=False)]
    starts = window_starts(x, w.shape[:-2], [1] * len(strides))
    pixels = [
        (count - 1) // stride + taps for count, stride, taps in zip(starts, strides, window, strict=True)
    ]

    def in_blocks(array: jax.Array, counts: Sequence[int]) -> jax.Array:
        axes = list(zip(counts, strides, array.shape[1:-1], strict=True))
        array = pad_spatial(array, [(0, count * stride - size) for count, stride, size in axes])
        array = array.reshape(array.shape[0], *(n for axis in axes for n in axis[:2]), array.shape[-1])
        last = array.ndim - 1
        array = array.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
        return array.reshape(array.shape[0], *counts, math.prod(array.shape[len(counts) + 1 :]))

    return in_blocks(x, pixels), jnp.moveaxis(in_blocks(jnp.moveaxis(w, -1, 0), window), 0, -1)
