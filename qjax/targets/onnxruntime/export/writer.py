"""Writes an `IntegerModel` as an `.onnx` file in the QDQ form."""

import json
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError, unknown
from qjax.readings.integer import IntegerModel
from qjax.targets.exporting import export, file_metadata, has_float_edges
from qjax.targets.onnxruntime import ONNXRUNTIME
from qjax.targets.onnxruntime.export import division, layers, movement, pointwise, windows
from qjax.targets.onnxruntime.export.context import Exporter
from qjax.targets.onnxruntime.export.edges import (
    describe,
    grid,
    has_codes,
    named_edges,
    typed_edges,
    write_input,
    write_output,
)
from qjax.targets.onnxruntime.onnx_graph import onnx
from qjax.targets.onnxruntime.ports import EDGES_KEY, PRODUCER, set_metadata

WRITERS = layers.WRITERS | movement.WRITERS | pointwise.WRITERS | windows.WRITERS
WRITERS |= division.WRITERS

_TYPES = ("8bit", "native", "vnni")
_PROTOBUF_LIMIT = 2**31


def write(model: Any, path: Path, *, edges: str | None = None, types: str = "8bit") -> None:
    """`edges` says whether the file takes and returns "float" values or "integer" codes. By default
    it has codes where the model's source had them.

    With `types="native"`, schemes of up to 4 bits and of more than 8 get ONNX's 4- and 16-bit types, which
    ONNX Runtime computes in float. With `types="vnni"`, 8-bit weights are int8 and not uint8. On x86 that
    file is only exact with VNNI, or with the session option `session.x64quantprecision`.
    """
    float_edges = has_float_edges(model, path, edges)
    if types not in _TYPES:
        raise unknown("types", types, _TYPES)
    export(
        model, path, ONNXRUNTIME, "ONNX Runtime", lambda: _content(model, float_edges, edges is None, types)
    )


def _content(model: IntegerModel, float_edges: bool, as_source: bool, types: str) -> bytes:
    if sum(weight.nbytes for weight in model.weights.values()) >= _PROTOBUF_LIMIT:
        raise QjaxError("an ONNX file holds at most 2 GiB. Save the model as .safetensors.")
    edges = named_edges(model.graph)
    file = Exporter(model, types, (port.name for _, port in edges))
    edges = typed_edges(file, edges, float_edges, as_source)
    inputs, outputs = edges[: len(model.inputs)], edges[len(model.inputs) :]
    for edge in inputs:
        write_input(file, *edge)
    for node in model.graph.live_nodes:
        if node.op.kind not in WRITERS:
            raise QjaxError(
                f"node {node.name!r} ({getattr(node.op, 'primitive', node.op.kind)}) has no ONNX form. "
                "Write it with ops that qjax knows, or leave it out of the model."
            )
        file.scope = node.name
        WRITERS[node.op.kind](file, node, node.op)
    for edge in outputs:
        write_output(file, *edge, inputs)
    graph = onnx.helper.make_graph(
        file.nodes.values(),
        "qjax",
        [describe(file, *edge, inputs) for edge in inputs],
        [describe(file, *edge, inputs) for edge in outputs],
        file.initializers,
    )
    opsets = [onnx.helper.make_opsetid("", 21 if file.needs_opset_21 else 19)]
    proto = onnx.helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        producer_name=PRODUCER,
    )
    grids = {edge[1].name: grid(file, *edge) for edge in edges if has_codes(file, *edge)}
    set_metadata(proto, [(EDGES_KEY, json.dumps(grids))] * bool(grids) + file_metadata(model.graph, "onnx"))
    return proto.SerializeToString()
