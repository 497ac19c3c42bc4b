"""Writes an `IntegerModel` as an `.onnx` file in the QDQ form."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, claim_name
from qjax.graph.interface import Port
from qjax.graph.size import Dim, Size, leaves
from qjax.targets.exporting import Edge, write_file
from qjax.targets.onnxruntime.export import detection, layers, movement, pointwise
from qjax.targets.onnxruntime.export.context import RUNTIME_DOMAIN, Held, OnnxExport, element_type
from qjax.targets.onnxruntime.ports import EDGES_KEY, PRODUCER, onnx, set_metadata
from qjax.targets.sessions import recoded

EMITTERS = detection.EMITTERS | layers.EMITTERS | movement.EMITTERS | pointwise.EMITTERS
_TYPES = ("8bit", "native", "vnni")
_PROTOBUF_LIMIT = 2**31


def write(model: Any, path: Path, *, edges: str | None = None, types: str = "8bit") -> None:
    """`edges` says whether the file takes and returns "float" values or "integer" codes. By default
    it has codes where the model's source had them.

    With `types="native"`, schemes of up to 4 bits and of more than 8 get ONNX's 4- and 16-bit types, which
    ONNX Runtime computes in float. With `types="vnni"`, 8-bit weights are int8 and not uint8. On x86 that
    file is only exact with VNNI, or with the session option `session.x64quantprecision`.
    """
    if types not in _TYPES:
        raise unknown("types", types, _TYPES)
    write_file(model, path, edges, partial(OnnxExport, types=types), _content)


def _content(file: OnnxExport) -> bytes:
    model, edges = file.model, _named_edges(file.model.graph)
    if sum(weight.nbytes for weight in model.weights.values()) >= _PROTOBUF_LIMIT:
        raise QjaxError("an ONNX file holds at most 2 GiB. Save the model as .safetensors.")
    # If the source has codes at any edge, its types count for more than the recipe's `preserve_type`.
    file.float_edges |= file.as_source and any(map(file.has_codes, edges))
    file.declare(edges)
    file.taken |= {edge.port.name for edge in edges}
    for edge in file.inputs:
        _write_input(file, edge)
    for node in model.graph.live_nodes:
        if node.op.kind not in EMITTERS:
            kind = getattr(node.op, "primitive", node.op.kind)
            raise QjaxError(
                f"node {file.original(node.name)!r} ({kind}) has no ONNX form. "
                "Write it with ops that qjax knows, or leave it out of the model."
            )
        file.node, file.scope = node, node.name
        EMITTERS[node.op.kind](file, node, file.settled(node.op))
    for edge in file.outputs:
        _write_output(file, edge)
    inputs, outputs = ([_describe(file, edge) for edge in side] for side in (file.inputs, file.outputs))
    graph = onnx.helper.make_graph(file.nodes.values(), "qjax", inputs, outputs, file.initializers)
    opsets = [onnx.helper.make_opsetid("", 21 if file.needs_opset_21 else 19)]
    version = onnx.helper.find_min_ir_version_for(opsets)
    if own := [name for name, node in file.nodes.items() if node.domain]:
        opsets.append(onnx.helper.make_opsetid(RUNTIME_DOMAIN, 1))
        # ONNX cannot infer the types of their results, and so of nothing after them.
        inner = (name for name in own if name not in {value.name for value in outputs})
        graph.value_info.extend(
            onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in inner
        )
    proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name=PRODUCER)
    grids = {edge.port.name: _grid(file, edge) for edge in file.inputs + file.outputs if file.has_codes(edge)}
    set_metadata(proto, [(EDGES_KEY, json.dumps(grids))] * bool(grids) + file.metadata("onnx"))
    return proto.SerializeToString()


def _named_edges(graph: Graph) -> list[Edge]:
    """The inputs and then the outputs. Two share a name only where the source lists one tensor twice."""
    tensors, source, taken = (*graph.input_names, *graph.outputs), graph.interface, set[str]()
    if source is None:
        return [Edge(name, Port(claim_name(name, taken), "")) for name in tensors]
    edges = list(zip(tensors, (*source.inputs, *source.outputs), strict=True))
    wanted = dict.fromkeys((name, port.name) for name, port in edges)
    given = {(name, called): claim_name(called or name, taken) for name, called in wanted}
    return [Edge(name, dataclasses.replace(port, name=given[name, port.name])) for name, port in edges]


def _in_type(file: OnnxExport, edge: Edge, codes: Any) -> np.ndarray:
    return recoded(
        np.asarray(codes).astype(file.qparams[edge.tensor].scheme.dtype), np.dtype(edge.port.dtype)
    )


def _quantizer(file: OnnxExport, edge: Edge) -> tuple[str, np.ndarray]:
    """The scale, and the zero point in the edge's type."""
    return file.quantizer(edge.tensor)[0], _in_type(file, edge, file.qparams[edge.tensor].zero_point)


