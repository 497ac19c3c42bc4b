"""The forms of int8 products that suit a GPU's tensor cores. Each is used only after its trial there."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Format, Layout

from qjax.kernels.dot import xla_conv
from qjax.kernels.windows import space_to_depth

# Whatever the bytes, a sum of this many products is within ±2^24, where float32 has every whole number.
FLOAT32_TERMS = 2**24 // 128**2
# Tensor cores take int8 channels in multiples of this.
_CHANNELS = 16
# Each part of a split sum is written to memory. With more parts than this, patches cost less.
_MAX_PARTS = 4


def part_size(shape: Sequence[int], bounded: bool) -> int:
    """How many input channels of a kernel `[*window, C, O]` are convolved at once, or 0 if too few can be.

    `bounded` says that no output's weights have magnitudes that add up to more than 2^17.
    """
    *window, channels, _ = shape
    filled, most = channels + -channels % _CHANNELS, FLOAT32_TERMS // math.prod(window)
    if bounded or channels <= most:
        return filled
    size = 2 ** most.bit_length() // 2
    return size if size >= max(_CHANNELS, channels / _MAX_PARTS) else 0


def conv_through_float32(x: Array, w: Array, strides: Sequence[int], size: int) -> Array:
    """cuDNN's int8 convolution of padded `x`, on `size` channels at a time: its sums come as float32."""
    if x.shape[-1] * math.prod(strides) <= _CHANNELS:  # pixels fill the channels that zeros otherwise would
        (x, w), strides = space_to_depth(x, w, strides), [1] * len(strides)
    inputs, outputs = w.shape[-2:]
    more_inputs, others = (0, -inputs % size), [(0, 0)] * (w.ndim - 2)
    x = jnp.pad(x, [(0, 0), *others, more_inputs])
    w = jnp.pad(w, [*others, more_inputs, (0, -outputs % _CHANNELS)])

    def part(start: int) -> Array:
        # XLA knows this only as "int8 operands, int32 sums, cast to float32", which the barriers keep whole.
        # Asked for float32 sums, it may convolve floats instead, by an algorithm that rounds.
        a, b = lax.optimization_barrier((x[..., start : start + size], w[..., start : start + size, :]))
        sums = xla_conv(a, b, strides, [1] * len(strides))
        return lax.optimization_barrier(sums.astype(jnp.float32)).astype(jnp.int32)

    return functools.reduce(operator.add, map(part, range(0, inputs, size)))[..., :outputs]


def by_columns(w: Array) -> Array:
    """The same matrix `[K, N]`, lying in memory as `[N, K]`: tensor cores read bytes only along K."""
    return jax.device_put(w, Format(Layout(major_to_minor=(1, 0)), w.sharding))
