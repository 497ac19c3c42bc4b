"""Convolutions of `x` [N, *spatial, C] with `w` [*window, C // groups, O], in a form chosen by shape.

On CPU:

- depthwise layers are shifted multiply-adds;
- 1×1 and grouped layers, and int8 layers with very short sums, are matrix products of patches;
- int8 layers with few channels have neighbouring pixels folded into the channels;
- the rest use XLA's convolution.

Other platforms get none of this tuning, and floats there always use XLA's convolution. On a GPU it cannot
convolve int8 into int32. Integers go through float32 where that is exact and passes a trial on the device,
and are otherwise plain shifted multiply-adds or patches. Every form of the integer convolution gives the same
bits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from qjax.devices import passes_trial
from qjax.errors import QjaxError
from qjax.kernels.depthwise import depthwise_conv
from qjax.kernels.dot import matmul, xla_conv
from qjax.kernels.tensor_cores import conv_through_float32, part_size
from qjax.kernels.windows import (
    MAX_UNROLLED_TAPS,
    Padding,
    pad_by_rows,
    pad_spatial,
    patches,
    space_to_depth,
    window_slices,
    window_starts,
)
from qjax.sharding import device_count

__all__ = ["conv_float", "conv_int8", "patches", "window_slices"]

Sizes = Sequence[int]
# A form maps (padded x, w, strides, dilation) to the convolution. The channel counts imply the groups.
Form = Callable[[jax.Array, jax.Array, Sizes, Sizes], jax.Array]

# XLA leaves its tuned CPU library for a loop up to ten times slower unless C or O exceeds this.
_NARROW_CHANNELS = 16
# With fewer input channels than this, the library's vector lanes are mostly idle.
_MIN_INPUT_CHANNELS = 12
# Patches of up to this many values cost less to copy than folding wastes on zeros.
_SHORT_PATCH = 32


def conv_int8(
    x: jax.Array,
    w: jax.Array,
    *,
    strides: Sizes,
    dilation: Sizes,
    groups: int,
    padding: Padding,
    pad_value: jax.Array | int,
    bounded: bool = False,
) -> jax.Array:
    """Convolve int8 `x` with int8 `w` exactly, giving int32 [N, *out, O].

    `padding` holds (before, after) for each spatial axis, and is filled with the int8 scalar `pad_value`.
    `bounded` promises that no input could take a sum beyond ±2^24.
    """
    _check_channels(x, w, groups)
    fill = jnp.asarray(pad_value, x.dtype)
    size = _tried_part_size(x, w, tuple(strides), dilation, padding, bounded)
    return _conv_int8(x, w, fill, tuple(strides), tuple(dilation), tuple(map(tuple, padding)), size)


def conv_float(
    x: jax.Array, w: jax.Array, *, strides: Sizes, dilation: Sizes, groups: int, padding: Padding
) -> jax.Array:
    """Convolve float32 `x` with `w`, padding with zeros. Differentiable in both modes."""
    _check_channels(x, w, groups)
    return _conv_float(x, w, tuple(strides), tuple(dilation), tuple(map(tuple, padding)))


def _check_channels(x: jax.Array, w: jax.Array, groups: int) -> None:
    if x.shape[-1] != groups * w.shape[-2] or w.shape[-1] % groups:
        raise QjaxError(
            f"A kernel of shape {w.shape} does not fit {x.shape[-1]} input channels in {groups} group(s). "
            "Give it the shape [*window, inputs / groups, outputs], with outputs a multiple of groups."
        )


def _tried_part_size(
    x: jax.Array, w: jax.Array, strides: Sizes, dilation: Sizes, padding: Padding, bounded: bool
) -> int:
    """The `size` with which `conv_through_float32` is right for this layer on the accelerators, or 0."""
    is_static = all(isinstance(size, int) for size in (*x.shape, *w.shape))
    is_dense = x.shape[-1] == w.shape[-2] and _form_without_convolution(x, w) is not depthwise_conv
    is_matmul = math.prod((*w.shape[:-2], *strides)) == 1
    if not is_static or not is_dense or is_matmul or x.ndim > 4 or max(dilation) > 1:
        return 0
    spatial = [size + sum(pair) for size, pair in zip(x.shape[1:-1], padding, strict=True)]
    if not x.size or any(size < taps for size, taps in zip(spatial, w.shape, strict=False)):
        return 0
    share, size = (-(-len(x) // device_count()), *spatial, x.shape[-1]), part_size(w.shape, bounded)
    return size if size and passes_trial("convolution", share, w.shape, strides, size) else 0


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _conv_int8(
    x: jax.Array, w: jax.Array, fill: jax.Array, strides: Sizes, dilation: Sizes, padding: Padding, size: int
) -> jax.Array:
    form = _form_without_convolution(x, w)
    on_cpu, elsewhere = form or _dense_int8_form_on_cpu(x, w), form or _patch_conv
    if size:
        elsewhere = functools.partial(_tried_conv, size)
    return lax.platform_dependent(
        cpu=lambda: on_cpu(pad_by_rows(x, padding, fill), w, strides, dilation),
        default=lambda: elsewhere(pad_spatial(x, padding, fill), w, strides, dilation),
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _conv_float(x: jax.Array, w: jax.Array, strides: Sizes, dilation: Sizes, padding: Padding) -> jax.Array:
    plain = functools.partial(xla_conv, x, w, strides, dilation, padding)
    form = _form_without_convolution(x, w)
    if form is None and x.shape[-1] < _MIN_INPUT_CHANNELS and max(strides) > 1 and max(dilation) == 1:
        return lax.platform_dependent(cpu=lambda: _stem_conv(x, w, strides, dilation, padding), default=plain)
    if form is None or x.shape[-1] == 1:  # with one input channel, XLA has the faster backward pass
        return plain()
    return lax.platform_dependent(
        cpu=lambda: form(pad_spatial(x, padding), w, strides, dilation), default=plain
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _stem_conv(x: jax.Array, w: jax.Array, strides: Sizes, dilation: Sizes, padding: Padding) -> jax.Array:
    """A strided layer on few channels. XLA's own gradient to its input, which a range needs, is very slow."""
    return xla_conv(x, w, strides, dilation, padding)


