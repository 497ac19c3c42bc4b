"""From a file to onnx's own record of a model, and from its parts to Python's and NumPy's values."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from qjax.errors import QjaxError
from qjax.files import checked_file
from qjax.importers.values import refuse_if
from qjax.limits import check_nodes

DEFAULT_DOMAINS = ("", "ai.onnx")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_TYPES = re.compile("float|float16|double|bool|int64|u?int(8|16|32)")
# Before it, every initializer had to be listed as an input.
_FIRST_IR_WITH_DEFAULTS = 4


def parse(path: Path) -> onnx.ModelProto:
    """The model in a file, with its functions inlined. Nothing outside the file's folder is read."""
    damaged = QjaxError(f"The model {path} is truncated or is not an ONNX file. Copy or download it again.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise damaged from error
    # The opsets follow the graph, so a file that was cut between the two still decodes.
    if not model.graph.output or not model.opset_import:
        raise damaged
    # protobuf gives bytes for a name that is not UTF-8.
    names = (name for node in nodes_in(model.graph) for name in (node.name, *node.input, *node.output))
    if not all(isinstance(name, str) for name in names):
        raise damaged
    _count_nodes(model)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    stored = [tensor for graph in _graphs_in(model.graph) for tensor in graph.initializer]
    stored += [each.t for node in nodes_in(model.graph) for each in node.attribute if each.HasField("t")]
    for tensor in stored:
        if external_data_helper.uses_external_data(tensor):
            _read_external(tensor, path)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators; 0 if the model uses none."""
    return max((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), default=0)


def dtype_of(code: int) -> np.dtype:
    """The NumPy type for one of ONNX's."""
    name = onnx.TensorProto.DataType.Name(code).lower()
    refuse_if(not _TYPES.fullmatch(name), f"the type {name}")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    dtype_of(tensor.data_type)
    return onnx.numpy_helper.to_array(tensor)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        value = value.decode() if isinstance(value, bytes) else value
        return array_of(value) if isinstance(value, onnx.TensorProto) else value

    return {attribute.name: plain(onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute}


def nodes_in(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for part in _graphs_in(graph) for node in part.node]


def losses(proto: onnx.ModelProto) -> Iterator[str]:
    """What a file does that its import will not: the text of a warning for each kind."""
    stored = {tensor.name for tensor in proto.graph.initializer}
    defaults = [info.name for info in proto.graph.input if info.name in stored]
    if defaults and proto.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        yield (
            f"the inputs {defaults!r:.200} have default values and become constants, so neither the model "
            "nor its export takes them. To feed one, remove its initializer from the file."
        )
    casts = [
        (node, attribute.i)
        for node in nodes_in(proto.graph)
        for attribute in node.attribute
        if (node.op_type, attribute.name) == ("Cast", "to")
    ]
    halves = {name for node, to in casts if to == onnx.TensorProto.FLOAT16 for name in node.output}
    if rounded := [name for node, to in casts if to in _FLOATS for name in node.input if name in halves]:
        yield (
            f"the tensors {rounded!r:.200} are cast to float16 and back. qjax computes in float32 and does "
            "not round them, so results may differ. Remove those casts to compare like with like."
        )


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and the branches and bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs_in(attribute.g)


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
