"""Writes an `IntegerModel` as a `.tflite` file."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.graph.interface import Interface
from qjax.readings.integer import IntegerModel
from qjax.targets.exporting import export, file_metadata, has_float_edges
from qjax.targets.litert import LITERT
from qjax.targets.litert.export import arithmetic, elementwise, movement, windows
from qjax.targets.litert.export.call import Call
from qjax.targets.litert.export.context import Exporter
from qjax.targets.litert.export.edges import ports, write_input, write_outputs
from qjax.targets.litert.file.flatbuffer import Subgraph
from qjax.targets.litert.file.interpreter import open_interpreter
from qjax.targets.litert.file.serialize import pack

WRITERS = windows.WRITERS | movement.WRITERS | arithmetic.WRITERS | elementwise.WRITERS


def write(model: Any, path: Path, *, edges: str | None = None) -> None:
    """`edges` says whether the file takes and returns "float" values or "integer" codes.

    By default it has the types of the file that the model came from, and else floats. A recipe with
    `preserve_type=False` gives codes.
    """
    float_edges = has_float_edges(model, path, edges)
    export(model, path, LITERT, "LiteRT", lambda: _content(model, float_edges, as_source=edges is None))


def _content(model: IntegerModel, float_edges: bool, as_source: bool) -> bytes:
    file, source = Exporter(model), model.graph.interface
    interface = Interface(
        "tflite",
        ports(file, "inputs", float_edges, as_source),
        ports(file, "outputs", float_edges, as_source),
        source.signature if source else None,
        tuple(file_metadata(model.graph, "tflite")),
    )
    authors: list[str] = []  # the node that each operator came from
    inputs = [
        write_input(file, name, port, on_grid=not float_edges)
        for name, port in zip(model.inputs, interface.inputs, strict=True)
    ]
    for node in model.graph.live_nodes:
        try:
            _write_node(file, node)
        except QjaxError as error:
            raise QjaxError(f"node {node.name!r} ({node.op.kind}) does not fit LiteRT: {error}") from error
        authors += [node.name] * (len(file.operators) - len(authors))
    outputs = write_outputs(file, interface.outputs, inputs)
    content = pack(Subgraph(inputs, file.operators, outputs, interface))
    try:  # each kernel has limits of its own, on ranks above all
        open_interpreter(content).allocate_tensors()
    except (RuntimeError, ValueError) as error:
        number = re.search(r"Node number (\d+)", str(error))
        where = f"node {authors[min(int(number[1]), len(authors) - 1)]!r}" if number else "the model"
        raise QjaxError(f"LiteRT refuses {where}: {error}") from error
    return content


def _write_node(file: Exporter, node: Node) -> None:
    file.author, first = node.name, len(file.operators)
    _check(file, node)
    call = Call(file, node)
    result = WRITERS[node.op.kind](call)
    result = file.clamp(result, call.limits, call.within)
    if result.scale is None:
        result = file.quantized(node.output, result)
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
