"""The examples in a model's arrays. Whatever cuts, repeats, shards or counts them does so from here.

A call has its examples on each input's batch axis, and one value for each shared input. A graph with no batch
at all takes one example in a call.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax import sharding
from qjax.graph.graph import Graph
from qjax.graph.loops import enclosing_loops
from qjax.graph.shapes import free_batch_axis, graph_shapes, graph_specs, specs_of
from qjax.readings.reading import Reading, check_constraints, in_parts

LABEL = "label"
Arrays = dict[str, np.ndarray]
# So many larger batch sizes are tried, where a constraint rules one out.
_REACH = 1024


def batch_axes(graph: Graph) -> dict[str, int]:
    """Of the inputs that are not shared."""
    return {spec.name: spec.batch_axis for spec in graph.inputs if spec.batch_axis is not None}


def count_rows(graph: Graph, inputs: Mapping[str, Any]) -> int:
    return next((inputs[name].shape[axis] for name, axis in batch_axes(graph).items()), 1)


def take_rows(graph: Graph, inputs: Arrays, indices: np.ndarray) -> Arrays:
    return inputs | {name: inputs[name].take(indices, axis) for name, axis in batch_axes(graph).items()}


def sharded(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs with their examples spread over the devices."""
    return {name: sharding.split(x, graph.batch_axis(name)) for name, x in inputs.items()}


def smallest_batch(graph: Graph) -> int:
    """The fewest examples that one call takes."""
    return _nearest_size(graph, tuple((spec.name, spec.example) for spec in graph.inputs), 1, 1) or 1


