"""Writes a .gguf file, with one part of one tensor in memory at a time."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import blaming, require, warn
from qjax.files import atomic_write
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.schemes.ggml import blocks_of
from qjax.targets.gguf.contents import Contents, Part
from qjax.targets.gguf.settling import to_float_type

gguf = require("gguf", "gguf")
_TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}


def write(model: Any, path: Path) -> None:
    with blaming(f"Cannot write {path}"):
        contents = Contents(model)
    rounded: dict[str, None] = {}

    def rows(part: Part, type_name: str) -> np.ndarray:
        if part.params is not None:
            return np.asarray(blocks_of(part.params, part.data))
        stored = to_float_type(part.weight, part.data, type_name)
        if isinstance(model, IntegerModel) and not np.array_equal(stored, part.data):
            rounded[part.weight] = None
        return stored.T

    with atomic_write(path) as temporary, closing(gguf.GGUFWriter(temporary, contents.architecture)) as file:
        _write_header(file, contents)
        (stream,) = file.fout  # The library's own method takes only whole tensors.
        for tensor in track(contents.tensors, "Writing tensors", len(contents.tensors)):
            file.write_padding(stream, stream.tell())
            with blaming(f"Cannot write {path}"):
                for part in contents.parts(tensor):
                    stream.write(np.ascontiguousarray(tensor.in_order(rows(part, tensor.type))).data)
        file.write_padding(stream, stream.tell())
        if rounded:
            contents.cautions.append(
                f"{len(rounded)} float weights, such as {next(iter(rounded))!r}, are rounded to F16 in "
                f"{path}, but not in the model. Quantize with target='gguf' to round both."
            )
        for caution in contents.cautions:
            warn(caution)


def _write_header(file: Any, contents: Contents) -> None:
    file_types = gguf.LlamaFileType
    name = f"MOSTLY_{contents.main_type}"
    file.add_file_type(file_types[name] if name in file_types.__members__ else file_types[f"{name}_S"])
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in contents.entries.items():
        file.add_key_value(key, value, gguf.GGUFValueType[_TYPES[type(value)]])
    for tensor in contents.tensors:
        kind = gguf.GGMLQuantizationType[tensor.type]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        nbytes = math.prod(tensor.shape) // values * size
        file.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), nbytes, kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
