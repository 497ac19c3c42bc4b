"""Verifies a .gguf file by its weights. llama.cpp rounds activations in its own way, so outputs differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError, blaming
from qjax.progress import track
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.bitstream import pack
from qjax.schemes.ggml import blocks_of
from qjax.schemes.params import decode
from qjax.schemes.stored_scales import restored
from qjax.targets.gguf.contents import PART_VALUES, SIGNATURE, Contents
from qjax.targets.gguf.decoder import BLOCKS
from qjax.targets.gguf.settling import to_float_type
from qjax.verification.gguf_file import damaged, gguf, read, shape_of
from qjax.verification.verify import Verification


@dataclass(frozen=True)
class WeightVerification(Verification):
    """It counts weights, and entries of the header. `rounded` are floats that F16 does not hold exactly."""

    def __str__(self) -> str:
        lines = [f"{self.runtime}: {self.mismatches:,} mismatches in {self.compared:,} weights."]
        if self.rounded:
            lines.append(f"{self.rounded:,} weights differ only by their rounding to F16.")
        if self.largest_difference:
            lines.append(f"Largest difference: {self.largest_difference:g}.")
        if self.mismatches:
            lines.append(f"First that differs: {self.first_difference}.")
        return "\n".join([*lines, *self.cautions])


class _Tally:
    def __init__(self) -> None:
        self.mismatches = self.compared = self.rounded = 0
        self.largest, self.cautions = 0.0, list[str]()
        self.first: str | None = None

    def add(self, name: str, mismatches: int) -> None:
        self.mismatches += mismatches
        self.first = self.first or (name if mismatches else None)

    def compare(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
        differs = ours.view(np.uint32) != theirs.view(np.uint32)
        self.add(name, int(np.count_nonzero(differs)))
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(np.abs(ours[differs] - theirs[differs]), nan=np.inf, posinf=np.inf)
        self.largest = max(self.largest, float(errors.max(initial=0)))


def verify(file: Path, data: Any, model: Any) -> Verification:
    (entries, tensors), tally = read(file), _Tally()
    if model is None:
        _check_blocks(file, tensors, SIGNATURE.items() <= entries.items(), tally)
        tally.cautions.append(
            "The file is complete. Give the model that it was saved from to compare weights."
        )
    else:
        with blaming(f"Cannot compare {file} with this model"):
            _compare(Contents(model), entries, tensors, tally)
    if data is not None:
        tally.cautions.append("No data was run, since a GGUF file is verified by its weights.")
    compared = sum(int(tensor.n_elements) for tensor in tensors.values())
    return WeightVerification(
        "GGUF",
        tally.mismatches,
        compared,
        tally.largest,
        tally.first,
        (),
        tally.rounded,
        {},
        (*tally.cautions,),
    )


def _rows(tensor: Any) -> np.ndarray:
    """A vector has one value in each."""
    return tensor.data.reshape(-1, tensor.data.shape[-1] if tensor.data.ndim > 1 else 1)


def _dequantized(rows: np.ndarray, tensor: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return gguf.dequantize(rows, tensor.tensor_type)


def _compare(contents: Contents, entries: dict[str, Any], tensors: dict[str, Any], tally: _Tally) -> None:
    ours = {tensor.name: tensor.shape for tensor in contents.tensors}
    theirs = {name: shape_of(tensor) for name, tensor in tensors.items()}
    for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise QjaxError(
            f"it is not this model's file. {name} is {theirs.get(name, 'absent')} there, "
            f"and {ours.get(name, 'absent')} in the model."
        )
    for tensor in contents.tensors:
        if (kind := tensors[tensor.name].tensor_type.name) != tensor.type:
            raise QjaxError(
                f"{tensor.name} is {kind} there, and {tensor.type} in the model. Give the model that the "
                "file was saved from: for a quantized file, the integer model and not its float checkpoint."
            )
    for tensor in track(contents.tensors, "Verifying", len(contents.tensors)):
        stored, start = tensors[tensor.name], 0
        for part in contents.parts(tensor):
            if part.params is None:
                values = to_float_type(part.weight, part.data, tensor.type).astype(np.float32)
                tally.rounded += int(np.count_nonzero(values != part.data))
            else:
                values = np.asarray(decode(part.params, part.data))
            rows = _rows(stored)[start : (start := start + values.shape[1])]
            tally.compare(tensor.name, tensor.in_order(values.T), _dequantized(rows, stored))
    settings = (key for key in entries if key.startswith(f"{contents.architecture}."))
    for key in dict.fromkeys([*contents.entries, *settings]):
        wanted = contents.entries.get(key)
        wanted = float(np.float32(wanted)) if isinstance(wanted, float) else wanted
        tally.add(f"the header's {key}", key not in SIGNATURE and entries.get(key) != wanted)


def _check_blocks(file: Path, tensors: dict[str, Any], is_ours: bool, tally: _Tally) -> None:
    """Other writers make blocks that no scheme of ours has, such as those with a scale of zero."""
    unread: dict[str, None] = {}
    for name, tensor in track(tensors.items(), "Verifying", len(tensors)):
        kind = tensor.tensor_type.name
        for rows in _in_parts(tensor):
            try:
                values = _dequantized(rows, tensor)
            except NotImplementedError:
                unread[kind] = None
                break
            if not np.isfinite(values).all():
                raise damaged(file, f"{name} holds a scale or a weight that is NaN or infinite")
            if kind in BLOCKS and is_ours:
                params, codes = from_blocks(kind, rows)
                before = tally.mismatches
                tally.compare(name, np.asarray(decode(params, codes)).T, values)
                if tally.mismatches == before:
                    tally.add(name, _changed_blocks(params, codes, rows) * BLOCKS[kind])
    if unread:
        tally.cautions.append(f"The gguf package cannot read the tensors of type {', '.join(unread)}.")
    if not is_ours and any(tensor.tensor_type.name in BLOCKS for tensor in tensors.values()):
        tally.cautions.append(
            "qjax did not quantize this file, so its blocks were only checked to be finite."
        )


def _in_parts(tensor: Any) -> Iterator[np.ndarray]:
    rows, step = _rows(tensor), max(PART_VALUES // int(tensor.shape[0]), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _changed_blocks(params: QuantParams, codes: np.ndarray, rows: np.ndarray) -> int:
    """How many come back as other bytes. All do, if the scales are none of the scheme's."""
    count = codes.size // ((params.scheme.outer_groups or 1) * (params.scheme.group_size or 1))
    try:
        with np.errstate(all="ignore"):
            return int((blocks_of(params, codes) != rows).reshape(count, -1).any(axis=1).sum())
    except QjaxError:
        return count


