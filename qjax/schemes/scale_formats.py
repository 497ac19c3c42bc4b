"""Scales that are themselves quantized: each is a number of a small format, or that times an outer scale.

An outer scale is shared by a run of groups in one channel, or by the whole tensor. It is chosen so that the
largest scale under it has the format's largest number. So both factors can be found again from the float32
products, which are all that a model holds. `xp` is NumPy or `jax.numpy`, and both give the same bits.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np

from qjax.schemes.rounding import divide

if TYPE_CHECKING:
    from qjax.schemes.scheme import Scheme

_EXPONENT = np.int32(0x7F800000)
# An offset has at most this many significant bits, so that a rounded zero point still tells which it is.
OFFSET_PRECISION = 20


class ScaleFormat(NamedTuple):
    """The multiples of `smallest`, up to `largest`, that have at most `precision` significant bits."""

    dtype: Any
    bits: int
    precision: int
    smallest: float
    largest: float

    def round(self, xp: Any, x: Any, *, zero: bool = False, up: bool = False) -> Any:
        """Float32 values rounded to nearest with ties to even, or `up`. None becomes 0 unless `zero`."""
        x = xp.asarray(xp.clip(x, np.float32(0 if zero else self.smallest), np.float32(self.largest)))
        power = xp.asarray(x.view(np.int32) & _EXPONENT).view(np.float32)
        unit = xp.maximum(power * np.float32(2.0 ** (1 - self.precision)), np.float32(self.smallest))
        return (xp.ceil if up else xp.rint)(quotient(xp, x, unit)) * unit


SCALE_FORMATS = {
    # It stops short of the least float32, so that its product with another format is not flushed to zero.
    "float32": ScaleFormat(np.float32, 32, 24, 2.0**-100, float(np.finfo(np.float32).max)),
    "float16": ScaleFormat(np.float16, 16, 11, 2.0**-24, 65504.0),
    "fp8-e4m3": ScaleFormat(ml_dtypes.float8_e4m3fn, 8, 4, 2.0**-9, 448.0),
    **{f"uint{bits}": ScaleFormat(np.uint8, bits, bits, 1.0, 2.0**bits - 1) for bits in range(2, 9)},
}


def formats_of(scheme: "Scheme") -> list[ScaleFormat]:
    """That of its scales and then that of its outer scales, as far as it has them."""
    return [SCALE_FORMATS[name] for name in (scheme.scale_format, scheme.outer_format) if name]


def quotient(xp: Any, x: Any, divisor: Any) -> Any:
    return x / divisor if xp is np else divide(x, xp.asarray(divisor))


def factors(xp: Any, scheme: "Scheme", x: Any, *, zero: bool = False) -> list[Any]:
    """A number of each of `formats_of(scheme)`, whose `product` is near `x [..., groups, channels]`."""
    inner, *rest = formats_of(scheme)
    if not rest:
        return [inner.round(xp, x, zero=zero)]
    if not scheme.group_size or x.ndim < 2:
        largest = x
    elif scheme.outer_groups:
        largest = _reduced(xp, "max", x, scheme.outer_groups, -2)
    else:
        largest = x.max(axis=(-2, -1), keepdims=True)
    wanted = quotient(xp, largest, np.float32(inner.largest))
    outer = rest[0].round(xp, wanted)
    numbers = inner.round(xp, quotient(xp, x, _under(xp, scheme, outer, x)), zero=zero)
    # A subnormal outer scale is so coarse that the largest might otherwise miss the largest number.
    top = _under(xp, scheme, xp.where(wanted >= np.float32(rest[0].smallest), largest, np.float32(-1)), x)
    return [xp.where(x == top, np.float32(inner.largest), numbers), outer]


def product(xp: Any, scheme: "Scheme", parts: list[Any]) -> Any:
    return parts[0] * _under(xp, scheme, parts[1], parts[0]) if parts[1:] else parts[0]


def storable(xp: Any, scheme: "Scheme", x: Any, *, zero: bool = False) -> Any:
    """The nearest scales that the scheme holds, or with `zero` offsets. Such ones keep every bit."""
    return product(xp, scheme, factors(xp, scheme, x, zero=zero))


def outer_shape(scheme: "Scheme", shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of the outer scales over scales of this shape."""
    if not scheme.group_size or len(shape) < 2:
        return shape
    return (-(-shape[0] // scheme.outer_groups), shape[1]) if scheme.outer_groups else (1, 1)


def offsets(xp: Any, scale: Any, zero_point: Any) -> Any:
    """The offsets whose quotients by the scales are these real zero points."""
    spare = np.int32(2 ** (24 - OFFSET_PRECISION))
    return xp.asarray((xp.asarray(scale * zero_point).view(np.int32) + spare // 2) & -spare).view(np.float32)


def across_columns(xp: Any, scheme: "Scheme", reduction: str, x: Any) -> Any:
    """The "min", "max" or "sum" of `x [..., groups, channels]` in each block, repeated for its channels."""
    if (size := scheme.group_columns) == 1 or x.ndim < 2:
        return x
    return _repeated(xp, _reduced(xp, reduction, x, size, -1), size, x.shape[-1], -1)


def _under(xp: Any, scheme: "Scheme", outer: Any, x: Any) -> Any:
    if scheme.group_size and scheme.outer_groups and x.ndim >= 2:
        return _repeated(xp, outer, scheme.outer_groups, x.shape[-2], -2)
    return outer


def _reduced(xp: Any, reduction: str, x: Any, size: int, axis: int) -> Any:
    """Each run of `size` along a negative axis becomes one value. The last run may be short."""
    size = min(size, x.shape[axis])
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % size)
    padded = xp.pad(x, widths, mode="constant" if reduction == "sum" else "edge")
    return getattr(padded.reshape(*x.shape[:axis], -1, size, *x.shape[axis:][1:]), reduction)(axis=axis)


def _repeated(xp: Any, x: Any, size: int, length: int, axis: int) -> Any:
    return xp.take(x, np.arange(length) // size, axis=axis)
