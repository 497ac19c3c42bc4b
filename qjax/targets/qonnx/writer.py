"""Writes an `IntegerModel` as a QONNX file, with the emitters of the `.onnx` writer."""

import json
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.shapes import batch_axes
from qjax.passes.pinning import pin_shapes
from qjax.readings.integer import IntegerModel
from qjax.targets.exporting import write_file
from qjax.targets.free_axes import with_example_batch
from qjax.targets.onnxruntime.export import writer
from qjax.targets.onnxruntime.ports import onnx, set_metadata
from qjax.targets.qonnx import DOMAIN, FLOAT_NODES_KEY
from qjax.targets.qonnx.context import QonnxExport
from qjax.targets.qonnx.exactness import differences


def write(model: Any, path: Path) -> None:
    """The file takes and returns real values. Where the model's batch is free, it holds one example."""
    write_file(model, path, "float", QonnxExport, _content, rewrite=_for_one_example)


def _for_one_example(model: IntegerModel) -> IntegerModel:
    graph = with_example_batch(model, 1).graph
    shapes = {
        x.name: [size if axis in batch_axes(graph, x.sizes) else None for axis, size in enumerate(x.example)]
        for x in graph.inputs
    }
    return model._with_graph(pin_shapes(graph, shapes))


def _content(file: QonnxExport) -> bytes:
    proto = onnx.load_from_string(writer._content(file))
    del proto.opset_import[1:]
    proto.opset_import.add(domain=DOMAIN, version=1)
    _drop_identities(proto.graph)
    _state_shapes(proto)
    set_metadata(proto, [(FLOAT_NODES_KEY, json.dumps(file.model.float_ops))])
    if reasons := [*differences(file)]:
        file.cautions.append(
            f"QONNX computes in float32, so its codes may differ from this model's: {'; '.join(reasons)}. "
            "qjax.verify measures by how much."
        )
    return proto.SerializeToString()


def _drop_identities(graph: Any) -> None:
    """Has the nodes that compute the outputs name them, since FINN has no layer for an Identity."""
    outputs = {value.name for value in graph.output}
    inner = {name for node in graph.node for name in node.output} - outputs
    names: dict[str, str] = {}
    for node in [node for node in graph.node if node.op_type == "Identity" and node.output[0] in outputs]:
        if node.input[0] in inner and node.input[0] not in names:
            names[node.input[0]] = node.output[0]
            graph.node.remove(node)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]


def _state_shapes(proto: Any) -> None:
    """qonnx needs the shape of every tensor. ONNX infers them, with an Identity for each quantizer."""
    plain = onnx.ModelProto()
    plain.CopyFrom(proto)
    del plain.graph.value_info[:], plain.graph.output[:]
    for node in (node for node in plain.graph.node if node.domain == DOMAIN):
        node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
    found = {x.name: x for x in onnx.shape_inference.infer_shapes(plain, data_prop=True).graph.value_info}
    for node in proto.graph.node:
        types = [found[name].type.tensor_type for name in node.output if name in found]
        known = all(t.HasField("shape") and all(d.HasField("dim_value") for d in t.shape.dim) for t in types)
        if not known or len(types) < len(node.output):
            raise QjaxError(
                f"QONNX has static shapes, but that of {node.name!r} is only known when it runs. "
                "Leave that node out of the model, or save it as .onnx."
            )
    for value in (value for value in proto.graph.output if value.name in found):
        value.CopyFrom(found[value.name])
    outputs = {value.name for value in proto.graph.output}
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(value for name, value in found.items() if name not in outputs)
