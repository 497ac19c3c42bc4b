"""A `.tflite` file as plain records: tensors, and operators that refer to them."""

import dataclasses
import io
import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError, require, unknown
from qjax.graph.interface import Interface, Port
from qjax.limits import check_nodes
from qjax.schemes.file_values import real_values
from qjax.targets.litert.file.sparsity import densified

IDENTIFIER = b"TFL3"
# The schema's enumerations, by number. Of its fused activations, these are the ones that kernels apply.
PADDINGS = ("SAME", "VALID")
MIRROR_MODES = ("reflect", "symmetric")
CLIPS = {0: None, 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
INT32 = 2
# The one option of a custom operator: its bytes, which only that operator understands.
CUSTOM = "custom"
# An input or output of our files has its tensor's name. Codes next to it that had the same name get this.
CODES_SUFFIX = ":codes"
# Our names in an interface's metadata for the parts of a file that have none.
# Every other entry is a named metadata buffer.
DESCRIPTION = "qjax.description"
SUBGRAPH_NAME = "qjax.subgraph_name"
UNNAMED_BUFFER = "qjax.metadata_buffer"
# The zip archive that follows the flatbuffer, with the labels and vocabularies that TFLITE_METADATA names.
ASSOCIATED_FILES = "qjax.associated_files"
# The entry that names the target whose arithmetic a file was made for, unless that is `litert`.
TARGET = "qjax.target"

# These describe a file's operators, tensors or bytes, and would be false of an export.
_OF_THE_OLD_BYTES = (
    "min_runtime_version",
    "CONVERSION_METADATA",
    "reduced_precision_support",
    "keep_stablehlo_constant",
    "buffer_location",
    "model_control_dependencies",
    "OfflineMemoryAllocation",
    "COMPRESSION_METADATA",
    "vela_version",
    TARGET,
)
_EMPTY_ARCHIVE_BYTES = 22


@dataclass(eq=False)
class Tensor:
    """`shape` is the one stored; `free` lists the axes that may take another size."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"  # the schema's name in lower case, which is NumPy's where NumPy has the type
    data: Any = None  # a constant's array
    scale: Any = None  # float32 `[1]`, or one per entry of `axis`; None if not quantized
    zero_point: Any = None
    axis: int = 0
    free: tuple[int, ...] = ()
    variable: bool = False  # its operator updates it, and it lasts from call to call
    sparse: bool = False  # in the file; `data` is dense
    unreadable: str = ""  # why a constant has no `data`

    @staticmethod
    def constant(name: str, data: Any, dtype: Any = None) -> "Tensor":
        data = np.asarray(data, dtype)
        return Tensor(name, data.shape, data.dtype.name, data)

    def replace(self, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, **changes)

    def rearranged(self, data: np.ndarray, axis: int) -> "Tensor":
        """This constant in another layout, in which the scales lie along `axis`."""
        return self.replace(data=data, shape=data.shape, axis=axis % data.ndim)

    def has_grid_of(self, other: "Tensor") -> bool:
        """Whether the two have one type, and the same codes for the same values."""
        pairs = (self.scale, other.scale), (self.zero_point, other.zero_point)
        return self.dtype == other.dtype and all(np.array_equal(*pair) for pair in pairs)

    def on_grid_of(self, other: "Tensor") -> "Tensor":
        return self.replace(dtype=other.dtype, scale=other.scale, zero_point=other.zero_point)

    def ends(self) -> list[float]:
        """The real values of the lowest and the highest code of its type."""
        return real_values(type_limits(self), self.scale, self.zero_point).tolist()

    def has_one_grid(self) -> bool:
        """Whether it is quantized as the kernels' activations are."""
        valid = self.scale is not None and self.scale.size == 1 and 0 < self.scale[0] < math.inf
        return valid and self.dtype in ("int8", "uint8", "int16")

    def real_values(self) -> np.ndarray:
        if self.scale is None:
            return self.data
        along = [-1 if axis == self.axis else 1 for axis in range(self.data.ndim)]
        scale, zero_point = (x.reshape(along if x.size > 1 else ()) for x in (self.scale, self.zero_point))
        return real_values(self.data, scale, zero_point)


@dataclass
class Operator:
    code: str  # a builtin's name such as "CONV_2D", or a custom operator's own
    inputs: list[Any]  # tensors; None for an optional one that is left out
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # by the schema's field names; absent means zero


@dataclass
class Subgraph:
    inputs: list[Tensor]
    operators: list[Operator]
    outputs: list[Tensor]
    interface: Interface | None = None
    other_signatures: tuple[str, ...] = ()  # those of its file that were not read
    other_operators: tuple[tuple[str, str], ...] = ()  # the code and the label of those of other subgraphs
    target: str = ""
    variables: int = 0  # so many of its last outputs are its last inputs in the next call


def type_limits(tensor: Tensor) -> tuple[Any, Any]:
    if tensor.scale is None:
        return -math.inf, math.inf
    return int(np.iinfo(tensor.dtype).min), int(np.iinfo(tensor.dtype).max)


def schema() -> ModuleType:
    return require("ai_edge_litert.schema_py_generated", "litert")


def enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def parse(path: Path, signature: str | None = None) -> Subgraph:
    """The subgraph of one of a file's signatures. By default the first subgraph, which LiteRT runs too."""
    content, fb = path.read_bytes(), schema()
    if content[4:8] != IDENTIFIER:
        raise QjaxError(
            f"{path} is not a TFLite model: it lacks the identifier TFL3. If it is an archive, such as a "
            ".task file, unpack it. Otherwise copy or download it again."
        )
    try:
        _check_counts(fb.Model.GetRootAs(content, 0), len(content))
        return _subgraph(fb.ModelT.InitFromPackedBuf(content, 0), content, signature)
    except QjaxError as error:
        raise QjaxError(f"Cannot import {path}: {error}") from None
    except (
        struct.error,
        ValueError,
        IndexError,
        TypeError,
        KeyError,
        OverflowError,
        AttributeError,
    ) as error:
        raise QjaxError(f"The model {path} is truncated or corrupt. Copy or download it again.") from error


def _check_counts(model: Any, size: int) -> None:
    """A damaged length would have the schema's reader build billions of objects."""
    counts = (model.BuffersLength(), model.SubgraphsLength(), model.OperatorCodesLength())
    if 4 * max(*counts, model.SignatureDefsLength(), model.MetadataLength()) > size:
        raise ValueError("a list is longer than the file")
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        if 4 * max(subgraph.TensorsLength(), subgraph.OperatorsLength()) > size:
            raise ValueError("a list is longer than the file")
        check_nodes(subgraph.OperatorsLength())


def _subgraph(model: Any, content: bytes, key: str | None) -> Subgraph:
    signatures = {_text(signature.signatureKey): signature for signature in model.signatureDefs or ()}
    if key is None:
        key = next((name for name, signature in signatures.items() if signature.subgraphIndex == 0), None)
    elif not signatures:
        raise QjaxError("it has no signatures. Load it without signature=.")
    elif key not in signatures:
        raise unknown("signature", key, signatures)
    signature = schema().SignatureDefT() if key is None else signatures[key]
    main, builtins = model.subgraphs[signature.subgraphIndex], enum_names(schema().BuiltinOperator)
    tensors = [_tensor(index, tensor, model, content) for index, tensor in enumerate(main.tensors)]

    def listed(indices: Any) -> list[Any]:
        return [] if indices is None else [None if index == -1 else tensors[index] for index in indices]

    def code_of(operator: Any) -> str:
        entry = model.operatorCodes[operator.opcodeIndex]
        number = max(entry.builtinCode, entry.deprecatedBuiltinCode)
        code = builtins.get(number, f"builtin {number}")
        return _text(entry.customCode) if code == "CUSTOM" and entry.customCode else code

    operators = []
    for stored in main.operators or ():
        options = vars(stored.builtinOptions) if stored.builtinOptions else {}
        options |= {} if stored.customOptions is None else {CUSTOM: bytes(stored.customOptions)}
        operator = Operator(code_of(stored), listed(stored.inputs), listed(stored.outputs), options)
        if operator.code == "DENSIFY":
            vars(operator.outputs[0]).update(
                vars(operator.inputs[0]), name=operator.outputs[0].name, sparse=False
            )
        else:
            operators.append(operator)
    others = {
        (code_of(operator), f"in the subgraph {_text(subgraph.name) or index!r}"): None
        for index, subgraph in enumerate(model.subgraphs)
        for operator in subgraph.operators or ()
        if subgraph is not main and code_of(operator) != "DENSIFY"
    }
    inputs, outputs = listed(main.inputs), listed(main.outputs)
    if not outputs or None in (*inputs, *outputs, *(out for op in operators for out in op.outputs)):
        raise ValueError("an input or output is missing")
    interface = Interface(
        "tflite",
        _ports(inputs, signature.inputs, tensors),
        _ports(outputs, signature.outputs, tensors),
        key,
        tuple(_metadata(model, main, content)),
    )
    unread = tuple(name for name in signatures if name != key)
    marks = (_buffer(model, content, x.buffer) for x in model.metadata or () if _text(x.name) == TARGET)
    return Subgraph(inputs, operators, outputs, interface, unread, tuple(others), _text(next(marks, None)))


def _ports(edges: list[Tensor], entries: Any, tensors: list[Tensor]) -> tuple[Port, ...]:
    """A tensor that is listed several times takes its names in the signature in turn."""
    keys = {edge: [_text(e.name) for e in entries or () if tensors[e.tensorIndex] is edge] for edge in edges}
    return tuple(Port(edge.name, edge.dtype, keys[edge].pop(0) if keys[edge] else None) for edge in edges)


def _buffer(model: Any, content: bytes, index: int) -> bytes:
    buffer = model.buffers[index]
    if buffer.offset > 1:  # files above 2 GB keep their buffers after the flatbuffer
        return content[buffer.offset : buffer.offset + buffer.size]
    return b"" if buffer.data is None else bytes(buffer.data)


def _tensor(index: int, stored: Any, model: Any, content: bytes) -> Tensor:
    tensor = Tensor(
        name=_text(stored.name) or f"tensor_{index}",
        shape=() if stored.shape is None else tuple(map(int, stored.shape)),
        dtype=enum_names(schema().TensorType)[stored.type].lower(),
        variable=bool(stored.isVariable),
        sparse=stored.sparsity is not None,
    )
    if stored.shapeSignature is not None:
        tensor.free = tuple(axis for axis, size in enumerate(stored.shapeSignature) if size < 0)
    quantization = stored.quantization
    if stored.externalBuffer or (quantization and quantization.detailsType):
        return tensor.replace(
            unreadable="is kept in another file" if stored.externalBuffer else "is quantized in blocks"
        )
    if quantization and quantization.scale is not None and len(quantization.scale) and "int" in tensor.dtype:
        tensor.scale, tensor.axis = np.asarray(quantization.scale), quantization.quantizedDimension
        given = quantization.zeroPoint is not None and len(quantization.zeroPoint)
        tensor.zero_point = np.broadcast_to(quantization.zeroPoint if given else 0, tensor.scale.shape)
        # Old converters give a depthwise bias the axis of its weight.
        tensor.axis = 0 if len(tensor.shape) == 1 else tensor.axis
    raw = _buffer(model, content, stored.buffer)
    if raw or model.buffers[stored.buffer].offset > 1 or 0 in tensor.shape or tensor.sparse:
        if not hasattr(jnp, tensor.dtype) or tensor.dtype in ("int2", "uint4"):
            return tensor.replace(unreadable=f"has the type {tensor.dtype}")
        values, shape = _values(raw, tensor), tensor.shape
        tensor.data = densified(values, shape, stored.sparsity) if tensor.sparse else values.reshape(shape)
    return tensor


def _values(raw: bytes, tensor: Tensor) -> np.ndarray:
    if tensor.dtype == "int4":
        packed = np.frombuffer(raw, np.int8)
        return np.stack([(packed << 4) >> 4, packed >> 4], axis=-1).ravel()[: math.prod(tensor.shape)]
    return np.frombuffer(raw, jnp.dtype(tensor.dtype))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _metadata(model: Any, main: Any, content: bytes) -> Iterator[tuple[str, str | bytes]]:
    """What a file says beside its graph. `main` is the subgraph that is read."""
    yield DESCRIPTION, _text(model.description)
    yield SUBGRAPH_NAME, _text(main.name)
    for entry in model.metadata or ():
        if _text(entry.name) not in _OF_THE_OLD_BYTES:
            yield _text(entry.name), _buffer(model, content, entry.buffer)
    for index in () if model.metadataBuffer is None else model.metadataBuffer:
        yield UNNAMED_BUFFER, _buffer(model, content, index)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        starts = [member.header_offset for member in archive.infolist()]
        yield ASSOCIATED_FILES, content[min(starts, default=-_EMPTY_ARCHIVE_BYTES - len(archive.comment)) :]
