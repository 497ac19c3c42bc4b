"""Codes of any width as one stream of bytes, as files hold them."""

from typing import Literal

import numpy as np

from qjax.errors import QjaxError

# Both fill each byte from its least significant bit. "little" writes a code's least significant bit
# first, as ONNX's 4-bit types do; "mindspore" writes its most significant bit first.
BitOrder = Literal["little", "mindspore"]


def packed_size(count: int, bits: int) -> int:
    """The bytes that `count` codes take."""
    return -(-count * bits // 8)


def _bit_positions(bits: int, order: BitOrder) -> list[int]:
    return list(range(bits))[:: -1 if order == "mindspore" else 1]


def pack(codes: np.ndarray, bits: int, order: BitOrder = "little") -> np.ndarray:
    """Packs codes, in row-major order, into `packed_size` bytes. Signed dtypes go as two's complement."""
    lowest = -(2 ** (bits - 1)) if codes.dtype.kind == "i" else 0
    if codes.size and not lowest <= int(codes.min()) <= int(codes.max()) < lowest + 2**bits:
        raise QjaxError(f"{codes.dtype} codes from {codes.min()} to {codes.max()} do not fit in {bits} bits.")
    flat = codes.reshape(-1).astype(np.uint16)
    planes = [((flat >> position) & 1).astype(np.uint8) for position in _bit_positions(bits, order)]
    return np.packbits(np.stack(planes, axis=1), bitorder="little")


def unpack(
    stream: np.ndarray, bits: int, count: int, dtype: np.dtype, order: BitOrder = "little"
) -> np.ndarray:
    """The `count` codes in a stream written by `pack`, as a vector of `dtype`."""
    if stream.size != packed_size(count, bits):
        raise QjaxError(
            f"{count} codes of {bits} bits take {packed_size(count, bits)} bytes, not {stream.size}."
        )
    planes = np.unpackbits(stream, count=count * bits, bitorder="little").reshape(count, bits)
    codes = np.zeros(count, np.int32)
    for column, position in enumerate(_bit_positions(bits, order)):
        codes |= planes[:, column].astype(np.int32) << position
    if np.dtype(dtype).kind == "i":
        codes -= (codes >> (bits - 1)) << bits
    return codes.astype(dtype)
