"""Writes an `IntegerModel` as a `.tflite` file."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.graph.interface import Interface, Port
from qjax.targets.exporting import Edge, write_file
from qjax.targets.litert.export import arithmetic, detection, movement, windows
from qjax.targets.litert.export.context import Call, Emitter, LitertExport
from qjax.targets.litert.file.flatbuffer import CODES_SUFFIX, Subgraph, Tensor
from qjax.targets.litert.file.interpreter import open_interpreter
from qjax.targets.litert.file.serialize import pack

EMITTERS = arithmetic.EMITTERS | detection.EMITTERS | movement.EMITTERS | windows.EMITTERS


def write(model: Any, path: Path, *, edges: str | None = None) -> None:
    """`edges` says whether the file takes and returns "float" values or "integer" codes.

    By default it has the types of the file that the model came from, and else floats. A recipe with
    `preserve_type=False` gives codes.
    """
    write_file(model, path, edges, LitertExport, _content)


def _content(file: LitertExport) -> bytes:
    subgraph, authors = written_subgraph(file, EMITTERS)
    content = pack(subgraph)
    try:  # each kernel has limits of its own, on ranks above all
        open_interpreter(content).allocate_tensors()
    except (RuntimeError, ValueError) as error:
        number = re.search(r"Node number (\d+)", str(error))
        where = f"node {authors[int(number[1])]!r}" if number else "the model"
        raise QjaxError(f"LiteRT refuses {where}: {error}") from error
    return content


def written_subgraph(file: LitertExport, emitters: Mapping[str, Emitter]) -> tuple[Subgraph, list[str]]:
    """The model's operators, and the name of the node or the edge that each came from."""
    model, source = file.model, file.model.graph.interface
    tensors, signature = (*model.inputs, *model.outputs), source.signature if source else None
    ports = (*source.inputs, *source.outputs) if source else [Port(name, "") for name in tensors]
    keyed = (Port(port.name, port.dtype, port.name if signature is None else port.key) for port in ports)
    file.declare(map(Edge, tensors, keyed))
    interface = Interface(
        "tflite",
        tuple(edge.port for edge in file.inputs),
        tuple(edge.port for edge in file.outputs),
        signature,
        tuple(file.metadata("tflite")),
    )
    assert file.target.runtime is not None
    inputs = [_write_input(file, edge) for edge in file.inputs]
    authors, misfits = ["the inputs"] * len(file.operators), dict[Any, str]()
    for node in model.graph.live_nodes:
        name = file.original(node.name)
        try:
            _write_node(file, node, emitters)
        except QjaxError as error:  # the other nodes are still tried, so that one message has all causes
            misfit = f"node {name!r} ({node.op.kind}) does not fit {file.target.runtime.name}: {error}"
            misfits.setdefault((node.op.kind, str(error).replace(repr(name), "")), misfit)
            file.record(node.output, file.describe(node.output, file.signed_type(node.output)))
        authors += [name] * (len(file.operators) - len(authors))
    if misfits:
        raise QjaxError("\n".join(misfits.values()))
    outputs = _write_outputs(file, inputs)
    authors += ["the outputs"] * (len(file.operators) - len(authors))
    return Subgraph(inputs, file.operators, outputs, interface), authors


def _write_node(file: LitertExport, node: Node, emitters: Mapping[str, Emitter]) -> None:
    file.scope, first = node.name, len(file.operators)
    _check(file, node)
    call = Call(file, node)
    result = emitters[node.op.kind](call)
    result = file.clamp(result, call.limits, call.within)
    if result.scale is None:
        result = file.quantized(node.output, result)
    elif result.dtype == "int16":
        result = file.convert(result, file.describe(node.output, file.signed_type(node.output)))
    if any(result in operator.outputs for operator in file.operators[first:]):
        result.name = node.output
    file.record(node.output, result)


def _check(file: LitertExport, node: Node) -> None:
    """Holds a model of any target to LiteRT's constraints, but for how its activations round."""
    site = file.plan.site(node)
    *inputs, output = (
        scheme and scheme.replace(rounding="half_away", zero_point_first=False)
        for scheme in (*site.inputs, site.output)
    )
    site = dataclasses.replace(site, inputs=tuple(inputs), output=output)
    if objection := file.target.objection(site):
        raise QjaxError(objection)
    if node.op.kind not in EMITTERS:
        raise QjaxError("it has no such operator.")
    if (site.accumulator_bits or 0) > file.target.accumulator_bits(site):
        raise QjaxError(
            f'its accumulator takes {site.accumulator_bits} bits. Quantize with target="{file.target.name}".'
        )


def _write_input(file: LitertExport, edge: Edge) -> Tensor:
    name, port = edge
    file.scope = name
    own = file.describe(name, port.dtype if file.has_codes(edge) else "float32")
    given = own.replace(name=port.name, dtype=port.dtype)
    x = given if given.dtype == own.dtype else file.add("CAST", [given], own)
    # The caller of a file with integer edges gives only the codes that the tensor's scheme has.
    x = x if file.has_codes(edge) and not file.float_edges else file.quantized(name, x)
    if x is not given and x.scale is not None:
        x.name = name + CODES_SUFFIX
    file.record(name, x)
    return given


def _write_outputs(file: LitertExport, inputs: Sequence[Tensor]) -> list[Tensor]:
    """An output that is listed twice under one name is one tensor. One that is an input is a second."""
    written: dict[tuple[str, str], Tensor] = {}
    for edge in file.outputs:
        if (edge.tensor, edge.port.name) not in written:
            written[edge.tensor, edge.port.name] = _write_output(file, edge, [*inputs, *written.values()])
    names = {edge.port.name for edge in (*file.inputs, *file.outputs)}
    for operator in file.operators:
        if operator.outputs[-1].name in names:
            operator.outputs[-1].name += CODES_SUFFIX
    for (_, name), tensor in written.items():
        tensor.name = name
    return [written[name, port.name] for name, port in file.outputs]


def _write_output(file: LitertExport, edge: Edge, others: Sequence[Tensor]) -> Tensor:
    """`others` are the file's inputs, and then its outputs so far."""
    name, port = edge
    file.scope = name
    if (place := file.passed_input(edge)) is not None:
        tensor = others[place]
    else:
        tensor = file.read(name, port.dtype if file.has_codes(edge) else "float32")
    if tensor.scale is None and name in file.qparams and any(tensor in op.inputs for op in file.operators):
        # With a DEQUANTIZE of its own, the output is imported as the codes that it is.
        tensor = file.convert(file.read(name, file.signed_type(name)), tensor)
    if tensor.dtype != port.dtype:
        return file.add("CAST", [tensor], tensor.replace(dtype=port.dtype))
    if tensor in others or tensor.data is not None or tensor.name in file.plan.graph.tensors - {name}:
        return file.reshape(tensor, file.sizes(name), tensor)
    return tensor
