"""Convolutions over channels-last arrays."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

Padding = Sequence[tuple[int, int]]


def window_slices(
    x: jax.Array, window: Sequence[int], *, strides: Sequence[int], dilation: Sequence[int]
) -> list[jax.Array]:
    """The shifted views [N, *out, C] of `x`, one for each position in the window."""
    spans = [n - (k - 1) * d for n, k, d in zip(x.shape[1:-1], window, dilation, strict=True)]
    views = []
    for tap in itertools.product(*map(range, window)):
        start = [t * d for t, d in zip(tap, dilation, strict=True)]
        stop = [a + n for a, n in zip(start, spans, strict=True)]
        views.append(lax.slice(x, (0, *start, 0), (x.shape[0], *stop, x.shape[-1]), (1, *strides, 1)))
    return views


def patches(
    x: jax.Array, window: Sequence[int], *, strides: Sequence[int], dilation: Sequence[int]
) -> jax.Array:
    """Every window of `x` as a row: [N, *out, prod(window) * C]."""
    return jnp.concatenate(window_slices(x, window, strides=strides, dilation=dilation), axis=-1)


def conv_int8(
    x: jax.Array,
    w: jax.Array,
    *,
    strides: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding: Padding,
    pad_value: jax.Array | int,
) -> jax.Array:
    """Convolve int8 `x` [N, *spatial, C] with int8 `w` [*window, C // groups, O], giving int32."""
    x = lax.pad(x, jnp.asarray(pad_value, x.dtype), [(0, 0, 0), *((*p, 0) for p in padding), (0, 0, 0)])
    rows = jnp.stack(window_slices(x, w.shape[:-2], strides=strides, dilation=dilation), axis=-2)
    rows = rows.reshape(*rows.shape[:-1], groups, -1)
    w = w.reshape(-1, w.shape[-2], groups, w.shape[-1] // groups)
    y = jnp.einsum("...tgc,tcgo->...go", rows, w, preferred_element_type=jnp.int32)
    return y.reshape(*y.shape[:-2], -1)


def conv_float(
    x: jax.Array,
    w: jax.Array,
    *,
    strides: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding: Padding,
) -> jax.Array:
    """Convolve float32 `x` [N, *spatial, C] with `w` [*window, C // groups, O], padding with zeros."""
    axes = "HWD"[: x.ndim - 2]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(
        x, w, strides, padding, None, dilation, layout, groups, precision="highest"
    )
