"""Tells the axes of a fixed length from the free ones, and follows them through reshapes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from qjax.errors import QjaxError
from qjax.readings.model import Model, infer_specs, is_float

# By how much to stretch the free axis at each position. Unlike factors tell axes apart, but not every
# graph takes them.
_STRETCHES: tuple[Callable[[int], int], ...] = (lambda axis: 2 * axis + 3, lambda axis: 2)


class Extent(NamedTuple):
    """The length of an axis on the example inputs, and on inputs whose free axes are longer."""

    example: int
    stretched: float  # NaN if the graph takes no longer inputs, so that nothing is known

    @property
    def fixed(self) -> bool:
        return self.example == self.stretched

    def times(self, other: "Extent") -> "Extent":
        return Extent(self.example * other.example, self.stretched * other.stretched)


ONE = Extent(1, 1)


def extents(model: Model) -> dict[str, tuple[Extent, ...]]:
    """The shape of every tensor, telling axes of a fixed length from those that follow the inputs'."""
    graph, specs = model.graph, infer_specs(model)
    for factor in _STRETCHES:
        inputs = tuple(
            replace(spec, example=tuple(n or spec.example[i] * factor(i) for i, n in enumerate(spec.shape)))
            for spec in graph.inputs
        )
        with suppress(QjaxError):
            longer = infer_specs(Model(graph.replace(inputs=inputs), model.params))
            return {name: tuple(map(Extent, spec.shape, longer[name].shape)) for name, spec in specs.items()}
    return {
        name: tuple(Extent(size, size if graph.is_constant(name) else float("nan")) for size in spec.shape)
        for name, spec in specs.items()
    }


def reshape_groups(before: Sequence[Extent], after: Sequence[Extent]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into one another, without those of length 1.

    `[2, 6, 4, 5] -> [2, 2, 3, 20]` has `([0], [0]), ([1], [1, 2]), ([2, 3], [3])`. Empty if there are none.
    """
    shapes = (before, after)
    waiting = [[axis for axis, size in enumerate(shape) if size != ONE] for shape in shapes]
    groups: list[tuple[list[int], list[int]]] = []
    totals = [ONE, ONE]
    while any(waiting):
        if totals[0] == totals[1]:
            groups.append(([], []))
        side = int(totals[0] > totals[1])
        if not waiting[side]:
            return []
        axis = waiting[side].pop(0)
        groups[-1][side].append(axis)
        totals[side] = totals[side].times(shapes[side][axis])
    return groups if all(all(group) for group in groups) else []


def batch_axes(model: Model) -> dict[str, set[int]]:
    """The axes of each float tensor that grow with the batch. Empty unless the batch is free."""
    graph, specs = model.graph, infer_specs(model)
    inputs = tuple(
        replace(spec, example=(3 * spec.example[0], *spec.example[1:])) if spec.shape[:1] == (None,) else spec
        for spec in graph.inputs
    )
    try:
        larger = infer_specs(Model(graph.replace(inputs=inputs), model.params))
    except QjaxError:
        return {}
    return {
        name: {axis for axis, size in enumerate(spec.shape) if size != larger[name].shape[axis]}
        for name, spec in specs.items()
        if is_float(spec)
    }
