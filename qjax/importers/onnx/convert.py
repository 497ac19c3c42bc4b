"""Converts a parsed ONNX model node for node."""

import inspect
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from qjax.errors import QjaxError
from qjax.graph.graph import Input, claim_name
from qjax.importers.context import Converter, check_operators
from qjax.importers.inputs import UNPINNED, Pinning, converted

# They fill OPERATORS.
from qjax.importers.onnx import (  # noqa: F401
    control,
    detection,
    layers,
    movement,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    resizing,
)
from qjax.importers.onnx.context import OPERATORS, OnnxContext
from qjax.importers.onnx.parse import DEFAULT_DOMAINS, array_of, attributes_of, dtype_of, nodes_in, opset_of
from qjax.importers.values import Unsupported, Value, refuse_if
from qjax.ops.movement import Identity
from qjax.readings.model import Model
from qjax.targets.onnxruntime.ports import fed_inputs, is_free

OPSETS = range(8, 30)

_EXAMPLE_LENGTHS = (32, 64, 224, 256, 16000, 8, 1)
_MAX_NAME = 64
# Of the nodes that an ONNX node becomes, one of these kinds takes its name before the last one does.
_MAIN_KINDS = ("conv", "dense", "matmul", "softmax")
# These become many layers, of which none stands for the whole.
LOOPS = ("GRU", "LSTM", "RNN", "Scan")


def convert(
    proto: onnx.ModelProto, operators: Mapping[str, Converter] = OPERATORS, pinning: Pinning = UNPINNED
) -> Model:
    """The model before any pass. Operators of other domains go by "domain.Name"."""
    _check_operators(proto.graph, proto.graph, operators)
    if (opset := opset_of(proto)) not in OPSETS:
        raise Unsupported(
            f"it has opset {opset}, and opsets {OPSETS[0]} to {OPSETS[-1]} are supported. "
            "Convert it with onnx.version_converter."
        )
    proto, operators = detection.with_blanks(proto), {**operators, detection.BLANK: detection.blank}

    def run(inputs: Sequence[Input], constants: Mapping[str, np.ndarray]) -> tuple[Model, None]:
        return _Conversion(proto, operators).run(inputs, constants), None

    return converted([*map(_declared, fed_inputs(proto.graph))], pinning, run, _EXAMPLE_LENGTHS)[0]


def _check_operators(
    part: onnx.GraphProto, whole: onnx.GraphProto, operators: Mapping[str, Converter]
) -> None:
    """A branch may hold anything until it is taken. An error lists what is missing in the whole file."""
    if any(_operator(node) not in operators for node in part.node):
        advice = (
            "Cut out the part that does without them with onnx.utils.extract_model, and run the rest outside."
        )
        nodes = ((_operator(node), _label(node)) for node in nodes_in(whole))
        check_operators(nodes, operators, advice)


def _check_inputs(node: onnx.NodeProto, opset: int) -> None:
    """An empty name leaves an input out."""
    if "" in node.input and onnx.defs.has(node.op_type, opset, node.domain):
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        for name, formal in zip(node.input, schema.inputs, strict=False):
            if not name and formal.option != schema.FormalParameterOption.Optional:
                raise ValueError(f"it lacks its input {formal.name}")


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"


def _label(node: onnx.NodeProto) -> str:
    return repr(node.name) if node.name else f"the node that makes {next(iter(node.output), '')!r}"


def _declared(info: onnx.ValueInfoProto) -> Input:
    """Exporters write "?", "-1" or "None" on axes that have nothing in common."""
    declared = info.type.tensor_type
    refuse_if(not declared.HasField("shape"), f"the input {info.name!r}, which is no tensor of known rank,")
    names = [dim.dim_param if re.search(r"[^\W\d]", dim.dim_param) else None for dim in declared.shape.dim]
    sizes = tuple(
        dim.dim_value if not is_free(dim) else None if name == "None" else name
        for dim, name in zip(declared.shape.dim, names, strict=True)
    )
    return Input(info.name, sizes, (1,) * len(sizes), dtype_of(declared.elem_type).name, None)


