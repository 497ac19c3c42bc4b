"""Converters for the TFLite operators that move values, or compute shapes."""

import string
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.importers import operators, updates
from qjax.importers.context import Converter
from qjax.importers.operators import WHOLE_AXIS, crop, pad, rearrange, sliced, split, squeeze, unsqueeze
from qjax.importers.tflite.context import TfliteContext, known
from qjax.importers.values import Value, listed
from qjax.ops.indexing import GatherElements
from qjax.ops.movement import Broadcast, Gather, Slice
from qjax.ops.requantize import Concat
from qjax.targets.litert.file.flatbuffer import MIRROR_MODES


def _reshape(g: TfliteContext, x: Value, shape: Value | None = None) -> Value:
    stored = listed(g.option("newShape", None), "a shape")
    return g.reshape(x, known(shape) if shape and shape.rank == 1 else stored)


def _pack(g: TfliteContext, *inputs: Value) -> Value:
    return g.add(Concat(g.option("axis")), *(unsqueeze(g, x, [g.option("axis")]) for x in inputs))


def _unpack(g: TfliteContext, x: Value) -> list[Value]:
    axis = g.option("axis")
    return [squeeze(g, part, [axis]) for part in split(g, x, axis, [1] * len(g.operator.outputs))]


def _split(g: TfliteContext, x: Value, lengths: Value | None, axes: Value) -> list[Value]:
    (axis,), count = known(axes), len(g.operator.outputs)
    size = g.sizes(x)[axis]
    given = known(lengths) if lengths else [size // count] * count
    return split(g, x, axis, [size - sum(given) - 1 if length == -1 else length for length in given])


def _slice(g: TfliteContext, x: Value, starts: Value, lengths: Value) -> Value:
    pairs = enumerate(zip(known(starts), known(lengths), strict=True))
    return sliced(g, x, {axis: (start, None if n == -1 else start + n, None) for axis, (start, n) in pairs})


def _strided_slice(g: TfliteContext, x: Value, *operands: Value) -> Value:
    def flagged(mask: str, index: int) -> bool:
        return bool(g.option(f"{mask}Mask") >> index & 1)

    triples = list(zip(*map(known, operands), strict=True))
    bounds: list[Any] = []
    kept: list[int | None] = []  # for each axis of the output, the input's; None for a new one
    for index, (start, stop, step) in enumerate(triples):
        if flagged("ellipsis", index):
            later = sum(not flagged("newAxis", i) for i in range(index + 1, len(triples)))
            kept += range(len(bounds), x.rank - later)
            bounds += [WHOLE_AXIS] * (x.rank - later - len(bounds))
        elif flagged("newAxis", index):
            kept.append(None)
        elif flagged("shrinkAxis", index):
            start = 0 if flagged("begin", index) else start
            bounds.append((start, None if start == -1 else start + 1, None))
        else:
            stop = None if flagged("end", index) else start + stop if g.option("offset") else stop
            kept.append(len(bounds))
            bounds.append((None if flagged("begin", index) else start, stop, step))
    kept += range(len(bounds), x.rank)
    part = g.add(Slice(tuple(bounds)), x)
    if kept == list(range(x.rank)):
        return part
    return g.reshape(part, [1 if axis is None else g.sizes(part)[axis] for axis in kept])


def _gather(g: TfliteContext, x: Value, indices: Value) -> Value:
    axis, batch_axes = g.option("axis"), g.option("batchDims")
    if batch_axes and {axis + 1, batch_axes + 1, indices.rank} != {x.rank}:
        raise QjaxError("qjax gathers with batch_dims only along the last axis.")
    return g.add((GatherElements if batch_axes else Gather)(axis), x, indices)


def _pad(g: TfliteContext, x: Value, widths: Value, fill: Value | None = None) -> Value:
    mode = MIRROR_MODES[g.option("mode")] if g.operator.code == "MIRROR_PAD" else "constant"
    return pad(g, x, known(widths), mode, known(fill)[0] if fill else 0)


def _depth_and_space(g: TfliteContext, x: Value) -> Value:
    block, to_space = g.option("blockSize"), g.operator.code == "DEPTH_TO_SPACE"
    return operators.shuffle_blocks(g, x, "n h w ijc", "n hi wj c", block, to_space)


def _batch_and_space(g: TfliteContext, x: Value, blocks: Value, margins: Value) -> Value:
    """Converters wrap dilated convolutions in these two. A capital is the place within a block."""
    sizes = dict(zip(string.ascii_uppercase, known(blocks), strict=False))
    places, widths = "".join(sizes), [(0, 0), *known(margins), (0, 0)]
    batched, spread = [f"{places}0", *places.lower(), "1"], ["0", *(p.lower() + p for p in places), "1"]
    if g.operator.code == "SPACE_TO_BATCH_ND":
        return rearrange(g, pad(g, x, widths), spread, batched, **sizes)
    return crop(g, rearrange(g, x, batched, spread, **sizes), widths)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _depth_and_space),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), _batch_and_space),
    "RESHAPE": _reshape,
    "SQUEEZE": lambda g, x: squeeze(g, x, listed(g.option("squeezeDims", None), "an axis")),
    "EXPAND_DIMS": lambda g, x, axis: unsqueeze(g, x, known(axis)),
    "TRANSPOSE": lambda g, x, axes: g.transpose(x, known(axes)),
    "CONCATENATION": lambda g, *inputs: g.add(Concat(g.option("axis")), *inputs),
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": lambda g, axis, x: _split(g, x, None, axis),
    "SPLIT_V": _split,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": lambda g, x, axes: operators.reverse(g, x, known(axes)),
    "DYNAMIC_UPDATE_SLICE": updates.update_slice,
    "GATHER": _gather,
    "GATHER_ND": updates.gather,
    "EMBEDDING_LOOKUP": lambda g, ids, table: _gather(g, table, ids),
    "BROADCAST_TO": lambda g, x, shape: g.add(Broadcast(tuple(known(shape))), x),
    "FILL": lambda g, shape, x: g.add(Broadcast(tuple(known(shape))), x),
    "ZEROS_LIKE": lambda g, x: g.add(Broadcast(tuple(g.sizes(x))), Value.known(np.zeros((), x.dtype))),
    "TILE": lambda g, x, repeats: operators.tile(g, x, known(repeats)),
    "SHAPE": lambda g, x: Value.known(np.array(g.sizes(x), object)),
    "RANK": lambda g, x: Value.known(x.rank),
    "RANGE": operators.arange,
    "TOPK_V2": operators.top_k,
}
