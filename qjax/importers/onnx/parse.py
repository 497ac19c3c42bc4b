"""From a file to onnx's own record of a model, with its external data read and its functions inlined."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from qjax.errors import QjaxError
from qjax.files import checked_file
from qjax.limits import check_nodes

DEFAULT_DOMAINS = ("", "ai.onnx")


def parse(path: Path) -> onnx.ModelProto:
    """The model in a file. Nothing outside the file's folder is read."""
    damaged = QjaxError(f"The model {path} is truncated or is not an ONNX file. Copy or download it again.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise damaged from error
    # The opsets follow the graph, so a file that was cut between the two still decodes.
    if not model.graph.output or not model.opset_import:
        raise damaged
    _count_nodes(model)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for tensor in _tensors(model.graph):
        if external_data_helper.uses_external_data(tensor):
            _read_external(tensor, path)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators; 0 if the model uses none."""
    return max((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), default=0)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and the branches and bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def _count_nodes(model: onnx.ModelProto) -> None:
    """Counts each call of a function with its body, which inlining is about to copy."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    waiting: list[Iterable[onnx.NodeProto]] = [model.graph.node]
    count = 0
    while waiting:
        for node in waiting.pop():
            check_nodes(count := count + 1)
            waiting.append(bodies.get((node.domain, node.op_type, node.overload), ()))
            waiting += (attribute.g.node for attribute in node.attribute if attribute.HasField("g"))


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for part in graphs_in(graph):
        yield from part.initializer
        yield from (
            attribute.t for node in part.node for attribute in node.attribute if attribute.HasField("t")
        )


def _read_external(tensor: onnx.TensorProto, path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    about = f"The model {path} keeps the tensor {tensor.name!r} in {location!r}"
    # Download caches link both files into one folder elsewhere, so the model's real folder counts too.
    file, folders = (path.parent / location).resolve(), (path.parent.resolve(), path.resolve().parent)
    if not any(map(file.is_relative_to, folders)):
        raise QjaxError(f"{about}, outside the model's folder. Save the model with its data beside it.")
    if not file.is_file():
        raise QjaxError(f"{about}, which is missing. Copy that file into the model's folder.")
    with checked_file(file, "external data").open("rb") as stream:
        offset, length = entries.get("offset", "0"), entries.get("length", "0")
        if not (offset + length).isdecimal() or int(offset) + int(length) > file.stat().st_size:
            raise QjaxError(f"{about}, which is truncated. Copy or download it again.")
        stream.seek(int(offset))
        tensor.raw_data = stream.read(int(length) if "length" in entries else -1)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
