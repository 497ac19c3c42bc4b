"""Pins free axes, and turns inputs into constants."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Constraint, Graph, Input, Node
from qjax.graph.interface import Interface
from qjax.graph.shapes import with_known_sizes
from qjax.graph.size import Size, leaves, shape_text, substituted
from qjax.ops.movement import Broadcast, Identity
from qjax.ops.requantize import Where
from qjax.passes.recognise import recognise, recognise_after_layout
from qjax.passes.tidy import fold_constants, rebuild, tidy
from qjax.readings.model import Model, infer_shapes
from qjax.readings.reading import Reading, check_whole, real_array

Pins = Mapping[str, Sequence[int | None]]


def pin_reading(model: Reading, shapes: Pins | None, constants: Mapping[str, Any] | None = None) -> Reading:
    """Any reading with its pins. A quantized one keeps its nodes, so that its codes stay as they are."""
    if not _by_name("shapes", shapes) and not _by_name("constants", constants):
        return model
    if isinstance(model, Model):
        return specialize(model, shapes, constants)
    refuse_constants(constants)
    return model._with_graph(pin_shapes(model.graph, shapes or {}))


def refuse_constants(constants: Mapping[str, Any] | None) -> None:
    if _by_name("constants", constants):
        raise QjaxError(
            "A quantized model takes no constants=, which would change its nodes. Give them to the float "
            "model and quantize that, or load this one with as_float=True."
        )


def parse_shape(text: str) -> tuple[int | None, ...]:
    """A shape written as 1x3x48x192, with ? on an axis that stays as it is."""
    if not re.fullmatch(r"([0-9]{1,10}|\?)(x([0-9]{1,10}|\?))*", text.strip()):
        raise QjaxError(f"Write a shape as 1x3x48x192, with ? for an axis that stays free, not {text!r}.")
    return tuple(None if size == "?" else int(size) for size in text.strip().split("x"))


def specialize(model: Model, shapes: Pins | None, constants: Mapping[str, Any] | None) -> Model:
    """See `Model.specialize`."""
    values = constant_inputs(model.graph.inputs, constants)
    graph = pin_shapes(model.graph, all_pins(shapes, values))
    if stateful := [name for name, _ in graph.state if name in values]:
        raise QjaxError(f"The input {stateful[0]!r} is state, and cannot be a constant.")
    kept = [spec.name not in values for spec in graph.inputs]
    interface = graph.interface and without_ports(graph.interface, kept)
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
        if not value.ndim and set(specs[name].shape) == {1}:
            value = value.reshape(specs[name].sizes)
        values[name] = value.astype(specs[name].dtype)
    if values and values.keys() == specs.keys():
        raise QjaxError("constants names every input, so the model would have none left.")
    return values


def all_pins(shapes: Pins | None, constants: Mapping[str, np.ndarray]) -> Pins:
    """A constant pins its input's shape too."""
    return {**_by_name("shapes", shapes), **{name: value.shape for name, value in constants.items()}}


def without_ports(interface: Interface, kept: Sequence[bool]) -> Interface:
    ports = tuple(port for port, keep in zip(interface.inputs, kept, strict=True) if keep)
    return dataclasses.replace(interface, inputs=ports)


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

    def with_pins(spec: Input) -> Input:
        sizes = substituted(spec.sizes, lambda variable: values.get(variable, variable))
        given = shapes.get(spec.name, (None,) * len(sizes))
        sizes = tuple(
            size if wanted is None else int(wanted) for size, wanted in zip(sizes, given, strict=True)
        )
        example = (
            size if isinstance(size, int) else old for size, old in zip(sizes, spec.example, strict=True)
        )
        return spec.replace(sizes=sizes, example=tuple(example))

    return tuple(map(with_pins, inputs))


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
