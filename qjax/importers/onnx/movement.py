"""Converters for constants, shapes and the operators that rearrange values."""

import itertools
import math
from typing import Any

import numpy as np

from qjax.graph.size import Size
from qjax.importers.onnx.context import Context, converts
from qjax.importers.onnx.values import Value, listed, refuse_if
from qjax.limits import check_tensor
from qjax.ops.discrete import Cast, Compare
from qjax.ops.indexing import Arange, GatherElements
from qjax.ops.movement import Broadcast, Gather, Pad, Slice
from qjax.ops.requantize import Concat, Where

_WHOLE = (None, None, None)


@converts("Constant")
def constant(
    g: Context,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    if value is not None:
        return Value.known(value)
    if value_float is not None or value_floats is not None:
        return Value.known(np.asarray(value_floats if value_float is None else value_float, np.float32))
    return Value.known(np.asarray(value_ints if value_int is None else value_int, np.int64))


@converts("Identity")
def identity(g: Context, x: Value) -> Value:
    return x


@converts("Dropout")
def dropout(
    g: Context, x: Value, ratio: Any = None, training_mode: Value | None = None, *, seed: int = 0
) -> Value:
    refuse_if(any(listed(training_mode, "a training mode")), "training mode")
    return x


@converts("Shape")
def shape(g: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return Value.known(np.array(g.sizes(x)[start:end], object))


@converts("Size")
def size(g: Context, x: Value) -> Value:
    return Value.known(math.prod(g.sizes(x)))


@converts("ConstantOfShape")
def constant_of_shape(g: Context, shape: Value, *, value: Any = None) -> Value:
    return expand(g, Value.known(np.float32(0) if value is None else value.reshape(())), shape)


@converts("Range")
def arange(g: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if start.constant and limit.constant and delta.constant:
        first, last, step = (listed(bound, "a bound")[0] for bound in (start, limit, delta))
        check_tensor("Its result", [(last - first) // step])
        return Value.known(np.arange(first, last, step).astype(start.dtype))
    bounds = []
    for bound in (start, limit, delta):
        (item,) = listed(bound, "a bound", sizes=True)
        whole = getattr(item, "factor", 1) == 1 if bound.symbolic else item % 1 == 0
        refuse_if(not whole, "a fractional range over a free axis")
        bounds.append(getattr(item, "size", item) if bound.symbolic else int(item))
    steps = g.add(Arange(*bounds))
    return g.add(Cast("float32"), steps) if start.real else steps


@converts("Reshape")
def reshape(g: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = listed(shape, "a shape", sizes=True)
    return g.reshape(x, [g.sizes(x)[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes)])


@converts("Flatten")
def flatten(g: Context, x: Value, *, axis: int = 1) -> Value:
    sizes = g.sizes(x)
    return g.reshape(x, (math.prod(sizes[:axis]), math.prod(sizes[axis:])))


@converts("Squeeze")
def squeeze(g: Context, x: Value, axes: Any = None) -> Value:
    sizes = g.sizes(x)
    dropped = [x.axis(axis) for axis in listed(axes, "an axis")] or [i for i, n in enumerate(sizes) if n == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"it drops the axes {dropped} of the shape {x.shape}")
    return g.reshape(x, [size for axis, size in enumerate(sizes) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(g: Context, x: Value, axes: Any) -> Value:
    sizes, added = g.sizes(x), listed(axes, "an axis")
    for axis in sorted(x.axis(axis, len(added)) for axis in added):
        sizes.insert(axis, 1)
    return g.reshape(x, sizes)


@converts("Transpose")
def transpose(g: Context, x: Value, *, perm: list[int] | None = None) -> Value:
    return g.transpose(x, [x.axis(axis) for axis in perm or reversed(range(x.rank))])


@converts("Expand")
def expand(g: Context, x: Value, shape: Value) -> Value:
    return g.add(Broadcast(tuple(listed(shape, "a shape", sizes=True))), x)


@converts("Tile")
def tile(g: Context, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(listed(repeats, "a count", sizes=True)):
        if count != 1:
            sizes = g.sizes(x)
            before, after = sizes[:axis], sizes[axis + 1 :]
            copies = Broadcast((count, *(1,) * (x.rank - axis)))
            x = g.add(copies, g.reshape(x, (*before, 1, sizes[axis], *after)))
            x = g.reshape(x, (*before, count * sizes[axis], *after))
    return x


@converts("Concat")
def concat(g: Context, *inputs: Value, axis: int) -> Value:
    parts = [x for x in inputs if x.data is None or 0 not in x.shape] or inputs[:1]
    return g.add(Concat(parts[0].axis(axis)), *parts) if parts[1:] else parts[0]


def _sliced(g: Context, x: Value, bounds: dict[int, tuple[Any, Any, Any]]) -> Value:
    return g.add(Slice(tuple(bounds.get(axis, _WHOLE) for axis in range(max(bounds, default=-1) + 1))), x)


@converts("Slice")
def slice_(g: Context, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    firsts, lasts = listed(starts, "a bound", sizes=True), listed(ends, "a bound", sizes=True)
    chosen, strides = (
        listed(axes, "an axis") or range(len(firsts)),
        listed(steps, "a step") or [1] * len(firsts),
    )
    bounds = {}
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Exporters write the largest integer for an open end.
        is_open = isinstance(stop, int) and stop * np.sign(step).item() >= 2**31 - 1
        if step < 0 and stop in (2**31 - 1, 2**63 - 1):
            g.caution("going backwards, it takes the largest integer for an open end. The model does so too")
            is_open = True
        if step < 0 and not (isinstance(start, int) and start >= -1):
            # ONNX moves a start that lies before the first element onto it. Python would select nothing.
            first = g.sizes(x)[x.axis(axis)] * -1
            start = (
                max(start, first) if Size not in (type(start), type(first)) else Size("max", (start, first))
            )
        bounds[x.axis(axis)] = (start, None if is_open else stop, step)
    return _sliced(g, x, bounds)


@converts("Split")
def split(g: Context, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    count, lengths = len(g.node.output), listed(split, "a length", sizes=True)
    lengths = lengths or [(g.sizes(x)[axis] + count - 1) // count] * count
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [_sliced(g, x, {x.axis(axis): (start, stop, 1)}) for start, stop in edges]


@converts("Gather")
def gather(g: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.add(Gather(x.axis(axis)), x, indices)


@converts("GatherElements")
def gather_elements(g: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    shorter = {
        i: (0, n, 1) for i, n in enumerate(g.sizes(indices)) if i != axis and g.example(n) != x.shape[i]
    }
    return g.add(GatherElements(axis), _sliced(g, x, shorter) if shorter else x, indices)


@converts("Pad")
def pad(
    g: Context, x: Value, pads: Any, value: Any = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    """Negative widths crop: after a constant is added, but before values are mirrored or repeated."""
    refuse_if(mode not in ("constant", "reflect", "edge", "wrap"), f"the mode {mode!r}")
    amounts, chosen = listed(pads, "a width", sizes=True), listed(axes, "an axis") or range(x.rank)
    widths: list[Any] = [(0, 0)] * x.rank
    crops = {}
    for axis, *pair in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = tuple(Size("max", (n, 0)) if isinstance(n, Size) else max(n, 0) for n in pair)
        if any(isinstance(n, Size) or n < 0 for n in pair):
            before, after = (width - n for width, n in zip(widths[axis], pair, strict=True))
            crops[x.axis(axis)] = (
                before,
                g.sizes(x)[axis] - after + sum(widths[axis]) * (mode == "constant"),
                1,
            )
    x = _sliced(g, x, crops) if crops and mode != "constant" else x
    (fill,) = listed(value, "a fill value") or [0]
    x = g.add(Pad(tuple(widths), mode, float(fill)), x) if set(widths) != {(0, 0)} else x
    return _sliced(g, x, crops) if crops and mode == "constant" else x


@converts("Trilu")
def triangle(g: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    (diagonal,), (height, width) = listed(k, "a diagonal", sizes=True) or [0], g.sizes(x)[-2:]
    rows, columns = (
        g.reshape(g.add(Arange(diagonal, height + diagonal)), (height, 1)),
        g.add(Arange(0, width)),
    )
    kept = g.add(Compare("ge" if upper else "le"), columns, rows)
    return g.add(Where(), kept, x, Value.known(np.zeros((), x.dtype)))


@converts("DepthToSpace")
def depth_to_space(g: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = g.sizes(x)
    block, depth = (blocksize, blocksize), channels // blocksize**2
    parts, order = {
        "DCR": ((*block, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, *block), (0, 1, 4, 2, 5, 3)),
    }[mode]
    x = g.transpose(g.reshape(x, (batch, *parts, height, width)), order)
    return g.reshape(x, (batch, depth, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(g: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = g.sizes(x)
    height, width = height // blocksize, width // blocksize
    x = g.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    x = g.transpose(x, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return g.reshape(x, (batch, channels * blocksize**2, height, width))