class _Conversion(OnnxContext):
    def __init__(self, proto: onnx.ModelProto, operators: Mapping[str, Converter]) -> None:
        self.graph, self.operators, nodes = proto.graph, operators, nodes_in(proto.graph)
        self.outputs = [info.name for info in self.graph.output]
        self.reads = Counter([*(name for node in nodes for name in node.input), *self.outputs])
        names = {*self.reads, *(name for node in nodes for name in node.output)}
        super().__init__(
            opset_of(proto), names, {name for name, count in self.reads.items() if count > 1} - {""}
        )
        self.values: dict[str, Value] = {}
        self.short_names: set[str] = set()
        self.reserved: set[str] = set()  # the main graph's names, while another is converted

    def run(self, inputs: Sequence[Input], constants: Mapping[str, np.ndarray]) -> Model:
        self.values = {spec.name: self.input(spec) for spec in inputs}
        self.values |= {name: Value.known(data, name) for name, data in constants.items()}
        self.convert_graph(self.graph)
        for name in dict.fromkeys(self.outputs):
            self.prefix = f"{name}:"
            tensor = self.tensor(self.value(name))
            if self.renamed.get(tensor, tensor) != name:
                self.builder.add(Identity(), tensor, name=f"{name}:identity", output=name)
        return self.build(self.outputs)

    def subgraph(self, graph: onnx.GraphProto, *inputs: Value) -> list[Value]:
        _check_operators(graph, self.graph, self.operators)
        around = self.values, self.node, self.prefix, self.reserved
        self.values = self.values | dict(zip((info.name for info in fed_inputs(graph)), inputs, strict=True))
        self.reserved = self.reserved or {name for node in self.graph.node for name in node.output}
        self.convert_graph(graph)
        results = [self.value(info.name) for info in graph.output]
        self.values, self.node, self.prefix, self.reserved = around
        return results

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise Unsupported(f"nothing makes the tensor {name!r} before it is read. The file is damaged")
        return self.values[name]

    def convert_graph(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            try:
                self.values[tensor.name] = Value.known(array_of(tensor), tensor.name)
            except (ValueError, TypeError) as error:
                raise Unsupported(f"the tensor {tensor.name!r} cannot be read: {error}.") from error
        for node in graph.node:
            try:
                self.convert_node(node)
            except Unsupported as error:
                reason = str(error).removesuffix(".")
                raise Unsupported(f"in {_label(node)} ({node.op_type}), {reason}.") from error
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise QjaxError(f"{_label(node)} ({node.op_type}) is not valid: {error}") from error

    def convert_node(self, node: onnx.NodeProto) -> None:
        inputs, attributes = [self.value(name) if name else None for name in node.input], attributes_of(node)
        converter = self.operators[_operator(node)]
        _check_inputs(node, self.opset)
        for name in attributes:
            refuse_if(name not in inspect.signature(converter).parameters, f"the attribute {name!r}")
        short_name, first = self.short_name(node), len(self.builder.nodes)
        self.node, self.prefix = node, f"{short_name}:"
        results = converter(self, *inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        for name in node.output[len(results) :]:
            refuse_if(name and name in self.reads, f"the output {name!r}")
        is_empty = any(result.data is None and 0 in result.shape for result in results)
        if is_empty and any(None in spec.shape for spec in self.builder.inputs):
            raise ValueError("its result is empty")
        self.name_results(short_name, results, first)

    def short_name(self, node: onnx.NodeProto) -> str:
        """The source's name, or its end if it is long, without the signs that mean something in a glob."""
        name = re.sub(r"[][*?:]", "_", node.name.split(";")[0]) or node.op_type.lower()
        if len(name) > _MAX_NAME:
            name = name[-_MAX_NAME:].split("/", 1)[-1]
        return claim_name(name, self.short_names)

    def name_results(self, short_name: str, results: list[Value], first: int) -> None:
        added = {new.output: new.op.kind for new in list(self.builder.nodes.values())[first:]}
        main = [tensor for tensor, kind in added.items() if kind in _MAIN_KINDS]
        for name, value in zip(self.node.output, results, strict=False):
            self.values[name] = value
            if value.tensor in added and name:
                main.append(self.stored_as.get(value.tensor, value.tensor))
                # The transpose back to channels-first is about to be cancelled, unless it makes an output.
                if name not in self.reserved:
                    self.rename(value.tensor if name in self.outputs else main[-1], name)
            elif value.tensor is None:
                value.name = value.name or name
        if main and self.node.op_type not in ("If", *LOOPS):
            self.edits[main[0]]["name"] = short_name
