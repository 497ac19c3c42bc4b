"""Turns a quantized ONNX graph into one on real values, and notes where it rounds to which grid.

Each tensor of codes becomes the real values that they stand for, made by a `qjax.Round` node, so that the
float importer can convert all other operators as they are.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx.helper import make_node, tensor_dtype_to_np_dtype
from onnx.numpy_helper import from_array, to_array

from qjax.errors import QjaxError
from qjax.importers.onnx.parse import attributes_of
from qjax.importers.onnx.unfuse import BIAS, unfused
from qjax.importers.values import refuse_if
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.file_values import real_values
from qjax.targets.onnxruntime.ports import EDGES_KEY

# Operators that give the same result on codes as on their values.
MOVING = frozenset(
    {"Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GlobalMaxPool"}
    | {"Identity", "MaxPool", "Pad", "ReduceMax", "ReduceMin", "Reshape", "Resize", "Slice", "SpaceToDepth"}
    | {"Split", "Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze", "Upsample"}
)
_MEASURING = ("ArgMax", "ArgMin", "Shape", "Size")
# The runtime has only float kernels for these, which round otherwise than our integer forms.
_FLOAT_KERNELS = ("ConvTranspose", "Einsum", "ReduceMean")
_HALF_PRECISION = "its quantizers that do not compute in float32"
_CODE_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Quantizer:
    """A tensor's scales and zero points, the type of its codes, and any narrower limits that they keep to."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    dtype: str
    limits: tuple[int, int] | None = None

    @property
    def scheme(self) -> Scheme:
        granularity: Any = "tensor" if len(self.scale) == 1 else "channel"
        bits, signed = jnp.iinfo(self.dtype).bits, self.dtype.startswith("int")
        return Scheme(bits, signed=signed, symmetric=False, granularity=granularity, limits=self.limits)

    def params(self, symmetric: bool = False) -> QuantParams:
        scale, zero_point = np.squeeze(self.scale), np.squeeze(self.zero_point)
        return QuantParams(self.scheme.replace(symmetric=symmetric), scale, zero_point)

    def value(self, code: Any) -> Any:
        return real_values(code, self.scale[0], self.zero_point[0])


@dataclass
class Stripped:
    """`grids` and `clips` are by tensor name, as are the int32 `biases` with their scales."""

    proto: onnx.ModelProto
    grids: dict[str, Quantizer] = field(default_factory=dict)
    clips: dict[str, tuple[float, float]] = field(default_factory=dict)
    biases: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    moved: set[str] = field(default_factory=set)  # codes that an operator only moved
    integer_edges: bool = False
    inexact: list[str] = field(default_factory=list)  # nodes whose kernel in the runtime is not reproduced


def strip(proto: onnx.ModelProto) -> Stripped:
    return _Stripper(proto).run()


