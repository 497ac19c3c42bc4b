"""Depthwise convolution as shifted multiply-adds, which XLA fuses into one vectorized loop.

    y[n, p, c] = sum over taps t of x[n, p * stride + t * dilation, c] * w[t, c]

On CPU, XLA's own grouped convolution is tens of times slower than this.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from qjax.devices import cpu_barrier
from qjax.kernels.dot import accumulator_dtype
from qjax.kernels.windows import MAX_UNROLLED_TAPS, pad_spatial, tap_offsets, window_slices, window_starts

# Inside a loop, XLA cannot merge the recomputation with the original, so no barrier is needed against that.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def depthwise_conv(x: jax.Array, w: jax.Array, strides: Sequence[int], dilation: Sequence[int]) -> jax.Array:
    """Convolve padded `x` [N, *spatial, C] with `w` [*window, 1, C * multiplier], in int8 or in float."""
    if 1 < x.shape[-1] < w.shape[-1]:  # a single channel broadcasts
        x = jnp.repeat(x, w.shape[-1] // x.shape[-1], axis=-1)
    if math.prod(w.shape[:-2]) > MAX_UNROLLED_TAPS:
        return _loop_over_longest_axis(x, w, strides, dilation)
    return _shifted(x, w, strides, dilation)


def _loop_over_longest_axis(
    x: jax.Array, w: jax.Array, strides: Sequence[int], dilation: Sequence[int]
) -> jax.Array:
    """Add up one slab of a large window at a time, so that the program stays small."""
    window = w.shape[:-2]
    axis = window.index(max(window))
    starts = window_starts(x, window, dilation)[axis]

    @_recomputed  # or the backward pass would keep a copy of x for each slab
    def slab(index: jax.Array | int) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(x, index * dilation[axis], starts, axis + 1)
        # A dynamic slice fused into the multiply-adds keeps them from being vectorized.
        weights = cpu_barrier(lax.dynamic_slice_in_dim(w, index, 1, axis))
        return depthwise_conv(rows, weights, strides, dilation)

    zeros = jnp.zeros_like(jax.eval_shape(slab, 0))
    return lax.fori_loop(0, window[axis], lambda index, total: total + slab(index), zeros)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _taps(w: jax.Array) -> list[jax.Array]:
    """The weights [1, ..., 1, O] of each tap, of the same rank as the input."""
    return list(w.reshape(-1, *[1] * (w.ndim - 1), w.shape[-1]))


def _multiply_add(views: Sequence[jax.Array], taps: Sequence[jax.Array]) -> jax.Array:
    dtype = accumulator_dtype(views[0])
    return _total(view.astype(dtype) * tap.astype(dtype) for view, tap in zip(views, taps, strict=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _shifted(x: jax.Array, w: jax.Array, strides: Sequence[int], dilation: Sequence[int]) -> jax.Array:
    # The barrier keeps XLA from computing x anew for every tap.
    views = window_slices(cpu_barrier(x), w.shape[:-2], strides=strides, dilation=dilation)
    return _multiply_add(views, _taps(w))


# Both tangents below equal `_shifted` with one operand replaced. They are written so that their transposes,
# which are the backward pass, are fast; a custom_vjp would say so more directly but forbid forward mode.


def _input_tangent(
    strides: Sequence[int], dilation: Sequence[int], dx: jax.Array, y: jax.Array, x: jax.Array, w: jax.Array
) -> jax.Array:
    """Multiply, then shift. The transpose pads the gradient once and is again shifted multiply-adds."""
    offsets = tap_offsets(w.shape[:-2], dilation)
    reach = offsets[-1]
    total = _total(
        pad_spatial(dx * tap, [(far - near, near) for near, far in zip(offset, reach, strict=True)])
        for offset, tap in zip(offsets, _taps(w), strict=True)
    )
    whole_windows = (slice(far, n, s) for far, n, s in zip(reach, x.shape[1:-1], strides, strict=True))
    return lax.optimization_barrier(total)[:, *whole_windows]


def _weight_tangent(
    strides: Sequence[int], dilation: Sequence[int], dw: jax.Array, y: jax.Array, x: jax.Array, w: jax.Array
) -> jax.Array:
    """Go by sample, with a weight for each pixel. The transpose accumulates in cache and reduces once."""
    taps = [jnp.broadcast_to(tap, (1, *y.shape[1:])) for tap in _taps(dw)]

    @_recomputed  # or the backward pass would keep a copy of x for each tap
    def one_sample(sample: jax.Array) -> jax.Array:
        views = window_slices(sample[None], w.shape[:-2], strides=strides, dilation=dilation)
        return _multiply_add(views, taps)[0]

    return lax.map(one_sample, x)


@functools.partial(_shifted.defjvp, symbolic_zeros=True)
def _shifted_jvp(
    strides: Sequence[int],
    dilation: Sequence[int],
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    x, w = operands
    y = _shifted(x, w, strides, dilation)
    rules = zip((_input_tangent, _weight_tangent), tangents, strict=True)
    return y, _total(
        rule(strides, dilation, tangent, y, x, w)
        for rule, tangent in rules
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    )
