"""Pins free axes, and turns inputs into constants."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Constraint, Graph, Input, Node
from qjax.graph.shapes import with_known_sizes
from qjax.graph.size import Size, leaves, shape_text, substituted
from qjax.ops.movement import Broadcast, Identity
from qjax.ops.requantize import Where
from qjax.passes.recognise import recognise, recognise_after_layout
from qjax.passes.tidy import fold_constants, rebuild, tidy
from qjax.readings.model import Model, infer_shapes
from qjax.readings.reading import check_whole, real_array

Pins = Mapping[str, Sequence[int | None]]


def specialize(model: Model, shapes: Pins | None, constants: Mapping[str, Any] | None) -> Model:
    """See `Model.specialize`."""
    values = constant_inputs(model.graph.inputs, constants)
    graph = pin_shapes(model.graph, {**_by_name("shapes", shapes), **{n: x.shape for n, x in values.items()}})
    if stateful := [name for name, _ in graph.state if name in values]:
        raise QjaxError(f"The input {stateful[0]!r} is state, and cannot be a constant.")
    kept = [spec.name not in values for spec in graph.inputs]
    if interface := graph.interface:
        ports = tuple(port for port, keep in zip(interface.inputs, kept, strict=True) if keep)
        interface = dataclasses.replace(interface, inputs=ports)
    graph = graph.replace(inputs=tuple(x for x in graph.inputs if x.name not in values), interface=interface)
    model = Model(graph, model.params | jax.device_put(values))
    known = infer_shapes(model)
    model = fold_constants(rebuild(model, (n.replace(op=with_known_sizes(n.op, known)) for n in graph.nodes)))
    model = rebuild(model, (_decided(model, node, known) for node in model.graph.nodes))
    return recognise_after_layout(tidy(recognise(model)))


def constant_inputs(inputs: Sequence[Input], constants: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    """What a user gave as `constants`, checked, and in the inputs' types."""
    specs, values = {spec.name: spec for spec in inputs}, {}
    for name, given in _by_name("constants", constants).items():
        if name not in specs:
            raise unknown("input", name, specs)
        value = real_array(given, f"The constant {name!r}")
        check_whole(specs[name], value)
        values[name] = value.astype(specs[name].dtype)
    if values.keys() == specs.keys():
        raise QjaxError("constants names every input, so the model would have none left.")
    return values


def pin_shapes(graph: Graph, shapes: Pins) -> Graph:
    """The graph with other inputs and the same nodes, so that a quantized model can take it too."""
    inputs = pinned_inputs(graph.inputs, shapes)
    pinned = {
        Size.of(new.name, axis): size
        for old, new in zip(graph.inputs, inputs, strict=True)
        for axis, size in enumerate(new.sizes)
        if size != old.sizes[axis]
    }
    constraints = []
    for constraint in graph.constraints:
        slack = constraint.slack.substituted(lambda leaf: pinned.get(leaf, leaf))
        if isinstance(slack, Size):
            constraints.append(Constraint(constraint.text, slack))
        elif slack < 0:
            raise QjaxError(
                f"The model only holds where {constraint.text}, so it cannot take {dict(shapes)}."
            )
    return graph.replace(inputs=inputs, constraints=tuple(constraints))


def pinned_inputs(inputs: Sequence[Input], shapes: Pins | None) -> tuple[Input, ...]:
    """The inputs with these shapes. A variable that is pinned in one is pinned in all."""
    specs = {spec.name: spec for spec in inputs}
    values: dict[Size, int] = {}
    shapes = _by_name("shapes", shapes)
    for name, shape in shapes.items():
        if name not in specs:
            raise unknown("input", name, specs)
        sizes = specs[name].sizes
        unfit = QjaxError(
            f"The input {name!r} has the shape {shape_text(sizes)}, so it cannot take {shape!r}."
        )
        if not isinstance(shape, Sequence | np.ndarray) or isinstance(shape, str) or len(shape) != len(sizes):
            raise unfit
        for size, wanted in (
            (size, wanted) for size, wanted in zip(sizes, shape, strict=True) if wanted is not None
        ):
            if not isinstance(wanted, Integral) or (size != wanted and (isinstance(size, int) or wanted < 1)):
                raise unfit
            if isinstance(size, Size):
                if wanted % (factor := size.substituted(lambda _: 1)):
                    raise unfit
                values[next(leaves(size))] = int(wanted) // factor

    def pinned(spec: Input) -> Input:
        sizes = substituted(spec.sizes, lambda variable: values.get(variable, variable))
        given = shapes.get(spec.name, (None,) * len(sizes))
        sizes = tuple(
            size if wanted is None else int(wanted) for size, wanted in zip(sizes, given, strict=True)
        )
        example = (
            size if isinstance(size, int) else old for size, old in zip(sizes, spec.example, strict=True)
        )
        return spec.replace(sizes=sizes, example=tuple(example))

    return tuple(map(pinned, inputs))


def _by_name(what: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise QjaxError(f"{what} must be a dict by input name, not {given!r:.60}.")
    return given or {}


def _decided(model: Model, node: Node, shapes: Mapping[str, Any]) -> Node:
    """A choice by a constant that is the same everywhere is one of its branches."""
    condition = model.params.get(node.inputs[0]) if isinstance(node.op, Where) else None
    if condition is None or len(np.unique(condition)) != 1:
        return node
    branch, shape = node.inputs[1 if np.all(condition) else 2], shapes[node.output]
    if shapes.get(branch) == shape:
        return node.replace(op=Identity(), inputs=(branch,))
    return node.replace(op=Broadcast(shape), inputs=(branch,)) if not any(leaves(shape)) else node
