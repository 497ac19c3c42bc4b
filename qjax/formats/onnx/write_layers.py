"""Writes the ops that have weights or windows, reductions and normalizations."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qjax.formats.exporting import bias_steps, bias_unit
from qjax.formats.onnx.emitter import int64s
from qjax.formats.onnx.exporter import Exporter, channels_first
from qjax.graph.graph import Node
from qjax.graph.size import Size
from qjax.ops.window import Padding, Pads, explicit_padding, spans
from qjax.passes.orders import reordered
from qjax.schemes.stored import real_bias

Writer = Callable[[Exporter, Node, Any], None]

_END = np.iinfo(np.int64).max
_AUTO_PAD = {"VALID": "VALID", "SAME": "SAME_UPPER", "SAME_LOWER": "SAME_LOWER"}
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


def _bias(file: Exporter, node: Node) -> str | None:
    if not file.has_integer_bias(node):
        return file.real(node.inputs[2]) if len(node.inputs) == 3 else None
    name = node.inputs[2]
    steps, unit = bias_steps(file.model, name), bias_unit(file.model, node, file.qparams)
    if (steps != steps.astype(np.int32)).any():
        return file.constant(real_bias(steps, unit), name)
    codes, scale = file.constant(steps.astype(np.int32), name), file.constant(unit, f"{name}/scale")
    return file.op("DequantizeLinear", codes, scale, axis=0 if unit.ndim else None)


def _input(file: Exporter, node: Node, held: str) -> str:
    """The real values of a layer's first input.

    Between two quantizers, the runtime would quantize a float layer's weights itself, and fail to load a
    dilated average pool. It moves quantizers across reshapes, pools and ReLU, so distant ones count too. It
    removes an Identity that stands in the way, but not the maximum of one tensor.
    """
    x = file.dequantized(node.inputs[0], held)
    has_quantizers = not all(map(file.model.graph.is_constant, file.qparams))
    return file.op("Max", x) if has_quantizers and not file.is_integer(node) else x


def _dense(file: Exporter, node: Node, op: Any) -> None:
    """Only Gemm adds a bias to its accumulator, and it takes matrices alone."""
    x, weight = node.inputs[:2]
    if file.rank(x) == 2:
        file.finish(
            node,
            file.op("Gemm", _input(file, node, file.stored(x)), file.real(weight), _bias(file, node)),
        )
        return
    rows = _input(file, node, file.reshape(file.stored(x), [-1, file.size(weight, 0)]))
    product = file.named(node, file.op("Gemm", rows, file.real(weight), _bias(file, node)))
    sizes = [*file.sizes(x)[:-1], file.size(weight, 1)]
    file.keep(node, file.reshape(file.quantized(node.output, product, node.clip), sizes))


def _matmul(file: Exporter, node: Node, op: Any) -> None:
    file.finish(node, file.op("MatMul", *map(file.real, node.inputs)))


def _pads(
    file: Exporter, x: str, padding: Padding, reach: Any, strides: Any, gaps: Any = None
) -> Pads | None:
    """The padding in numbers, unless it depends on a size that is free."""
    extents = file.shapes[x][1:-1]
    known = all(extent.fixed or stride == 1 for extent, stride in zip(extents, strides, strict=True))
    if padding in ("SAME", "SAME_LOWER") and not known:
        return None
    sizes = [extent.example for extent in extents]
    return explicit_padding(padding, spans(sizes, gaps) if gaps else sizes, reach, strides)


def _padding_attribute(pads: Pads | None, padding: Any) -> dict[str, Any]:
    if pads is None:
        return {"auto_pad": _AUTO_PAD[padding]}
    return {"pads": [max(pair[side], 0) for side in (0, 1) for pair in pads]}


def _conv(file: Exporter, node: Node, op: Any) -> None:
    """A transposed convolution has no integer kernel, so it is a plain one on a spread-out input."""
    x, weight = node.inputs[:2]
    rank, window = file.rank(x), file.specs[weight].shape[:-2]
    held = file.stored(x, channels_first(rank))
    pads = _pads(file, x, op.padding, spans(window, op.dilation), op.strides, op.input_dilation)
    if op.transposed:
        held = _spread(file, x, held, op.input_dilation)
        if pads is None:
            held = _crop(file, held, tuple((0, 1 - gap) for gap in op.input_dilation))
        else:
            pads = tuple((a, b + 1 - gap) for (a, b), gap in zip(pads, op.input_dilation, strict=True))
    if pads is not None and np.min(pads) < 0:
        held = _crop(file, held, pads)
    y = file.op(
        "Conv",
        _input(file, node, held),
        file.real(weight, (rank - 1, rank - 2, *range(rank - 2))),
        _bias(file, node),
        kernel_shape=window,
        strides=op.strides,
        dilations=op.dilation,
        group=op.groups,
        **_padding_attribute(pads, op.padding),
    )
    file.finish(node, y, channels_first(rank))


def _spread(file: Exporter, tensor: str, x: str, gaps: tuple[int, ...]) -> str:
    """Puts `gap - 1` zeros after each pixel of a channels-first tensor."""
    batch, *spatial, channels = file.sizes(tensor)
    after = [0, 0, *(count for gap in gaps for count in (0, gap - 1))]
    x = file.op("Unsqueeze", x, int64s(range(3, len(after), 2)))
    x = file.op("Pad", x, int64s([0] * len(after) + after), file.zero(tensor))
    return file.reshape(x, [batch, channels, *(size * gap for size, gap in zip(spatial, gaps, strict=True))])


def _crop(file: Exporter, x: str, pads: Pads) -> str:
    starts, ends = [max(-before, 0) for before, _ in pads], [min(after, 0) or _END for _, after in pads]
    return file.op("Slice", x, int64s(starts), int64s(ends), int64s(range(2, 2 + len(pads))))


def _pool(file: Exporter, node: Node, op: Any) -> None:
    x, order = node.inputs[0], channels_first(file.rank(node.inputs[0]))
    pads = _pads(file, x, op.padding, spans(op.window, op.gaps), op.strides)
    attributes = {
        "kernel_shape": op.window,
        "strides": op.strides,
        "dilations": op.gaps if max(op.gaps) > 1 else None,
        "ceil_mode": int(op.ceil_mode),
        **_padding_attribute(pads, op.padding),
    }
    if op.kind == "max_pool":
        file.moved(node, file.op("MaxPool", file.movable(node, order), **attributes), order)
        return
    held, counts_padding = file.stored(x, order), op.count_padding
    if op.ceil_mode and op.count_padding and pads is not None:
        # QLinearAveragePool would count a last window's overhang as well, so the padding becomes input.
        sizes = file.specs[x].shape[1:-1]
        if all(extent.fixed for extent in file.shapes[x][1:-1]) and op.pads(sizes) == pads:
            attributes["ceil_mode"] = 0
        else:
            widths = int64s([n for side in (0, 1) for n in (0, 0, *(pair[side] for pair in pads))])
            held, counts_padding = file.op("Pad", held, widths, file.zero(x)), False
            del attributes["pads"]
    y = file.op("AveragePool", _input(file, node, held), count_include_pad=int(counts_padding), **attributes)
    file.finish(node, y, order)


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
    return ours != theirs or op.coordinates == "tf_half_pixel_for_nn"  # which ONNX has dropped


def _normalization(op_type: str, attributes: Callable[[Any], dict[str, Any]]) -> Writer:
    def write(file: Exporter, node: Node, op: Any) -> None:
        x, *vectors = node.inputs
        order = channels_first(file.rank(x))
        file.finish(
            node, file.op(op_type, file.real(x, order), *map(file.real, vectors), **attributes(op)), order
        )

    return write


WRITERS: dict[str, Writer] = {
    "average_pool": _pool,
    "batch_norm": _normalization("BatchNormalization", lambda op: {"epsilon": float(op.epsilon)}),
    "conv": _conv,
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
    "max_pool": _pool,
    "mean": _mean,
    "reduce_max": _reduce,
    "reduce_min": _reduce,
    "resize": _resize,
    "sum": _reduce,
}