def from_blocks(kind: str, rows: np.ndarray) -> tuple[QuantParams, np.ndarray]:
    """The inverse of `blocks_of`: parameters and codes `[in, out]` from bytes `[out, bytes per row]`."""
    scheme, count = Scheme.parse(kind.lower()), len(rows)
    blocks = rows.reshape(count, -1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])
    head, values = np.split(blocks, [-BLOCKS[kind] * scheme.bits // 8], axis=-1)

    def by_column(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x.reshape(count, -1).T)

    scales, offsets = (by_column(head[..., at : at + 2].copy().view("<f2")) for at in (0, 2 * scheme.offset))
    arrays = {"scales": scales, "offsets": -offsets}
    if kind == "Q4_K":
        arrays = {"outer_scales": scales, "outer_offsets": offsets}
        for name, first, shift in (("scales", head[..., 4:8], 0), ("offsets", head[..., 8:12], 4)):
            last = head[..., 12:] >> shift & 15 | first >> 6 << 4
            arrays[name] = pack(by_column(np.concatenate([first & 63, last], -1)), 6, "little")
    if scheme.bits == 4:
        values = values.reshape(count, -1, 1, 32 if kind == "Q4_K" else 16)
        values = np.concatenate([values & 15, values >> 4], axis=2)
    codes = by_column(values).view(scheme.dtype)
    scale, zero_point = restored(scheme, arrays, (len(codes) // 32, count), "little")
    zero_point = np.zeros_like(scale) if zero_point is None else zero_point.astype(np.float32)
    if kind == "Q4_0":
        codes = codes ^ np.repeat(scaling.is_mirrored(scheme, zero_point), 32, axis=0) * np.uint8(15)
    return QuantParams.tree_unflatten(scheme, (scale, zero_point)), codes
