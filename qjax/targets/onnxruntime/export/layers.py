"""Emits products, reductions, resizing, normalizations, convolutions and pools."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.graph.size import Size, largest
from qjax.ops.window import Pads, explicit_padding, spans
from qjax.targets.onnxruntime.export import packed
from qjax.targets.onnxruntime.export.context import Emitter, OnnxExport, channels_first, int64s

_END = np.iinfo(np.int64).max
_AUTO_PAD = {"SAME": "SAME_UPPER", "SAME_LOWER": "SAME_LOWER"}
_DROPPED = "tf_half_pixel_for_nn"  # coordinates that ONNX no longer has
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


def _bias_of(file: OnnxExport, node: Node) -> str | None:
    if len(node.inputs) < 3 or not file.is_integer(node):
        return file.real(node.inputs[2]) if len(node.inputs) == 3 else None
    return file.bias(node.inputs[2], file.bias_steps(node.inputs[2]), file.bias_unit(node))


def _input_of(file: OnnxExport, node: Node, held: str) -> str:
    """The real values of a layer's first input.

    Between two quantizers, the runtime would quantize a float layer's weights itself, and fail to load a
    dilated average pool. It moves quantizers across reshapes, pools and ReLU, so distant ones count too.
    """
    x = file.dequantized(node.inputs[0], held)
    has_quantizers = not all(map(file.model.graph.is_constant, file.qparams))
    return file.fenced(x) if has_quantizers and not file.is_integer(node) else x


def _matrix(file: OnnxExport, node: Node) -> str:
    """The real values of a product's second input.

    The runtime would fuse a float product and quantized weights into MatMulNBits, which rounds its input.
    """
    name = node.inputs[1]
    fusable = file.model.graph.is_constant(name) and name in file.qparams and not file.is_integer(node)
    return file.fenced(file.real(name)) if fusable and not file.vnni else file.real(name)


def _dense(file: OnnxExport, node: Node, op: Any) -> None:
    """Only Gemm adds a bias to its accumulator, and it takes matrices alone."""
    x, weight = node.inputs[:2]
    if blocks := packed.blocks_of(file, weight):
        y, bias = packed.product(file, node, file.real(x), blocks), _bias_of(file, node)
        file.finish(file.op("Add", y, bias) if bias else y)
        return
    (depth, width), leading = file.sizes(weight), file.sizes(x)[:-1]
    rows = file.stored(x) if len(leading) == 1 else file.reshape(file.stored(x), [-1, depth])
    y = file.rounded(file.op("Gemm", _input_of(file, node, rows), _matrix(file, node), _bias_of(file, node)))
    file.keep(y if len(leading) == 1 else file.reshape(y, [*leading, width]))


def _matmul(file: OnnxExport, node: Node, op: Any) -> None:
    file.finish(file.op("MatMul", file.real(node.inputs[0]), _matrix(file, node)))


def _mean(file: OnnxExport, node: Node, op: Any) -> None:
    """ReduceMean has no integer kernel, so any mean is arranged as a global average pool."""
    x = node.inputs[0]
    if not (file.is_integer(node) and op.axes):
        _reduce(file, node, op)
        return
    rank, sizes = file.rank(x), file.sizes(x)
    averaged = sorted(axis % rank for axis in op.axes)
    order = (*(axis for axis in range(rank) if axis not in averaged), *averaged)
    held, is_image = file.stored(x, order), rank - len(averaged) == 2
    if not is_image:
        held = file.reshape(held, [-1, 1, math.prod(sizes[axis] for axis in averaged)])
    y = file.rounded(file.op("GlobalAveragePool", file.dequantized(x, held)))
    if is_image and op.keepdims:
        file.keep(y, order)
    else:
        axes = range(rank) if op.keepdims else order[: -len(averaged)]
        file.keep(file.reshape(y, [1 if axis in averaged else sizes[axis] for axis in axes]))


def _reduce(file: OnnxExport, node: Node, op: Any) -> None:
    x, order = node.inputs[0], file.order(node.inputs[0])
    op, result_order = op.reordered(order, file.rank(node.output))

    def reduced(values: str) -> str:
        attributes = {"keepdims": int(op.keepdims), "noop_with_empty_axes": None if op.axes else 1}
        return file.op(_REDUCTIONS[op.kind], values, int64s(op.axes), **attributes)

    divisor = file.model.constants.get(node.name, {}).get("divisor")
    if divisor is None or not file.is_coded(x):
        file.moved(reduced(file.movable(order)), result_order)
        return
    # With a scale of 1 the terms are whole numbers, so the order of the sum does not matter.
    steps = file.op("DequantizeLinear", file.stored(x, order), np.float32(1), file.quantizer(x)[1])
    total = file.named(reduced(steps))
    codes = file.op("QuantizeLinear", total, np.asarray(divisor), file.quantizer(node.output)[1])
    file.keep(file.clamped(node.output, codes, node.clip), result_order)


def _resize(file: OnnxExport, node: Node, op: Any) -> None:
    source, order = node.inputs[0], channels_first(file.rank(node.inputs[0]))
    x, (batch, *old, channels) = file.movable(order), file.sizes(source)
    fixed = not any(isinstance(size, Size) for size in (*old, *(op.sizes or ())))
    if op.mode == "nearest" and not fixed and (op.reciprocal or op.coordinates == _DROPPED):
        example = node.sized_op(file.specs), file.specs[source].shape[1:-1]
        if op.coordinates == _DROPPED and file.repeats_pixels(node) and _repeats_plainly(*example):
            op = dataclasses.replace(op, coordinates="asymmetric", nearest="floor")
        elif not file.repeats_pixels(node) or _picks_other_pixels(*example):
            file.require_fixed((op, *old), "picks other pixels than ONNX's Resize does")
    if fixed and op.mode == "nearest" and _picks_other_pixels(op, old):
        for axis, positions in op.positions(old):
            x = file.op("Gather", x, int64s(op.nearest_pixels(positions)), axis=axis + 1)
        file.moved(x, order)
        return
    scales = op.scales
    if scales is None and fixed and not np.remainder(op.sizes, np.asarray(old)).any():
        scales = np.divide(op.sizes, np.asarray(old))
    sizes = file.vector([batch, channels, *op.sizes]) if scales is None else None
    factors = None if scales is None else np.asarray([1, 1, *scales], np.float32)
    attributes = {"coordinate_transformation_mode": op.coordinates, "nearest_mode": op.nearest}
    file.moved(file.op("Resize", x, None, factors, sizes, mode=op.mode, **attributes), order)


def _picks_other_pixels(op: Any, sizes: Any) -> bool:
    """Whether ONNX's Resize, which divides by its scale, would take other pixels than this op does."""
    ours, theirs = (
        [candidate.nearest_pixels(positions).tolist() for _, positions in candidate.positions(sizes)]
        for candidate in (op, dataclasses.replace(op, reciprocal=False))
    )
    copies = bool(ours) and op.output_sizes(sizes) == tuple(sizes)  # the runtime then ignores the scales
    return ours != theirs or copies or op.coordinates == _DROPPED


