"""Converters for constants, shapes and the operators that rearrange values."""

import math
from typing import Any

import numpy as np

from qjax.graph.size import largest
from qjax.importers import operators, updates
from qjax.importers.onnx.context import OPERATORS, OnnxContext, converts
from qjax.importers.operators import sliced
from qjax.importers.values import Value, listed, refuse_if
from qjax.ops.discrete import Compare
from qjax.ops.indexing import Arange, GatherElements
from qjax.ops.movement import Broadcast, Gather
from qjax.ops.requantize import Concat, Where

OPERATORS |= {
    "Expand": lambda g, x, shape: g.add(Broadcast(tuple(listed(shape, "a shape", sizes=True))), x),
    "Gather": lambda g, x, indices, axis=0: g.add(Gather(x.axis(axis)), x, indices),
    "GatherND": lambda g, x, indices, batch_dims=0: updates.gather(g, x, indices, batch_dims),
    "Identity": lambda g, x: x,
    "Range": lambda g, start, limit, delta, stash_type=1: operators.arange(g, start, limit, delta),
    "Shape": lambda g, x, start=0, end=None: Value.known(np.array(g.sizes(x)[start:end], object)),
    "Size": lambda g, x: Value.known(math.prod(g.sizes(x))),
    "Squeeze": lambda g, x, axes=None: operators.squeeze(g, x, listed(axes, "an axis")),
    "Tile": lambda g, x, repeats: operators.tile(g, x, listed(repeats, "a count", sizes=True)),
    "Transpose": lambda g, x, perm=None: g.transpose(x, perm or reversed(range(x.rank))),
    "Unsqueeze": lambda g, x, axes: operators.unsqueeze(g, x, listed(axes, "an axis")),
}


@converts("Constant")
def constant(
    g: OnnxContext,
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


@converts("ConstantOfShape")
def constant_of_shape(g: OnnxContext, shape: Value, *, value: Any = None) -> Value:
    return OPERATORS["Expand"](g, Value.known(np.float32(0) if value is None else value.reshape(())), shape)


@converts("Dropout")
def dropout(g: OnnxContext, x: Value, ratio: Any = None, training: Any = None, *, seed: int = 0) -> Value:
    refuse_if(any(listed(training, "a training mode")), "training mode")
    return x


@converts("Reshape")
def reshape(g: OnnxContext, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = listed(shape, "a shape", sizes=True)
    return g.reshape(x, [g.sizes(x)[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes)])


@converts("Flatten")
def flatten(g: OnnxContext, x: Value, *, axis: int = 1) -> Value:
    sizes = g.sizes(x)
    return g.reshape(x, (math.prod(sizes[:axis]), math.prod(sizes[axis:])))


@converts("Concat")
def concat(g: OnnxContext, *inputs: Value, axis: int) -> Value:
    parts = [x for x in inputs if x.data is None or 0 not in x.shape] or inputs[:1]
    return g.add(Concat(parts[0].axis(axis)), *parts) if parts[1:] else parts[0]


@converts("Slice")
def slice_(g: OnnxContext, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    firsts, lasts = listed(starts, "a bound", sizes=True), listed(ends, "a bound", sizes=True)
    chosen = listed(axes, "an axis") or range(len(firsts))
    strides, bounds = listed(steps, "a step") or [1] * len(firsts), {}
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Exporters write the largest integer for an open end.
        is_open = isinstance(stop, int) and stop * np.sign(step).item() >= 2**31 - 1
        if step < 0 and stop in (2**31 - 1, 2**63 - 1):
            g.caution("going backwards, it takes the largest integer for an open end. The model does so too")
            is_open = True
        if step < 0 and not (isinstance(start, int) and start >= -1):
            # ONNX moves a start that lies before the first element onto it. Python would select nothing.
            start = largest(start, g.sizes(x)[x.axis(axis)] * -1)
        bounds[axis] = (start, None if is_open else stop, step)
    return sliced(g, x, bounds)


@converts("Split")
def split(g: OnnxContext, x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    count, lengths = len(g.node.output), listed(split, "a length", sizes=True)
    return operators.split(g, x, axis, lengths or [(g.sizes(x)[axis] + count - 1) // count] * count)


@converts("GatherElements")
def gather_elements(g: OnnxContext, x: Value, indices: Value, *, axis: int = 0) -> Value:
    others = ((i, size) for i, size in enumerate(g.sizes(indices)) if i != x.axis(axis))
    shorter = {i: (0, size, 1) for i, size in others if g.resolved(size - g.sizes(x)[i]) != 0}
    return g.add(GatherElements(x.axis(axis)), sliced(g, x, shorter), indices)


@converts("ScatterND")
def scatter(g: OnnxContext, x: Value, indices: Value, values: Value, *, reduction: str = "none") -> Value:
    refuse_if(reduction != "none", f"the reduction {reduction!r}")
    return updates.scatter(g, x, indices, values)


@converts("Pad")
def pad(
    g: OnnxContext, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    """Negative widths crop: after a constant is added, but before values are mirrored or repeated."""
    refuse_if(mode not in ("constant", "reflect", "edge", "wrap"), f"the mode {mode!r}")
    amounts, chosen = listed(pads, "a width", sizes=True), listed(axes, "an axis") or range(x.rank)
    pairs: list[Any] = [(0, 0)] * x.rank
    for axis, *pair in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        pairs[axis] = pair
    widths, cuts = ([[largest(n * sign, 0) for n in pair] for pair in pairs] for sign in (1, -1))
    (fill,) = listed(value, "a fill value") or [0]
    if mode == "constant":
        return operators.crop(g, operators.pad(g, x, widths, mode, fill), cuts)
    return operators.pad(g, operators.crop(g, x, cuts), widths, mode, fill)


@converts("Trilu")
def triangle(g: OnnxContext, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    (diagonal,), (height, width) = listed(k, "a diagonal", sizes=True) or [0], g.sizes(x)[-2:]
    rows = g.reshape(g.add(Arange(diagonal, height + diagonal)), (height, 1))
    kept = g.add(Compare("ge" if upper else "le"), g.add(Arange(0, width)), rows)
    return g.add(Where(), kept, x, Value.known(np.zeros((), x.dtype)))


@converts("DepthToSpace", "SpaceToDepth")
def depth_and_space(g: OnnxContext, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    deep = {"DCR": "n ijc h w", "CRD": "n cij h w"}[mode]
    return operators.shuffle_blocks(g, x, deep, "n c hi wj", blocksize, g.node.op_type == "DepthToSpace")
