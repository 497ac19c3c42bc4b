"""What `verify` needs of a runtime, and codes as a file holds them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class EdgeGrid(NamedTuple):
    """What a file tells its user of the codes of an input or an output."""

    dtype: np.dtype
    scale: float
    zero_point: int


class Session:
    """A file, opened in its runtime. Inputs and outputs go by position."""

    name: str  # the runtime's, with its version
    input_dtypes: Sequence[np.dtype]
    input_shapes: Sequence[tuple[int | None, ...]]  # with None on the free axes
    float_nodes: Sequence[str]  # what the runtime computes in float, beside quantizing and dequantizing

    def grids(self) -> list[EdgeGrid | None]:
        """What the file declares for each input and then each output."""
        raise NotImplementedError

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs of the file as it is."""
        raise NotImplementedError

    def capture(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Inner tensors by name, as codes or their values. It may change the run, so only explains it."""
        raise NotImplementedError

    def cautions(self) -> list[str]:
        """Sentences on what other processors would do."""
        return []

    def alternatives(self) -> Mapping[str, "Session"]:
        """The file under each option of the runtime that bears on its arithmetic on this processor."""
        return {}


def recoded(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In another type. Between the signed and the unsigned one of a width, codes move by half its range."""
    shift = np.iinfo(dtype).min - np.iinfo(codes.dtype).min if dtype.itemsize == codes.itemsize else 0
    return np.asarray(codes.astype(np.int64) + shift, dtype)
