"""Writes an `IntegerModel` as an `.onnx` file in the QDQ form."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError, unknown
from qjax.formats.exporting import export, has_float_edges
from qjax.formats.onnx import write_layers, write_movement, write_pointwise
from qjax.formats.onnx.emitter import element_type, onnx
from qjax.formats.onnx.exporter import Exporter, Held
from qjax.graph.integer import IntegerModel
from qjax.targets.onnxruntime import ONNXRUNTIME

WRITERS = write_layers.WRITERS | write_movement.WRITERS | write_pointwise.WRITERS

# The metadata entry with the scale, the zero point and the codes' range of each integer input and output.
EDGES_KEY = "qjax.edges"

_TYPES = ("8bit", "native")
_PROTOBUF_LIMIT = 2**31


def write(model: Any, path: Path, *, edges: str | None = None, types: str = "8bit") -> None:
    """`edges` says whether the file takes and returns "float" values or "integer" codes.

    With `types="native"`, schemes of up to 4 bits and of more than 8 get ONNX's 4- and 16-bit types, which
    ONNX Runtime computes in float.
    """
    float_edges = has_float_edges(model, path, edges)
    if types not in _TYPES:
        raise unknown("types", types, _TYPES)
    export(model, path, ONNXRUNTIME, "ONNX Runtime", lambda: _content(model, float_edges, types == "native"))


def _content(model: IntegerModel, float_edges: bool, native_types: bool) -> bytes:
    if sum(weight.nbytes for weight in model.weights.values()) >= _PROTOBUF_LIMIT:
        raise QjaxError("an ONNX file holds at most 2 GiB. Save the model as .safetensors.")
    file = Exporter(model, native_types)
    coded = {name for name in (*model.inputs, *model.outputs) if name in file.qparams and not float_edges}
    for name in model.inputs:
        _write_input(file, name, name in coded)
    for node in model.graph.live_nodes:
        if node.op.kind not in WRITERS:
            raise QjaxError(
                f"node {node.name!r} ({getattr(node.op, 'primitive', node.op.kind)}) has no ONNX form. "
                "Write it with ops that qjax knows, or leave it out of the model."
            )
        file.scope = node.name
        WRITERS[node.op.kind](file, node, node.op)
    outputs = [(name, _write_output(file, name, name in coded)) for name in model.outputs]
    graph = onnx.helper.make_graph(
        file.nodes.values(),
        "qjax",
        [_describe(file, name, name, name in coded) for name in model.inputs],
        [_describe(file, name, edge, name in coded) for name, edge in outputs],
        file.initializers,
    )
    opsets = [onnx.helper.make_opsetid("", 21 if file.needs_opset_21 else 19)]
    proto = onnx.helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        producer_name="qjax",
    )
    if coded:
        pairs = (*zip(model.inputs, model.inputs, strict=True), *outputs)
        grids = {edge: _grid(file, name) for name, edge in pairs if name in coded}
        onnx.helper.set_model_props(proto, {EDGES_KEY: json.dumps(grids)})
    return proto.SerializeToString()


def _own_quantizer(file: Exporter, name: str) -> tuple[str, np.ndarray]:
    """The scale, and the zero point in the type of the model's own codes."""
    params = file.qparams[name]
    return file.quantizer(name)[0], np.asarray(params.zero_point).astype(params.scheme.dtype)


def _is_held_as_is(file: Exporter, name: str) -> bool:
    return file.is_coded(name) and file.storage(name).dtype == file.qparams[name].scheme.dtype


def _write_input(file: Exporter, name: str, coded: bool) -> None:
    file.scope, x = name, name
    if not (coded and _is_held_as_is(file, name)):
        x = file.quantized(name, file.op("DequantizeLinear", x, *_own_quantizer(file, name)) if coded else x)
    file.held[name] = Held(x, file.order(name))


def _write_output(file: Exporter, name: str, coded: bool) -> str:
    """Returns the output's name in the file: its own, unless an input or an earlier output has that."""
    file.scope, count = name, len(file.nodes)
    if coded and _is_held_as_is(file, name):
        x = file.stored(name)
    else:
        x = file.real(name)
        x = file.op("QuantizeLinear", x, *_own_quantizer(file, name)) if coded else x
    if len(file.nodes) == count or x in file.copies.values():
        x = file.op("Identity", x)
    return file.rename(x, file.fresh(name) if name in file.nodes or name in file.model.inputs else name)


def _describe(file: Exporter, name: str, edge: str, coded: bool) -> Any:
    """Free axes are named at the inputs, and at an output only where the axis is the batch."""
    dtype = file.qparams[name].scheme.dtype if coded else file.specs[name].dtype
    spec = next((spec for spec in file.plan.graph.inputs if spec.name == edge), None)
    shape: list[int | str | None]
    if spec is not None:
        shape = [size or (f"{name}_{axis}" if axis else "batch") for axis, size in enumerate(spec.shape)]
    else:
        batch = file.shapes[file.model.inputs[0]][:1]
        shape = [
            extent.example if extent.fixed else "batch" if axis == 0 and (extent,) == batch else None
            for axis, extent in enumerate(file.shapes[name])
        ]
    return onnx.helper.make_tensor_value_info(edge, element_type(dtype), shape)


def _grid(file: Exporter, name: str) -> dict[str, Any]:
    params = file.qparams[name]
    return {
        "scale": float(params.scale),
        "zero_point": int(params.zero_point),
        "range": [params.scheme.qmin, params.scheme.qmax],
    }
