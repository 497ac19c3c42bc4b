"""How a model shows itself in a notebook: a row for each input and node."""

import math
from typing import Any

from qjax.display import html_table, number
from qjax.graph.graph import Node
from qjax.graph.shapes import graph_shapes, graph_specs
from qjax.graph.size import Shape


def summary_html(model: Any) -> str:
    """The table for any of the three readings."""
    graph, plan = model.graph, getattr(model, "plan", None)
    specs = graph_specs(graph, model.constant_specs)
    shapes = graph_shapes(graph, specs)

    def scheme(tensor: str) -> str:
        own = plan and plan.scheme(tensor)
        return own.name if own else "float"

    rows: list[list[Any]] = []
    for spec in graph.inputs:
        rows.append([spec.name, "input", _shape(spec.sizes), "", "", scheme(spec.name), ""])
    for node in graph.live_nodes:
        constants = [name for name in node.inputs if graph.is_constant(name)]
        largest = max(constants, key=lambda name: specs[name].size, default=None)
        weight = [number(specs[largest].size, ","), scheme(largest)] if largest else ["", ""]
        reason = plan and plan.float_ops.get(node.name)
        rows.append([node.name, _op(node), _shape(shapes[node.output]), *weight, scheme(node.output), reason])
    header = [
        "node",
        "op",
        "shape",
        "weights",
        "weight scheme",
        "output scheme",
        "in float because",
    ]
    width = 4 if plan is None else 7 if plan.float_ops else 6
    return html_table(repr(model), header[:width], (row[:width] for row in rows))


def _shape(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _op(node: Node) -> str:
    steps: Any = getattr(node.op, "steps", ())
    parts = [(steps[0][0], *steps[0][2:])] if len(steps) == 1 else [(node.op.kind,)]
    parts += [("clip", *node.clip)] if node.clip else []
    return " + ".join("relu" if part == ("clip", 0, math.inf) else " ".join(map(str, part)) for part in parts)
