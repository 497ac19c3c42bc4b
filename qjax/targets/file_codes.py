"""Codes as a file holds them."""

from typing import NamedTuple

import numpy as np


class EdgeGrid(NamedTuple):
    """What a file tells its user of the codes of an input or an output."""

    dtype: np.dtype
    scale: float
    zero_point: int


def recoded(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In another type. Between the signed and the unsigned one of a width, codes move by half its range."""
    shift = np.iinfo(dtype).min - np.iinfo(codes.dtype).min if dtype.itemsize == codes.itemsize else 0
    return np.asarray(codes.astype(np.int64) + shift, dtype)
