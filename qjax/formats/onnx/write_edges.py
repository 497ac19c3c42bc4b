"""Writes a model's inputs and outputs, with the names and types that its source gave them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.formats.onnx.emitter import element_type, onnx
from qjax.formats.onnx.exporter import Exporter, Held
from qjax.graph.interface import Port


def edge_type(file: Exporter, name: str, port: Port, coded: bool) -> np.dtype:
    """The source's type, unless that held codes where the model has real values."""
    if coded:
        return np.dtype(file.qparams[name].scheme.dtype)
    own, declared = np.dtype(file.specs[name].dtype), jnp.dtype(port.dtype or file.specs[name].dtype)
    return declared if (own.kind == "f") == (declared.kind == "f") else own


def _own_quantizer(file: Exporter, name: str) -> tuple[str, np.ndarray]:
    """The scale, and the zero point in the type of the model's own codes."""
    params = file.qparams[name]
    return file.quantizer(name)[0], np.asarray(params.zero_point).astype(params.scheme.dtype)


def _is_held_as_is(file: Exporter, name: str) -> bool:
    return file.is_coded(name) and file.storage(name).dtype == file.qparams[name].scheme.dtype


def write_input(file: Exporter, name: str, port: Port, coded: bool) -> None:
    file.scope, x = name, port.name
    if not coded:
        dtype = file.specs[name].dtype
        x = file.quantized(name, x if edge_type(file, name, port, coded) == dtype else file.cast(x, dtype))
    elif not _is_held_as_is(file, name):
        x = file.quantized(name, file.op("DequantizeLinear", x, *_own_quantizer(file, name)))
    file.held[name] = Held(x, file.order(name))


def write_output(file: Exporter, name: str, port: Port, coded: bool) -> None:
    if port.name in file.nodes or port.name in (other.name for other in file.input_ports):
        return  # the file lists one tensor twice
    file.scope, count = name, len(file.nodes)
    if coded and _is_held_as_is(file, name):
        x = file.stored(name)
    elif coded:
        x = file.op("QuantizeLinear", file.real(name), *_own_quantizer(file, name))
    else:
        x, dtype = file.real(name), edge_type(file, name, port, coded)
        x = x if dtype == file.specs[name].dtype else file.cast(x, dtype)
    if len(file.nodes) == count or x in file.copies.values():
        x = file.op("Identity", x)
    file.rename(x, port.name)


def describe(file: Exporter, name: str, port: Port, coded: bool) -> Any:
    """Where the source does not name a free axis, we do at the inputs, and at an output for the batch."""
    spec = next((spec for spec in file.plan.graph.inputs if spec.name == name), None)
    shape: list[int | str | None]
    if spec is not None:
        shape = [size or (f"{name}_{axis}" if axis else "batch") for axis, size in enumerate(spec.shape)]
    else:
        first = file.model.inputs[0]
        batch = describe(file, first, file.input_ports[0], False).type.tensor_type.shape.dim[:1]
        shape = [extent.example if extent.fixed else None for extent in file.shapes[name]]
        if batch and shape[:1] == [None] and file.shapes[name][0] == file.shapes[first][0]:
            shape[0] = batch[0].dim_param or None
    if len(port.axes) == len(shape):
        shape = [
            ours if theirs is None or (spec and isinstance(ours, int)) else theirs or None
            for ours, theirs in zip(shape, port.axes, strict=True)
        ]
    dtype = edge_type(file, name, port, coded)
    return onnx.helper.make_tensor_value_info(port.name, element_type(dtype), shape)


def grid(file: Exporter, name: str) -> dict[str, Any]:
    params = file.qparams[name]
    return {
        "scale": float(params.scale),
        "zero_point": int(params.zero_point),
        "range": [params.scheme.qmin, params.scheme.qmax],
    }
