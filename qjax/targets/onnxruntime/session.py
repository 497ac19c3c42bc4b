"""An `.onnx` file in ONNX Runtime's CPU provider, as `verify` runs it."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError, require
from qjax.targets.onnxruntime import SAFE_INT8
from qjax.targets.onnxruntime.ports import CODES_SUFFIX, EDGES_KEY, interface_of, onnx
from qjax.targets.sessions import EdgeGrid, Session

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_BYTES = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)
# These convert or move values, and so are no arithmetic even where their tensors are floats.
_NOT_ARITHMETIC = (
    *("DequantizeLinear", "QuantizeLinear", "Identity", "Shape", "ReorderInput", "ReorderOutput"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
)
_DEQUANTIZING = ("DequantizeLinear", "GatherBlockQuantized", "MatMulIntegerToFloat")
_DISCRETE = ("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape")
# The runtime's integer products, with the places of the first operand's zero point, the second operand and
# the second's zero point. The first operand of those without a place is uint8.
_PRODUCTS = {
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (2, 3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (2, 1, 3)),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (None, 1, 3),
}
_PRECISION = "session.x64quantprecision"
# For int8 activations, whose kernels refuse the unsigned weights that the other option makes.
_KEEP_INT8 = "session.qdqisint8allowed"


@cache
def saturates() -> bool:
    """Whether this processor adds pairs of uint8 × int8 products in 16 bits, as x86 without VNNI does."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> '
        "probe (uint8[1, 2] x) => (int32[1, 1] y) <int8[2, 1] w = {127, 127}> { y = MatMulInteger (x, w) }"
    )
    (total,) = open_session(model.SerializeToString()).run(None, {"x": np.full((1, 2), 255, np.uint8)})
    return total.item() != 2 * 255 * 127


def open_session(source: str | bytes, entries: Mapping[str, str] = {}, optimized: Path | None = None) -> Any:
    """A session that computes as a default one, but for `entries`. It writes its graph to `optimized`."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # failures come back as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # JAX needs the cores in between
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
    return runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def has_int8_activations(graph: Any) -> bool:
    """Whether most of the graph's QuantizeLinear nodes make signed codes. Ours do so at the outputs alone."""
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    outputs = {value.name for value in graph.output}
    votes = [
        node.input[-1] in signed
        for node in graph.node
        if node.op_type == "QuantizeLinear" and node.output[0] not in outputs
    ]
    return 2 * sum(votes) > len(votes)


