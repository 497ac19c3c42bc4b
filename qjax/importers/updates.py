"""Reading and writing a tensor at indices. A write chooses between old and new values, on codes."""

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
    places = _places(g, g.reshape(indices, (written, depth)), grid)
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


def gather(g: Context, x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """`x [*batch, *grid, *rest]` at `indices [*batch, ..., len(grid)]`, as `[*batch, ..., *rest]`."""
    sizes, end = g.sizes(x), batch_axes + indices.shape[-1]
    if end > x.rank or x.shape[:batch_axes] != indices.shape[:-1][:batch_axes]:
        raise ValueError(f"the indices {indices.shape} do not fit the shape {x.shape}")
    batch, grid, rest = sizes[:batch_axes], sizes[batch_axes:end], sizes[end:]
    places = _places(g, indices, grid)
    if batch:
        starts = g.add(Multiply(), g.add(Arange(0, math.prod(batch))), _sizes(math.prod(grid)))
        places = g.add(Add(), places, g.reshape(starts, (*batch, *[1] * (places.rank - batch_axes))))
    return g.add(Gather(0), g.reshape(x, (math.prod(sizes[:end]), *rest)), places)


def _places(g: Context, indices: Value, grid: list[Any]) -> Value:
    """Where `indices [..., len(grid)]` lie in the flattened grid. Negative ones count from the end."""
    wrapped = g.add(Add(), indices, _sizes(grid))
    indices = g.add(Where(), g.add(Compare("lt"), indices, Value.known(0)), wrapped, indices)
    strides = _sizes([math.prod(grid[axis + 1 :]) for axis in range(len(grid))])
    steps = g.add(Multiply(), _within(g, indices, [n - 1 for n in grid]), strides)
    return g.add(Sum((indices.rank - 1,)), steps)


def _sizes(sizes: Any) -> Value:
    return Value.known(np.array(sizes, object))


def _within(g: Context, indices: Value, highest: Any) -> Value:
    return g.add(Minimum(), g.add(Maximum(), indices, Value.known(0)), _sizes(highest))