@functools.partial(_stem_conv.defjvp, symbolic_zeros=True)
def _stem_conv_jvp(
    strides: Sizes, dilation: Sizes, padding: Padding, operands: Sequence[jax.Array], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    (x, w), (dx, dw) = operands, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(xla_conv(*space_to_depth(pad_spatial(dx, padding), w, strides), dilation, dilation))
    if not isinstance(dw, SymbolicZero):
        terms.append(xla_conv(x, dw, strides, dilation, padding))
    return _stem_conv(x, w, strides, dilation, padding), sum(terms[1:], terms[0])


def _form_without_convolution(x: jax.Array, w: jax.Array) -> Form | None:
    """The form for depthwise, grouped and 1×1 layers, at which XLA's CPU convolution is slow."""
    if w.shape[-2] == 1 and (x.shape[-1] > 1 or math.prod(w.shape[:-2]) <= MAX_UNROLLED_TAPS):
        return depthwise_conv
    if w.shape[-2] < x.shape[-1] or math.prod(w.shape[:-2]) == 1:
        return _patch_conv
    return None


def _dense_int8_form_on_cpu(x: jax.Array, w: jax.Array) -> Form:
    if x.ndim > 4 or math.prod(w.shape[:-1]) <= _SHORT_PATCH:
        return _patch_conv
    if jax.__version_info__ >= (0, 12):
        return _folded_conv
    # On JAX 0.10, XLA's int8 convolution beats patches only at about 64 channels.
    return xla_conv if 32 < x.shape[-1] < 128 else _patch_conv


def _tried_conv(size: int, x: jax.Array, w: jax.Array, strides: Sizes, dilation: Sizes) -> jax.Array:
    """`conv_through_float32`; but patches under `vmap`, which makes a convolution that has had no trial."""
    convolve = custom_vmap(lambda x, w: conv_through_float32(x, w, strides, size))

    @convolve.def_vmap
    def mapped(_: int, is_mapped: Sequence[bool], x: jax.Array, w: jax.Array) -> tuple[jax.Array, bool]:
        axes = [0 if flag else None for flag in is_mapped]
        return jax.vmap(lambda x, w: _patch_conv(x, w, strides, dilation), axes)(x, w), True

    return convolve(x, w)


def _patch_conv(x: jax.Array, w: jax.Array, strides: Sizes, dilation: Sizes) -> jax.Array:
    """One matrix product for each group, of its patches with its weights (im2col)."""
    *window, inputs, outputs = w.shape
    groups, depth = x.shape[-1] // inputs, math.prod(window) * inputs
    if groups == 1:
        return matmul(patches(x, window, strides=strides, dilation=dilation), w.reshape(depth, outputs))
    by_group = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, inputs), -2, 0)
    rows = jax.vmap(lambda group: patches(group, window, strides=strides, dilation=dilation))(by_group)
    y = jax.vmap(matmul, in_axes=(0, 1), out_axes=-2)(rows, w.reshape(depth, groups, outputs // groups))
    return y.reshape(*y.shape[:-2], outputs)


def _folded_conv(x: jax.Array, w: jax.Array, strides: Sizes, dilation: Sizes) -> jax.Array:
    """XLA's convolution, with neighbouring pixels folded into the channels if there are too few of those.

    This is space-to-depth along the last spatial axis, where it costs only a reshape: `fold` outputs become
    one pixel of fold * O channels, and fold * stride inputs one pixel too. The kernel holds a shifted copy
    of `w` for each of those outputs, and zeros elsewhere.
    """
    *rows, length, inputs, outputs = w.shape
    stride, fold = strides[-1], 1
    while fold * stride * inputs < _MIN_INPUT_CHANNELS or fold * max(inputs, outputs) <= _NARROW_CHANNELS:
        fold *= 2
    if fold == 1:
        return xla_conv(x, w, strides, dilation)
    if dilation[-1] > 1:  # the folded kernel would be nearly all zeros
        return _patch_conv(x, w, strides, dilation)

    block = fold * stride
    width = math.ceil(window_starts(x, w.shape[:-2], dilation)[-1] / stride)
    folded_length = math.ceil((block - stride + length) / block)
    folded_width = math.ceil(width / fold)
    blocks = folded_width + folded_length - 1
    untouched = [(0, 0)] * len(rows)

    x = pad_by_rows(x, [*untouched, (0, blocks * block - x.shape[-2])], 0)
    copies = [
        jnp.pad(w, [*untouched, (shift, folded_length * block - length - shift), (0, 0), (0, 0)])
        for shift in range(0, block, stride)
    ]
    y = xla_conv(
        x.reshape(*x.shape[:-2], blocks, block * inputs),
        jnp.stack(copies, axis=-2).reshape(*rows, folded_length, block * inputs, fold * outputs),
        (*strides[:-1], 1),
        dilation,
    )
    return y.reshape(*y.shape[:-2], folded_width * fold, outputs)[..., :width, :]
