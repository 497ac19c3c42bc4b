"""Rules for reading and writing at a position that is only known when the model runs, as in a cache.

A write is a choice, value by value, between the old and the new. So it runs on codes in every target.
"""

from typing import Any

import numpy as np
from jax import lax

from qjax.graph.jax_dims import JaxDim
from qjax.graph.op import Op
from qjax.importers.jaxpr.indexing import as_int32, clamped, component, counts, within
from qjax.importers.jaxpr.writer import Writer, output_shape, rule
from qjax.ops.arithmetic import Add, Subtract
from qjax.ops.discrete import Compare
from qjax.ops.indexing import GatherElements
from qjax.ops.movement import Gather
from qjax.ops.requantize import Where


@rule("dynamic_slice")
def _dynamic_slice(w: Writer, equation: Any, x: str, *starts: str) -> str:
    shape, bounds = output_shape(equation), {}
    for axis, (start, size) in enumerate(zip(starts, w.shapes[x], strict=True)):
        if shape[axis] == size:
            continue
        if w.is_constant(start) or start in w.dimension_values:
            first = int(w.value(start)) if w.is_constant(start) else w.dimension_values[start]
            bounds[axis] = clamped(first, shape[axis], size)
        else:
            indices = w.add_broadcasting(Add(), within(w, start, size - shape[axis]), w.arange(shape[axis]))
            x = w.add(
                Gather(axis), x, indices, shape=(*w.shapes[x][:axis], shape[axis], *w.shapes[x][axis + 1 :])
            )
    return w.slice(x, bounds, shape)


@rule("dynamic_update_slice")
def _dynamic_update(w: Writer, equation: Any, x: str, update: str, *starts: str) -> str:
    return _overwrite(w, x, update, dict(enumerate(starts)), clips=True)


@rule("scatter")
def _scatter(w: Writer, equation: Any, x: str, indices: str, update: str) -> str | None:
    """`x.at[:, position].set(...)`, with one position for all rows or with one for each."""
    numbers, shape, grid = equation.params["dimension_numbers"], w.shapes[x], w.shapes[indices][:-1]
    starts = {axis: component(w, indices, k) for k, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    rows = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    if len(grid) == 1 and not rows:
        rows = dict(enumerate(a for a in numbers.inserted_window_dims if counts(w, starts[a], shape[a])))
    if list(rows) != list(range(len(grid))) or list(rows.values()) != sorted(rows.values()):
        return None
    # For each axis of the update, the axis of `x` that it runs along.
    windows = (
        axis for axis in range(len(shape)) if axis not in (*numbers.inserted_window_dims, *rows.values())
    )
    others = iter(rows.values())
    axes = [
        next(windows if j in numbers.update_window_dims else others) for j in range(len(w.shapes[update]))
    ]
    sizes = dict(zip(axes, w.shapes[update], strict=True))
    update = w.reshape(
        w.transpose(update, np.argsort(axes).tolist()), [sizes.get(a, 1) for a in range(len(shape))]
    )
    by_row = [size if axis in rows.values() else 1 for axis, size in enumerate(shape)] if rows else []
    starts = {axis: w.reshape(start, by_row) for axis, start in starts.items() if axis not in rows.values()}
    return _overwrite(w, x, update, starts, clips=equation.params["mode"] == lax.GatherScatterMode.CLIP)


def _overwrite(w: Writer, x: str, update: str, starts: dict[int, str], clips: bool) -> str:
    """`x` with a block of its own rank written at these starts, which broadcast against it.

    A block that overhangs is moved inside if it `clips`, and otherwise dropped.
    """
    shape, tests = w.shapes[x], []

    def test(function: str, a: str, b: JaxDim | str) -> None:
        tests.append(w.add_broadcasting(Compare(function), a, b if isinstance(b, str) else w.size_value(b)))

    for axis, size in enumerate(shape):
        length = w.shapes[update][axis]
        if length == size and (clips or axis not in starts):
            continue
        start = w.size_value(0) if axis not in starts else as_int32(w, starts[axis])
        if clips:
            start = within(w, start, size - length)
        elif length != 1:
            test("ge", start, 0)
            test("le", start, size - length)
        places = w.reshape(w.arange(size), (size, *[1] * (len(shape) - axis - 1)))
        if length == 1:
            test("eq", places, start)
            continue
        offsets = w.add_broadcasting(Subtract(), places, start)
        test("ge", offsets, 0)
        test("lt", offsets, length)
        spread = (*w.shapes[update][:axis], size, *w.shapes[update][axis + 1 :])
        offsets = within(w, offsets, length - 1)
        op: Op = GatherElements(axis) if w.shapes[start] else Gather(axis)
        offsets = w.expand(offsets, spread) if w.shapes[start] else w.reshape(offsets, (size,))
        update = w.add(op, update, offsets, shape=spread)
    if not tests:
        return update
    inside, *more = tests
    for other in more:
        inside = w.add_broadcasting(Compare("and"), inside, other)
    return w.add_broadcasting(Where(), inside, update, x)
