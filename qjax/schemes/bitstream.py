"""Codes of any width as one stream of bytes, as files hold them."""

from collections.abc import Iterator
from functools import reduce
from typing import Literal

import numpy as np

from qjax.errors import QjaxError

# Both fill each byte from its least significant bit. "little" writes a code's least significant bit
# first, as ONNX's 4-bit types do; "mindspore" writes its most significant bit first.
BitOrder = Literal["little", "mindspore"]

# So many codes are handled at once, which keeps the work in cache and needs no memory to speak of.
_CHUNK = 2**18


def packed_size(count: int, bits: int) -> int:
    """The bytes that `count` codes take."""
    return -(-count * bits // 8)


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Eight codes fill `bits` bytes. Each code and byte that overlap, and how much later the byte starts."""
    for code in range(8):
        for byte in range(code * bits // 8, packed_size(code + 1, bits)):
            yield code, byte, 8 * byte - code * bits


def _in_order(codes: np.ndarray, bits: int, order: BitOrder) -> np.ndarray:
    """The low bits of uint16 codes, reversed if the most significant is to go first."""
    if order == "mindspore":
        return reduce(np.bitwise_or, (((codes >> at) & 1) << (bits - 1 - at) for at in range(bits)))
    return codes & (2**bits - 1)


def _rows(flat: np.ndarray, width: int) -> np.ndarray:
    return np.pad(flat.astype(np.uint16), (0, -flat.size % width)).reshape(-1, width)


def pack(codes: np.ndarray, bits: int, order: BitOrder = "little") -> np.ndarray:
    """Packs codes, in row-major order, into `packed_size` bytes. Signed dtypes go as two's complement."""
    lowest = -(2 ** (bits - 1)) if codes.dtype.kind == "i" else 0
    if codes.size and not lowest <= int(codes.min()) <= int(codes.max()) < lowest + 2**bits:
        raise QjaxError(f"{codes.dtype} codes from {codes.min()} to {codes.max()} do not fit in {bits} bits.")
    flat, stream = codes.reshape(-1), np.empty(packed_size(codes.size, bits), np.uint8)
    for start in range(0, flat.size, _CHUNK):
        eights = _in_order(_rows(flat[start : start + _CHUNK], 8), bits, order)
        filled = np.zeros((len(eights), bits), np.uint8)
        for code, byte, later in _overlaps(bits):
            filled[:, byte] |= (eights[:, code] >> later if later > 0 else eights[:, code] << -later).astype(
                np.uint8
            )
        part = stream[start * bits // 8 :][: filled.size]
        part[:] = filled.reshape(-1)[: part.size]
    return stream


def unpack(
    stream: np.ndarray, bits: int, count: int, dtype: np.dtype, order: BitOrder = "little"
) -> np.ndarray:
    """The `count` codes in a stream written by `pack`, as a vector of `dtype`."""
    if stream.size != packed_size(count, bits):
        raise QjaxError(
            f"{count} codes of {bits} bits take {packed_size(count, bits)} bytes, not {stream.size}."
        )
    if stream.dtype != np.uint8:
        raise QjaxError(f"Packed codes are uint8, not {stream.dtype}.")
    codes, sign = np.empty(count, dtype), 2 ** (bits - 1) if np.dtype(dtype).kind == "i" else 0
    for start in range(0, count, _CHUNK):
        filled = _rows(stream.reshape(-1)[start * bits // 8 :][: _CHUNK * bits // 8], bits)
        eights = np.zeros((len(filled), 8), np.uint16)
        for code, byte, later in _overlaps(bits):
            eights[:, code] |= filled[:, byte] << later if later > 0 else filled[:, byte] >> -later
        part = codes[start : start + _CHUNK]
        part[:] = (_in_order(eights, bits, order).reshape(-1)[: part.size].astype(np.int32) ^ sign) - sign
    return codes
