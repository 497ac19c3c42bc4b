"""From the ops that move values to TFLite operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.axes import broadcast_size, picked
from qjax.targets.litert.export.context import Call, Emitter, LitertExport
from qjax.targets.litert.file.flatbuffer import MIRROR_MODES, Tensor

_SLICE_RANK = 5  # the most axes that STRIDED_SLICE takes


def transpose(file: LitertExport, x: Tensor, permutation: Sequence[int]) -> Tensor:
    free = tuple(place for place, axis in enumerate(permutation) if axis in x.free)
    like = x.replace(shape=tuple(x.shape[axis] for axis in permutation), free=free)
    return file.add("TRANSPOSE", [x, file.constant(permutation)], like)


def sliced(file: LitertExport, x: Tensor, bounds: Sequence[Any], like: Tensor | None = None) -> Tensor:
    """`x[start:stop:step, ...]`. Bounds that hold sizes need `like`, the result's shape."""
    bounds = [*bounds, *[(None,) * 3] * (len(x.shape) - len(bounds))]
    if like is None:
        shape = tuple(len(range(size)[slice(*triple)]) for size, triple in zip(x.shape, bounds, strict=True))
        like = x.replace(shape=shape)
    starts, stops, steps = zip(*bounds, strict=True)
    begin, end = (sum((bound is None) << axis for axis, bound in enumerate(side)) for side in (starts, stops))
    vectors = [
        file.vector([default if bound is None else bound for bound in side])
        for side, default in ((starts, 0), (stops, 0), (steps, 1))
    ]
    return file.add("STRIDED_SLICE", [x, *vectors], like.on_grid_of(x), beginMask=begin, endMask=end)


def pad(file: LitertExport, x: Tensor, widths: Sequence[Any], fill: Tensor | None = None) -> Tensor:
    """Pads with zero unless there is a `fill`."""
    like = x.replace(shape=tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)))
    return file.add("PADV2" if fill else "PAD", [x, file.constant(widths), *([fill] if fill else [])], like)


