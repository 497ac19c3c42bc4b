"""From tensors and operators to the bytes of a `.tflite` file."""

import io
import zipfile
import zlib
from functools import cache
from typing import Any

import numpy as np

from qjax.errors import QjaxError, require
from qjax.graph.interface import Interface, Port
from qjax.targets.litert.file import flatbuffer
from qjax.targets.litert.file.flatbuffer import IDENTIFIER, Operator, Subgraph, Tensor, schema
from qjax.targets.litert.file.versions import version

_ALIGNMENT = 16  # microcontroller kernels read weights in place
_MAX_BYTES = 2**31 - 2**26

# The operators whose table of options is not their name in camel case.
_OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "TOPK_V2": "TopKV2",
    "L2_NORMALIZATION": "L2Norm",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}


def tensors_of(subgraph: Subgraph) -> list[Tensor]:
    """Every tensor once, in the order of its index in the file."""
    used = (tensor for op in subgraph.operators for tensor in (*op.inputs, *op.outputs) if tensor is not None)
    return list(dict.fromkeys((*subgraph.inputs, *used, *subgraph.outputs)))


def pack(subgraph: Subgraph) -> bytes:
    """A model with this subgraph. Without an interface, its signature uses the tensors' names."""
    fb, tensors = schema(), tensors_of(subgraph)
    interface = subgraph.interface or Interface("tflite", _ports(subgraph.inputs), _ports(subgraph.outputs))
    entries = dict(interface.metadata)
    extra = [
        (name, value.encode() if isinstance(value, str) else value)
        for name, value in interface.metadata
        if name not in (flatbuffer.DESCRIPTION, flatbuffer.SUBGRAPH_NAME, flatbuffer.ASSOCIATED_FILES)
    ]
    buffers = {tensor: place for place, tensor in enumerate((x for x in tensors if x.data is not None), 1)}
    places = [(name, place) for place, (name, _) in enumerate(extra, len(buffers) + 1)]
    named = [fb.MetadataT(name, place) for name, place in places if name != flatbuffer.UNNAMED_BUFFER]
    if sum(tensor.data.nbytes for tensor in buffers) > _MAX_BYTES:
        raise QjaxError("A .tflite file holds under 2 GB of weights. Save the model as .safetensors.")
    indices: dict[Tensor | None, int] = {None: -1, **{tensor: i for i, tensor in enumerate(tensors)}}
    codes = list(dict.fromkeys((operator.code, version(operator)) for operator in subgraph.operators))
    grids: dict[Any, _PackedOnce] = {}
    main = fb.SubGraphT(
        name=entries.get(flatbuffer.SUBGRAPH_NAME, "main"),
        tensors=[_tensor(tensor, buffers.get(tensor, 0), grids) for tensor in tensors],
        inputs=[indices[tensor] for tensor in subgraph.inputs],
        outputs=[indices[tensor] for tensor in subgraph.outputs],
        operators=[
            _operator(operator, codes.index((operator.code, version(operator))), indices)
            for operator in subgraph.operators
        ],
    )
    signature = fb.SignatureDefT(
        inputs=_signature_entries(interface.inputs, main.inputs),
        outputs=_signature_entries(interface.outputs, main.outputs),
        signatureKey="serving_default" if interface.signature is None else interface.signature,
    )
    arrays = [None, *map(_stored, buffers), *(np.frombuffer(raw, np.uint8) for _, raw in extra)]
    model = fb.ModelT(
        version=3,
        description=entries.get(flatbuffer.DESCRIPTION, "qjax"),
        operatorCodes=[_operator_code(*pair) for pair in codes],
        subgraphs=[main],
        buffers=[*map(_Buffer, arrays)],
        metadataBuffer=[place for name, place in places if name == flatbuffer.UNNAMED_BUFFER] or None,
        metadata=named or None,
        signatureDefs=[signature],
    )
    builder = require("flatbuffers", "litert").Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return _with_files(bytes(builder.Output()), entries.get(flatbuffer.ASSOCIATED_FILES))


