"""From a range to a scale and a zero point, and from a tensor to ranges at a granularity."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qjax.errors import QjaxError
from qjax.promotion import lifted
from qjax.schemes import scale_formats
from qjax.schemes.rounding import to_float32

if TYPE_CHECKING:
    from qjax.schemes.scheme import Scheme

# XLA flushes anything smaller to zero.
MIN_SCALE = float(np.finfo(np.float32).tiny)

_NEGLIGIBLE = 2.0**-40
_MANTISSA = 0x7FFFFF
_SQRT2_MANTISSA = 0x3504F3


def power_of_two(scale: Any, *, nearest: bool = False) -> Any:
    """Rounds positive float32 values up to a power of two, or to the nearest one in log space."""
    carry = _MANTISSA - _SQRT2_MANTISSA if nearest else _MANTISSA
    return ((scale.view(np.int32) + np.int32(carry)) & np.int32(~_MANTISSA)).view(np.float32)


def exponent_bytes(scale: ArrayLike) -> np.ndarray:
    """The `e` of each float32 `2^(e - 127)` as a uint8: the type E8M0 of the MX formats."""
    return np.asarray(np.asarray(scale).view(np.int32) >> 23, np.uint8)


def from_exponent_bytes(exponents: np.ndarray) -> np.ndarray:
    return np.asarray(exponents.astype(np.int32) << 23).view(np.float32)


def centre(scheme: "Scheme") -> int:
    """The zero point of a symmetric scheme."""
    return 0 if scheme._is_centred_on_zero else (scheme.qmin + scheme.qmax + 1) // 2


def holds_zero(scheme: "Scheme") -> bool:
    return scheme.levels is None or 0 in scheme.levels


def has_free_scales(scheme: "Scheme") -> bool:
    """Whether each channel's scales may be any float32, and so can follow a factor exactly."""
    return not (scheme.power_of_two or scheme.scale_format or scheme.group_columns > 1)


def mirror_points(scheme: "Scheme") -> tuple[int, int]:
    """Under a mirrored scheme, the zero point of a group that is left as it is, and of one turned round."""
    middle = (scheme.qmin + scheme.qmax + 1) // 2
    return (middle, middle - 1) if scheme.uniform else (0, 1)


def is_mirrored(scheme: "Scheme", zero_point: Any) -> Any:
    return zero_point == mirror_points(scheme)[1]


