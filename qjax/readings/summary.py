"""How a model shows itself in a notebook: a row for each input and node."""

import math
from typing import Any

import jax

from qjax.display import html_table, number
from qjax.graph.graph import Node


def summary_html(model: Any) -> str:
    """The table for any of the three readings. Shapes are those on the graph's example inputs."""
    graph, plan = model.graph, getattr(model, "plan", None)
    example = {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in graph.inputs}
    specs = jax.eval_shape(lambda model, inputs: dict(model.forward(inputs)), model, example)

    def scheme(tensor: str) -> str:
        own = plan and plan.scheme(tensor)
        return own.name if own else "float"

    rows: list[list[Any]] = []
    for spec in graph.inputs:
        rows.append([spec.name, "input", _shape(spec.shape), "", "", scheme(spec.name), ""])
    for node in graph.live_nodes:
        constants = [name for name in node.inputs if graph.is_constant(name)]
        largest = max(constants, key=lambda name: specs[name].size, default=None)
        weight = [number(specs[largest].size, ","), scheme(largest)] if largest else ["", ""]
        reason = plan and plan.float_ops.get(node.name)
        rows.append(
            [node.name, _op(node), _shape(specs[node.output].shape), *weight, scheme(node.output), reason]
        )
    header = [
        "node",
        "op",
        "shape of an example",
        "weights",
        "weight scheme",
        "output scheme",
        "in float because",
    ]
    width = 4 if plan is None else 7 if plan.float_ops else 6
    return html_table(repr(model), header[:width], (row[:width] for row in rows))


def _shape(shape: tuple[int | None, ...]) -> str:
    return "×".join("any" if size is None else str(size) for size in shape[1:])


def _op(node: Node) -> str:
    steps: Any = getattr(node.op, "steps", ())
    parts = [(steps[0][0], *steps[0][2:])] if len(steps) == 1 else [(node.op.kind,)]
    parts += [("clip", *node.clip)] if node.clip else []
    return " + ".join("relu" if part == ("clip", 0, math.inf) else " ".join(map(str, part)) for part in parts)
