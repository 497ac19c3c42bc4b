"""Writes the ops that move or pick values."""

from typing import Any

import numpy as np

from qjax.graph.graph import Node
from qjax.passes.axis_orders import Order, reordered
from qjax.targets.onnxruntime.export.context import Exporter
from qjax.targets.onnxruntime.export.layers import Writer

_INT64 = np.iinfo(np.int64)


def _in_place(file: Exporter, node: Node, op: Any) -> tuple[Any, Order | None, Order | None]:
    """The op for its input as that is held, if there is one; with the orders of the input and the result."""
    order = file.order(node.inputs[0])
    moved = reordered(op, order, file.rank(node.output))
    return (op, None, None) if moved is None else (moved[0], order, moved[1])


def _identity(file: Exporter, node: Node, op: Any) -> None:
    order = file.order(node.inputs[0])
    file.moved(node, file.movable(node, order), order)


def _transpose(file: Exporter, node: Node, op: Any) -> None:
    """No operator: the same values are now held in another order."""
    order = file.order(node.inputs[0])
    file.moved(node, file.movable(node, order), tuple(map(op.permutation.index, order)))


def _reshape(file: Exporter, node: Node, op: Any) -> None:
    file.moved(node, file.reshape(file.movable(node, file.row_major_order(node.inputs[0])), op.shape))


def _broadcast(file: Exporter, node: Node, op: Any) -> None:
    op, order, result_order = _in_place(file, node, op)
    file.moved(node, file.op("Expand", file.movable(node, order), file.vector(op.shape)), result_order)


def _slice(file: Exporter, node: Node, op: Any) -> None:
    op, order, result_order = _in_place(file, node, op)
    x = file.movable(node, order)
    cuts = [_cut(axis, *triple) for axis, triple in enumerate(op.bounds) if triple != (None, None, None)]
    if cuts:
        x = file.op("Slice", x, *map(file.vector, zip(*cuts, strict=True)))
    file.moved(node, x, result_order)


def _cut(axis: int, start: Any, stop: Any, step: int | None) -> tuple[Any, Any, int, int]:
    first, last = (0, _INT64.max) if (step or 1) > 0 else (-1, _INT64.min)
    return first if start is None else start, last if stop is None else stop, axis, step or 1


def _gather(file: Exporter, node: Node, op: Any) -> None:
    op, order, result_order = _in_place(file, node, op)
    indices = file.real(node.inputs[1])
    if file.specs[node.inputs[1]].dtype != np.int32:
        indices = file.cast(indices, np.int32)
    file.moved(node, file.op("Gather", file.movable(node, order), indices, axis=op.axis), result_order)


def _pad(file: Exporter, node: Node, op: Any) -> None:
    op, order, result_order = _in_place(file, node, op)
    x, source = file.movable(node, order), node.inputs[0]
    if op.mode == "symmetric":
        file.moved(node, _mirrored(file, x, op.widths), result_order)
        return
    fill = (
        file.quantizer(source)[1]
        if file.moves_codes(node)
        else np.asarray(op.value, file.specs[source].dtype)
    )
    widths = file.vector([pair[side] for side in (0, 1) for pair in op.widths])
    file.moved(
        node, file.op("Pad", x, widths, fill if op.mode == "constant" else None, mode=op.mode), result_order
    )


def _mirrored(file: Exporter, x: str, widths: Any) -> str:
    """ONNX's Pad has no mode that repeats the edge in its mirror image."""
    for axis, (before, after) in enumerate(widths):
        cuts = {0: (before - 1, _INT64.min)} if before else {}
        cuts |= {2: (-1, -1 - after)} if after else {}
        parts = {
            place: file.op("Slice", x, *(file.vector([value]) for value in (*cut, axis, -1)))
            for place, cut in cuts.items()
        }
        if parts:
            x = file.op("Concat", *(part for _, part in sorted((parts | {1: x}).items())), axis=axis)
    return x


def _argmax(file: Exporter, node: Node, op: Any) -> None:
    op, order, result_order = _in_place(file, node, op)
    x = (file.stored if file.is_integer(node) else file.real)(node.inputs[0], order)
    index = file.op("ArgMin" if op.minimum else "ArgMax", x, axis=op.axis, keepdims=int(op.keepdims))
    file.keep(node, file.cast(file.named(node, index), np.int32), result_order)


def _top_indices(file: Exporter, node: Node, op: Any) -> None:
    values = file.op(
        "TopK", file.real(node.inputs[0]), file.vector([op.count]), axis=op.axis, largest=int(op.largest)
    )
    file.nodes[values].output.append(indices := file.fresh(f"{values}/indices"))
    file.named(node, values)
    file.keep(node, file.cast(indices, np.int32))


def _gather_elements(file: Exporter, node: Node, op: Any) -> None:
    file.moved(node, file.op("GatherElements", file.movable(node), file.real(node.inputs[1]), axis=op.axis))


def _arange(file: Exporter, node: Node, op: Any) -> None:
    bounds = (file.op("Squeeze", file.vector([bound])) for bound in (op.start, op.stop, op.step))
    file.keep(node, file.cast(file.named(node, file.op("Range", *bounds)), np.int32))


def _cumulative_sum(file: Exporter, node: Node, op: Any) -> None:
    file.finish(node, file.op("CumSum", file.real(node.inputs[0]), np.int64(op.axis)))


WRITERS: dict[str, Writer] = {
    "arange": _arange,
    "argmax": _argmax,
    "broadcast": _broadcast,
    "cumulative_sum": _cumulative_sum,
    "embedding": _gather,
    "gather": _gather,
    "gather_elements": _gather_elements,
    "identity": _identity,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "top_indices": _top_indices,
    "transpose": _transpose,
}