def signed(xp: Any, scheme: "Scheme", scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """The pair for which a value is `(level - zero_point) * scale`. A codebook is mirrored by the sign."""
    if not scheme.mirrored or scheme.uniform:
        return scale, zero_point
    return xp.where(is_mirrored(scheme, zero_point), -scale, scale), xp.zeros_like(zero_point)


def ends(xp: Any, scheme: "Scheme", scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """The lowest and the highest value that can be represented."""
    scale, zero_point = signed(xp, scheme, scale, zero_point)
    first, last = ((end - zero_point) * scale for end in scheme.format.value_range)
    return (xp.minimum(first, last), xp.maximum(first, last)) if scheme.mirrored else (first, last)


def storable(xp: Any, scheme: "Scheme", scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """A float32 pair with the scale, and any offset, rounded to the scheme's scale format."""
    if not scheme.scale_format:
        return scale, zero_point
    rounded = scale_formats.storable(xp, scheme, scale)
    if scheme.offset:
        offset = scale_formats.storable(xp, scheme, xp.abs(xp.maximum(zero_point, 0)) * scale, zero=True)
        zero_point = scale_formats.quotient(xp, offset, rounded)
    return rounded, zero_point


def fit(scheme: "Scheme", lo: ArrayLike, hi: ArrayLike) -> tuple[Array, Array]:
    """Float32 `(scale, zero_point)` for a range, which is first widened to hold zero.

    Asymmetric: scale = (hi - lo) / (qmax - qmin), zero_point = qmin + round(-lo / scale).
    Symmetric: scale = max(|lo|, |hi|) / (the codes on the shorter side of the zero point).
    Mirrored: scale = max(|lo|, |hi|) / (the longer side), which is turned towards the larger bound.

    Bounds are float32 and the arithmetic float64, as in Arm NN: a range ±r puts the zero point on a tie
    that the last bit decides. Concrete bounds go through NumPy, which divides as written.
    """
    if isinstance(lo, jax.core.Tracer) or isinstance(hi, jax.core.Tracer):
        bounds = [lax.stop_gradient(jnp.asarray(bound, jnp.float32)) for bound in (lo, hi)]
        with jax.enable_x64(True):
            scale, zero_point = _fit(jnp, scheme, *(bound.astype(jnp.float64) for bound in bounds))
            scale = to_float32(scale)
        return storable(jnp, scheme, scale, zero_point)
    # MindSpore Lite, whose order of rounding `zero_point_first` selects, keeps its bounds in float64.
    with np.errstate(over="ignore"):
        low, high = (
            np.asarray(bound, np.float64 if scheme.zero_point_first else np.float32) for bound in (lo, hi)
        )
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise QjaxError(f"A range must be finite in float32, but got ({lo}, {hi}).")
    if np.greater(low, high).any():
        raise QjaxError(f"A range's minimum must not exceed its maximum, but got ({lo}, {hi}).")
    scale, zero_point = _fit(np, scheme, low.astype(np.float64), high.astype(np.float64))
    largest = math.prod(own.largest for own in scale_formats.formats_of(scheme))
    if scheme.scale_format and (scale * (np.maximum(zero_point, 1) if scheme.offset else 1) > largest).any():
        raise QjaxError(
            f"The scales of {scheme.name} end at {largest:g}, which is too little for values from "
            f"{low.min():g} to {high.max():g}. Use a scheme with float32 scales."
        )
    return jax.device_put(storable(np, scheme, scale.astype(np.float32), zero_point))


def _fit(xp: Any, scheme: "Scheme", lo: Any, hi: Any) -> tuple[Any, Any]:
    """The scale in float64, and the zero point in float32."""
    lo, hi = xp.minimum(lo, 0), xp.maximum(hi, 0)
    if scheme.group_columns > 1:
        lo, hi = (scale_formats.across_columns(xp, scheme, *pair) for pair in (("min", lo), ("max", hi)))
    if not scheme.scale_format:  # there zeros take the least scale, so that they do not set an outer one
        # Zeros fit any scale, unless there is no level for them.
        hi = xp.where(hi == lo, 1 if holds_zero(scheme) else _NEGLIGIBLE, hi)
    lowest, highest = scheme.format.value_range
    if scheme.mirrored:
        plain, mirrored = mirror_points(scheme)
        below, above = plain - lowest, highest - plain
        scale = xp.asarray(xp.maximum(xp.maximum(-lo, hi) / max(below, above), MIN_SCALE))
        turned = hi > -lo if below >= above else hi < -lo
        return scale, xp.where(turned, np.float32(mirrored), np.float32(plain))
    if scheme.symmetric and scheme.zero_point_first:
        scale = 2 * xp.maximum(-lo, hi) / (highest - lowest)
    elif scheme.symmetric:
        sides = (highest - centre(scheme), centre(scheme) - lowest)
        scale = xp.maximum(-lo, hi) / (min(sides) if scheme.uniform else max(sides))
    else:
        scale = (hi - lo) / (highest - lowest)
    scale = xp.asarray(xp.maximum(scale, MIN_SCALE))
    if scheme.power_of_two == "exponent":
        largest = xp.asarray(xp.maximum(-lo, hi) / 2 ** math.floor(math.log2(highest)))
        floored = xp.asarray(xp.maximum(largest, MIN_SCALE)).astype(np.float32).view(np.int32) & ~_MANTISSA
        scale = xp.asarray(floored).view(np.float32).astype(np.float64)
    elif scheme.power_of_two:
        scale = xp.asarray(power_of_two(scale.astype(np.float32))).astype(np.float64)

    def half_away(x: Any) -> Any:
        return xp.trunc(x) + xp.trunc(2 * (x - xp.trunc(x)))

    if scheme.symmetric:
        zero_point = xp.zeros_like(scale) + centre(scheme)
    elif scheme.offset:
        zero_point = -lo / scale
    elif scheme.zero_point_first:
        zero_point = xp.clip(half_away(lowest - lo / scale), lowest, highest)
    else:
        zero_point = xp.clip(lowest + half_away(-lo / scale), lowest, highest)
    return scale, xp.asarray(zero_point + 0.0).astype(np.float32)


def blocks(scheme: "Scheme", x: Array, pad_mode: str = "edge") -> Array:
    """Rearranges `x` to `[values that share a scale, *the scale's shape]`. A short last group is padded."""
    if scheme.for_rank(x.ndim).granularity == "channel" and x.ndim >= 1:
        return x.reshape(-1, x.shape[-1])
    if scheme.group_size is None:
        return x.reshape(-1)
    if x.ndim < 2:
        raise QjaxError(f"{scheme.name} needs a tensor of at least two axes, not one of shape {x.shape}.")
    rows, channels = x.shape[-2:]
    size = min(scheme.group_size, rows)
    padded = jnp.pad(x.reshape(-1, rows, channels), ((0, 0), (0, -rows % size), (0, 0)), mode=pad_mode)
    grouped = padded.reshape(len(padded), -1, size, channels)
    return grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1], channels)


def total_by_scale(scheme: "Scheme", x: Array) -> Array:
    """The sum over each set of values that share a scale."""
    return scale_formats.across_columns(jnp, scheme, "sum", blocks(scheme, x, "constant").sum(axis=0))


def spread(scheme: "Scheme", parameter: Array, shape: tuple[int, ...]) -> Array:
    """Makes a scale or zero point broadcast against a tensor of `shape`, by repeating each group's."""
    if scheme.group_size is not None and parameter.ndim >= 2 and len(shape) >= 2:
        if parameter.shape[-2] != -(-shape[-2] // scheme.group_size):
            raise QjaxError(
                f"{parameter.shape[-2]} groups of {scheme.group_size} do not fit the shape {shape}."
            )
        parameter = parameter[..., np.arange(shape[-2]) // scheme.group_size, :]
    if any(own not in (1, size) for own, size in zip(parameter.shape[::-1], shape[::-1], strict=False)):
        raise QjaxError(f"Scales of shape {parameter.shape} do not fit a tensor of shape {shape}.")
    return lifted(parameter, len(shape))
