"""Writes matrix products, reductions, resizing and normalizations."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.size import Size
from qjax.passes.axis_orders import reordered
from qjax.schemes.file_values import real_bias
from qjax.targets.exporting import bias_steps, bias_unit
from qjax.targets.onnxruntime.export.context import Exporter, channels_first
from qjax.targets.onnxruntime.onnx_graph import int64s

Writer = Callable[[Exporter, Node, Any], None]

_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


def bias_of(file: Exporter, node: Node) -> str | None:
    if not file.has_integer_bias(node):
        return file.real(node.inputs[2]) if len(node.inputs) == 3 else None
    name = node.inputs[2]
    steps, unit = bias_steps(file.model, name), bias_unit(file.model, node, file.qparams)
    if (steps != steps.astype(np.int32)).any():
        return file.constant(real_bias(steps, unit), name)
    codes, scale = file.constant(steps.astype(np.int32), name), file.constant(unit, f"{name}/scale")
    return file.op("DequantizeLinear", codes, scale, axis=0 if unit.ndim else None)


def input_of(file: Exporter, node: Node, held: str) -> str:
    """The real values of a layer's first input.

    Between two quantizers, the runtime would quantize a float layer's weights itself, and fail to load a
    dilated average pool. It moves quantizers across reshapes, pools and ReLU, so distant ones count too. It
    removes an Identity that stands in the way, but not the maximum of one tensor.
    """
    x = file.dequantized(node.inputs[0], held)
    has_quantizers = not all(map(file.model.graph.is_constant, file.qparams))
    return file.op("Max", x) if has_quantizers and not file.is_integer(node) else x


def _matrix(file: Exporter, node: Node) -> str:
    """The real values of a product's second input.

    The runtime would fuse a float product and quantized weights into MatMulNBits, which rounds its input.
    """
    name = node.inputs[1]
    fusable = file.model.graph.is_constant(name) and name in file.qparams and not file.is_integer(node)
    return file.op("Max", file.real(name)) if fusable and not file.vnni else file.real(name)


def _dense(file: Exporter, node: Node, op: Any) -> None:
    """Only Gemm adds a bias to its accumulator, and it takes matrices alone."""
    x, weight = node.inputs[:2]
    if file.rank(x) == 2:
        file.finish(
            node,
            file.op("Gemm", input_of(file, node, file.stored(x)), _matrix(file, node), bias_of(file, node)),
        )
        return
    rows = input_of(file, node, file.reshape(file.stored(x), [-1, file.size(weight, 0)]))
    product = file.named(node, file.op("Gemm", rows, _matrix(file, node), bias_of(file, node)))
    sizes = [*file.sizes(x)[:-1], file.size(weight, 1)]
    file.keep(node, file.reshape(file.quantized(node.output, product, node.clip), sizes))


def _matmul(file: Exporter, node: Node, op: Any) -> None:
    file.finish(node, file.op("MatMul", file.real(node.inputs[0]), _matrix(file, node)))


def _mean(file: Exporter, node: Node, op: Any) -> None:
    """ReduceMean has no integer kernel, so any mean is arranged as a global average pool."""
    x = node.inputs[0]
    if not (file.is_integer(node) and op.axes):
        _reduce(file, node, op)
        return
    rank = file.rank(x)
    averaged = sorted(axis % rank for axis in op.axes)
    order = (*(axis for axis in range(rank) if axis not in averaged), *averaged)
    held, is_image = file.stored(x, order), rank - len(averaged) == 2
    if not is_image:
        held = file.reshape(held, [-1, 1, math.prod(file.sizes(x, averaged))])
    y = file.named(node, file.op("GlobalAveragePool", file.dequantized(x, held)))
    y = file.quantized(node.output, y, node.clip)
    if is_image and op.keepdims:
        file.keep(node, y, order)
        return
    sizes = [1 if axis in averaged else file.size(x, axis) for axis in range(rank)]
    file.keep(
        node, file.reshape(y, [s for axis, s in enumerate(sizes) if op.keepdims or axis not in averaged])
    )


def _reduce(file: Exporter, node: Node, op: Any) -> None:
    x, order = node.inputs[0], file.order(node.inputs[0])
    op, result_order = reordered(op, order, file.rank(node.output)) or (op, None)

    def reduced(values: str) -> str:
        attributes = {"keepdims": int(op.keepdims), "noop_with_empty_axes": None if op.axes else 1}
        return file.op(_REDUCTIONS[op.kind], values, int64s(op.axes), **attributes)

    divisor = file.model.constants.get(node.name, {}).get("divisor")
    if divisor is None:
        file.moved(node, reduced(file.movable(node, order)), result_order)
        return
    # With a scale of 1 the terms are whole numbers, so the order of the sum does not matter.
    steps = file.op("DequantizeLinear", file.stored(x, order), np.float32(1), file.quantizer(x)[1])
    total = file.named(node, reduced(steps))
    codes = file.op("QuantizeLinear", total, np.asarray(divisor), file.quantizer(node.output)[1])
    file.keep(node, file.clamped(node.output, codes, node.clip), result_order)


def _resize(file: Exporter, node: Node, op: Any) -> None:
    source, order = node.inputs[0], channels_first(file.rank(node.inputs[0]))
    x, (batch, channels, *old) = file.movable(node, order), file.sizes(source, order)
    fixed = not any(isinstance(size, Size) for size in (*old, *(op.sizes or ())))
    if fixed and op.mode == "nearest" and _picks_other_pixels(op, old):
        for axis, positions in op.positions(old):
            x = file.op("Gather", x, int64s(op.nearest_pixels(positions)), axis=axis + 1)
        file.moved(node, x, order)
        return
    scales = op.scales
    if scales is None and fixed and not np.remainder(op.sizes, np.asarray(old)).any():
        scales = np.divide(op.sizes, np.asarray(old))
    extent = (
        [None, file.vector([batch, channels, *op.sizes])]
        if scales is None
        else [np.asarray([1, 1, *scales], np.float32)]
    )
    attributes = {"coordinate_transformation_mode": op.coordinates, "nearest_mode": op.nearest}
    file.moved(node, file.op("Resize", x, None, *extent, mode=op.mode, **attributes), order)


def _picks_other_pixels(op: Any, sizes: Any) -> bool:
    """Whether ONNX's Resize, which divides by its scale, would take other pixels than this op does."""
    ours, theirs = (
        [candidate.nearest_pixels(positions).tolist() for _, positions in candidate.positions(sizes)]
        for candidate in (op, dataclasses.replace(op, reciprocal=False))
    )
    copies = bool(ours) and op.output_sizes(sizes) == tuple(sizes)  # the runtime then ignores the scales
    return ours != theirs or copies or op.coordinates == "tf_half_pixel_for_nn"  # which ONNX has dropped


def _normalization(op_type: str, attributes: Callable[[Any], dict[str, Any]]) -> Writer:
    def write(file: Exporter, node: Node, op: Any) -> None:
        x, *vectors = node.inputs
        order = channels_first(file.rank(x))
        file.finish(
            node, file.op(op_type, file.real(x, order), *map(file.real, vectors), **attributes(op)), order
        )

    return write


WRITERS: dict[str, Writer] = {
    "batch_norm": _normalization("BatchNormalization", lambda op: {"epsilon": float(op.epsilon)}),
    "dense": _dense,
    "instance_norm": _normalization("InstanceNormalization", lambda op: {"epsilon": float(op.epsilon)}),
    "local_response_norm": _normalization(
        "LRN",
        lambda op: {
            "size": op.size,
            "alpha": float(op.alpha * op.size),
            "beta": float(op.beta),
            "bias": float(op.bias),
        },
    ),
    "matmul": _matmul,
    "mean": _mean,
    "reduce_max": _reduce,
    "reduce_min": _reduce,
    "resize": _resize,
    "sum": _reduce,
}
