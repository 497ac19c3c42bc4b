"""Writing into a tensor, as into a cache: a choice between old and new values, which runs on codes."""

import math
from typing import Any

import numpy as np

from qjax.importers import operators
from qjax.importers.context import Context
from qjax.importers.values import Value
from qjax.ops.arithmetic import Add, Maximum, Minimum, Multiply, Subtract
from qjax.ops.discrete import Compare
from qjax.ops.indexing import Arange
from qjax.ops.movement import Gather
from qjax.ops.pooling import ReduceMax, Sum
from qjax.ops.requantize import Where


def update_slice(g: Context, x: Value, update: Value, starts: Value) -> Value:
    """`x` with a block written at these starts. One that overhangs is moved inside."""
    tests = []
    for axis, (size, length) in enumerate(zip(g.sizes(x), g.sizes(update), strict=True)):
        if g.example(length) > g.example(size):
            raise ValueError(f"it writes {update.shape} into {x.shape}")
        if g.resolved(size - length) == 0:
            continue
        start = _within(g, g.add(Gather(0), starts, Value.known(axis)), size - length)
        offsets = g.add(Subtract(), g.add(Arange(0, size)), start)
        inside = _within(g, offsets, length - 1)
        tests.append(g.reshape(g.add(Compare("eq"), offsets, inside), (size, *[1] * (x.rank - axis - 1))))
        update = update if length == 1 else g.add(Gather(axis), update, inside)
    return g.add(Where(), operators.fold(g, Compare("and"), tests), update, x) if tests else update


def scatter(g: Context, x: Value, indices: Value, updates: Value) -> Value:
    """`x` with `updates [..., *rest]` at `indices [..., depth]` of its leading axes. The last write wins."""
    sizes, depth = g.sizes(x), indices.shape[-1]
    grid, rest = sizes[:depth], sizes[depth:]
    count, written = math.prod(grid), math.prod(g.sizes(indices)[:-1])
    indices = g.reshape(indices, (written, depth))
    wrapped = g.add(Add(), indices, _sizes(grid))
    indices = g.add(Where(), g.add(Compare("lt"), indices, Value.known(0)), wrapped, indices)
    strides = _sizes([math.prod(grid[axis + 1 :]) for axis in range(depth)])
    places = g.add(Sum((1,)), g.add(Multiply(), _within(g, indices, [n - 1 for n in grid]), strides))
    # For each place, which update it takes, or -1.
    if places.constant and isinstance(count, int):
        table = np.full(count, -1)
        table[places.data] = np.arange(written)
        sources = Value.known(table)
    else:
        hits = g.add(Compare("eq"), g.reshape(g.add(Arange(0, count)), (count, 1)), places)
        sources = g.add(ReduceMax((1,)), g.add(Where(), hits, g.add(Arange(0, written)), Value.known(-1)))
    sources = g.reshape(sources, grid)
    new = g.add(Gather(0), g.reshape(updates, (written, *rest)), g.add(Maximum(), sources, Value.known(0)))
    is_new = g.reshape(g.add(Compare("ge"), sources, Value.known(0)), (*grid, *[1] * len(rest)))
    return g.add(Where(), is_new, new, x)


def _sizes(sizes: Any) -> Value:
    return Value.known(np.array(sizes, object))


def _within(g: Context, indices: Value, highest: Any) -> Value:
    return g.add(Minimum(), g.add(Maximum(), indices, Value.known(0)), _sizes(highest))
