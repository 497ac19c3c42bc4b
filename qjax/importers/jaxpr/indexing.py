"""Rules for indexing. With a symbolic batch, even `x[:, ::2]` is traced as a gather."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from qjax.graph.jax_dims import JaxDim
from qjax.importers.jaxpr.movement import take_one
from qjax.importers.jaxpr.writer import Bounds, Writer, output_shape, rule
from qjax.ops.arithmetic import Add, Maximum, Minimum
from qjax.ops.discrete import Cast, Compare
from qjax.ops.indexing import Arange, GatherElements
from qjax.ops.movement import Gather, Reshape
from qjax.ops.requantize import Concat, Where


def clamped(start: JaxDim, length: JaxDim, size: JaxDim) -> Bounds:
    """A slice that is moved, if need be, to lie within its axis."""
    if start != 0:
        start = jax.core.max_dim(jax.core.min_dim(start, size - length), 0)
    return start, start + length, 1


@rule("gather")
def _gather(w: Writer, equation: Any, x: str, indices: str) -> str | None:
    numbers, lengths = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    if numbers.operand_batching_dims:
        return _gather_by_row(w, equation, x, indices)
    shape = w.shapes[x]
    # For each axis that is not taken whole, the entry of the index vectors that says where to start.
    moving = {axis: k for k, axis in enumerate(numbers.start_index_map) if lengths[axis] != shape[axis]}
    fixed = [shape[axis] if axis in moving else length for axis, length in enumerate(lengths)]
    x = w.slice(x, {axis: (0, length, 1) for axis, length in enumerate(fixed)}, fixed)
    if w.is_constant(indices) and (y := _gather_on_grid(w, equation, x, w.value(indices), moving)):
        return y
    starts = {axis: _known_start(w, indices, entry) for axis, entry in moving.items()}
    # As in `x[:, -2:]` of a free length. Constants alone come here only if they are out of range.
    if not w.is_constant(indices) and starts and all(start is not None for start in starts.values()):
        bounds = {axis: clamped(start, lengths[axis], shape[axis]) for axis, start in starts.items()}
        return w.reshape(w.slice(x, bounds, lengths), output_shape(equation))
    if len(moving) == 2 and all(lengths[axis] == 1 for axis in moving):
        return _gather_by_counted_row(w, equation, x, indices, moving)
    if len(moving) != 1 or lengths[axis := next(iter(moving))] != 1:
        return None
    grid = w.shapes[indices][:-1]
    indices = without_wrapping(w, component(w, indices, moving[axis]), shape[axis])
    y = w.add(Gather(axis), x, indices, shape=(*fixed[:axis], *grid, *fixed[axis + 1 :]))
    places = {other: other + (len(grid) - 1) * (other > axis) for other in range(len(shape)) if other != axis}
    return _arrange(w, equation, y, places, {j: axis + j for j in range(len(grid))})


def _known_start(w: Writer, indices: str, entry: int) -> JaxDim | None:
    """An entry of a lone index vector, if it is a constant or a size."""
    parts = joined.inputs if (joined := w.made_by(indices, Concat)) else (indices,)
    if w.shapes[indices] != (len(parts),):
        return None
    part = view.inputs[0] if (view := w.made_by(parts[entry], Reshape)) else parts[entry]
    return int(w.value(part).item()) if w.is_constant(part) else w.dimension_values.get(part)


def _gather_by_row(w: Writer, equation: Any, x: str, indices: str) -> str | None:
    """Each row has indices of its own for the next axis, as when a text's last real token is picked."""
    numbers, lengths = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    axis, shape, result = len(numbers.operand_batching_dims), w.shapes[x], output_shape(equation)
    leading, grid = tuple(range(axis)), w.shapes[indices][:-1]
    if (
        (numbers.operand_batching_dims, numbers.start_indices_batching_dims) != (leading, leading)
        or numbers.start_index_map[:1] != (axis,)
        or tuple(lengths[axis:]) != (1, *shape[axis + 1 :])
        or numbers.offset_dims != tuple(range(len(grid), len(result)))
    ):
        return None
    rows, rest = (*shape[:axis], math.prod(grid[axis:])), shape[axis + 1 :]
    indices = within(w, component(w, indices, 0), shape[axis] - 1)
    indices = w.expand(w.reshape(indices, (*rows, *[1] * len(rest))), (*rows, *rest))
    return w.reshape(w.add(GatherElements(axis), x, indices, shape=(*rows, *rest)), result)


def _gather_by_counted_row(
    w: Writer, equation: Any, x: str, indices: str, moving: dict[int, int]
) -> str | None:
    """`x[arange(n), positions]` on any two axes, as when each sequence's last state is picked."""
    shape, starts = w.shapes[x], {axis: component(w, indices, entry) for axis, entry in moving.items()}
    row = next((axis for axis in starts if counts(w, starts[axis], shape[axis])), None)
    if row is None:
        return None
    (axis,) = starts.keys() - {row}
    result = (*shape[:axis], 1, *shape[axis + 1 :])
    positions = within(w, starts[axis], shape[axis] - 1)
    positions = w.reshape(positions, [size if a == row else 1 for a, size in enumerate(shape)])
    y = w.add(GatherElements(axis), x, w.expand(positions, result), shape=result)
    return _arrange(w, equation, y, {a: a for a in range(len(shape)) if a != row}, {0: row})


