"""The inputs and outputs of a `.tflite` file, with the names and types of the model's source."""

import warnings
from collections.abc import Sequence

import numpy as np

from qjax.errors import QjaxWarning
from qjax.graph.interface import Port
from qjax.targets.exporting import passed_input
from qjax.targets.litert.export.context import Exporter
from qjax.targets.litert.file.flatbuffer import CODES_SUFFIX, INT32, Tensor

_CODE_BYTES = {"int8": 1, "uint8": 1, "int16": 2}


def ports(file: Exporter, side: str, float_edges: bool, as_source: bool) -> tuple[Port, ...]:
    """The file's "inputs" or "outputs". With `as_source`, codes stay codes where the source had them."""
    names, interface = getattr(file.model, side), file.model.graph.interface
    if interface is None:
        sources = [Port(name, file.specs[name].dtype.name) for name in names]
    else:
        sources = getattr(interface, side)
    keyed = interface is not None and interface.signature is not None
    return tuple(
        Port(port.name, _type(file, name, port, float_edges, as_source), port.key if keyed else port.name)
        for name, port in zip(names, sources, strict=True)
    )


def _type(file: Exporter, name: str, source: Port, float_edges: bool, as_source: bool) -> str:
    scheme = file.plan.scheme(name)
    if file.specs[name].dtype != np.float32:
        return source.dtype
    if scheme is not None and not float_edges:
        return scheme.dtype.name
    if "int" not in source.dtype:
        return source.dtype
    if as_source and scheme is not None and scheme.dtype.itemsize == _CODE_BYTES.get(source.dtype):
        return source.dtype
    if as_source:
        warnings.warn(
            f"The source's {source.name!r} is {source.dtype}, which does not fit this model's "
            f"{scheme.name if scheme else 'float'} values, so the new file has float32 there. Quantize that "
            "tensor to the source's width, or save with edges='float' or edges='integer'.",
            QjaxWarning,
            stacklevel=8,
        )
    return "float32"


def _is_codes(file: Exporter, name: str, port: Port) -> bool:
    return file.plan.scheme(name) is not None and port.dtype in _CODE_BYTES


def write_input(file: Exporter, name: str, port: Port, on_grid: bool) -> Tensor:
    """`on_grid` says that the caller gives only the codes that the tensor's scheme has."""
    file.author, is_codes = name, _is_codes(file, name, port)
    own = file.describe(name, port.dtype if is_codes else "float32")
    edge = own.replace(name=port.name, dtype=port.dtype)
    x = edge if edge.dtype == own.dtype else file.add("CAST", [edge], own)
    x = x if is_codes and on_grid else file.quantized(name, x)
    if x is not edge and x.scale is not None:
        x.name = name + CODES_SUFFIX
    file.record(name, x)
    return edge


def write_outputs(file: Exporter, outputs: Sequence[Port], inputs: Sequence[Tensor]) -> list[Tensor]:
    """An output that is listed twice under one name is one tensor. One that is an input is a second."""
    written: dict[tuple[str, str], Tensor] = {}
    for name, port in zip(file.model.outputs, outputs, strict=True):
        if (name, port.name) not in written:
            written[name, port.name] = _write_output(file, name, port, [*inputs, *written.values()])
    names = {port.name for port in outputs} | {tensor.name for tensor in inputs}
    for operator in file.operators:
        if operator.outputs[-1].name in names:
            operator.outputs[-1].name += CODES_SUFFIX
    for (_, name), tensor in written.items():
        tensor.name = name
    return [written[name, port.name] for name, port in zip(file.model.outputs, outputs, strict=True)]


def _write_output(file: Exporter, name: str, port: Port, edges: Sequence[Tensor]) -> Tensor:
    """`edges` are the file's inputs, and then its outputs so far."""
    file.author, source = name, passed_input(file.model, name)
    if source is not None and edges[source].dtype == port.dtype:
        tensor = edges[source]
    else:
        tensor = file.read(name, port.dtype if _is_codes(file, name, port) else "float32")
    if tensor.scale is None and name in file.qparams and any(tensor in op.inputs for op in file.operators):
        # With a DEQUANTIZE of its own, the output is imported as the codes that it is.
        tensor = file.convert(file.read(name, file.signed_type(name)), tensor)
    if tensor.dtype != port.dtype:
        return file.add("CAST", [tensor], tensor.replace(dtype=port.dtype))
    if tensor in edges or tensor.data is not None or tensor.name in file.plan.graph.tensors - {name}:
        shape = file.add("SHAPE", [tensor], Tensor("", (len(tensor.shape),), "int32"), outType=INT32)
        return file.add("RESHAPE", [tensor, shape], tensor)
    return tensor
