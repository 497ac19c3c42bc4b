"""Converts a parsed ONNX model node for node."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping

import onnx

from qjax.errors import QjaxError
from qjax.graph.graph import claim_name
from qjax.importers.context import Converter, check_operators

# They fill OPERATORS.
from qjax.importers.onnx import layers, movement, norms, pointwise, products, reductions, resizing  # noqa: F401
from qjax.importers.onnx.context import OPERATORS, OnnxContext
from qjax.importers.onnx.parse import DEFAULT_DOMAINS, array_of, attributes_of, dtype_of, nodes_in, opset_of
from qjax.importers.values import Unsupported, Value, listed, refuse_if
from qjax.ops.movement import Identity
from qjax.readings.model import Model
from qjax.targets.onnxruntime.ports import fed_inputs, is_free

OPSETS = range(8, 30)

# The lengths to try on free axes other than the batch, until the graph takes one.
_EXAMPLE_SIZES = (32, 64, 224, 256, 16000, 8)
_MAX_NAME = 64
# Of the nodes that an ONNX node becomes, one of these kinds takes its name before the last one does.
_MAIN_KINDS = ("conv", "dense", "matmul", "softmax")


def convert(proto: onnx.ModelProto, operators: Mapping[str, Converter] = OPERATORS) -> Model:
    """The model before any pass. Operators of other domains go by "domain.Name"."""
    advice = "Export the model without them, or cut them off with onnx.utils.extract_model."
    check_operators([(_operator(n), _label(n)) for n in nodes_in(proto.graph)], {*operators, "If"}, advice)
    if (opset := opset_of(proto)) not in OPSETS:
        raise Unsupported(
            f"it has opset {opset}, and opsets {OPSETS[0]} to {OPSETS[-1]} are supported. "
            "Convert it with onnx.version_converter."
        )
    failure = None
    for batch, size in _examples(proto.graph):
        try:
            return _Conversion(proto, operators).run(batch, size)
        except Unsupported:
            raise
        except QjaxError as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"


def _label(node: onnx.NodeProto) -> str:
    return repr(node.name) if node.name else f"the node that makes {next(iter(node.output), '')!r}"


def _free_axes(graph: onnx.GraphProto) -> dict[tuple[str, int], bool]:
    """Whether each free axis of each input is the batch: a first axis, or one with the same symbol."""
    free = {
        (info.name, axis): dim.dim_param
        for info in fed_inputs(graph)
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        if is_free(dim)
    }
    batch = {symbol for (_, axis), symbol in free.items() if axis == 0 and symbol.isidentifier()}
    return {place: place[1] == 0 or symbol in batch for place, symbol in free.items()}


def _examples(graph: onnx.GraphProto) -> Iterator[tuple[int, int]]:
    """Batch sizes and other lengths to try. Some files declare a free batch, but only work on one sample."""
    kinds = set(_free_axes(graph).values())
    for size in _EXAMPLE_SIZES if False in kinds else _EXAMPLE_SIZES[:1]:
        for batch in (2, 1) if True in kinds else (1,):
            yield batch, size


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

    def run(self, batch: int, size: int) -> Model:
        free = _free_axes(self.graph)
        for info in fed_inputs(self.graph):
            name, declared = info.name, info.type.tensor_type
            refuse_if(
                not declared.HasField("shape"), f"the input {name!r}, which is no tensor of known rank,"
            )
            example, shape = [], []
            for axis, dim in enumerate(declared.shape.dim):
                is_batch = free.get((name, axis))
                example.append(dim.dim_value if is_batch is None else batch if is_batch else size)
                shape.append(example[-1] if is_batch is None or example[-1] == 1 else None)
            self.values[name] = self.input(name, shape, dtype_of(declared.elem_type), example)
        self.convert_graph(self.graph)
        for name in dict.fromkeys(self.outputs):
            self.prefix = f"{name}:"
            tensor = self.tensor(self.value(name))
            if self.renamed.get(tensor, tensor) != name:
                self.builder.add(Identity(), tensor, name=f"{name}:identity", output=name)
        return self.build(self.outputs)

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
                raise Unsupported(f"in {_label(node)} ({node.op_type}), {error}.") from error
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise QjaxError(f"{_label(node)} ({node.op_type}) is not valid: {error}") from error

    def convert_node(self, node: onnx.NodeProto) -> None:
        inputs, attributes = [self.value(name) if name else None for name in node.input], attributes_of(node)
        if _operator(node) == "If":
            branch = attributes["then_branch" if listed(inputs[0], "a condition")[0] else "else_branch"]
            self.convert_graph(branch)
            self.values |= zip(node.output, [self.value(info.name) for info in branch.output], strict=True)
            return
        converter = self.operators[_operator(node)]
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
                self.rename(value.tensor if name in self.outputs else main[-1], name)
            elif value.tensor is None:
                value.name = value.name or name
        if main:
            self.edits[main[0]]["name"] = short_name
