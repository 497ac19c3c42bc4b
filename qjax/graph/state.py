"""The shapes of a model's state, and of its other inputs over a sequence of calls."""

from collections.abc import Container, Mapping
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Input
from qjax.graph.shapes import Specs, graph_shapes, graph_specs


def steps_axis(batch_axis: int | None) -> int:
    """A sequence has its steps right after the batch, or first if there is none."""
    return 0 if batch_axis is None else batch_axis + 1


def frames_of(graph: Graph, stepped: Container[str] = (), with_state: bool = False) -> Graph:
    """A graph to check data against, not to run: it lacks the state, and some inputs have steps."""

    def with_steps(spec: Input) -> Input:
        at = steps_axis(spec.batch_axis)
        sizes, example = ((*x[:at], new, *x[at:]) for x, new in ((spec.sizes, "steps"), (spec.example, 1)))
        return spec.replace(sizes=sizes, example=example)

    kept = (spec for spec in graph.inputs if with_state or spec.name not in dict(graph.state))
    inputs = tuple(with_steps(spec) if spec.name in stepped else spec for spec in kept)
    return graph.replace(inputs=inputs, constraints=(), state=())


def count_steps(lengths: Mapping[str, int], where: str = "") -> int:
    """The length of a sequence, from that of each of its arrays."""
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise QjaxError(f"The arrays{where} must have one number of steps, at least 1, but have {lengths}.")
    return max(lengths.values())


def state_shapes(
    graph: Graph, constants: Specs, batch: int, frame: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    """Of the state before the first call. Its free axes follow `frame`, or are empty if they grow."""
    known: dict[Any, int] = {
        size: length
        for spec in graph.inputs
        if spec.name in frame
        for size, length in zip(spec.sizes, frame[spec.name].shape, strict=True)
    }
    outputs = dict(graph.state)

    def length(spec: Input, axis: int, size: Any) -> int:
        if axis == spec.batch_axis:
            return batch
        if isinstance(size, int) or size in known:
            return size if isinstance(size, int) else known[size]
        if graph_shapes(graph, graph_specs(graph, constants))[outputs[spec.name]][axis] == size:
            raise QjaxError(
                f"Axis {axis} of the state {spec.name!r} is free, so its length is not known. Pin it with "
                "specialize(shapes=...), or give the state yourself."
            )
        return 0

    return {
        spec.name: tuple(length(spec, *pair) for pair in enumerate(spec.sizes))
        for spec in graph.inputs
        if spec.name in outputs
    }