def _stored(constant: Tensor) -> np.ndarray:
    """A record holds each int4 in a byte, and the file holds two, the first in the low bits."""
    if constant.dtype != "int4":
        return constant.data
    nibbles = np.append(constant.data, np.zeros(constant.data.size % 2, np.int8)) & 15
    return nibbles[::2] | nibbles[1::2] << 4


def _with_files(content: bytes, stored: str | bytes | None) -> bytes:
    """The associated files are packed anew, because their offsets count from the start of the file."""
    if not isinstance(stored, bytes):
        return content
    file = io.BytesIO(content)
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as old, zipfile.ZipFile(file, "a") as new:
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except (zipfile.BadZipFile, zlib.error) as error:
        raise QjaxError(
            f"the files attached to its source are damaged ({error}). Copy or download that model again."
        ) from error
    return file.getvalue()


def _ports(edges: list[Tensor]) -> tuple[Port, ...]:
    return tuple(Port(edge.name, edge.dtype, edge.name) for edge in edges)


def _signature_entries(ports: tuple[Port, ...], indices: list[int]) -> list[Any]:
    by_key = {port.key: index for port, index in zip(ports, indices, strict=True) if port.key is not None}
    return [schema().TensorMapT(name=key, tensorIndex=index) for key, index in by_key.items()]


class _Buffer:
    """Stands in for the schema's own buffer, which does not align its data."""

    def __init__(self, data: np.ndarray | None) -> None:
        self.data = data

    def Pack(self, builder: Any) -> int:
        raw = None if self.data is None else np.frombuffer(self.data.tobytes(), np.uint8)
        if raw is not None:
            builder.Prep(_ALIGNMENT, raw.size)
        return schema().BufferT(data=raw).Pack(builder)


class _PackedOnce:
    """A table that several others point to, as the steps of a loop do to one scale and zero point."""

    def __init__(self, table: Any) -> None:
        self.Pack = cache(table.Pack)


def _tensor(tensor: Tensor, buffer: int, grids: dict[Any, _PackedOnce]) -> Any:
    fb = schema()
    stored = fb.TensorT(name=tensor.name, shape=list(tensor.shape), buffer=buffer, hasRank=True)
    stored.isVariable = tensor.variable
    stored.type = getattr(fb.TensorType, tensor.dtype.upper())
    if tensor.free:
        stored.shapeSignature = [-1 if i in tensor.free else size for i, size in enumerate(tensor.shape)]
    if tensor.scale is not None:
        grid = fb.QuantizationParametersT(
            scale=np.asarray(tensor.scale, np.float32),
            zeroPoint=np.asarray(tensor.zero_point, np.int64),
            quantizedDimension=tensor.axis if tensor.scale.size > 1 else 0,
        )
        key = grid.scale.tobytes(), grid.zeroPoint.tobytes(), grid.quantizedDimension
        stored.quantization = grids.setdefault(key, _PackedOnce(grid))
    return stored


def _operator_code(code: str, needed: int) -> Any:
    fb = schema()
    if not hasattr(fb.BuiltinOperator, code):
        return fb.OperatorCodeT(fb.BuiltinOperator.CUSTOM, code, needed, fb.BuiltinOperator.CUSTOM)
    number = getattr(fb.BuiltinOperator, code)
    old_number = min(number, fb.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return fb.OperatorCodeT(deprecatedBuiltinCode=old_number, builtinCode=number, version=needed)


def _operator(operator: Operator, code_index: int, indices: dict[Tensor | None, int]) -> Any:
    fb = schema()
    stored = fb.OperatorT(
        opcodeIndex=code_index,
        inputs=[indices[tensor] for tensor in operator.inputs],
        outputs=[indices[tensor] for tensor in operator.outputs],
    )
    table = _OPTIONS.get(operator.code, operator.code.title().replace("_", "")) + "Options"
    if flatbuffer.CUSTOM in operator.options:
        stored.customOptions = np.frombuffer(operator.options[flatbuffer.CUSTOM], np.uint8)
    elif hasattr(fb.BuiltinOptions, table):
        stored.builtinOptionsType = getattr(fb.BuiltinOptions, table)
        stored.builtinOptions = getattr(fb, f"{table}T")(**operator.options)
    return stored
