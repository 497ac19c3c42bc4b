"""NonMaxSuppression, whose number of rows depends on the data. Here it has as many as it can ever have.

That changes none of the true rows as long as whatever follows treats each row alone, which is checked.
"""

import copy
import math
import warnings
from typing import Any

import numpy as np
import onnx

from qjax.errors import QjaxWarning
from qjax.graph.graph import claim_name
from qjax.importers import operators
from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.onnx.parse import array_of, attributes_of, nodes_in
from qjax.importers.values import Unsupported, Value, listed, refuse_if
from qjax.ops.arithmetic import Add, Subtract
from qjax.ops.discrete import Compare
from qjax.ops.movement import Gather
from qjax.ops.requantize import Concat, Where

# Our own node, which blanks the rows of an output that only pad it.
BLANK = "qjax.PaddedRows"

_NMS = "NonMaxSuppression"
_SHAPE_MOVES = ("Cast", "Concat", "Gather", "Slice", "Squeeze", "Unsqueeze")


@converts(_NMS)
def suppress(
    g: OnnxContext,
    boxes: Value,
    scores: Value,
    count: Value | None = None,
    overlap: Value | None = None,
    score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    given = zip((count, overlap, score), (0, 0.0, -math.inf), strict=True)
    settings = [(listed(x, "a limit or a threshold") or [default])[0] for x, default in given]
    if center_point_box not in (0, 1):
        raise ValueError(f"its center_point_box is {center_point_box}, and must be 0 or 1")
    if center_point_box:
        centre, size = operators.split(g, boxes, 2, [2, 2])
        half = g.function(g.function(size, "mul", 0.5), "clip", 0.0, math.inf)  # Others overlap nothing.
        boxes = g.add(Concat(2), g.add(Subtract(), centre, half), g.add(Add(), centre, half))
    return operators.suppress(g, boxes, scores, *settings)


def blank(g: OnnxContext, y: Value, rows: Value) -> Value:
    """`y` with 0, or -1 among signed integers, where the `rows` that it was computed from are padding."""
    axes = {g.tensor(rows): 0}
    for node in g.builder.nodes.values():
        if read := {index: axes[name] for index, name in enumerate(node.inputs) if name in axes}:
            shapes = [*map(g.builder.shape, node.inputs)]
            found = node.op.batched(shapes, g.builder.shape(node.output), read)
            if found is None or g.builder.specs[node.output].shape[found[1]] != rows.shape[0]:
                raise _refusal(f"{node.name!r} does not treat each of them alone")
            axes[node.output] = found[1]
    if (axis := axes.get(g.tensor(y))) is None:
        raise _refusal("an output does not have a row for each")
    used = g.add(Compare("ge"), g.add(Gather(1), rows, Value.known(2)), Value.known(0))
    used = g.reshape(used, (-1, *[1] * (y.rank - axis - 1)))
    return g.add(Where(), used, y, Value.known(np.asarray(-(y.dtype.kind == "i"), y.dtype)))


def with_blanks(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model with a `BLANK` before each output that has a row for each chosen box."""
    chosen = [node.output[0] for node in proto.graph.node if node.op_type == _NMS and node.output]
    nested = sum(node.op_type == _NMS for node in nodes_in(proto.graph)) > len(chosen)
    refuse_if(nested, f"{_NMS} in a branch or a loop")
    if not (chosen := [rows for rows in chosen if not _is_padded(proto.graph, rows)]):
        return proto
    graph = (proto := copy.deepcopy(proto)).graph
    sources = {x.name: rows for rows in chosen for x in graph.output if x.name in _followers(graph, rows)}
    taken = {name for node in nodes_in(graph) for name in (*node.input, *node.output)}
    inner = {name: claim_name(f"{name}:padded", taken) for name in sources}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]
    domain, op_type = BLANK.split(".")
    for name, rows in sources.items():
        inputs = [inner[name], inner.get(rows, rows)]
        graph.node.append(onnx.helper.make_node(op_type, inputs, [name], domain=domain))
    warnings.warn(
        f"The outputs {list(sources)} have a row for each box that {_NMS} could choose, in the model and in "
        "its export. The rows after those that it does choose hold -1 in integers and 0 in floats.",
        QjaxWarning,
        stacklevel=6,
    )
    return proto


def _refusal(reason: str) -> Unsupported:
    return Unsupported(
        f"the number of rows from {_NMS} depends on the data, and {reason}. Cut the model before that node "
        "with onnx.utils.extract_model, and run the rest outside."
    )


def _followers(graph: onnx.GraphProto, rows: str) -> set[str]:
    """The tensors computed from these rows. Their shapes may serve only to reshape others of them."""
    values, shapes = {rows}, set[str]()
    for node in graph.node:
        whole = {name for part in nodes_in(onnx.GraphProto(node=[node])) for name in part.input}
        measures = node.op_type in ("Shape", "Size") and whole & values
        if measures or (whole & shapes and node.op_type in _SHAPE_MOVES and not whole & values):
            shapes.update(node.output)
        elif whole & shapes and not (node.op_type == "Reshape" and node.input[0] in values):
            raise _refusal(f"{node.name or node.op_type!r} computes with it")
        elif (whole - set(node.input)) & values:
            raise _refusal("a branch or a loop reads them")
        elif whole & values:
            values.update(node.output)
    if any(output.name in shapes for output in graph.output):
        raise _refusal("an output holds it")
    return values


def _is_padded(graph: onnx.GraphProto, rows: str) -> bool:
    """Whether the file itself appends rows of -1 and keeps a fixed number, as our exports do."""
    stored = {tensor.name: tensor for tensor in graph.initializer}

    def operands(name: str, op_type: str) -> tuple[Any, list[np.ndarray]]:
        readers = [node for node in nodes_in(graph) if name in node.input]
        if [node.op_type for node in readers] != [op_type] or name in (x.name for x in graph.output):
            return None, []
        rest = readers[0].input[1:]
        return readers[0], [array_of(stored[x]) for x in rest] if stored.keys() >= set(rest) else []

    concat, fills = operands(rows, "Concat")
    if len(fills) != 1 or (fills[0] != -1).any() or attributes_of(concat).get("axis") != 0:
        return False
    bounds = [x.tolist() for x in operands(concat.output[0], "Slice")[1]]
    return bounds == [[0], [len(fills[0])], [0], [1]]
