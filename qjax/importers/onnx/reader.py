"""Imports an ONNX model. docs/onnx-import.md lists what is covered."""

import warnings
from pathlib import Path

import onnx

from qjax.errors import QjaxError, QjaxWarning
from qjax.importers.canonical import canonicalize
from qjax.importers.inputs import UNPINNED, Pinning
from qjax.importers.onnx import read_float, read_integer
from qjax.importers.onnx.convert import convert
from qjax.importers.onnx.parse import losses, parse
from qjax.importers.onnx.strip import strip
from qjax.importers.onnx.unfuse import QUANTIZED_OPERATORS
from qjax.passes.pinning import without_ports
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.readings.reading import Reading
from qjax.targets.exporting import with_interface
from qjax.targets.onnxruntime.ports import PRODUCER, interface_of
from qjax.targets.onnxruntime.session import has_int8_activations


def read(path: Path, as_float: bool = False, pinning: Pinning = UNPINNED) -> Reading:
    """The model in an ONNX file: an integer one if it rounds activations or is ours, else a float one."""
    return _read(path, "float" if as_float else "either", pinning)


def read_codes(path: Path) -> Reading:
    """Like `read`, but a file that quantizes its weights alone gives an integer model too."""
    return _read(path, "integer", UNPINNED)


def _read(path: Path, wanted: str, pinning: Pinning) -> Reading:
    proto = parse(path)
    if wanted == "either" and proto.producer_name == PRODUCER:
        wanted = "integer"
    for loss in losses(proto):
        warnings.warn(f"In {path}, {loss}", QjaxWarning, stacklevel=4)
    try:
        quantized = any(node.op_type in QUANTIZED_OPERATORS for node in proto.graph.node)
        model = (
            _import_quantized(proto, wanted, pinning)
            if quantized
            else canonicalize(convert(proto, pinning=pinning))
        )
        interface = interface_of(proto)
        graph = with_interface(
            model.graph, without_ports(interface, [p.name in model.inputs for p in interface.inputs])
        )
    except QjaxError as error:
        raise QjaxError(f"Cannot import {path}: {error}") from error
    if isinstance(model, IntegerModel):
        return IntegerModel(model.plan.replace(graph=graph), *model.tree_flatten()[0])
    return Model(graph, model.params)


def _import_quantized(proto: onnx.ModelProto, wanted: str, pinning: Pinning) -> Model | IntegerModel:
    if wanted != "float" and any(node.op_type == "DynamicQuantizeLinear" for node in proto.graph.node):
        raise QjaxError(
            "it finds scales on each call, with DynamicQuantizeLinear. "
            "Load it with qjax.load(path, as_float=True), and quantize that."
        )
    try:
        stripped = strip(proto)
    except QjaxError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise QjaxError(f"its quantizers are not valid: {error}") from error
    if wanted == "float" or (wanted == "either" and not read_float.rounds_activations(stripped)):
        return read_float.import_dequantized(stripped, pinning)
    return read_integer.import_quantized(stripped, has_int8_activations(proto.graph), pinning)
