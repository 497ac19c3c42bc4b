"""The operators that several formats have, in our ops. A format's converters only read their arguments."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from qjax.graph.op import Op
from qjax.importers.context import Context
from qjax.importers.values import Value, listed, refuse_if
from qjax.limits import check_tensor
from qjax.ops.arithmetic import Divide
from qjax.ops.dense import Dense, MatMul
from qjax.ops.detection import Suppress
from qjax.ops.discrete import Cast
from qjax.ops.division import Quotient, WholeMean
from qjax.ops.indexing import Arange, GatherElements, TopIndices
from qjax.ops.movement import Broadcast, Pad, Slice
from qjax.ops.pooling import Mean

WHOLE_AXIS = (None, None, None)


def fold(g: Context, op: Op, inputs: Iterable[Value]) -> Value:
    """An op of two tensors on any number of them."""
    return reduce(lambda a, b: g.add(op, a, b), inputs)


def divide(g: Context, a: Value, b: Value) -> Value:
    """Whole numbers are rounded towards zero."""
    return g.add(Divide() if a.real else Quotient(floored=False), a, b)


def cast(g: Context, x: Value, dtype: np.dtype) -> Value:
    """Graphs compute in float32 and index in int32. What is known keeps its 64-bit integers."""

    def working(dtype: np.dtype) -> str:
        return "float32" if dtype.kind == "f" else "int32" if dtype == np.int64 else dtype.name

    if dtype == x.dtype or (x.data is None and working(dtype) == working(x.dtype)):
        return x
    return g.add(Cast("int64" if dtype == np.int64 and x.data is not None else working(dtype)), x)


def arange(g: Context, *bounds: Value) -> Value:
    """From a start to a limit, in steps."""
    items = [listed(bound, "a bound", sizes=True)[0] for bound in bounds]
    if all(bound.constant for bound in bounds):
        check_tensor("Its result", [(items[1] - items[0]) // items[2]])
        return Value.known(np.arange(*items).astype(bounds[0].dtype))
    for index, (bound, item) in enumerate(zip(bounds, items, strict=True)):
        whole = getattr(item, "factor", 1) == 1 if bound.symbolic else item % 1 == 0
        refuse_if(not whole, "a fractional range over a free axis")
        items[index] = getattr(item, "size", item) if bound.symbolic else int(item)
    steps = g.add(Arange(*items))
    return g.add(Cast("float32"), steps) if bounds[0].real else steps


def squeeze(g: Context, x: Value, axes: Iterable[int]) -> Value:
    """Drops axes of length 1: all of them, if none is given."""
    sizes = g.sizes(x)
    dropped = [*map(x.axis, axes)] or [axis for axis, size in enumerate(sizes) if size == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"it drops the axes {dropped} of the shape {x.shape}")
    return g.reshape(x, (size for axis, size in enumerate(sizes) if axis not in dropped))


def unsqueeze(g: Context, x: Value, axes: Sequence[int]) -> Value:
    sizes = g.sizes(x)
    for axis in sorted(x.axis(axis, len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return g.reshape(x, sizes)


def rearrange(g: Context, x: Value, before: Sequence[str], after: Sequence[str], **sizes: Any) -> Value:
    """Splits, moves and joins axes. Each axis is a word with a letter for each of its parts, as in einops.

    `["n", "ab"]` to `["b", "na"]` with `a=2` turns `[5, 6]` into `[3, 10]`.
    """
    for word, size in zip(before, g.sizes(x), strict=True):
        others = math.prod(sizes.get(letter, 1) for letter in word)
        sizes = dict.fromkeys(word, size if others == 1 else size // others) | sizes
    letters = "".join(before)
    x = g.reshape(x, (sizes[letter] for letter in letters)) if len(letters) > x.rank else x
    x = g.transpose(x, map(letters.index, "".join(after)))
    return g.reshape(x, (reduce(mul, [sizes[letter] for letter in word] or [1]) for word in after))


def shuffle_blocks(g: Context, x: Value, deep: str, wide: str, block: int, to_space: bool) -> Value:
    """Depth to space, or back. In the two layouts, `i` and `j` are the row and the column within a block."""
    before, after = (deep, wide) if to_space else (wide, deep)
    return rearrange(g, x, before.split(), after.split(), i=block, j=block)


def tile(g: Context, x: Value, repeats: Sequence[Any]) -> Value:
    for axis, count in zip(range(x.rank), repeats, strict=True):
        if count != 1:
            sizes = g.sizes(x)
            copies = g.add(Broadcast((count, *(1,) * (x.rank - axis))), unsqueeze(g, x, [axis]))
            x = g.reshape(copies, (*sizes[:axis], count * sizes[axis], *sizes[axis + 1 :]))
    return x


def sliced(g: Context, x: Value, bounds: Mapping[int, tuple[Any, Any, Any]]) -> Value:
    """`bounds` has a start, a stop and a step for some of the axes."""
    given = {x.axis(axis): triple for axis, triple in bounds.items()}
    triples = tuple(given.get(axis, WHOLE_AXIS) for axis in range(max(given, default=-1) + 1))
    return g.add(Slice(triples), x) if triples else x


def reverse(g: Context, x: Value, axes: Iterable[int]) -> Value:
    return sliced(g, x, dict.fromkeys(axes, (None, None, -1)))


def split(g: Context, x: Value, axis: int, lengths: Iterable[Any]) -> list[Value]:
    edges = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [sliced(g, x, {axis: (start, stop, 1)}) for start, stop in edges]


def pad(g: Context, x: Value, widths: Iterable[Any], mode: str = "constant", fill: float = 0) -> Value:
    """Adds to the start and the end of each axis."""
    pairs = tuple(map(tuple, widths))
    return g.add(Pad(pairs, mode, float(fill)), x) if set(pairs) != {(0, 0)} else x


def crop(g: Context, x: Value, widths: Iterable[Any]) -> Value:
    """Takes from the start and the end of each leading axis."""
    bounds = {
        axis: (before, (-after or None) if isinstance(after, int) else g.sizes(x)[axis] - after, 1)
        for axis, (before, after) in enumerate(widths)
        if (before, after) != (0, 0)
    }
    return sliced(g, x, bounds)


def swap_last_axes(g: Context, x: Value) -> Value:
    return g.transpose(x, (*range(x.rank - 2), -1, -2))


def matmul(g: Context, a: Value, b: Value) -> Value:
    """As NumPy's. With a stored matrix it is a dense layer."""
    if b.rank == 1:
        return squeeze(g, matmul(g, a, g.reshape(b, (-1, 1))), [-1])
    if b.constant and b.rank == 2:
        return g.add(Dense(), a, b)
    if a.rank == 1:
        return squeeze(g, g.add(MatMul(), g.reshape(a, (1, -1)), b), [-2])
    return g.add(MatMul(), a, b)


