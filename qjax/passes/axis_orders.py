"""Orders of axes, and how each op is written for an input that is stored in another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from qjax.graph.op import Op
from qjax.ops.discrete import ArgMax
from qjax.ops.movement import Broadcast, Gather, Pad, Slice
from qjax.ops.pooling import Reduction

# The source's axes, in the order that they are stored: (0, 2, 3, 1) for NCHW held as NHWC.
Order = tuple[int, ...]


def places(axes: Sequence[int], order: Sequence[int]) -> Order:
    """Where each of `axes` stands in `order`."""
    return tuple(order.index(axis) for axis in axes)


def picked(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def along(op: Any, order: Order) -> Op:
    return dataclasses.replace(op, axis=order.index(op.axis % len(order)))


def _without(order: Order, axes: Sequence[int]) -> Order:
    kept = [axis for axis in order if axis not in axes]
    return places(kept, sorted(kept))


def reordered(op: Op, order: Order, result_rank: int) -> tuple[Op, Order] | None:
    """The op for a first input that is stored in `order`, and the order of its result; if there is one."""
    rank = len(order)
    if order == tuple(range(rank)):
        return None
    if isinstance(op, Pad):
        return dataclasses.replace(op, widths=picked(op.widths, order)), order
    if isinstance(op, Slice):
        return Slice(picked((*op.bounds, *((None, None, None),) * rank), order)), order
    if isinstance(op, Broadcast) and result_rank == rank:
        return Broadcast(picked((*(1,) * (rank - len(op.shape)), *op.shape), order)), order
    if isinstance(op, Reduction):
        axes = [axis % rank for axis in op.axes]
        moved = dataclasses.replace(op, axes=tuple(sorted(places(axes, order))))
        return moved, order if op.keepdims else _without(order, axes)
    if isinstance(op, ArgMax):
        return along(op, order), order if op.keepdims else _without(order, [op.axis % rank])
    if isinstance(op, Gather):
        taken, added = op.axis % rank, result_rank - rank
        grown = (range(axis + added * (axis > taken), axis + added * (axis >= taken) + 1) for axis in order)
        return along(op, order), tuple(axis for axes in grown for axis in axes)
    return None
