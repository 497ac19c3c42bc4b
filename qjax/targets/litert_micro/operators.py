"""Stands in for the forms of LiteRT's operators that TFLite Micro lacks, with others of equal result.

Each function is given what `LitertExport.add` is, and returns None where the operator will do as it is.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qjax.targets.litert.export.context import LitertExport
from qjax.targets.litert.export.movement import sliced, transpose
from qjax.targets.litert.file.flatbuffer import MIRROR_MODES, PADDINGS, Tensor

_MOST_JOINED = 10
_SLICE_RANK, _TRANSPOSE_RANK = 4, 5


def _reshaped(file: LitertExport, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else file.reshape(x, shape, x.replace(shape=tuple(shape)))


def _around(x: Tensor, axis: int) -> tuple[int, int, int]:
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def _joined(file: LitertExport, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    like = parts[0].replace(shape=tuple(shape))
    return file.add("CONCATENATION", parts, like, axis=axis) if parts[1:] else parts[0]


def _runs(indices: Sequence[int]) -> Iterator[tuple[int, int | None, int]]:
    """The slices that give these indices one after another."""
    start = 0
    while start < len(indices):
        end, step = start + 1, indices[min(start + 1, len(indices) - 1)] - indices[start] or 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        stop = indices[end - 1] + (1 if step > 0 else -1)
        yield indices[start], None if stop < 0 else stop, step
        start = end


def _taken(file: LitertExport, x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    """`take(x, indices, axis)`, by slices of a tensor with three axes."""
    if np.array_equal(indices, np.arange(x.shape[axis])):
        return x
    rows = _reshaped(file, x, _around(x, axis))
    parts = [sliced(file, rows, [(None,) * 3, run]) for run in _runs(indices.ravel().tolist())]
    return _reshaped(file, _joined(file, parts, 1), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _in_float(
    file: LitertExport, code: str, inputs: Sequence[Tensor], like: Tensor, **options: Any
) -> Tensor:
    """For an operator that only selects values, the way through floats changes no code."""
    real = file.convert(inputs[0], Tensor(""))
    return file.add("QUANTIZE", [file.add(code, [real, *inputs[1:]], like.on_grid_of(real), **options)], like)


def _concatenation(file: LitertExport, parts: Sequence[Tensor], like: Tensor, axis: int = 0) -> Tensor | None:
    if len(parts) <= _MOST_JOINED:
        return None
    groups = (parts[start : start + _MOST_JOINED] for start in range(0, len(parts), _MOST_JOINED))
    return _joined(file, [_joined(file, group, axis) for group in groups], axis)


def _strided_slice(file: LitertExport, inputs: Sequence[Tensor], like: Tensor, **masks: int) -> Tensor | None:
    x, starts, stops, steps = inputs
    if len(x.shape) <= _SLICE_RANK:
        return None
    for axis, size in enumerate(x.shape):
        start = None if masks["beginMask"] >> axis & 1 else starts.data[axis]
        stop = None if masks["endMask"] >> axis & 1 else stops.data[axis]
        x = _taken(file, x, axis, np.arange(size)[start : stop : steps.data[axis]])
    return _reshaped(file, x, like.shape)


def _transpose(file: LitertExport, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    x, order = inputs[0], inputs[1].data.tolist()
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    if len(order) <= _TRANSPOSE_RANK or len(kept) > _TRANSPOSE_RANK:
        return None
    x = _reshaped(file, x, [x.shape[axis] for axis in kept])
    return _reshaped(file, transpose(file, x, [kept.index(a) for a in order if a in kept]), like.shape)


def _gather(file: LitertExport, inputs: Sequence[Tensor], like: Tensor, **options: int) -> Tensor | None:
    x, indices = inputs
    if indices.data is not None and not options.get("batchDims") and x.data is None:
        few = len([*_runs(indices.data.ravel().tolist())]) <= _MOST_JOINED
        if few or x.dtype not in ("int8", "float32"):
            return _taken(file, x, options.get("axis", 0), indices.data)
    return _in_float(file, "GATHER", inputs, like, **options) if x.dtype == "int16" else None


def _mirror_pad(file: LitertExport, inputs: Sequence[Tensor], like: Tensor, mode: int) -> Tensor | None:
    x, widths = inputs
    if x.dtype != "int16":
        return None
    for axis, pair in enumerate(widths.data):
        x = _taken(file, x, axis, np.pad(np.arange(x.shape[axis]), pair, MIRROR_MODES[mode]))  # type: ignore[call-overload]
    return x


def _reduce_max(file: LitertExport, inputs: Sequence[Tensor], like: Tensor, **options: Any) -> Tensor | None:
    x, axes = inputs
    if x.dtype != "int16":
        return None
    for axis in (axes.data % len(x.shape)).tolist():
        before, size, after = _around(x, axis)
        image = _reshaped(file, x, (1, before, size, after))
        window = {"filterHeight": 1, "filterWidth": size, "strideH": 1, "strideW": 1}
        row = image.replace(shape=(1, before, 1, after))
        pooled = file.add("MAX_POOL_2D", [image], row, padding=PADDINGS.index("VALID"), **window)
        x = _reshaped(file, pooled, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return _reshaped(file, x, like.shape)


def _reduce_min(file: LitertExport, inputs: Sequence[Tensor], like: Tensor, **options: Any) -> Tensor | None:
    return _in_float(file, "REDUCE_MIN", inputs, like, **options) if like.dtype == "int16" else None


def _quantize(file: LitertExport, inputs: Sequence[Tensor], like: Tensor) -> Tensor | None:
    """uint8 converts only to and from int8."""
    x = inputs[0]
    if {x.dtype, like.dtype} != {"uint8", "int16"} and not x.dtype == like.dtype == "uint8":
        return None
    unsigned = x if x.dtype == "uint8" else like
    signed = unsigned.replace(dtype="int8", zero_point=unsigned.zero_point - 128)
    return file.convert(file.convert(x, signed), like)


def fits_4_bits(x: Tensor, weight: Tensor) -> bool:
    """Whether a layer with this input can take its weight packed."""
    return (
        x.dtype == "int8" and weight.data is not None and weight.data.min() >= -8 and weight.data.max() <= 7
    )


def _dense(file: LitertExport, inputs: Sequence[Tensor], like: Tensor, **options: Any) -> Tensor | None:
    """With a scale for each channel, only a convolution takes 4-bit weights."""
    x, weight, bias = inputs
    if not fits_4_bits(x, weight) or weight.scale.size == 1:
        return None
    row = _reshaped(file, x, (1, 1, math.prod(x.shape[:-1]), x.shape[-1]))
    kernel, output = weight.rearranged(weight.data[:, None, None], 0), (*row.shape[:3], like.shape[-1])
    ones = dict.fromkeys(("strideH", "strideW", "dilationHFactor", "dilationWFactor"), 1)
    clip = options["fusedActivationFunction"]
    y = file.add(
        "CONV_2D", [row, kernel, bias], like.replace(shape=output), fusedActivationFunction=clip, **ones
    )
    return _reshaped(file, y, like.shape)


STAND_INS: dict[str, Callable[..., Tensor | None]] = {
    "CONCATENATION": _concatenation,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": _transpose,
    "GATHER": _gather,
    "MIRROR_PAD": _mirror_pad,
    "REDUCE_MAX": _reduce_max,
    "REDUCE_MIN": _reduce_min,
    "QUANTIZE": _quantize,
    "FULLY_CONNECTED": _dense,
}
