"""Imports an ONNX model. docs/onnx-import.md lists what is covered."""

import inspect
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import claim_name
from qjax.importers.onnx import (  # noqa: F401 (they fill OPERATORS)
    activations,
    arithmetic,
    layers,
    movement,
    norms,
    products,
    reductions,
    resizing,
)
from qjax.importers.onnx.context import OPERATORS, Context, Converter
from qjax.importers.onnx.dequantize import dequantized
from qjax.importers.onnx.losses import losses
from qjax.importers.onnx.parse import DEFAULT_DOMAINS, graphs_in, opset_of, parse
from qjax.importers.onnx.strip import strip
from qjax.importers.onnx.unfuse import QUANTIZED_OPERATORS
from qjax.importers.onnx.values import Unsupported, Value, array_of, dtype_of, listed, refuse_if
from qjax.ops.movement import Identity
from qjax.passes.free_batch import free_batch
from qjax.passes.layout import channels_last
from qjax.passes.recognise import recognise, recognise_after_layout
from qjax.passes.tidy import tidy
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.readings.reading import Reading
from qjax.targets.exporting import with_interface
from qjax.targets.onnxruntime.ports import PRODUCER, fed_inputs, interface_of, is_free
from qjax.targets.onnxruntime.session import has_int8_activations

OPSETS = range(8, 30)

# The lengths to try on free axes other than the batch, until the graph takes one.
_EXAMPLE_SIZES = (32, 64, 224, 256, 16000, 8)
_MAX_NAME = 64
# Of the nodes that an ONNX node becomes, one of these kinds takes its name before the last one does.
_MAIN_KINDS = ("conv", "dense", "matmul", "softmax")


def read(path: Path, as_float: bool = False) -> Reading:
    """The model in an ONNX file: an integer one if it rounds activations or is ours, else a float one."""
    return _read(path, "float" if as_float else "either")


def read_codes(path: Path) -> Reading:
    """Like `read`, but a file that quantizes its weights alone gives an integer model too."""
    return _read(path, "integer")


def _read(path: Path, wanted: str) -> Reading:
    proto = parse(path)
    if wanted == "either" and proto.producer_name == PRODUCER:
        wanted = "integer"
    for loss in losses(proto):
        warnings.warn(f"In {path}, {loss}", QjaxWarning, stacklevel=4)
    try:
        quantized = any(node.op_type in QUANTIZED_OPERATORS for node in proto.graph.node)
        model = _import_quantized(proto, wanted) if quantized else import_model(proto)
        graph = with_interface(model.graph, interface_of(proto))
    except QjaxError as error:
        raise QjaxError(f"Cannot import {path}: {error}") from error
    if isinstance(model, IntegerModel):
        return IntegerModel(model.plan.replace(graph=graph), *model.tree_flatten()[0])
    return Model(graph, model.params)


def _import_quantized(proto: onnx.ModelProto, wanted: str) -> Model | IntegerModel:
    from qjax.importers.onnx import read_float, read_integer

    if wanted != "float" and any(node.op_type == "DynamicQuantizeLinear" for node in proto.graph.node):
        raise QjaxError(
            "it finds scales on each call, with DynamicQuantizeLinear. "
            "Load it with qjax.load(path, as_float=True), and quantize that."
        )
    try:
        stripped = strip(dequantized(proto))
    except QjaxError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise QjaxError(f"its quantizers are not valid: {error}") from error
    if wanted == "float" or (wanted == "either" and not read_float.rounds_activations(stripped)):
        return read_float.import_dequantized(stripped)
    return read_integer.import_quantized(stripped, has_int8_activations(proto.graph))


def import_model(proto: onnx.ModelProto, operators: Mapping[str, Converter] = OPERATORS) -> Model:
    """A parsed model, channels-last inside and with a free batch axis where that is right."""
    return free_batch(recognise_after_layout(tidy(recognise(channels_last(convert(proto, operators))))))


def convert(proto: onnx.ModelProto, operators: Mapping[str, Converter] = OPERATORS) -> Model:
    """A parsed model node for node, before any pass. Operators of other domains go by "domain.Name"."""
    _check_operators(proto, operators)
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


def _check_operators(proto: onnx.ModelProto, operators: Mapping[str, Converter]) -> None:
    missing = defaultdict(list)
    for node in (node for graph in graphs_in(proto.graph) for node in graph.node):
        if _operator(node) not in operators and _operator(node) != "If":
            missing[_operator(node)].append(_label(node))
    if missing:
        lines = "".join(
            f"\n  {operator}: {', '.join(nodes[:10])}"
            + (f" and {len(nodes) - 10} more" if nodes[10:] else "")
            for operator, nodes in missing.items()
        )
        raise Unsupported(
            f"these operators are not supported:{lines}\n"
            "Export the model without them, or cut them off with onnx.utils.extract_model."
        )
    if (opset := opset_of(proto)) not in OPSETS:
        raise Unsupported(
            f"it has opset {opset}, and opsets {OPSETS[0]} to {OPSETS[-1]} are supported. "
            "Convert it with onnx.version_converter."
        )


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


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value