def take(file: LitertExport, x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
    like = x.replace(shape=(*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))
    return file.add("GATHER", [x, file.constant(indices)], like, axis=axis)


def _pad(call: Call) -> Tensor:
    file, op, x = call.file, call.op, call.input()
    if op.mode not in ("constant", *MIRROR_MODES):
        padded = [size for size, pair in zip(call.input_sizes, op.widths, strict=True) if any(pair)]
        file.require_fixed((op, *padded), f"pads in the mode {op.mode!r}, which LiteRT lacks")
        for axis, pair in enumerate(op.widths):
            x = take(file, x, np.pad(np.arange(x.shape[axis]), pair, op.mode), axis) if any(pair) else x
        return call.kept(x)
    widths = file.vector([width for pair in op.widths for width in pair])
    pairs = widths.replace(shape=(len(op.widths), 2))
    if widths.data is None:
        widths = file.reshape(widths, pairs.shape, pairs)
    else:
        widths = widths.rearranged(widths.data.reshape(pairs.shape), 0)
    if op.mode != "constant":
        return call.move("MIRROR_PAD", x, widths, mode=MIRROR_MODES.index(op.mode))
    if op.value == 0:
        return call.move("PAD", x, widths)
    x = file.convert(x, call.output)
    fill = op.value if x.scale is None else call.carried(call.constant("fill")[0])
    return call.emit("PADV2", x, widths, file.codes_like(x, fill))


def _gather(call: Call) -> Tensor:
    file, (x, indices) = call.file, call.inputs()
    axis = call.op.axis % len(x.shape)
    if indices.data is not None:
        positions, length = indices.data.astype(np.int64), x.shape[axis]
        if axis not in x.free:
            positions = np.clip(np.where(positions < 0, positions + length, positions), 0, length - 1)
        elif (positions < 0).any():
            file.require_fixed(call.input_sizes[axis], "counts from the end of an axis, which GATHER cannot")
        if not positions.ndim and axis not in x.free and len(x.shape) <= _SLICE_RANK:
            return _entry(call, x, axis, int(positions))
        indices = file.constant(positions)
    elif indices.dtype != "int32":
        indices = file.add("CAST", [indices], indices.replace(dtype="int32"))
    return call.move("GATHER", x, indices, axis=axis)


def _entry(call: Call, x: Tensor, axis: int, position: int) -> Tensor:
    """One entry of an axis, such as a loop's step, as a slice: accelerators have few other operators."""
    here, others = np.arange(len(x.shape)) == axis, 2 ** len(x.shape) - 1 - 2**axis
    vectors = map(call.file.constant, (position * here, (position + 1) * here, np.ones(len(here))))
    return call.move("STRIDED_SLICE", x, *vectors, beginMask=others, endMask=others, shrinkAxisMask=2**axis)


def _gather_elements(call: Call) -> Tensor:
    """Along the last axis this is a GATHER in which every other axis counts as a batch."""
    file, (x, indices) = call.file, call.inputs()
    last, axis = len(x.shape) - 1, call.op.axis % len(x.shape)
    order = (*range(axis), *range(axis + 1, last + 1), axis)
    shapes = (picked(file.shapes[name], order[:-1]) for name in call.node.inputs)
    if any((a == 1) != (b == 1) for a, b in zip(*shapes, strict=True)):
        raise QjaxError("it picks single values only without broadcasting. Broadcast both inputs before.")
    if axis == last:
        return call.move("GATHER", x, indices, axis=last, batchDims=last)
    x, indices = (transpose(file, each, order) for each in (x, indices))
    result = file.add("GATHER", [x, indices], indices.on_grid_of(x), axis=last, batchDims=last)
    return call.kept(transpose(file, result, np.argsort(order).tolist()))


def _top_indices(call: Call) -> Tensor:
    file, op, x = call.file, call.op, call.input()
    if not op.largest or op.axis % len(x.shape) != len(x.shape) - 1:
        raise QjaxError("it ranks only the largest values along the last axis.")
    indices = call.emit("TOPK_V2", x, file.scalar(op.count))
    values = call.output.on_grid_of(x).replace(name=file.fresh(f"{file.scope}:values"))
    file.operators[-1].outputs.insert(0, values)
    return indices


def _broadcast(call: Call) -> Tensor:
    file, x, rank = call.file, call.input(), len(call.output.shape)
    own, wanted = ([*(1,) * (rank - len(sizes)), *sizes] for sizes in (call.input_sizes, call.op.shape))
    shape = file.vector([*map(broadcast_size, own, wanted)])
    return call.move("BROADCAST_TO", x, shape)


def _concat(call: Call) -> Tensor:
    return call.emit(
        "CONCATENATION", *call.aligned(*call.inputs()), axis=call.op.axis % len(call.output.shape)
    )


EMITTERS: dict[str, Emitter] = {
    "identity": lambda call: call.kept(call.input()),
    "requantize": lambda call: call.kept(call.input()),
    "reshape": lambda call: call.kept(call.file.reshape(call.input(), call.op.shape, call.output)),
    "transpose": lambda call: call.kept(transpose(call.file, call.input(), call.op.permutation)),
    "slice": lambda call: call.kept(sliced(call.file, call.input(), call.op.bounds, call.output)),
    "pad": _pad,
    "embedding": _gather,
    "gather": _gather,
    "gather_elements": _gather_elements,
    "top_indices": _top_indices,
    "arange": lambda call: call.emit(
        "RANGE", *map(call.file.scalar, (call.op.start, call.op.stop, call.op.step))
    ),
    "broadcast": _broadcast,
    "concat": _concat,
    "stacked": lambda call: call.move("PACK", *call.inputs(), valuesCount=len(call.node.inputs)),
    "where": lambda call: call.emit("SELECT_V2", call.input(), *call.aligned(*call.inputs()[1:])),
}