def _repeats_plainly(op: Any, sizes: Any) -> bool:
    """Whether each pixel is repeated as often as the next, which ONNX's plainest coordinates do too."""
    picks = (np.bincount(op.nearest_pixels(positions)) for _, positions in op.positions(sizes))
    return all(counts.min() == counts.max() for counts in picks)


def _normalize(file: OnnxExport, node: Node, op: Any) -> None:
    (x, *vectors), order = node.inputs, channels_first(file.rank(node.output))
    if op.kind == "local_response_norm":
        attributes = {"alpha": float(op.alpha * op.size), "beta": float(op.beta), "bias": float(op.bias)}
        y = file.op("LRN", file.real(x, order), size=op.size, **attributes)
    else:
        op_type = "BatchNormalization" if op.kind == "batch_norm" else "InstanceNormalization"
        y = file.op(op_type, file.real(x, order), *map(file.real, vectors), epsilon=float(op.epsilon))
    file.finish(y, order)


class _Geometry(NamedTuple):
    """Where an operator puts its windows. It has a stride of 1 on the axes that `thinning` then cuts."""

    pads: Pads | None  # None for auto_pad
    strides: Sequence[int]
    thinning: Sequence[tuple[int | Size, int, int, int]] = ()  # start, end, axis and step

    def attributes(self, padding: Any) -> dict[str, Any]:
        if self.pads is None:
            return {"strides": self.strides, "auto_pad": _AUTO_PAD[padding]}
        return {
            "strides": self.strides,
            "pads": [max(pair[side], 0) for side in (0, 1) for pair in self.pads],
        }


