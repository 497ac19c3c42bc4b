"""Writes a model's inputs and outputs, with the names and types that its source gave them."""

import dataclasses
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxWarning
from qjax.graph.graph import Graph, claim_name
from qjax.graph.interface import Port
from qjax.targets.exporting import passed_input
from qjax.targets.file_codes import recoded
from qjax.targets.onnxruntime.export.context import Exporter, Held
from qjax.targets.onnxruntime.onnx_graph import element_type, onnx

Edge = tuple[str, Port]  # a tensor of the model, and what the file declares for it


def named_edges(graph: Graph) -> list[Edge]:
    """The inputs and then the outputs. Two share a name only where the source lists one tensor twice."""
    tensors, source, taken = (*graph.input_names, *graph.outputs), graph.interface, set[str]()
    if source is None:
        return [(name, Port(claim_name(name, taken), "")) for name in tensors]
    edges = list(zip(tensors, (*source.inputs, *source.outputs), strict=True))
    wanted = dict.fromkeys((name, port.name) for name, port in edges)
    given = {(name, called): claim_name(called or name, taken) for name, called in wanted}
    return [(name, dataclasses.replace(port, name=given[name, port.name])) for name, port in edges]


def typed_edges(file: Exporter, edges: list[Edge], float_edges: bool, as_source: bool) -> list[Edge]:
    """With their types in the file. With `as_source`, codes stay codes where the source had them."""
    had_codes = [file.specs[name].dtype.kind == "f" and "int" in port.dtype for name, port in edges]
    as_source &= any(had_codes)

    def dtype(name: str, port: Port, had_codes: bool) -> str:
        scheme, own = file.plan.scheme(name), file.specs[name].dtype.name
        if scheme and not (float_edges or as_source):
            return scheme.dtype.name
        if not had_codes:
            return port.dtype or own
        if as_source and scheme and scheme.dtype.itemsize == jnp.dtype(port.dtype).itemsize:
            return port.dtype
        if as_source:
            _warn(
                f"The source's {port.name!r} is {port.dtype}, which does not fit this model's "
                f"{scheme.name if scheme else 'float'} values, so the new file has float32 there. Quantize "
                "that tensor to the source's width, or save with edges='float' or edges='integer'."
            )
        return own

    pairs = zip(edges, had_codes, strict=True)
    return [(name, dataclasses.replace(port, dtype=dtype(name, port, had))) for (name, port), had in pairs]


def _warn(message: str) -> None:
    warnings.warn(message, QjaxWarning, stacklevel=8)


def has_codes(file: Exporter, name: str, port: Port) -> bool:
    return name in file.qparams and "int" in port.dtype


def _quantizer(file: Exporter, name: str, port: Port) -> tuple[str, np.ndarray]:
    """The scale, and the zero point in the edge's type."""
    return file.quantizer(name)[0], _in_type(file, name, port, file.qparams[name].zero_point)


def _in_type(file: Exporter, name: str, port: Port, codes: Any) -> np.ndarray:
    return recoded(np.asarray(codes).astype(file.qparams[name].scheme.dtype), np.dtype(port.dtype))


def _is_held_as_is(file: Exporter, name: str, port: Port) -> bool:
    return file.is_coded(name) and file.storage(name).dtype == port.dtype


def write_input(file: Exporter, name: str, port: Port) -> None:
    file.scope, x, dtype = name, port.name, file.specs[name].dtype
    if not has_codes(file, name, port):
        x = file.quantized(name, x if port.dtype == dtype else file.cast(x, dtype))
    elif not _is_held_as_is(file, name, port):
        x = file.quantized(name, file.op("DequantizeLinear", x, *_quantizer(file, name, port)))
    file.held[name] = Held(x, file.order(name))


def write_output(file: Exporter, name: str, port: Port, inputs: list[Edge]) -> None:
    if port.name in (other.name for _, other in inputs):
        if name in file.qparams and not has_codes(file, name, port):
            _warn(
                f"The input {port.name!r} is also an output. The file returns it as it came, "
                "like the source, while the integer model returns it rounded."
            )
        return
    if port.name in file.nodes:  # it is listed twice
        return
    file.scope, count = name, len(file.nodes)
    source = passed_input(file.model, name)
    if source is not None and inputs[source][1].dtype == port.dtype:
        x = inputs[source][1].name
    elif not has_codes(file, name, port):
        x = (
            file.real(name)
            if port.dtype == file.specs[name].dtype
            else file.cast(file.real(name), port.dtype)
        )
    elif _is_held_as_is(file, name, port):
        x = file.stored(name)
    else:
        x = file.op("QuantizeLinear", file.real(name), *_quantizer(file, name, port))
    if len(file.nodes) == count or x in file.copies.values():
        x = file.op("Identity", x)
    file.rename(x, port.name)


def describe(file: Exporter, name: str, port: Port, inputs: list[Edge]) -> Any:
    """Where the source does not name a free axis, we do at the inputs, and at an output for the batch."""
    spec = next((spec for spec in file.plan.graph.inputs if spec.name == name), None)
    shape: list[int | str | None]
    if spec is not None:
        shape = [size or (f"{name}_{axis}" if axis else "batch") for axis, size in enumerate(spec.shape)]
    else:
        first = file.model.inputs[0]
        batch = describe(file, *inputs[0], inputs).type.tensor_type.shape.dim[:1]
        shape = [extent.example if extent.fixed else None for extent in file.shapes[name]]
        if batch and shape[:1] == [None] and file.shapes[name][0] == file.shapes[first][0]:
            shape[0] = batch[0].dim_param or None
    if len(port.axes) == len(shape):
        shape = [
            ours if theirs is None or (spec and isinstance(ours, int)) else theirs or None
            for ours, theirs in zip(shape, port.axes, strict=True)
        ]
    return onnx.helper.make_tensor_value_info(port.name, element_type(port.dtype), shape)


def grid(file: Exporter, name: str, port: Port) -> dict[str, Any]:
    params = file.qparams[name]
    return {
        "scale": float(params.scale),
        "zero_point": int(_in_type(file, name, port, params.zero_point)),
        "range": _in_type(file, name, port, [params.scheme.qmin, params.scheme.qmax]).tolist(),
    }
