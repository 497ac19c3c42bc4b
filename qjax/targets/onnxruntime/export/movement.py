"""Emits the ops that move or pick values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qjax.graph.axes import Order
from qjax.graph.graph import Node
from qjax.targets.onnxruntime.export.context import Emitter, OnnxExport, int64s

_INT64 = np.iinfo(np.int64)


def _in_place(file: OnnxExport, op: Any) -> tuple[Any, Order | None, Order | None]:
    """The op for its input as that is held, if there is one; with the orders of the input and the result."""
    order = file.order(file.node.inputs[0])
    if op.pointwise or op.along_axis:
        return op if op.pointwise else op.along(order), order, order
    moved = op.reordered(order, file.rank(file.node.output))
    return (op, None, None) if moved is None else (moved[0], order, moved[1])


def _moving(move: Callable[[OnnxExport, Any, str], str]) -> Emitter:
    """`move` gets the op and its first input, as codes where it can, and returns the result."""

    def emitter(file: OnnxExport, node: Node, op: Any) -> None:
        op, order, result_order = _in_place(file, op)
        file.moved(move(file, op, file.movable(order)), result_order)

    return emitter


def _transpose(file: OnnxExport, node: Node, op: Any) -> None:
    """No operator: the same values are now held in another order."""
    order = file.order(node.inputs[0])
    file.moved(file.movable(order), tuple(map(op.permutation.index, order)))


def _reshape(file: OnnxExport, node: Node, op: Any) -> None:
    """The input is taken as it is held if only axes of length 1 are out of place."""
    order, sizes = file.order(node.inputs[0]), file.sizes(node.inputs[0])
    longer = [axis for axis in order if sizes[axis] != 1]
    file.moved(file.reshape(file.movable(order if longer == sorted(longer) else None), op.shape))


def _slice(file: OnnxExport, op: Any, x: str) -> str:
    return file.sliced(x, [_cut(axis, *cut) for axis, cut in enumerate(op.bounds) if cut != (None,) * 3])


def _cut(axis: int, start: Any, stop: Any, step: int | None) -> tuple[Any, Any, int, int]:
    first, last = (0, _INT64.max) if (step or 1) > 0 else (-1, _INT64.min)
    return first if start is None else start, last if stop is None else stop, axis, step or 1


def _gather(file: OnnxExport, op: Any, x: str) -> str:
    indices = file.real(file.node.inputs[1])
    if file.specs[file.node.inputs[1]].dtype != np.int32:
        indices = file.cast(indices, np.int32)
    return file.op("Gather", x, indices, axis=op.axis)


def _pad(file: OnnxExport, op: Any, x: str) -> str:
    if op.mode == "symmetric":  # ONNX's Pad has no mode that repeats the edge in its mirror image
        file.require_fixed(op, "mirrors a border whose width follows that size")
        for axis, (before, after) in enumerate(op.widths):
            front = [file.sliced(x, [_cut(axis, before - 1, None, -1)])] if before else []
            back = [file.sliced(x, [_cut(axis, -1, -1 - after, -1)])] if after else []
            x = file.op("Concat", *front, x, *back, axis=axis) if front or back else x
        return x
    source = file.node.inputs[0]
    fill = file.zero(source) if file.moves_codes() else np.asarray(op.value, file.specs[source].dtype)
    widths = file.vector([pair[side] for side in (0, 1) for pair in op.widths])
    return file.op("Pad", x, widths, fill if op.mode == "constant" else None, mode=op.mode)


def _argmax(file: OnnxExport, node: Node, op: Any) -> None:
    op, order, result_order = _in_place(file, op)
    x = (file.stored if file.is_integer(node) else file.real)(node.inputs[0], order)
    index = file.op("ArgMin" if op.minimum else "ArgMax", x, axis=op.axis, keepdims=int(op.keepdims))
    file.keep(file.cast(file.named(index), np.int32), result_order)


def _top_indices(file: OnnxExport, node: Node, op: Any) -> None:
    x, count = file.real(node.inputs[0]), file.vector([op.count])
    values = file.named(file.op("TopK", x, count, axis=op.axis, largest=int(op.largest)))
    file.nodes[values].output.append(indices := file.fresh(f"{values}/indices"))
    file.keep(file.cast(indices, np.int32))


def _gather_elements(file: OnnxExport, node: Node, op: Any) -> None:
    """ONNX's operator does not broadcast."""
    inputs, sizes = [file.movable(), file.real(node.inputs[1])], [*map(file.sizes, node.inputs)]
    for index, (own, other) in enumerate((sizes, sizes[::-1])):
        wanted = [b if a == 1 else 1 for a, b in zip(own, other, strict=True)]
        wanted[op.axis] = 1
        if set(wanted) != {1}:
            inputs[index] = file.op("Expand", inputs[index], file.vector(wanted))
    file.moved(file.op("GatherElements", *inputs, axis=op.axis))


def _arange(file: OnnxExport, node: Node, op: Any) -> None:
    bounds = (file.op("Squeeze", file.vector([bound])) for bound in (op.start, op.stop, op.step))
    file.keep(file.cast(file.named(file.op("Range", *bounds)), np.int32))


def _cumulative_sum(file: OnnxExport, node: Node, op: Any) -> None:
    op, order, _ = _in_place(file, op)
    file.finish(file.op("CumSum", file.real(node.inputs[0], order), np.int64(op.axis)), order)


def _stack(file: OnnxExport, node: Node, op: Any) -> None:
    order, read = file.order(node.inputs[-1]), file.stored if file.moves_codes() else file.real
    first = file.constant(int64s([0]))
    steps = [file.op("Unsqueeze", read(name, order), first) for name in node.inputs]
    file.moved(file.op("Concat", *steps, axis=0), (0, *(axis + 1 for axis in order)))


EMITTERS: dict[str, Emitter] = {
    "arange": _arange,
    "argmax": _argmax,
    "broadcast": _moving(lambda file, op, x: file.op("Expand", x, file.vector(op.shape))),
    "cumulative_sum": _cumulative_sum,
    "embedding": _moving(_gather),
    "gather": _moving(_gather),
    "gather_elements": _gather_elements,
    "identity": _moving(lambda file, op, x: x),
    "pad": _moving(_pad),
    "reshape": _reshape,
    "slice": _moving(_slice),
    "stacked": _stack,
    "top_indices": _top_indices,
    "transpose": _transpose,
}