def _geometry(
    file: OnnxExport, x: str, op: Any, window: Sequence[int], dilation: Sequence[int], gaps: Any = None
) -> _Geometry:
    """ONNX Runtime's auto_pad ignores dilation, and shifts the windows if a stride exceeds them."""
    file.require_fixed((op, *window), "has a window or a padding that follows that size")
    lengths, reach = file.sizes(x)[1:-1], spans(window, dilation)
    gaps = gaps or (1,) * len(window)
    sizes = spans(file.specs[x].shape[1:-1], gaps)
    pads, strides = list(explicit_padding(op.padding, sizes, reach, op.strides)), list(op.strides)
    free = [axis for axis, length in enumerate(lengths) if isinstance(length, Size) and strides[axis] > 1]
    if op.padding not in _AUTO_PAD or not free:
        return _Geometry(tuple(pads), strides)
    if reach == tuple(window) and np.less_equal(strides, reach).all():
        return _Geometry(None, strides)
    thinning, odd = [], int(op.padding == "SAME_LOWER")
    for axis in free:
        most = reach[axis] - 1
        before = (most + odd) // 2
        pads[axis] = (before, most - before)
        if before:  # then the padding in front depends on the size
            total = most - (lengths[axis] - 1) * gaps[axis] % strides[axis]
            thinning.append((before - (largest(total, 0) + odd) // 2, _END, axis + 2, strides[axis]))
            strides[axis] = 1
    return _Geometry(tuple(pads), strides, thinning)


def _conv(file: OnnxExport, node: Node, op: Any) -> None:
    """A transposed convolution has no integer kernel, so it is a plain one on a spread-out input."""
    x, weight = node.inputs[:2]
    rank, window = file.rank(x), file.sizes(weight)[:-2]
    held = file.stored(x, order := channels_first(rank))
    geometry = _geometry(file, x, op, window, op.dilation, op.input_dilation)
    if op.transposed:
        held = _spread(file, x, held, op.input_dilation)
        if geometry.pads is None:
            held = _crop(file, held, tuple((0, 1 - gap) for gap in op.input_dilation))
        else:
            pairs = zip(geometry.pads, op.input_dilation, strict=True)
            geometry = geometry._replace(pads=tuple((a, b + 1 - gap) for (a, b), gap in pairs))
    y = file.op(
        "Conv",
        _input_of(file, node, _crop(file, held, geometry.pads)),
        file.real(weight, (rank - 1, rank - 2, *range(rank - 2))),
        _bias_of(file, node),
        kernel_shape=window,
        dilations=op.dilation,
        group=op.groups,
        **geometry.attributes(op.padding),
    )
    file.keep(file.sliced(file.rounded(y), geometry.thinning), order)


def _spread(file: OnnxExport, tensor: str, x: str, gaps: tuple[int, ...]) -> str:
    """Puts `gap - 1` zeros after each pixel of a channels-first tensor."""
    batch, *spatial, channels = file.sizes(tensor)
    after = [0, 0, *(count for gap in gaps for count in (0, gap - 1))]
    x = file.op("Unsqueeze", x, int64s(range(3, len(after), 2)))
    x = file.op("Pad", x, int64s([0] * len(after) + after), file.zero(tensor))
    return file.reshape(x, [batch, channels, *(size * gap for size, gap in zip(spatial, gaps, strict=True))])


def _crop(file: OnnxExport, x: str, pads: Pads | None) -> str:
    """Cuts off what negative padding stands for."""
    if pads is None or np.min(pads) >= 0:
        return x
    return file.sliced(x, [(max(-a, 0), min(b, 0) or _END, axis, 1) for axis, (a, b) in enumerate(pads, 2)])


def _padded(file: OnnxExport, x: str, attributes: dict[str, Any], fill: Any) -> str:
    """Makes a pool's padding part of its input."""
    before, after = np.split(int64s(attributes.pop("pads")), 2)
    return file.op("Pad", x, int64s([0, 0, *before, 0, 0, *after]), fill)


def _pool(file: OnnxExport, node: Node, op: Any) -> None:
    x, order = node.inputs[0], channels_first(file.rank(node.inputs[0]))
    geometry = _geometry(file, x, op, op.window, op.gaps)
    pads, ceil_mode = geometry.pads, op.ceil_mode and op.padding not in _AUTO_PAD
    attributes = {
        "kernel_shape": op.window,
        "dilations": op.gaps if max(op.gaps) > 1 else None,
        "ceil_mode": int(ceil_mode),
        **geometry.attributes(op.padding),
    }
    too_wide = pads is not None and (np.max(pads, axis=1) >= op.window).any()
    if too_wide and (ceil_mode or not getattr(op, "count_padding", True)):
        raise QjaxError(
            f"ONNX Runtime has no pool whose padding is as wide as its window, as that of "
            f"{file.original(node.name)!r} is. Pad the input before the pool."
        )
    if op.kind == "max_pool":
        held = _crop(file, file.movable(order), pads)
        held = _padded(file, held, attributes, _lowest(file, node)) if too_wide else held
        file.moved(file.sliced(file.op("MaxPool", held, **attributes), geometry.thinning), order)
        return
    held, counts_padding = _crop(file, file.stored(x, order), pads), op.count_padding
    fixed = not any(isinstance(size, Size) for size in file.sizes(x)[1:-1])
    if ceil_mode and fixed and op.pads(file.specs[x].shape[1:-1]) == pads:
        attributes["ceil_mode"] = 0
    elif too_wide or (ceil_mode and counts_padding):
        # QLinearAveragePool would count a last window's overhang as well.
        held, counts_padding = _padded(file, held, attributes, file.zero(x)), False
    attributes["count_include_pad"] = int(counts_padding)
    y = file.op("AveragePool", _input_of(file, node, held), **attributes)
    file.keep(file.sliced(file.rounded(y), geometry.thinning), order)


def _lowest(file: OnnxExport, node: Node) -> np.ndarray:
    x = node.inputs[0]
    if file.moves_codes():
        return file.storage(x).of(file.qparams[x].scheme.qmin)
    dtype = file.specs[x].dtype
    return np.asarray(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)


EMITTERS: dict[str, Emitter] = {
    **dict.fromkeys(("batch_norm", "instance_norm", "local_response_norm"), _normalize),
    **dict.fromkeys(("reduce_max", "reduce_min", "sum"), _reduce),
    **dict.fromkeys(("average_pool", "max_pool"), _pool),
    "conv": _conv,
    "dense": _dense,
    "lookup": packed.lookup,
    "matmul": _matmul,
    "mean": _mean,
    "resize": _resize,
}