class OnnxSession(Session):
    """A file in a default session, or in one with these config `entries`."""

    def __init__(self, path: Path, entries: Mapping[str, str] = {}) -> None:
        self.path, self._entries = path, entries
        self.name = f"ONNX Runtime {require('onnxruntime', 'onnx').__version__}"
        with tempfile.TemporaryDirectory() as folder:
            optimized = Path(folder) / "optimized.onnx"
            try:
                self._session = open_session(str(path), entries, optimized)
            except Exception as error:  # the runtime's errors share no narrower base
                raise QjaxError(f"{self.name} cannot open {path}: {error}") from error
            self.optimized = onnx.load(optimized, load_external_data=False)
        self._inputs = self._session.get_inputs()
        types = {value.name: value.type.tensor_type.elem_type for value in self.optimized.graph.input}
        self.input_dtypes = [onnx.helper.tensor_dtype_to_np_dtype(types[x.name]) for x in self._inputs]
        self.input_shapes = [
            tuple(size if isinstance(size, int) and size >= 0 else None for size in x.shape)
            for x in self._inputs
        ]
        self.float_nodes = _float_nodes(self.optimized.graph)

    def grids(self) -> list[EdgeGrid | None]:
        """ONNX has no field for them, so they are those in our own entry of the metadata."""
        interface = interface_of(self.optimized)
        try:
            stated = json.loads(self._session.get_modelmeta().custom_metadata_map.get(EDGES_KEY, "{}"))
            return [
                EdgeGrid(np.dtype(port.dtype), float(grid["scale"]), int(grid["zero_point"]))
                if "int" in port.dtype and (grid := stated.get(port.name))
                else None
                for port in (*interface.inputs, *interface.outputs)
            ]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise QjaxError(
                f"The metadata {EDGES_KEY!r} of {self.path} is damaged. Save the model again."
            ) from error

    @cached_property
    def _int8_activations(self) -> bool:
        return has_int8_activations(onnx.load(self.path, load_external_data=False).graph)

    def cautions(self) -> list[str]:
        nodes = _saturating_nodes(self.optimized.graph)
        if not nodes:
            return []
        here = "such as this processor" if saturates() else "though not on this processor"
        option = _KEEP_INT8 if self._int8_activations else _PRECISION
        return [
            f"{len(nodes)} of the file's nodes, from {nodes[0]!r} on, multiply uint8 by int8 codes. That can "
            f"saturate on x86 without VNNI, {here}. "
            f"Set {option}=1 there, or save the model with qjax.save's default types."
        ]

    def alternatives(self) -> Mapping[str, Session]:
        entries = {}
        if self._int8_activations:
            entries[_KEEP_INT8] = "1"
        elif self.cautions() and saturates():
            entries[_PRECISION] = "1"
        if any(map(_rounds_its_input, self.optimized.graph.node)):
            entries["session.qdq_matmulnbits_accuracy_level"] = "1"
        label = " and ".join(f"{key}={value}" for key, value in entries.items())
        return {label: OnnxSession(self.path, entries)} if entries else {}

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._run(self._session, inputs)

    def capture(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        names = (value.name for value in self._exposed.get_outputs())
        values = zip(names, self._run(self._exposed, inputs), strict=True)
        codes = {name: value for name, value in values if value.dtype.kind in "iu"}
        return {name.removesuffix(CODES_SUFFIX): value for name, value in codes.items()} | codes

    @cached_property
    def _exposed(self) -> Any:
        """A session that also returns every tensor of 8-bit codes."""
        model = onnx.load(self.path)
        outputs = {value.name for value in model.graph.output}
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        coded = {value.name for value in inferred if value.type.tensor_type.elem_type in _BYTES}
        for node in model.graph.node:
            name = node.output[0]
            if name not in outputs and (name in coded or node.op_type.startswith("QLinear")):
                model.graph.output.append(onnx.ValueInfoProto(name=name))
        return open_session(model.SerializeToString(), self._entries)

    def _run(self, session: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(None, {value.name: x for value, x in zip(self._inputs, inputs, strict=True)})
        except Exception as error:
            raise QjaxError(f"{self.name} cannot run {self.path}: {error}") from error


def _rounds_its_input(node: Any) -> bool:
    levels = (attribute.i for attribute in node.attribute if attribute.name == "accuracy_level")
    return node.op_type == "MatMulNBits" and next(levels, 0) > 1


def _saturating_nodes(graph: Any) -> list[str]:
    """The products of uint8 codes with large int8 ones, in an optimized graph."""
    signed = {x.name: x for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    found = []
    for node in (node for node in graph.node if node.op_type in _PRODUCTS):
        names: dict[int | None, str] = dict(enumerate(node.input))
        first_zero, second, second_zero = (names.get(place) for place in _PRODUCTS[node.op_type])
        large = second_zero in signed
        if second in signed:
            codes = onnx.numpy_helper.to_array(signed[second])
            large = np.abs(codes, dtype=np.int16).max(initial=0) > SAFE_INT8
        if large and first_zero not in signed:
            found.append(node.name or node.output[0])
    return found


def _float_nodes(graph: Any) -> list[str]:
    """The nodes of an optimized graph that read real values. ONNX cannot infer types across the runtime's own
    operators, so this follows them from where they arise."""
    real = {value.name for value in graph.input if value.type.tensor_type.elem_type in _FLOATS}
    found = []
    for node in graph.node:
        if node.op_type == "Cast":
            makes_real = onnx.helper.get_node_attr_value(node, "to") in _FLOATS
        elif node.op_type == "QGemm":
            makes_real = len(node.input) < 8 or not node.input[7]
        else:
            makes_real = node.op_type in _DEQUANTIZING or (
                node.op_type not in ("QuantizeLinear", *_DISCRETE) and not real.isdisjoint(node.input)
            )
        moves = node.op_type in _NOT_ARITHMETIC or (node.op_type == "Max" and len(node.input) == 1)
        moves |= node.op_type == "Cast" and makes_real
        if not moves and not real.isdisjoint(node.input):
            found.append(f"{node.name or node.output[0]} ({node.op_type})")
        real.update(node.output[: 1 if node.op_type == "TopK" else None] if makes_real else ())
    return found
