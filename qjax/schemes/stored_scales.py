"""A constant's scales and zero points at the size that their scheme gives them, as files hold them."""

import math
from collections.abc import Mapping

import numpy as np

from qjax.errors import QjaxError
from qjax.schemes import scale_formats, scaling
from qjax.schemes.bitstream import BitOrder, pack, packed_size, unpack
from qjax.schemes.params import QuantParams
from qjax.schemes.scale_formats import ScaleFormat
from qjax.schemes.scheme import Scheme

Shape = tuple[int, ...]

# The kinds of arrays, in the order of `scale_formats.formats_of`.
_SCALES, _OFFSETS = ("scales", "outer_scales"), ("offsets", "outer_offsets")
KINDS = (*_SCALES, *_OFFSETS, "zero_points")


def numbers_of(params: QuantParams) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The factors of the scales and those of any offsets, in their formats' types.

    A mirrored group's first factor is negative.
    """
    scheme, scale, zero_point = params.scheme, np.asarray(params.scale), np.asarray(params.zero_point)
    scales, offsets = scale_formats.factors(np, scheme, scale), []
    fits = np.array_equal(scale_formats.product(np, scheme, scales), scale)
    if scheme.offset:
        offsets = scale_formats.factors(np, scheme, scale_formats.offsets(np, scale, zero_point), zero=True)
        fits &= np.array_equal(scale_formats.product(np, scheme, offsets) / scale, zero_point)
    if scheme.mirrored:
        scales[0] = np.where(scaling.is_mirrored(scheme, zero_point), -scales[0], scales[0])
        fits &= bool(np.isin(zero_point, scaling.mirror_points(scheme)).all())
    _require(fits, scheme)
    formats = scale_formats.formats_of(scheme)

    def typed(parts: list[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(x).astype(own.dtype) for x, own in zip(parts, formats, strict=False)]

    return typed(scales), typed(offsets)


def stored(params: QuantParams, order: BitOrder) -> dict[str, np.ndarray]:
    """The arrays that hold the parameters, by kind."""
    scheme = params.scheme
    scale, zero_point = (_one_per_block(scheme, np.asarray(x)) for x in (params.scale, params.zero_point))
    arrays = {"zero_points": zero_point.astype(scheme.dtype)} if _has_zero_points(scheme) else {}
    if scheme.power_of_two:
        exponents = scaling.exponent_bytes(scale)
        _require(np.array_equal(scaling.from_exponent_bytes(exponents), scale), scheme)
        return arrays | {"scales": exponents}
    if not scheme.scale_format:
        return arrays | {"scales": scale}
    numbers = numbers_of(QuantParams.tree_unflatten(scheme, (scale, zero_point)))
    for kinds, parts in zip((_SCALES, _OFFSETS), numbers, strict=True):
        for kind, x, own in zip(kinds, parts, scale_formats.formats_of(scheme), strict=False):
            arrays[kind] = pack(x, own.bits, order) if own.bits < 8 else x.view(_file_type(own))
    return arrays


def restored(
    scheme: Scheme, arrays: Mapping[str, np.ndarray], shape: Shape, order: BitOrder
) -> tuple[np.ndarray, np.ndarray | None]:
    """The scales of this shape that `stored` was given, and any zero points, as in an integer model."""
    own_shape = _block_shape(scheme, shape)

    def joined(kinds: tuple[str, str]) -> np.ndarray:
        shapes, parts = (own_shape, scale_formats.outer_shape(scheme, own_shape)), []
        for kind, size, own in zip(kinds, shapes, scale_formats.formats_of(scheme), strict=False):
            x = arrays[kind]
            x = unpack(x, own.bits, math.prod(size), own.dtype, order) if own.bits < 8 else x
            if x.dtype != _file_type(own):
                raise QjaxError(f"the {kind} of {scheme.name} are not {x.dtype}")
            parts.append(x.view(own.dtype).astype(np.float32).reshape(size))
        return np.asarray(scale_formats.product(np, scheme, parts))

    scale, zero_point = (
        joined(_SCALES) if scheme.scale_format else arrays["scales"],
        arrays.get("zero_points"),
    )
    if scheme.power_of_two and scale.dtype == np.uint8:  # format 1 has float32
        scale = scaling.from_exponent_bytes(scale)
    if scheme.mirrored:
        plain, mirrored = scaling.mirror_points(scheme)
        scale, zero_point = np.abs(scale), np.where(scale < 0, mirrored, plain).astype(scheme.dtype)
    if scheme.offset:
        with np.errstate(all="ignore"):  # a scale of zero is refused by name
            zero_point = joined(_OFFSETS) / scale
    if own_shape == shape:
        return scale, zero_point
    columns = np.arange(shape[1]) // scheme.group_columns
    return scale[:, columns], None if zero_point is None else zero_point[:, columns]


def stored_size(scheme: Scheme, shape: Shape) -> int:
    """The bytes that `stored` gives for scales of this shape."""
    shape = _block_shape(scheme, shape)
    counts = math.prod(shape), math.prod(scale_formats.outer_shape(scheme, shape))
    widths = [own.bits for own in scale_formats.formats_of(scheme)] or [8 if scheme.power_of_two else 32]
    scales = sum(map(packed_size, counts, widths))
    return scales * (1 + scheme.offset) + _has_zero_points(scheme) * counts[0] * scheme.dtype.itemsize


def _has_zero_points(scheme: Scheme) -> bool:
    return not (scheme.symmetric or scheme.mirrored or scheme.offset)


def _file_type(own: ScaleFormat) -> np.dtype:
    return np.dtype(own.dtype if own.bits > 8 else np.uint8)


def _block_shape(scheme: Scheme, shape: Shape) -> Shape:
    return (shape[0], -(-shape[1] // scheme.group_columns)) if len(shape) == 2 else shape


def _one_per_block(scheme: Scheme, x: np.ndarray) -> np.ndarray:
    if scheme.group_columns == 1 or x.ndim != 2:
        return x
    _require(np.array_equal(scale_formats.across_columns(np, scheme, "max", x), x), scheme)
    return x[:, :: scheme.group_columns]


def _require(fits: bool, scheme: Scheme) -> None:
    if not fits:
        wanted = "powers of two as scales" if scheme.power_of_two else "scales and zero points of few bits"
        raise QjaxError(f"{scheme.name} has {wanted}, but these are others. Make them with its `params`.")