def smallest_calls(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A batch cut into calls of `smallest_batch` examples, along a new first axis. Any rest is dropped."""
    size, axes = smallest_batch(graph), batch_axes(graph)
    count = count_rows(graph, inputs) // size
    return {
        name: in_parts(jax.lax.slice_in_dim(x, 0, count * size, axis=axes[name]), axes[name], size)
        if name in axes
        else jax.lax.broadcast(x, (count,))
        for name, x in inputs.items()
    }


def example_axis(model: Reading, tensor: str) -> int | None:
    """The axis that holds the examples in what `compute` gives for a tensor, if it has one."""
    graph = model.graph
    if tensor in graph.input_names or not batch_axes(graph):
        return batch_axes(graph).get(tensor)
    if graph.fixed_batch:  # the results of its calls are joined there
        return graph.batch_axis(tensor) or 0
    if tensor in graph.outputs:
        return graph.batch_axis(tensor)
    return _inner_axes(graph, tuple(model.constant_specs.items())).get(tensor)


@lru_cache(maxsize=16)
def _inner_axes(graph: Graph, constants: tuple[tuple[str, Any], ...]) -> dict[str, int]:
    shapes, loops = graph_shapes(graph, graph_specs(graph, dict(constants))), enclosing_loops(graph.nodes)
    axes = {node.output: free_batch_axis(graph, shapes[node.output]) for node in graph.live_nodes}
    return {name: len(loops[name]) + axis for name, axis in axes.items() if axis is not None}


def batch_first(x: Any, axis: int | None) -> Any:
    """With the examples on the first axis. What has none becomes one row. For NumPy's arrays and JAX's."""
    if axis is None or x.ndim == 0:
        return x[None]
    return x.transpose(axis, *(other for other in range(x.ndim) if other != axis))


def examples_first(model: Reading, names: Iterable[str], values: Iterable[Any]) -> tuple[Any, ...]:
    """`batch_first` of some tensors of a model."""
    return tuple(batch_first(x, example_axis(model, name)) for name, x in zip(names, values, strict=True))


def row_shapes(graph: Graph) -> dict[str, tuple[int | None, ...]]:
    """The shape of each input in a data set, whose first axis counts the examples."""
    return {
        spec.name: (
            None if spec.batch_axis is None else spec.shape[spec.batch_axis],
            *(size for axis, size in enumerate(spec.shape) if axis != spec.batch_axis),
        )
        for spec in graph.inputs
    }


class Batch(NamedTuple):
    """The examples of one call, as `Task.data` gives them.

    Attributes:
        inputs: The arrays by input name, in the model's layout.
        labels: An array with a row for each example, or None.
        size: The number of real examples. Any past it are filler, and copies of the first.
    """

    inputs: Arrays
    labels: np.ndarray | None
    size: int
    graph: Graph
    step: int = 0  # unless 0, it follows the batch before it in a sequence, and has its state from there

    @property
    def rows(self) -> "Rows":
        """The examples, without the filler."""
        labels = {} if self.labels is None else {LABEL: self.labels}
        arrays = Rows.of(self.graph, self.inputs).arrays | labels
        return Rows(self.graph, {name: x[: self.size] for name, x in arrays.items()})


@dataclass(frozen=True, eq=False)
class Rows:
    """Inputs and any labels, with the examples on the first axis. A shared input may have one row for all."""

    graph: Graph
    arrays: Arrays

    @staticmethod
    def of(graph: Graph, inputs: Arrays) -> "Rows":
        return Rows(graph, {name: batch_first(x, graph.batch_axis(name)) for name, x in inputs.items()})

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        """Those of several runs of one `kind`."""
        first = parts[0]
        own = (name for name in first.arrays if name not in first.shared)
        arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in own}
        return Rows(first.graph, arrays | {name: x[:1] for name, x in first.shared.items()})

    def __len__(self) -> int:
        lengths = [len(x) for x in self.arrays.values()]
        return min(lengths) and max(lengths)

    @property
    def shared(self) -> Arrays:
        names = {spec.name for spec in self.graph.inputs if spec.batch_axis is None}
        return {name: x for name, x in self.arrays.items() if name in names}

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one example."""
        return tuple(self.arrays[name].shape[1:] for name in sorted(self.arrays))

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for runs that can share a call."""
        return self.shapes, *(x[:1].tobytes() for _, x in sorted(self.shared.items()))

    def take(self, indices: Any) -> "Rows":
        count = len(self)
        return Rows(
            self.graph, {name: x if len(x) < count else x[indices] for name, x in self.arrays.items()}
        )

    def differs(self, ours: Any, theirs: Any) -> np.ndarray:
        """Whether a shared input keeps the examples at these indices from sharing a call with those."""
        found = np.zeros(len(self), bool)[ours]
        for x in (x for x in self.shared.values() if len(x) > 1):
            found = found | (x[ours] != x[theirs]).any(tuple(range(1, x.ndim)))
        return found

    def runs(self) -> list["Rows"]:
        """The examples in order, cut wherever a shared input changes."""
        cuts = self.differs(slice(1, None), slice(-1)) | (not batch_axes(self.graph))
        bounds = [0, *(np.flatnonzero(cuts) + 1), len(self)]
        return [self.take(slice(*pair)) for pair in itertools.pairwise(bounds)]

    def spread(self, count: int) -> "Rows":
        return self.take(spread(len(self), count))

    def fitting(self, wanted: int, where: str = "") -> int:
        """The next batch size that the graph takes on each device or, failing that, the largest."""
        inputs = specs_of(self.take(slice(1)).batch(1).inputs)
        shapes = tuple((name, spec.shape) for name, spec in inputs.items())
        size = _nearest_size(self.graph, shapes, wanted, sharding.device_count())
        if size is None:
            check_constraints(self.graph, _at_size(self.graph, shapes, wanted), where)
        return size or wanted

    def batch(self, size: int, step: int = 0) -> Batch:
        """One run as a call of this size: cut short, or filled up."""
        count = min(len(self), size)
        filled = np.concatenate([np.arange(count), np.zeros(size - count, int)])
        arrays = (self if len(self) == size else self.take(filled)).arrays

        def laid_out(x: np.ndarray, axis: int | None) -> np.ndarray:
            return x[0, ...] if axis is None else np.moveaxis(x, 0, axis)

        inputs = {
            spec.name: laid_out(arrays[spec.name], spec.batch_axis).astype(spec.dtype, copy=False)
            for spec in self.graph.inputs
            if spec.name in arrays
        }
        return Batch(inputs, arrays.get(LABEL), count, self.graph, step)


def spread(total: int, count: int) -> np.ndarray:
    """At most `count` indices, from the first to the last."""
    return np.linspace(0, total - 1, min(count, total)).astype(int)


def fullest(runs: Iterable[Rows]) -> Rows:
    """Those runs, joined, whose kind has the most values. Of equal kinds, the first."""
    by_kind: dict[Any, list[Rows]] = {}
    for rows in runs:
        by_kind.setdefault(rows.kind, []).append(rows)
    return Rows.joined(
        max(by_kind.values(), key=lambda own: sum(x.size for r in own for x in r.arrays.values()))
    )


def joined_calls(graph: Graph, calls: Arrays) -> list[Batch]:
    """The reverse of `smallest_calls`: as few batches as hold the calls, in order."""
    size, axes = smallest_batch(graph), batch_axes(graph)
    arrays = {
        name: np.concatenate(np.moveaxis(x, axes[name] + 1, 1)) if name in axes else x.repeat(size, 0)
        for name, x in calls.items()
    }
    return [rows.batch(len(rows)) for rows in Rows(graph, arrays).runs()]


_Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def _at_size(graph: Graph, shapes: _Shapes, size: int) -> dict[str, Any]:
    axes = batch_axes(graph)
    return {
        name: jax.ShapeDtypeStruct([size if a == axes.get(name) else n for a, n in enumerate(shape)], bool)
        for name, shape in shapes
    }


@lru_cache(maxsize=256)
def _nearest_size(graph: Graph, shapes: _Shapes, wanted: int, devices: int) -> int | None:
    unit = graph.fixed_batch or 1
    # A size that the devices cannot share will do where there is no other.
    for step in dict.fromkeys((unit * devices, unit)):
        first = -(-wanted // step) * step
        sizes = itertools.chain(range(first, first + _REACH * step, step), range(first - step, 0, -step))
        for size in sizes if batch_axes(graph) else (1,):
            inputs = _at_size(graph, shapes, size)
            if all(constraint.slack.evaluate(inputs) >= 0 for constraint in graph.constraints):
                return size
    return None