def reduction(g: Context, kind: Any, x: Value, axes: Iterable[int], keepdims: bool) -> Value:
    """`kind` is a class of op, or None for the product, which exporters take of shapes."""
    over = tuple(sorted(set(map(x.axis, axes))))
    if kind is None:
        refuse_if(x.data is None, "a product of data")
        return Value.known(np.prod(np.asarray(x.data), over, keepdims=keepdims))  # type: ignore[call-overload]
    return g.add((WholeMean if kind is Mean and not x.real else kind)(over, keepdims), x)


def top_k(g: Context, x: Value, k: Any, axis: int = -1, largest: bool = True) -> list[Value]:
    """The values and their indices."""
    (count,) = listed(k, "a count", sizes=True)
    if g.example(count) > x.shape[axis]:
        raise ValueError(f"it takes {g.example(count)} of {x.shape[axis]} values")
    indices = g.add(TopIndices(count, x.axis(axis), largest), x)
    return [g.add(GatherElements(x.axis(axis)), x, indices), indices]


def suppress(g: Context, boxes: Value, scores: Value, count: int, overlap: float, score: float) -> Value:
    """`Suppress`, with no more rows than can be used."""
    if not all(isinstance(size, int) for size in (*g.sizes(boxes), *g.sizes(scores))):
        raise ValueError("the numbers of examples, classes and boxes must be fixed")
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"the boxes {boxes.shape} do not fit the scores {scores.shape}")
    refuse_if(count < 1, "a limit of no boxes")
    return g.add(Suppress(min(count, scores.shape[2]), overlap, score), boxes, scores)
