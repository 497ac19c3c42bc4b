"""The words in which an op says what it does with each axis."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from qjax.graph.size import Dim, Shape, largest


class Along(NamedTuple):
    """An axis of a result whose entry i is computed from entry i of these axes of the inputs, and no other.

    `sources` are pairs of an input's position and its axis. With `broadcasts`, some may have length 1.
    """

    sources: tuple[tuple[int, int], ...]
    broadcasts: bool = True

    def size(self, shapes: Sequence[Shape]) -> Dim:
        sizes = [shapes[index][axis] for index, axis in self.sources]
        return reduce(broadcast_size, sizes) if self.broadcasts else min(sizes, key=lambda s: len(str(s)))


# For each axis of a result: where it comes from, or else its length, or None if that has no formula.
Axes = list[Along | Dim | None]

# The source's axes, in the order that they are stored: (0, 2, 3, 1) for NCHW held as NHWC.
Order = tuple[int, ...]


def broadcast_size(a: Dim, b: Dim) -> Dim:
    """Two free sizes are equal or one of them is 1, and a fixed size other than 1 decides."""
    if 1 in (a, b):
        return b if a == 1 else a
    return a if isinstance(a, int) else b if isinstance(b, int) else largest(a, b)


def aligned(*shapes: Shape, broadcasts: bool = True) -> Axes:
    """The axes of inputs that are aligned from the last, as NumPy does."""
    return [
        Along(
            tuple((i, len(shape) - back) for i, shape in enumerate(shapes) if len(shape) >= back), broadcasts
        )
        for back in range(max(map(len, shapes)), 0, -1)
    ]


def with_axis(axes: Axes, axis: int, *sizes: Along | Dim | None) -> Axes:
    """`axes` with any number of others in place of one."""
    axis %= len(axes)
    return [*axes[:axis], *sizes, *axes[axis + 1 :]]


def places(axes: Sequence[int], order: Sequence[int]) -> Order:
    """Where each of `axes` stands in `order`."""
    return tuple(order.index(axis) for axis in axes)


def picked(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def without(order: Order, axes: Sequence[int]) -> Order:
    """The order of what is left once some axes are gone."""
    kept = [axis for axis in order if axis not in axes]
    return places(kept, sorted(kept))


def reshape_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into one another, without those of length 1.

    `[2, 6, 4, 5] -> [2, 2, 3, 20]` has `([0], [0]), ([1], [1, 2]), ([2, 3], [3])`. Empty if there are none.
    """
    runs: list[dict[Dim, int]] = []  # for each side, how many axes it takes to reach each product
    axes = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after)]
    for shape, own in zip((before, after), axes, strict=True):
        products = accumulate((shape[axis] for axis in own), operator.mul)
        runs.append({product: count for count, product in enumerate(products, 1)})
    cuts = [(0, 0), *((count, runs[1][product]) for product, count in runs[0].items() if product in runs[1])]
    groups = [(axes[0][a:c], axes[1][b:d]) for (a, b), (c, d) in pairwise(cuts)]
    return groups if cuts[-1] == (len(axes[0]), len(axes[1])) else []
