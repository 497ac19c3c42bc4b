"""The tensors of a .safetensors file, each read from disk when it is asked for."""

import json
import math
import os
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from qjax.errors import QjaxError

_DTYPES = {
    **{"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": ml_dtypes.bfloat16, "BOOL": "?"},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


class _File:
    """It stays open, so that a model outlives its folder. Mapped, all that was read would stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._stream, self._lock = path, path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._stream.close)
        self._version = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
        with self._lock:
            if self._stamp() != self._version:
                raise QjaxError(f"{self.path} has changed since its model was loaded. Load it again.")
            self._stream.seek(offset)
            return np.fromfile(self._stream, np.uint8, count * dtype.itemsize).view(dtype)


class Tensor(NamedTuple):
    file: _File
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        """A run of the first axis, in the file's own type."""
        start, stop, _ = rows.indices(self.shape[0])
        row = math.prod(self.shape[1:])
        values = self.file.read(
            self.offset + start * row * self.dtype.itemsize, self.dtype, (stop - start) * row
        )
        return values.reshape(stop - start, *self.shape[1:])

    def matrices(self, count: int) -> list["Tensor"]:
        """Its rows, whatever axes they stand on, dealt in order to `count` matrices."""
        shape = math.prod(self.shape[:-1]) // count, self.shape[-1]
        step = math.prod(shape) * self.dtype.itemsize
        return [self._replace(offset=self.offset + index * step, shape=shape) for index in range(count)]


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "numpy"):  # which checks the header against the file's length
            file, byte = _File(path), np.dtype(np.uint8)
    except safetensors.SafetensorError as error:
        raise QjaxError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
    length = int(file.read(0, np.dtype("<u8"), 1)[0])
    header = json.loads(file.read(8, byte, length).tobytes())
    header.pop("__metadata__", None)
    if others := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
        raise QjaxError(
            f"{path} holds weights of the type {min(others)}. Give a checkpoint in 16 or 32 bits."
        )
    return {
        name: Tensor(
            file, 8 + length + x["data_offsets"][0], np.dtype(_DTYPES[x["dtype"]]), tuple(x["shape"])
        )
        for name, x in header.items()
    }