class _Stripper:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.source, self.result = proto, Stripped(onnx.ModelProto(opset_import=proto.opset_import))
        self.grids, self.graph = self.result.grids, self.result.proto.graph
        self.constants = {tensor.name: to_array(tensor) for tensor in proto.graph.initializer}
        self.nodes, self.readers = [], defaultdict(list)
        for node in unfused(proto.graph.node, self.constants):
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = to_array(node.attribute[0].t)
                continue
            self.nodes.append(node)
            for name in node.input:
                self.readers[name].append(node)
        self.inputs = {info.name for info in proto.graph.input}
        self.outputs = {info.name for info in proto.graph.output}
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        self.edges = json.loads(metadata.get(EDGES_KEY, "{}"))
        self.codes: dict[str, str] = {}  # each tensor of codes, with the tensor that has its real values
        self.bare: set[str] = set()  # what is dequantized without a zero point
        self.indices: dict[str, str] = {}  # codes that were cast in order to index a table

    def run(self) -> Stripped:
        for info in self.source.graph.input:
            self.add_input(info)
        for node in self.nodes:
            if node.output[0] not in self.codes:  # else it is a Clip that was taken with the node before it
                self.add(node)
        self.graph.output.extend(self.source.graph.output)
        self.result.integer_edges |= not self.outputs.isdisjoint(self.codes)
        read = {name for node in self.graph.node for name in node.input} | self.outputs
        # Unread constants are dropped, as the float importer refuses 4-bit ones. A subgraph may read any.
        read |= set(self.constants) if any(node.op_type in ("If", "Scan") for node in self.nodes) else set()
        self.graph.initializer.extend(from_array(x, n) for n, x in self.constants.items() if n in read)
        return self.result

    def emit(self, op_type: str, inputs: Any, output: str, **attributes: Any) -> str:
        self.graph.node.append(make_node(op_type, inputs, [output], **attributes))
        return output

    def add_input(self, info: onnx.ValueInfoProto) -> None:
        if info.name in self.constants:
            return
        self.graph.input.append(info)
        dtype = tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
        if grid := self.grid_ahead(info.name, dtype):
            self.graph.input[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            self.result.integer_edges = True
            self.codes[info.name] = self.round(info.name, f"{info.name}/codes", grid)

    def add(self, node: onnx.NodeProto) -> None:
        x, y = (node.input or [""])[0], node.output[0]
        if node.op_type == "QuantizeLinear":
            self.quantize(node)
        elif node.op_type == BIAS:
            self.bias(y, self.known(x), self.known(node.input[1]) * self.known(node.input[2]))
        elif node.op_type == "DequantizeLinear":
            self.dequantize(node)
            self.bare.update(() if any(node.input[2:]) else [y])
        elif node.op_type == "Gather" and node.input[1] in self.indices:
            self.look_up(node)
        elif node.op_type == "Cast" and x in self.codes and self.only_indexes(y):
            self.indices[y] = x
        elif node.op_type == "Clip" and x in self.codes:
            self.round(self.codes[x], y, *self.clamped(self.grid(x), node))
        elif node.op_type in MOVING and (x in self.codes or self.are_constant_codes(x, y)):
            self.move(node)
        else:
            coded = [name for name in node.input if name in self.codes]
            refuse_if(coded and node.op_type not in _MEASURING, f"{node.op_type} on the codes {coded}")
            self.append(node)
            if self.is_inexact(node):
                self.result.inexact.append(node.name or y)

    def is_inexact(self, node: onnx.NodeProto) -> bool:
        attributes, readers = attributes_of(node), [reader.op_type for reader in self.readers[node.output[0]]]
        counts_overhang = attributes.get("ceil_mode") and attributes.get("count_include_pad")
        # QGemm needs zero points, and a MatMul with an Add after it may become a Gemm.
        is_gemm = node.op_type == "Gemm" or (node.op_type == "MatMul" and "Add" in readers)
        is_bare = is_gemm and not self.bare.isdisjoint(node.input[:2])
        return node.op_type in _FLOAT_KERNELS or bool(counts_overhang) or is_bare

    def append(self, node: onnx.NodeProto) -> onnx.NodeProto:
        self.graph.node.append(node)
        self.graph.node[-1].input[:] = [self.codes.get(name, name) for name in node.input]
        return self.graph.node[-1]

    def known(self, name: str) -> np.ndarray:
        refuse_if(
            name not in self.constants, f"computing {name!r} at run time, as dynamic quantization does,"
        )
        return self.constants[name]

    def grid(self, codes: str) -> Quantizer:
        return self.grids[self.codes[codes]]

    def grid_of(self, node: onnx.NodeProto, dtype: Any) -> Quantizer:
        """That of a QuantizeLinear or DequantizeLinear node. `dtype` holds unless it has a zero point."""
        scale = self.known(node.input[1]).ravel()
        given = self.known(node.input[2]).ravel() if any(node.input[2:]) else np.zeros(scale.shape, dtype)
        refuse_if(given.dtype.name not in _CODE_TYPES, f"the type {given.dtype} of {node.output[0]!r}")
        if not (np.isfinite(scale) & (scale >= scaling.MIN_SCALE)).all():
            raise QjaxError(
                f"the scale {node.input[1]!r} is not positive and finite. Copy or download the file again."
            )
        # The scale's type, unless an attribute gives another, is the one that the operator computes in.
        chosen = attributes_of(node).get("precision" if node.op_type == "QuantizeLinear" else "output_dtype")
        narrow = chosen != onnx.TensorProto.FLOAT if chosen else scale.dtype != np.float32
        if narrow and _HALF_PRECISION not in self.result.inexact:
            self.result.inexact.append(_HALF_PRECISION)
        zero_point = np.broadcast_to(given.astype(np.int32), scale.shape)
        return Quantizer(tuple(scale.tolist()), tuple(zero_point.tolist()), given.dtype.name)

    def grid_ahead(self, name: str, dtype: np.dtype) -> Quantizer | None:
        """The grid of codes that no QuantizeLinear made, from where they are read or leave the graph."""
        if dtype.name not in _CODE_TYPES:
            return None
        if edge := self.edges.get(name):
            grid = Quantizer((edge["scale"],), (edge["zero_point"],), dtype.name)
            return self.limited(grid, *edge["range"])[0]
        # A declared output goes first, since a table that reads the codes says nothing of their scale.
        for node in sorted(self.readers[name], key=lambda node: node.output[0] not in self.edges):
            if node.op_type == "DequantizeLinear" and node.input[0] == name:
                return self.grid_of(node, dtype)
            moved = node.input[: None if node.op_type == "Concat" else 1]
            moves = node.op_type in (*MOVING, "Clip") and name in moved
            if moves and (found := self.grid_ahead(node.output[0], dtype)):
                return found
        if any(node.op_type == "Cast" and self.only_indexes(node.output[0]) for node in self.readers[name]):
            return Quantizer((1.0,), (0,), dtype.name) if name not in self.inputs else None
        return None

    def only_indexes(self, name: str) -> bool:
        """Whether a tensor is only used to look entries up in tables of codes."""
        tables: Any = [n.op_type == "Gather" and self.constants.get(n.input[0]) for n in self.readers[name]]
        return bool(tables) and all(np.ndim(t) == 1 and t.dtype.name in _CODE_TYPES for t in tables)

    def round(self, x: str, y: str, grid: Quantizer, clip: tuple[float, float] | None = None) -> str:
        refuse_if(len(grid.scale) > 1, f"a scale for each channel of the activation {y!r}")
        self.grids[y], self.codes[y] = grid, y
        self.result.clips |= {y: clip} if clip else {}
        return self.emit("Round", [x], y, domain="qjax", name="quantize")

    def limited(self, grid: Quantizer, lo: int, hi: int) -> tuple[Quantizer, tuple[float, float] | None]:
        """A narrower grid; or a clip, if the limits leave out zero, which every grid must hold."""
        if lo <= grid.zero_point[0] <= hi and lo < hi:
            is_whole = (lo, hi) == replace(grid, limits=None).scheme.format.code_range
            return replace(grid, limits=None if is_whole else (lo, hi)), None
        return grid, (float(grid.value(lo)), float(grid.value(hi)))

    def clamped(self, grid: Quantizer, clip: onnx.NodeProto) -> tuple[Quantizer, tuple[float, float] | None]:
        names, whole = [*clip.input[1:], "", ""], grid.scheme.format.code_range
        lo, hi = (
            np.clip(self.known(name), *whole).item() if name else end
            for name, end in zip(names, whole, strict=False)
        )
        return self.limited(grid, lo, hi)

    def quantize(self, node: onnx.NodeProto) -> None:
        x, y, attributes = node.input[0], node.output[0], attributes_of(node)
        refuse_if(attributes.get("block_size"), f"quantizing {x!r} in blocks when the model runs")
        code_type = attributes.get("output_dtype") or onnx.TensorProto.UINT8
        grid, readers = self.grid_of(node, tensor_dtype_to_np_dtype(code_type)), self.readers[y]
        if x in self.constants:
            axis = attributes.get("axis", 1) if len(grid.scale) > 1 else None
            values = self.constants[x] if axis is None else np.moveaxis(self.constants[x], axis, -1)
            codes = np.asarray(grid.params().quantize(values)).astype(grid.dtype)
            self.constants[y] = codes if axis is None else np.moveaxis(codes, -1, axis)
        elif len(readers) == 1 and readers[0].op_type == "Clip" and y not in self.outputs:
            self.round(x, readers[0].output[0], *self.clamped(grid, readers[0]))
        else:
            self.round(x, y, grid)

    def dequantize(self, node: onnx.NodeProto) -> None:
        x, y, axis = node.input[0], node.output[0], attributes_of(node).get("axis", 1)
        if x in self.constants and self.constants[x].dtype == np.int32:
            shift = self.known(node.input[2]) if any(node.input[2:]) else 0
            steps, scale = self.constants[x], self.known(node.input[1])
            is_last = steps.ndim < 2 or axis in (-1, steps.ndim - 1)
            refuse_if(scale.size > 1 and not is_last, f"scales along another axis than the last of {x!r}")
            self.bias(y, steps - shift, scale)
        elif x in self.constants:
            grid = self.grid_of(node, self.constants[x].dtype)
            self.constant(y, self.constants[x], grid, axis, attributes_of(node).get("block_size", 0))
        else:
            refuse_if(x not in self.codes, f"dequantizing {x!r}, which no QuantizeLinear made,")
            made = self.grid(x)
            read, real = replace(self.grid_of(node, made.dtype), limits=made.limits), self.codes[x]
            if read != made:  # the same codes now stand for other values
                codes = np.arange(made.scheme.qmin, made.scheme.qmax + 1)
                real = self.table(x, f"{y}/regridded", codes, replace(read, limits=None))
            self.emit("Identity", [real], y)

    def constant(self, name: str, codes: np.ndarray, grid: Quantizer, axis: int = 0, block: int = 0) -> None:
        scale, zero_point = np.asarray(grid.scale, np.float32), np.asarray(grid.zero_point)
        if block:  # only float kernels read these
            shape = [-1 if i == axis % codes.ndim else size for i, size in enumerate(codes.shape)]
            blocks = np.arange(codes.shape[axis]) // block
            scale, zero_point = (part.reshape(shape).take(blocks, axis) for part in (scale, zero_point))
        else:
            shape = [-1 if scale.size > 1 and i == axis % codes.ndim else 1 for i in range(codes.ndim)]
            scale, zero_point, self.grids[name] = scale.reshape(shape), zero_point.reshape(shape), grid
        self.constants[name] = np.asarray(real_values(codes, scale, zero_point))

    def bias(self, name: str, steps: np.ndarray, scale: np.ndarray) -> None:
        self.result.biases[name] = steps.ravel(), scale.ravel()
        self.constants[name] = real_values(steps, scale).reshape(steps.shape)

    def are_constant_codes(self, x: str, y: str) -> bool:
        return x in self.constants and self.grid_ahead(y, self.constants[x].dtype) is not None

    def move(self, node: onnx.NodeProto) -> None:
        x, moved = node.input[0], self.append(node)
        grid = self.grid(x) if x in self.codes else self.grid_ahead(node.output[0], self.constants[x].dtype)
        assert grid is not None
        for index, name in enumerate(node.input if node.op_type == "Concat" else [x]):
            if name in self.constants:
                moved.input[index] = f"{node.output[0]}/input_{index}"
                self.constant(moved.input[index], self.constants[name], grid)
            refuse_if(
                name in self.codes and self.grid(name) != grid, f"joining unlike codes in {node.name!r}"
            )
        if node.op_type == "Pad":
            fill = self.known(node.input[2]) if any(node.input[2:3]) else 0
            moved.input[:] = [*moved.input[:2], f"{node.output[0]}/fill", *moved.input[3:]]
            self.constants[moved.input[2]] = np.asarray(grid.value(fill))
        if attributes_of(node).get("mode") == "linear":
            self.result.inexact.append(node.name or node.output[0])
        for index, name in enumerate(node.output if node.op_type == "Split" else node.output[:1]):
            moved.output[index] = f"{name}/moved"
            self.result.moved.add(self.round(moved.output[index], name, grid))

    def look_up(self, node: onnx.NodeProto) -> None:
        entries = self.constants[node.input[0]]
        grid = self.grid_ahead(node.output[0], entries.dtype)
        refuse_if(grid is None, f"a table of codes with no scale, as in {node.name!r},")
        assert grid is not None
        codes = self.indices[node.input[1]]
        scheme = self.grid(codes).scheme
        entries = entries.take(np.arange(scheme.qmin, scheme.qmax + 1), mode="wrap")
        self.table(codes, node.output[0], entries, grid, node.name)

    def table(self, codes: str, y: str, entries: np.ndarray, grid: Quantizer, name: str = "") -> str:
        """Looks up `entries`, which are codes on `grid`. The first is for the lowest of `codes`."""
        source, values = self.grid(codes), grid.value(entries).tolist()
        table = {"start": float(source.value(source.scheme.qmin)), "step": source.scale[0], "values": values}
        real = self.emit("Lookup", [self.codes[codes]], f"{y}/real", domain="qjax", name=name, **table)
        return self.round(real, y, grid)
