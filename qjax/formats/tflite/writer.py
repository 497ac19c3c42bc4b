"""Writes an `IntegerModel` as a `.tflite` file."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.formats.exporting import export, has_float_edges
from qjax.formats.tflite import write_elementwise, write_math, write_movement, write_windows
from qjax.formats.tflite.call import Call, type_limits
from qjax.formats.tflite.exporter import Exporter
from qjax.formats.tflite.flatbuffer import CODES_SUFFIX, INT32, Subgraph, Tensor
from qjax.formats.tflite.interpreter import open_interpreter
from qjax.formats.tflite.packing import pack
from qjax.graph.graph import Node
from qjax.graph.integer import IntegerModel
from qjax.targets.litert import LITERT

WRITERS = write_windows.WRITERS | write_movement.WRITERS | write_math.WRITERS | write_elementwise.WRITERS


def write(model: Any, path: Path, *, edges: str | None = None) -> None:
    """`edges` says whether the file takes and returns "float" values or "integer" codes.

    By default it does as the model does: floats, unless its recipe had `preserve_type=False`.
    """
    float_edges = has_float_edges(model, path, edges)
    export(model, path, LITERT, "LiteRT", lambda: _content(model, float_edges))


def _content(model: IntegerModel, float_edges: bool) -> bytes:
    file = Exporter(model)
    authors: list[str] = []  # the node that each operator came from
    inputs = [_write_input(file, name, float_edges) for name in model.inputs]
    for node in model.graph.live_nodes:
        try:
            _write_node(file, node)
        except QjaxError as error:
            raise QjaxError(f"node {node.name!r} ({node.op.kind}) does not fit LiteRT: {error}") from error
        authors += [node.name] * (len(file.operators) - len(authors))
    outputs: list[Tensor] = []
    for name in model.outputs:
        outputs.append(_write_output(file, name, float_edges, [*inputs, *outputs]))
    content = pack(Subgraph(inputs, file.operators, outputs))
    try:  # each kernel has limits of its own, on ranks above all
        open_interpreter(content).allocate_tensors()
    except (RuntimeError, ValueError) as error:
        number = re.search(r"Node number (\d+)", str(error))
        where = f"node {authors[min(int(number[1]), len(authors) - 1)]!r}" if number else "the model"
        raise QjaxError(f"LiteRT refuses {where}: {error}") from error
    return content


def _edge_type(file: Exporter, name: str, float_edges: bool) -> str:
    scheme = file.plan.scheme(name)
    return "float32" if float_edges or scheme is None else scheme.dtype.name


def _write_input(file: Exporter, name: str, float_edges: bool) -> Tensor:
    file.author, tensor = name, file.describe(name, _edge_type(file, name, float_edges))
    codes = _quantized(file, name, tensor) if tensor.scale is None else tensor
    if codes is not tensor:
        codes.name = name + CODES_SUFFIX
    file.record(name, codes)
    return tensor


def _write_output(file: Exporter, name: str, float_edges: bool, edges: list[Tensor]) -> Tensor:
    """The output has the tensor's name, which the codes before a DEQUANTIZE therefore give up."""
    file.author, tensor = name, file.read(name, _edge_type(file, name, float_edges))
    if tensor in edges or tensor.data is not None or tensor.name in file.plan.graph.tensors - {name}:
        shape = file.add("SHAPE", [tensor], Tensor("", (len(tensor.shape),), "int32"), outType=INT32)
        tensor = file.add("RESHAPE", [tensor, shape], tensor)
    if all(edge.name != name for edge in edges):
        for operator in file.operators:
            if operator.outputs[-1].name == name:
                operator.outputs[-1].name += CODES_SUFFIX
        tensor.name = name
    return tensor


def _quantized(file: Exporter, name: str, x: Tensor) -> Tensor:
    """Real values, or codes that are too wide, on the grid of a graph tensor."""
    scheme, dtype = file.plan.scheme(name), file.signed_type(name)
    if scheme is None:
        return x
    codes, offset = file.convert(x, file.describe(name, dtype)), file.offset(name, dtype)
    return file.clamp(codes, (scheme.qmin + offset, scheme.qmax + offset), type_limits(codes))


def _write_node(file: Exporter, node: Node) -> None:
    file.author, first = node.name, len(file.operators)
    _check(file, node)
    call = Call(file, node)
    result = WRITERS[node.op.kind](call)
    result = file.clamp(result, call.limits, call.within)
    if result.scale is None:
        result = _quantized(file, node.output, result)
    elif result.dtype == "int16":
        result = file.convert(result, file.describe(node.output, file.signed_type(node.output)))
    if any(result in operator.outputs for operator in file.operators[first:]):
        result.name = node.output
    file.record(node.output, result)


def _check(file: Exporter, node: Node) -> None:
    """Holds a model of any target to LiteRT's constraints, but for how its activations round."""
    site = file.plan.site(node)
    *inputs, output = (
        scheme and scheme.replace(rounding="half_away", zero_point_first=False)
        for scheme in (*site.inputs, site.output)
    )
    site = dataclasses.replace(site, inputs=tuple(inputs), output=output)
    if objection := LITERT.objection(site):
        raise QjaxError(objection)
    if node.op.kind not in WRITERS:
        raise QjaxError("it has no such operator.")
    if (site.accumulator_bits or 0) > LITERT.accumulator_bits(site):
        raise QjaxError(f'its accumulator takes {site.accumulator_bits} bits. Quantize with target="litert".')