class _Conversion:
    def __init__(self, proto: onnx.ModelProto, operators: Mapping[str, Converter]) -> None:
        self.graph, self.operators = proto.graph, operators
        self.outputs = [info.name for info in self.graph.output]
        nodes = [node for graph in graphs_in(self.graph) for node in graph.node]
        reads = Counter(name for node in nodes for name in node.input)
        names = {*reads, *(name for node in nodes for name in node.output)}
        self.context = Context(opset_of(proto), names, {name for name, count in reads.items() if count > 1})
        self.values: dict[str, Value] = {}
        # Converters make up names. These are the source's, which replace them at the end.
        self.tensor_names: dict[str, str] = {}
        self.node_names: dict[str, str] = {}
        self.short_names: set[str] = set()

    def run(self, batch: int, size: int) -> Model:
        builder, free = self.context.builder, _free_axes(self.graph)
        for info in fed_inputs(self.graph):
            declared = info.type.tensor_type
            refuse_if(
                not declared.HasField("shape"), f"the input {info.name!r}, which is no tensor of known rank,"
            )
            example, shape = [], []
            for axis, dim in enumerate(declared.shape.dim):
                is_batch = free.get((info.name, axis))
                example.append(dim.dim_value if is_batch is None else batch if is_batch else size)
                shape.append(example[-1] if is_batch is None or example[-1] == 1 else None)
            dtype = dtype_of(declared.elem_type)
            builder.input(info.name, shape, dtype, example)
            self.values[info.name] = Value(info.name, tuple(example), dtype, tensor=info.name)
        self.convert_graph(self.graph)
        for name in dict.fromkeys(self.outputs):
            self.context.name = name
            tensor = self.context.tensor(self.value(name))
            if self.tensor_names.get(tensor, tensor) != name:
                builder.add(Identity(), tensor, name=f"{name}:identity", output=name)
        model = builder.build(*self.outputs)
        nodes = (
            node.renamed(self.tensor_names).replace(name=self.node_names.get(node.name, node.name))
            for node in model.graph.nodes
        )
        return Model(model.graph.replace(nodes), model.params)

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
        context = self.context
        inputs = [self.value(name) if name else None for name in node.input]
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        if _operator(node) == "If":
            branch = attributes["then_branch" if listed(inputs[0], "a condition")[0] else "else_branch"]
            self.convert_graph(branch)
            self.values.update(
                zip(node.output, [self.value(info.name) for info in branch.output], strict=True)
            )
            return
        converter = self.operators[_operator(node)]
        for name in attributes:
            refuse_if(name not in inspect.signature(converter).parameters, f"the attribute {name!r}")
        context.node, context.name = node, self.short_name(node)
        first = len(context.builder.nodes)
        results = converter(context, *inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        for name in node.output[len(results) :]:
            refuse_if(name and (name in self.outputs or self.is_read(name)), f"the output {name!r}")
        if any(None in spec.shape for spec in context.builder.inputs) and any(
            result.data is None and 0 in result.shape for result in results
        ):
            raise ValueError("its result is empty")
        self.name_results(node, results, first)

    def is_read(self, name: str) -> bool:
        return any(name in node.input for graph in graphs_in(self.graph) for node in graph.node)

    def short_name(self, node: onnx.NodeProto) -> str:
        """The source's name, or its end if it is long, without the signs that mean something in a glob."""
        name = re.sub(r"[][*?:]", "_", node.name.split(";")[0]) or node.op_type.lower()
        if len(name) > _MAX_NAME:
            name = name[-_MAX_NAME:].split("/", 1)[-1]
        return claim_name(name, self.short_names)

    def name_results(self, node: onnx.NodeProto, results: list[Value], first: int) -> None:
        context = self.context
        added = {new.output: new for new in list(context.builder.nodes.values())[first:]}
        main = [new for new in added.values() if new.op.kind in _MAIN_KINDS]
        for name, value in zip(node.output, results, strict=False):
            self.values[name] = value
            if value.tensor in added and name:
                stored = context.stored_as.get(value.tensor, value.tensor)
                # The transpose back to channels-first is about to be cancelled, unless it makes an output.
                self.tensor_names.setdefault(value.tensor if name in self.outputs else stored, name)
                main.append(added[stored])
            elif value.tensor is None:
                value.name = value.name or name
        if main:
            self.node_names[main[0].name] = context.name
