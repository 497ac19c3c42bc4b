"""From the TFLite operators that move values, or compute shapes, to our ops."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.size import Size
from qjax.importers.tflite.importer import Converter, Importer, fused_clip, known
from qjax.limits import check_tensor
from qjax.ops.indexing import Arange, GatherElements, TopIndices
from qjax.ops.movement import Broadcast, Gather, Pad, Reshape, Slice, Transpose
from qjax.ops.requantize import Concat
from qjax.targets.litert.file.flatbuffer import MIRROR_MODES, Operator, Tensor

_ALL = (None, None, None)


def _reshaped(graph: Importer, x: Tensor, sizes: list[Any], output: Tensor | None = None) -> Tensor:
    return graph.emit(Reshape(tuple(sizes)), x, output=output)


def _reshape(graph: Importer, operator: Operator) -> None:
    x, *rest = operator.inputs
    if rest and rest[0] is not None and len(graph.shape(rest[0])) == 1:
        sizes = known(rest[0])
    else:
        stored = operator.options.get("newShape")
        sizes = [] if stored is None else stored.tolist()
    _reshaped(graph, x, sizes, operator.outputs[0])


def _squeeze(graph: Importer, operator: Operator) -> None:
    sizes, axes = graph.sizes(operator.inputs[0]), operator.options.get("squeezeDims")
    if axes is None or not len(axes):
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
    dropped = {axis % len(sizes) for axis in axes}
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    _reshaped(graph, operator.inputs[0], kept, operator.outputs[0])


def _with_unit_axis(graph: Importer, x: Tensor, axis: int, output: Tensor | None = None) -> Tensor:
    sizes = graph.sizes(x)
    sizes.insert(axis % (len(sizes) + 1), 1)
    return _reshaped(graph, x, sizes, output)


def _scalar(tensor: Tensor) -> Any:
    return np.ravel(known(tensor)).tolist()[0]


def _expand_dims(graph: Importer, operator: Operator) -> None:
    _with_unit_axis(graph, operator.inputs[0], _scalar(operator.inputs[1]), operator.outputs[0])


def _transpose(graph: Importer, operator: Operator) -> None:
    x, axes = operator.inputs[0], known(operator.inputs[1])
    graph.emit(Transpose(tuple(axis % len(axes) for axis in axes)), x, output=operator.outputs[0])


def _concatenation(graph: Importer, operator: Operator) -> None:
    op = Concat(operator.options.get("axis", 0))
    graph.emit(op, *operator.inputs, output=operator.outputs[0], clip=fused_clip(operator))


def _pack(graph: Importer, operator: Operator) -> None:
    axis = operator.options.get("axis", 0)
    parts = [_with_unit_axis(graph, x, axis) for x in operator.inputs]
    graph.emit(Concat(axis), *parts, output=operator.outputs[0])


def _along(graph: Importer, x: Tensor, axis: int, start: Any, stop: Any, step: int | None = None) -> Slice:
    return Slice((*(_ALL,) * (axis % len(graph.shape(x))), (start, stop, step)))


def _unpack(graph: Importer, operator: Operator) -> None:
    x, axis = operator.inputs[0], operator.options.get("axis", 0)
    sizes = graph.sizes(x)
    del sizes[axis]
    for index, output in enumerate(operator.outputs):
        _reshaped(graph, graph.emit(_along(graph, x, axis, index, index + 1), x), sizes, output)


def _split(graph: Importer, operator: Operator) -> None:
    if operator.code == "SPLIT":
        axis, x = _scalar(operator.inputs[0]), operator.inputs[1]
        lengths = [graph.sizes(x)[axis] // len(operator.outputs)] * len(operator.outputs)
    else:
        x, lengths, axis = operator.inputs[0], known(operator.inputs[1]), _scalar(operator.inputs[2])
        lengths = [graph.sizes(x)[axis] - sum(lengths) - 1 if length == -1 else length for length in lengths]
    starts = list(accumulate(lengths, initial=0))
    for index, output in enumerate(operator.outputs):
        graph.emit(_along(graph, x, axis, starts[index], starts[index + 1]), x, output=output)


def _slice(graph: Importer, operator: Operator) -> None:
    x, starts, lengths = operator.inputs[0], known(operator.inputs[1]), known(operator.inputs[2])
    bounds = (
        (start, None if length == -1 else start + length, None)
        for start, length in zip(starts, lengths, strict=True)
    )
    graph.emit(Slice(tuple(bounds)), x, output=operator.outputs[0])


def _strided_slice(graph: Importer, operator: Operator) -> None:
    x, output = operator.inputs[0], operator.outputs[0]
    starts, stops, steps = map(known, operator.inputs[1:])

    def flagged(mask: str, index: int) -> bool:
        return bool(operator.options.get(f"{mask}Mask", 0) >> index & 1)

    rank = len(graph.shape(x))
    bounds: list[Any] = []
    kept: list[int | None] = []  # for each axis of the output, the input's; None for a new one
    for index, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if flagged("ellipsis", index):
            later = sum(not flagged("newAxis", i) for i in range(index + 1, len(starts)))
            kept += range(len(bounds), rank - later)
            bounds += [_ALL] * (rank - later - len(bounds))
        elif flagged("newAxis", index):
            kept.append(None)
        elif flagged("shrinkAxis", index):
            start = 0 if flagged("begin", index) else start
            bounds.append((start, None if start == -1 else start + 1, None))
        else:
            stop = start + stop if operator.options.get("offset") else stop
            kept.append(len(bounds))
            bounds.append(
                (None if flagged("begin", index) else start, None if flagged("end", index) else stop, step)
            )
    kept += range(len(bounds), rank)
    if kept == list(range(rank)):
        graph.emit(Slice(tuple(bounds)), x, output=output)
        return
    part = graph.emit(Slice(tuple(bounds)), x)
    part.free = x.free
    sizes = graph.sizes(part)
    _reshaped(graph, part, [1 if axis is None else sizes[axis] for axis in kept], output)


def _reverse(graph: Importer, operator: Operator) -> None:
    x = operator.inputs[0]
    rank = len(graph.shape(x))
    axes = {axis % rank for axis in known(operator.inputs[1])}
    bounds = tuple((None, None, -1) if axis in axes else _ALL for axis in range(rank))
    graph.emit(Slice(bounds), x, output=operator.outputs[0])


def _gather(graph: Importer, operator: Operator) -> None:
    x, indices = operator.inputs if operator.code == "GATHER" else operator.inputs[::-1]
    axis, batch_axes = operator.options.get("axis", 0), operator.options.get("batchDims", 0)
    if batch_axes and {axis + 1, batch_axes + 1, len(graph.shape(indices))} != {len(graph.shape(x))}:
        raise QjaxError("qjax gathers with batch_dims only along the last axis.")
    graph.emit((GatherElements if batch_axes else Gather)(axis), x, indices, output=operator.outputs[0])


def _pad(graph: Importer, operator: Operator) -> None:
    x, widths, *fill = operator.inputs
    mode = MIRROR_MODES[operator.options.get("mode", 0)] if operator.code == "MIRROR_PAD" else "constant"
    value = float(_scalar(fill[0])) if fill and fill[0] is not None else 0.0
    graph.emit(Pad(tuple(map(tuple, known(widths))), mode, value), x, output=operator.outputs[0])


def _broadcast_to(graph: Importer, operator: Operator) -> None:
    graph.emit(Broadcast(tuple(known(operator.inputs[1]))), operator.inputs[0], output=operator.outputs[0])


def _fill(graph: Importer, operator: Operator) -> None:
    graph.emit(Broadcast(tuple(known(operator.inputs[0]))), operator.inputs[1], output=operator.outputs[0])


def _zeros_like(graph: Importer, operator: Operator) -> None:
    x, output = operator.inputs[0], operator.outputs[0]
    graph.emit(Broadcast(tuple(graph.sizes(x))), Tensor.constant("zero", 0, x.dtype), output=output)


def _tile(graph: Importer, operator: Operator) -> None:
    x, repeats = operator.inputs[0], known(operator.inputs[1])
    pairs = list(zip(repeats, graph.sizes(x), strict=True))
    spaced = _reshaped(graph, x, [part for _, size in pairs for part in (1, size)])
    repeated = graph.emit(Broadcast(tuple(part for count, _ in pairs for part in (count, 1))), spaced)
    _reshaped(graph, repeated, [count * size for count, size in pairs], operator.outputs[0])


def _shuffled(
    graph: Importer, x: Tensor, split: list[Any], order: list[int], joined: list[Any], output: Tensor | None
) -> Tensor:
    return _reshaped(graph, graph.emit(Transpose(tuple(order)), _reshaped(graph, x, split)), joined, output)


def _depth_and_space(graph: Importer, operator: Operator) -> None:
    x, block = operator.inputs[0], operator.options["blockSize"]
    batch, height, width, depth = graph.sizes(x)
    if operator.code == "DEPTH_TO_SPACE":
        split = [batch, height, width, block, block, depth // block**2]
        joined = [batch, height * block, width * block, depth // block**2]
    else:
        split = [batch, height // block, block, width // block, block, depth]
        joined = [batch, height // block, width // block, depth * block**2]
    _shuffled(graph, x, split, [0, 1, 3, 2, 4, 5], joined, operator.outputs[0])


def _space_to_batch(graph: Importer, operator: Operator) -> None:
    """Converters wrap dilated convolutions in this and its inverse."""
    x, blocks, pads = operator.inputs[0], known(operator.inputs[1]), known(operator.inputs[2])
    (_, *sizes, depth), count = graph.sizes(x), len(blocks)
    padded = graph.emit(Pad(((0, 0), *map(tuple, pads), (0, 0))), x)
    cells = [(size + sum(pad)) // block for size, pad, block in zip(sizes, pads, blocks, strict=True)]
    split = [-1, *(part for pair in zip(cells, blocks, strict=True) for part in pair), depth]
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1]
    _shuffled(graph, padded, split, order, [-1, *cells, depth], operator.outputs[0])


def _batch_to_space(graph: Importer, operator: Operator) -> None:
    x, blocks, crops = operator.inputs[0], known(operator.inputs[1]), known(operator.inputs[2])
    (_, *cells, depth), count = graph.sizes(x), len(blocks)
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1]
    sizes = [cell * block for cell, block in zip(cells, blocks, strict=True)]
    whole = _shuffled(graph, x, [*blocks, -1, *cells, depth], order, [-1, *sizes, depth], None)
    bounds = (_ALL, *((before, -after or None, None) for before, after in crops))
    graph.emit(Slice(bounds), whole, output=operator.outputs[0])


def _shape(graph: Importer, operator: Operator) -> None:
    sizes = graph.sizes(operator.inputs[0])
    graph.define(operator.outputs[0], len(sizes) if operator.code == "RANK" else np.array(sizes, object))


def _product(graph: Importer, operator: Operator) -> None:
    sizes = known(operator.inputs[0])
    if np.ndim(sizes) != 1:
        raise QjaxError("qjax takes this product only of a shape.")
    product = np.array(math.prod(sizes), object)
    graph.define(operator.outputs[0], product[None] if operator.options.get("keepDims") else product)


def _range(graph: Importer, operator: Operator) -> None:
    bounds = [_scalar(tensor) for tensor in operator.inputs]
    if any(isinstance(bound, Size) for bound in bounds):
        graph.emit(Arange(*bounds), output=operator.outputs[0])
    else:
        check_tensor("its result", [(bounds[1] - bounds[0]) // bounds[2]])
        graph.define(operator.outputs[0], np.arange(*bounds).astype(operator.outputs[0].dtype))


def _top_k(graph: Importer, operator: Operator) -> None:
    x, (values, indices) = operator.inputs[0], operator.outputs
    graph.emit(TopIndices(_scalar(operator.inputs[1])), x, output=indices)
    graph.emit(GatherElements(-1), x, indices, output=values)


CONVERTERS: dict[str, Converter] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": _split,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": _gather,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _pad,
    "BROADCAST_TO": _broadcast_to,
    "FILL": _fill,
    "ZEROS_LIKE": _zeros_like,
    "TILE": _tile,
    "DEPTH_TO_SPACE": _depth_and_space,
    "SPACE_TO_DEPTH": _depth_and_space,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "SHAPE": _shape,
    "RANK": _shape,
    "REDUCE_PROD": _product,
    "RANGE": _range,
    "TOPK_V2": _top_k,
}
