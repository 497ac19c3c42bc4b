"""Writes a safetensors file one tensor at a time, with the bytes that `safetensors` would give."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from qjax.errors import QjaxError

# In the order in which their tensors are laid out, so that each is aligned.
_TYPES = {
    **{"uint64": "U64", "int64": "I64", "float64": "F64", "complex64": "C64"},
    **{"float32": "F32", "uint32": "U32", "int32": "I32"},
    **{"bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16"},
    **{"int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
_LARGEST_HEADER = 100_000_000
_CHUNK_BYTES = 2**22


class Container:
    """Lays out an open file for tensors of the shapes and types of `specs`. They may come in any order."""

    def __init__(self, file: BinaryIO, specs: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
        for name in (name for name, spec in specs.items() if spec.dtype.name not in _TYPES):
            raise QjaxError(f"A file cannot hold {name!r}, which is {specs[name].dtype}.")
        self._file, end = file, 0
        self._entries: dict[str, dict[str, Any]] = {}
        for name in sorted(specs, key=lambda name: (list(_TYPES).index(specs[name].dtype.name), name)):
            shape, dtype = list(specs[name].shape), specs[name].dtype
            start, end = end, end + math.prod(shape) * dtype.itemsize
            self._entries[name] = {"dtype": _TYPES[dtype.name], "shape": shape, "data_offsets": [start, end]}
        self._start = self.write_header(metadata)

    def write_header(self, metadata: Mapping[str, str]) -> int:
        """Returns its size. It may be written again, with metadata of the same length."""
        header = {"__metadata__": metadata, **self._entries}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _LARGEST_HEADER:
            raise QjaxError(f"The model's description takes {len(text):,} bytes, too many for safetensors.")
        self._file.seek(0)
        return self._file.write(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, array: np.ndarray) -> None:
        entry = self._entries[name]
        if (_TYPES[array.dtype.name], list(array.shape)) != (entry["dtype"], entry["shape"]):
            raise QjaxError(f"{name!r} is {array.dtype} {array.shape}, which does not fit its model.")
        self._file.seek(self._start + entry["data_offsets"][0])
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def chunks(self, name: str) -> Iterator[bytes]:
        """A tensor's bytes, read back."""
        start, end = self._entries[name]["data_offsets"]
        self._file.seek(self._start + start)
        for at in range(start, end, _CHUNK_BYTES):
            yield self._file.read(min(_CHUNK_BYTES, end - at))