def _is_held_as_is(file: OnnxExport, edge: Edge) -> bool:
    return file.is_coded(edge.tensor) and file.storage(edge.tensor).dtype == edge.port.dtype


def _write_input(file: OnnxExport, edge: Edge) -> None:
    name, port = edge
    file.scope = name
    x, dtype = port.name, file.specs[name].dtype
    if not file.has_codes(edge):
        x = file.quantized(name, x if port.dtype == dtype else file.cast(x, dtype))
    elif not _is_held_as_is(file, edge):
        x = file.quantized(name, file.op("DequantizeLinear", x, *_quantizer(file, edge)))
    file.held[name] = Held(x, file.order(name))


def _write_output(file: OnnxExport, edge: Edge) -> None:
    name, port = edge
    file.scope, count = name, len(file.nodes)
    is_input = any(port.name == other.port.name for other in file.inputs)
    if is_input and name in file.qparams and not file.has_codes(edge):
        file.cautions.append(
            f"The input {port.name!r} is also an output. The file returns it as it came, "
            "like the source, while the integer model returns it rounded."
        )
    if is_input or port.name in file.nodes:  # the second if it is listed twice
        return
    if (place := file.passed_input(edge)) is not None:
        x = file.inputs[place].port.name
    elif not file.has_codes(edge):
        x = file.real(name)
        x = x if port.dtype == file.specs[name].dtype else file.cast(x, port.dtype)
    elif _is_held_as_is(file, edge):
        x = file.stored(name)
    else:
        x = file.op("QuantizeLinear", file.real(name), *_quantizer(file, edge))
    if len(file.nodes) == count or x in file.copies.values():
        x = file.op("Identity", x)
    file.rename(x, port.name)


def _source_axes(file: OnnxExport, edge: Edge) -> list[tuple[Dim, str | None]]:
    """Each size of an edge, with what `Port.axes` says of it."""
    shape, names = file.shapes[edge.tensor], edge.port.axes
    return list(zip(shape, names if len(names) == len(shape) else [None] * len(shape), strict=True))


def _describe(file: OnnxExport, edge: Edge) -> Any:
    """A free axis has the source's name for it, or else its formula in the variables of the inputs."""
    port, given = edge.port, [pair for x in file.inputs for pair in _source_axes(file, x)]
    variables = {size: Size.named(theirs) for size, theirs in reversed(given) if theirs}
    # The source's name for an output's fixed axis may be that of an axis which has been fixed since.
    pinned = any(theirs is not None and isinstance(size, int) for size, theirs in given)

    def dim(size: Dim, theirs: str | None) -> int | str | None:
        if theirs is not None and (isinstance(size, Size) or not pinned):
            return theirs or None
        if isinstance(size, Size):
            has_formula = all(leaf.function == "variable" for leaf in leaves(size))
            return str(size.substituted(lambda leaf: variables.get(leaf, leaf))) if has_formula else None
        return int(size)

    shape = [dim(*pair) for pair in _source_axes(file, edge)]
    return onnx.helper.make_tensor_value_info(port.name, element_type(port.dtype), shape)


def _grid(file: OnnxExport, edge: Edge) -> dict[str, Any]:
    params = file.qparams[edge.tensor]
    zero_point, *ends = _in_type(
        file, edge, [params.zero_point, params.scheme.qmin, params.scheme.qmax]
    ).tolist()
    return {"scale": float(params.scale), "zero_point": zero_point, "range": ends}
