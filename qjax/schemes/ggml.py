"""Codes and scales as the blocks of ggml's types, which a GGUF file holds."""

import dataclasses

import numpy as np
from jax.typing import ArrayLike

from qjax.errors import QjaxError
from qjax.schemes import scaling
from qjax.schemes.number_formats import GGML_FORMATS
from qjax.schemes.params import QuantParams
from qjax.schemes.scheme import Scheme
from qjax.schemes.stored_scales import numbers_of

# These say how codes and scales were chosen, and not what they stand for.
_CHOICES = ("rounding", "scale_rule", "zero_point_first")


def type_name(scheme: Scheme) -> str | None:
    """The ggml type that holds the scheme's codes and scales unchanged, such as "Q4_0", if there is one."""
    fields = [field.name for field in dataclasses.fields(Scheme) if field.name not in _CHOICES]
    for name in GGML_FORMATS:
        named = Scheme.parse(name)
        if all(getattr(scheme, field) == getattr(named, field) for field in (*fields, "format")):
            return name.upper()
    return None


def blocks_of(params: QuantParams, codes: ArrayLike) -> np.ndarray:
    """The uint8 `[out, bytes per row]` for `codes [in, out]`, or for some columns with their parameters."""
    scheme, codes = params.scheme, np.asarray(codes)
    if (name := type_name(scheme)) is None:
        raise QjaxError(f"ggml has no type for {scheme.name}. Use one of these: {', '.join(GGML_FORMATS)}.")
    groups = scheme.outer_groups or 1
    size = groups * (scheme.group_size or 1)
    if codes.ndim != 2 or len(codes) % size:
        raise QjaxError(f"{name} holds a matrix whose inputs are a multiple of {size}, not {codes.shape}.")
    shape = len(codes) // size * groups, codes.shape[1]
    if params.scale.shape != shape:
        raise QjaxError(
            f"Codes of shape {codes.shape} need scales of shape {shape}, not {params.scale.shape}."
        )

    def by_block(x: np.ndarray) -> np.ndarray:
        """`[out, blocks, bytes]`."""
        return np.ascontiguousarray(x.T).view(np.uint8).reshape(shape[1], shape[0] // groups, -1)

    scales, offsets = numbers_of(params)
    values = by_block(codes.astype(scheme.dtype, copy=False))
    if name == "Q4_0":  # The file's zero point is always 8, so a negative scale turns the codes round.
        values = values ^ (
            scaling.is_mirrored(scheme, np.asarray(params.zero_point)).T[..., None] * np.uint8(15)
        )
    if name == "Q4_K":
        head = [
            by_block(scales[1]),
            by_block(offsets[1]),
            *_six_bits(by_block(scales[0]), by_block(offsets[0])),
        ]
    else:
        head = [by_block(x) for x in (*scales, *(-offset for offset in offsets))]
    if scheme.bits == 4:
        halves = values.reshape(*values.shape[:2], -1, 2, 32 if name == "Q4_K" else 16)
        values = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*values.shape[:2], -1)
    return np.concatenate([*head, values], axis=-1).reshape(shape[1], -1)


def _six_bits(scales: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    """Twelve bytes for two times eight numbers. The first four of each carry the top bits of the rest."""
    first = [x[..., :4] | (x[..., 4:] >> 4) << 6 for x in (scales, offsets)]
    return [*first, scales[..., 4:] & 15 | (offsets[..., 4:] & 15) << 4]
