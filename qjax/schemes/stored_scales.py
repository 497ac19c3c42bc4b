"""A constant's scales and zero points at the size that their scheme gives them, as files hold them."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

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


def layout(scheme: Scheme, shape: Shape) -> dict[str, ShapeDtypeStruct]:
    """By kind, the arrays that hold the parameters whose scales have this shape."""
    shape = _block_shape(scheme, shape)
    specs = {"scales": ShapeDtypeStruct(shape, np.uint8 if scheme.power_of_two else np.float32)}
    for kinds in (_SCALES, _OFFSETS)[: 1 + scheme.offset]:
        for kind, own, size in _levels(scheme, kinds, shape):
            size = (packed_size(math.prod(size), own.bits),) if own.bits < 8 else size
            specs[kind] = ShapeDtypeStruct(size, own.dtype if own.bits > 8 else np.uint8)
    return specs | (
        {"zero_points": ShapeDtypeStruct(shape, scheme.dtype)} if _has_zero_points(scheme) else {}
    )


def stored(scheme: Scheme, scale: ArrayLike, zero_point: ArrayLike, order: BitOrder) -> dict[str, np.ndarray]:
    """The arrays of `layout`."""
    scale, zero_point = (_one_per_block(scheme, np.asarray(x)) for x in (scale, zero_point))
    arrays = {"zero_points": zero_point} if _has_zero_points(scheme) else {}
    if scheme.power_of_two:
        exponents = scaling.exponent_bytes(scale)
        _require(np.array_equal(scaling.from_exponent_bytes(exponents), scale), scheme)
        return arrays | {"scales": exponents}
    if not scheme.scale_format:
        return arrays | {"scales": scale}
    numbers = numbers_of(QuantParams.tree_unflatten(scheme, (scale, zero_point)))
    for kinds, parts in zip((_SCALES, _OFFSETS), numbers, strict=True):
        for kind, x, own in zip(kinds, parts, scale_formats.formats_of(scheme), strict=False):
            arrays[kind] = (
                pack(x, own.bits, order) if own.bits < 8 else x.view(np.uint8) if own.bits == 8 else x
            )
    return arrays


def restored(
    scheme: Scheme, arrays: Mapping[str, np.ndarray], shape: Shape, order: BitOrder
) -> tuple[np.ndarray, np.ndarray | None]:
    """The scales of this shape that `stored` was given, and any zero points, as in an integer model."""
    own_shape = _block_shape(scheme, shape)
    for kind, spec in layout(scheme, shape).items() if needs_shape(scheme) else ():
        if (arrays[kind].shape, arrays[kind].dtype) != (spec.shape, spec.dtype):
            raise QjaxError(f"the {kind} of a tensor do not fit {scheme.name}")

    def joined(kinds: tuple[str, str]) -> np.ndarray:
        parts = []
        for kind, own, size in _levels(scheme, kinds, own_shape):
            x = (
                unpack(arrays[kind], own.bits, math.prod(size), own.dtype, order)
                if own.bits < 8
                else arrays[kind]
            )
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


def needs_shape(scheme: Scheme) -> bool:
    """Whether `restored` must be told a shape other than that of the array of scales."""
    return bool(scheme.scale_format) or scheme.group_columns > 1


def _levels(scheme: Scheme, kinds: tuple[str, str], shape: Shape) -> Iterator[tuple[str, ScaleFormat, Shape]]:
    shapes = shape, scale_formats.outer_shape(scheme, shape)
    return zip(kinds, scale_formats.formats_of(scheme), shapes, strict=False)


def _has_zero_points(scheme: Scheme) -> bool:
    return not (scheme.symmetric or scheme.mirrored or scheme.offset)


def _block_shape(scheme: Scheme, shape: Shape) -> Shape:
    return (shape[0], -(-shape[1] // scheme.group_columns)) if len(shape) == 2 else shape


def _one_per_block(scheme: Scheme, x: np.ndarray) -> np.ndarray:
    if scheme.group_columns == 1 or x.ndim != 2:
        return x
    _require(np.array_equal(scale_formats.across_columns(np, scheme, "max", x), x), scheme)
    return x[:, :: scheme.group_columns]


def _require(fits: bool, scheme: Scheme) -> None:
    if not fits:
        raise QjaxError(
            f"{scheme.name} cannot hold these scales and zero points. Make them with its `params`."
        )