def _gather_on_grid(
    w: Writer, equation: Any, x: str, indices: np.ndarray, moving: dict[int, int]
) -> str | None:
    """One slice or gather for each axis, where each follows an axis of the indices of its own, or none."""
    lengths, grid = equation.params["slice_sizes"], indices.shape[:-1]
    fills = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    followed: dict[int, int] = {}
    for axis, entry in moving.items():
        starts, shape = indices[..., entry].astype(np.int64), list(w.shapes[x])
        varying = [j for j in range(len(grid)) if np.diff(starts, axis=j).any()]
        if (
            not starts.size
            or len(varying) > 1
            or followed.keys() & varying
            or (varying and lengths[axis] != 1)
        ):
            return None
        size = shape[axis]
        if not jax.export.is_symbolic_dim(size) and not jax.export.is_symbolic_dim(lengths[axis]):
            if fills and (starts.min() < 0 or starts.max() + lengths[axis] > size):
                return None
            starts = starts.clip(0, size - lengths[axis])
        if not varying:
            shape[axis] = lengths[axis]
            x = w.slice(x, {axis: clamped(int(starts.flat[0]), lengths[axis], size)}, shape)
            continue
        followed[varying[0]] = axis
        line = starts[tuple(slice(None) if j in varying else 0 for j in range(len(grid)))]
        shape[axis], steps = len(line), np.unique(np.diff(line))
        if len(steps) == 1 and steps[0] > 0 and not jax.export.is_symbolic_dim(size):
            x = w.slice(x, {axis: (int(line[0]), int(line[-1]) + 1, int(steps[0]))}, shape)
        else:
            x = _pick(w, x, axis, line)
    if any(size != 1 and j not in followed for j, size in enumerate(grid)):
        return None
    places = {axis: axis for axis in range(len(lengths)) if axis not in followed.values()}
    return _arrange(w, equation, x, places, followed)


def _pick(w: Writer, x: str, axis: int, indices: np.ndarray) -> str:
    """`take(x, indices, axis)`. Nearest-neighbour upsampling by a whole factor needs no indices."""
    before, size, after = w.shapes[x][:axis], w.shapes[x][axis], w.shapes[x][axis + 1 :]
    shape = (*before, len(indices), *after)
    repeats = 0 if jax.export.is_symbolic_dim(size) else len(indices) // size
    if not repeats or not np.array_equal(indices, np.arange(size).repeat(repeats)):
        return w.add(Gather(axis), x, w.constant(indices), shape=shape)
    x = w.reshape(x, (*before, size, 1, *after))
    return w.reshape(w.expand(x, (*before, size, repeats, *after)), shape)


def _arrange(w: Writer, equation: Any, y: str, of_operand: dict[int, int], of_indices: dict[int, int]) -> str:
    """`y` in the gather's layout, given where in `y` the operand's and the indices' axes are."""
    numbers, shape = equation.params["dimension_numbers"], output_shape(equation)
    kept = (axis for axis in range(equation.invars[0].aval.ndim) if axis not in numbers.collapsed_slice_dims)
    grid = iter(range(len(shape)))
    wanted = [
        of_operand.get(next(kept)) if position in numbers.offset_dims else of_indices.get(next(grid))
        for position in range(len(shape))
    ]
    # Axes of size 1 stay where they are, since the reshape drops or moves them anyway.
    larger = iter(axis for axis in wanted if axis is not None and w.shapes[y][axis] != 1)
    order = [axis if size == 1 else next(larger) for axis, size in enumerate(w.shapes[y])]
    return w.reshape(w.transpose(y, order), shape)


def component(w: Writer, indices: str, entry: int) -> str:
    """One entry of each index vector. `vmap` builds the vectors by joining their entries."""
    *grid, length = w.shapes[indices]
    joined = w.made_by(indices, Concat)
    if joined and joined.op.axis == len(grid) and len(joined.inputs) == length:
        return w.reshape(joined.inputs[entry], grid)
    return take_one(w, indices, len(grid), entry)


def counts(w: Writer, indices: str, size: JaxDim) -> bool:
    """Whether a vector is `arange(size)`."""
    if w.shapes[indices] != (size,):
        return False
    if w.is_constant(indices):
        return np.array_equal(w.value(indices), np.arange(size))
    node = w.made_by(without_wrapping(w, indices, size), Arange)
    return node is not None and node.op == Arange(0, w.sizes(size))


def as_int32(w: Writer, index: str) -> str:
    return index if w.builder.specs[index].dtype == np.int32 else w.add_broadcasting(Cast("int32"), index)


def within(w: Writer, index: str, highest: JaxDim) -> str:
    index = w.add_broadcasting(Maximum(), as_int32(w, index), w.size_value(0))
    return w.add_broadcasting(Minimum(), index, w.size_value(highest))


def without_wrapping(w: Writer, indices: str, size: JaxDim) -> str:
    """`i` for `where(i < 0, i + size, i)`, which `Gather` computes itself."""
    if choice := w.made_by(indices, Where):
        negative, wrapped, plain = (
            w.made_by(choice.inputs[0], Compare),
            w.made_by(choice.inputs[1], Add),
            choice.inputs[2],
        )
        if negative and wrapped and negative.op.function == "lt":
            expected = ((negative, 0), (wrapped, size))
            if all(n.inputs[0] == plain and _is_scalar(w, n.inputs[1], value) for n, value in expected):
                return plain
    return indices


def _is_scalar(w: Writer, tensor: str, value: JaxDim) -> bool:
    if tensor in w.dimension_values:
        return value == w.dimension_values[tensor]
    return w.is_constant(tensor) and not w.shapes[tensor] and value == int(w.value(tensor))
