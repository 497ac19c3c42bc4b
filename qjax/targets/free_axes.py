"""The sizes that a file is written for: on the axes that stay free, and on those that a writer has to fix."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Input
from qjax.graph.shapes import Shapes, batch_axes, graph_specs, in_variables
from qjax.graph.size import Size, at_least, leaves, shape_text, substituted
from qjax.passes.pinning import pin_shapes
from qjax.readings.reading import Reading, check_constraints

R = TypeVar("R", bound=Reading)


def with_example_sizes(model: R, inputs: Mapping[str, Any]) -> R:
    """The model with these inputs' sizes in its examples, on the free axes other than the batch."""

    def example(spec: Input) -> tuple[int, ...]:
        batch = batch_axes(model.graph, spec.sizes)
        rows = enumerate(zip(spec.shape, spec.example, inputs[spec.name].shape, strict=True))
        return tuple(old if fixed or axis in batch else new or old for axis, (fixed, old, new) in rows)

    return _with_examples(model, [*map(example, model.graph.inputs)])


def with_example_batch(model: R, count: int) -> R:
    """The model with a batch of this size in its examples, if its batch is free and may have that size."""

    def example(spec: Input) -> tuple[int, ...]:
        batch, sizes = batch_axes(model.graph, spec.sizes), substituted(spec.sizes, lambda _: count)
        return tuple(sizes[axis] if axis in batch else old for axis, old in enumerate(spec.example))

    return _with_examples(model, [*map(example, model.graph.inputs)])


def with_static_shapes(model: R, reason: str) -> tuple[R, list[str]]:
    """The model with every axis at its example size, and a warning if that fixes any but the batch."""
    graph = model.graph
    free = [
        (x, axis)
        for x in graph.inputs
        for axis, size in enumerate(x.shape)
        if size is None and axis not in batch_axes(graph, x.sizes)
    ]
    pinned = model._with_graph(pin_shapes(graph, {x.name: x.example for x in graph.inputs}))
    return pinned, [_fixing(free, reason, {x.name: x.example for x, _ in free})] if free else []


def _fixing(axes: Iterable[tuple[Input, int]], reason: str, shapes: Mapping[str, Any]) -> str:
    places = (f"axis {axis} ({x.sizes[axis]}) of {x.name!r} at {x.example[axis]}" for x, axis in axes)
    return (
        f"The file fixes {' and '.join(places)}, since {reason}. To choose the size, give shapes={shapes} or "
        "the like to qjax.load or Model.specialize before you quantize."
    )


def _with_examples(model: R, examples: list[tuple[int, ...]]) -> R:
    """An example is a shape that works, so others leave the model as it is."""
    inputs = tuple(x.replace(example=shape) for x, shape in zip(model.graph.inputs, examples, strict=True))
    if inputs == model.graph.inputs:
        return model
    graph = model.graph.replace(inputs=inputs)
    try:
        check_constraints(graph, {x.name: jax.ShapeDtypeStruct(x.example, x.dtype) for x in inputs})
        graph_specs(graph, model.constant_specs)
    except QjaxError:
        return model
    return model._with_graph(graph)


class NotFree(Exception):
    """A node cannot be written until these variables of the inputs' shapes are fixed."""

    def __init__(self, node: str, reason: str, variables: set[Size]) -> None:
        self.node, self.reason, self.variables = node, reason, variables

    def fixed(self, model: R) -> tuple[R, str]:
        """The model with the variables at their example sizes, and a warning that says so."""
        graph, shapes, places = model.graph, {}, []
        for spec in graph.inputs:
            axes = [axis for axis, size in enumerate(spec.sizes) if self.variables.intersection(leaves(size))]
            places += [(spec, axis) for axis in axes]
            if axes:
                shapes[spec.name] = tuple(
                    size if axis in axes else spec.shape[axis] for axis, size in enumerate(spec.example)
                )
        caution = _fixing(places, f"node {self.node!r} {self.reason}", shapes)
        return model._with_graph(pin_shapes(graph, shapes)), caution


def require_fixed(graph: Graph, shapes: Shapes, sizes: Any, node: str, reason: str) -> None:
    """Raises `NotFree` if any size in an op, a tuple or a size varies. `reason` follows the node's name."""
    found: set[Size] = set()
    pending = [*leaves(in_variables(sizes, shapes))]
    while pending:
        if (leaf := pending.pop()) not in found and leaf.function == "axis":
            # A length with no formula may follow any size that its node reads.
            pending += leaves(tuple(shapes[name] for name in graph.producers[leaf.arguments[0]].reads))
        found.add(leaf)
    if variables := {leaf for leaf in found if leaf.function == "variable"}:
        # The batch goes last: if the others are not enough, the next attempt comes here again.
        raise NotFree(node, reason, {x for x in variables if not batch_axes(graph, (x,))} or variables)


def unchecked_constraints(graph: Graph, shapes: Shapes) -> Iterator[str]:
    """A warning for each constraint that says more than that a size is fixed, or that two axes are equal."""
    for constraint in graph.constraints:
        axes = [*leaves(constraint.slack)]
        plain = all(
            getattr(in_variables(axis, shapes), "function", None) in (None, "variable") for axis in axes
        )
        if not (plain and at_least(in_variables(constraint.slack, shapes), 0)):
            names = dict.fromkeys(axis.arguments[0] for axis in axes)
            yield (
                f"The model only holds where {constraint.text}, which the file does not check. Keep to that "
                f"in {' and '.join(f'{name!r} {shape_text(shapes[name])}' for name in names)}, or fix the "
                "sizes with shapes= in qjax.load or Model.specialize before you quantize."
            )
