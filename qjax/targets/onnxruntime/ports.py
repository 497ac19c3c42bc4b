"""How an ONNX file is called, and what it says about itself, which an export takes from its source."""

from collections.abc import Iterable
from typing import Any

from qjax.errors import require
from qjax.graph.interface import Interface, Port

onnx = require("onnx", "onnx")

PRODUCER = "qjax"
# The metadata entry with the scale, the zero point and the codes' range of each integer input and output.
EDGES_KEY = "qjax.edges"
# Added to the name of an output for its codes, if the file returns their real values.
CODES_SUFFIX = "/codes"

# Fields of a model and of its graph travel among the metadata, under these names.
_MODEL_FIELDS = {f"onnx:{field}": field for field in ("doc_string", "domain", "model_version")}
_GRAPH_FIELDS = {f"onnx:graph.{field}": field for field in ("name", "doc_string")}


def fed_inputs(graph: Any) -> list[Any]:
    """Old files list their weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in weights]


def is_free(dim: Any) -> bool:
    return not dim.HasField("dim_value") or dim.dim_value < 0


def interface_of(proto: Any) -> Interface:
    metadata = [(entry.key, entry.value) for entry in proto.metadata_props if entry.key != EDGES_KEY]
    for part, fields in ((proto, _MODEL_FIELDS), (proto.graph, _GRAPH_FIELDS)):
        values = {key: getattr(part, field) for key, field in fields.items()}
        metadata += [(key, str(value)) for key, value in values.items() if value]
    inputs, outputs = (tuple(map(_port, infos)) for infos in (fed_inputs(proto.graph), proto.graph.output))
    return Interface("onnx", inputs, outputs, metadata=tuple(metadata))


def _port(info: Any) -> Port:
    """A free axis that the file does not name is called ""."""
    declared = info.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type or onnx.TensorProto.FLOAT)
    axes = tuple(dim.dim_param if is_free(dim) else None for dim in declared.shape.dim)
    return Port(info.name, dtype.name, axes=axes)


def set_metadata(proto: Any, entries: Iterable[tuple[str, str | bytes]]) -> None:
    for key, value in entries:
        if field := _MODEL_FIELDS.get(key):
            setattr(proto, field, type(getattr(proto, field))(value))
        elif field := _GRAPH_FIELDS.get(key):
            setattr(proto.graph, field, value)
        else:
            proto.metadata_props.add(key=key, value=value)
