"""From the inputs that a file declares to those of its graph: pinned, with a batch axis and an example."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import BATCH, Graph, Input
from qjax.graph.loops import Steps, fed_back
from qjax.graph.size import Size, shape_text, substituted
from qjax.importers.values import Unsupported
from qjax.ops.movement import Gather
from qjax.passes.free_batch import Places, followed
from qjax.passes.pinning import Pins, all_pins, constant_inputs, pinned_inputs
from qjax.readings.model import Model, infer_shapes

T = TypeVar("T")
# The batch axis of each input that has one. The first of them leads: the others are like it.
BatchAxes = dict[str, int]

_BATCH_NAME = re.compile(r".*batch.*|b|bs|bsz", re.IGNORECASE)


class Pinning(NamedTuple):
    """What a user gave `load`, as yet unchecked."""

    shapes: Pins | None = None
    constants: Mapping[str, Any] | None = None


UNPINNED = Pinning()


def converted(
    declared: Sequence[Input],
    pinning: Pinning,
    convert: Callable[[Sequence[Input], Mapping[str, np.ndarray]], tuple[Model, T]],
    lengths: Sequence[int],
) -> tuple[Model, T]:
    """What `convert` makes of the model's inputs, and of the values of those that became constants.

    `declared` have no batch axis yet, and their examples are the sizes that the file stores, or 1. A file
    does not say which lengths its free axes take, so the example is the first of `lengths` that works.
    """
    values = constant_inputs(declared, pinning.constants)
    pins = all_pins(pinning.shapes, values)
    arrays = [spec for spec in declared if spec.sizes and spec.name not in values]
    named = _named(arrays)

    def first_working(*options: tuple[BatchAxes, int | None]) -> tuple[tuple[Model, T], Any]:
        failures: dict[tuple[Input, ...], QjaxError] = {}
        for length, (axes, batch) in ((length, option) for length in lengths for option in options):
            specs = _with_examples(_pinned(declared, axes, named, pins, batch == 1), batch or length, length)
            if (inputs := tuple(spec for spec in specs if spec.name not in values)) in failures:
                continue
            try:
                return convert(inputs, values), (axes, batch)
            except Unsupported:
                raise
            except QjaxError as error:
                failures[inputs] = error
        raise _with_advice(*next(iter(failures.items())))

    stated = _sharing(arrays, named or {spec.name: 0 for spec in arrays[:1]})
    likely = stated | {name: axes[0] for name, axes in _candidates(arrays, stated).items()}
    # Axes that the graph will join need equal examples before it has told which they are. If the likely ones
    # are not those, one length on all free axes fits any graph. And some files have a batch of 1 baked in.
    alike = [(stated, None)] if likely != stated else []
    result, (axes, batch) = first_working((likely, 2), *alike, (likely, 1))
    if alike or (not named and fed_back(result[0].graph.nodes)):
        found = _derived(result[0], arrays, named)
        if found != axes or batch is None:
            return first_working((found, 2), (found, 1))[0]
    return result


def _with_advice(inputs: Sequence[Input], error: QjaxError) -> QjaxError:
    free = [spec for spec in inputs if None in spec.shape]
    tried = ", ".join(f"{spec.name!r} {shape_text(spec.example)}" for spec in free)
    advice = f". That was on the inputs {tried:.300}. If the model takes other sizes, give them with shapes=."
    return QjaxError(str(error).removesuffix(".") + advice) if free else error


def _names(spec: Input) -> list[str]:
    """What the file calls each axis."""
    return [
        "" if isinstance(size, int) or str(size) == f"{spec.name}_{axis}" else str(size)
        for axis, size in enumerate(spec.sizes)
    ]


def _named(arrays: Sequence[Input]) -> BatchAxes:
    """The axes that are called a batch. "N" also counts points and tokens, so its place must say so too."""
    names = {spec.name: _names(spec) for spec in arrays}
    called = {x: own.index(n) for x, own in names.items() for n in own[::-1] if _BATCH_NAME.fullmatch(n)}
    return called or {x: own.index("N") for x, own in names.items() if own[0] == "N" or own[:2] == ["T", "N"]}


def _sharing(arrays: Sequence[Input], axes: BatchAxes) -> BatchAxes:
    """`axes`, and those of other inputs that have the same variable."""
    sizes = [spec.sizes[axes[spec.name]] for spec in arrays if spec.name in axes]
    free = [size for size in sizes if isinstance(size, Size)]
    others = (spec for spec in arrays if spec.name not in axes)
    return axes | {spec.name: spec.sizes.index(n) for spec in others for n in free if n in spec.sizes}


def _candidates(arrays: Sequence[Input], axes: BatchAxes) -> dict[str, list[int]]:
    """For the other inputs, the axes that could be the batch: of its size, and not known as another axis."""
    known = [spec for spec in arrays if spec.name in axes]
    batch = [spec.shape[axes[spec.name]] for spec in known[:1]]
    taken = {size for spec in known for size in spec.sizes if isinstance(size, Size)}
    found = {
        spec.name: [axis for axis, n in enumerate(spec.shape) if n in batch and spec.sizes[axis] not in taken]
        for spec in arrays
    }
    return {name: own for name, own in found.items() if own and name not in axes}


def _derived(model: Model, arrays: Sequence[Input], named: BatchAxes) -> BatchAxes:
    """An axis is the batch if the graph lines it up with the batch. So is a first axis kept apart."""
    graph, shapes = model.graph, infer_shapes(model)
    first = arrays[0].name
    reached = (followed(graph, shapes, {first: axis}) for axis in range(len(shapes[first])))
    axes = _sharing(arrays, named or {first: 0})
    if not named and _is_time(graph, next(reached)):
        states = [name for name in fed_back(graph.nodes).values() if len(shapes[name]) > 1]
        rows = [axis for axis, own in enumerate(reached, 1) if any(0 in own.get(x, ()) for x in states)]
        axes = _sharing(arrays, {first: rows[0]} if rows else {})
    batch = followed(graph, shapes, axes)
    for name, candidates in _candidates(arrays, axes).items():
        meetings = {a: [*_meetings(graph, batch, followed(graph, shapes, {name: a}))] for a in candidates}
        lined_up = [axis for axis in candidates if any(meetings[axis])]
        if lined_up or meetings.get(0) == []:
            axes[name] = min(lined_up, default=0)
    return axes


def _meetings(graph: Graph, batch: Places, other: Places) -> Iterator[bool]:
    """For each node that reads the other axis and gives a batch, whether the two are one axis there."""
    for node in graph.live_nodes:
        if node.output in batch and not other.keys().isdisjoint(node.inputs):
            yield not batch[node.output].isdisjoint(other.get(node.output, ()))


def _is_time(graph: Graph, axis: Places) -> bool:
    """Whether a loop steps along an axis, and carries a state from each entry to the next."""
    states = fed_back(graph.nodes).values()
    indices = {node.output for node in graph.nodes if isinstance(node.op, Steps)}
    stepped = (
        isinstance(node.op, Gather) and node.inputs[1] in indices and node.op.axis in axis[node.inputs[0]]
        for node in graph.nodes
        if node.inputs and node.inputs[0] in axis
    )
    return bool(states) and axis.keys().isdisjoint(states) and any(stepped)


def _pinned(
    declared: Sequence[Input], axes: BatchAxes, named: BatchAxes, pins: Pins, single: bool
) -> Iterator[Input]:
    """The inputs with one variable on their batch axes, or with a `single` example there, and then pinned.

    A batch of 1 stays 1 whatever its pin, which `load` applies once the passes have freed it.
    """
    specs = {spec.name: spec for spec in declared}
    names = (_names(specs[name])[axis] or BATCH for name, axis in axes.items())
    batch = Size.named(next(names, BATCH))
    joined = {specs[name].sizes[axis] for name, axis in axes.items() if name not in named}
    ones = {x for x, axis in axes.items() if specs[x].shape[axis] in ((1, None) if single else (1,))}

    def with_batch(spec: Input, size: Size | int) -> Input:
        sizes = list(spec.sizes)
        if spec.name in ones:
            sizes[axes[spec.name]] = size
        return spec.replace(sizes=tuple(sizes), batch_axis=axes.get(spec.name))

    shared = (x.replace(sizes=substituted(x.sizes, lambda n: batch if n in joined else n)) for x in declared)
    return (with_batch(spec, 1) for spec in pinned_inputs([with_batch(x, batch) for x in shared], pins))


def _with_examples(inputs: Iterable[Input], batch: int, length: int) -> Iterator[Input]:
    def example(spec: Input, axis: int) -> int:
        if isinstance(size := spec.sizes[axis], int) or spec.example[axis] > 1:
            return size if isinstance(size, int) else spec.example[axis]
        # Exporters call the axis of a mask over a cache "past + length".
        terms = (int(term) if term.strip().isdecimal() else length for term in str(size).split("+"))
        return batch if axis == spec.batch_axis else sum(terms)

    return (x.replace(example=tuple(example(x, axis) for axis in range(len(x.sizes)))) for x in inputs)
