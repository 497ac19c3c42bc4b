"""Writes convolutions and pools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.graph.size import Size
from qjax.ops.window import Pads, explicit_padding, spans
from qjax.targets.onnxruntime.export.context import Exporter, channels_first
from qjax.targets.onnxruntime.export.layers import Writer, bias_of, input_of
from qjax.targets.onnxruntime.onnx_graph import int64s

_END = np.iinfo(np.int64).max
_AUTO_PAD = {"SAME": "SAME_UPPER", "SAME_LOWER": "SAME_LOWER"}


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

    def thinned(self, file: Exporter, y: str) -> str:
        return (
            file.op("Slice", y, *map(file.vector, zip(*self.thinning, strict=True))) if self.thinning else y
        )


def _geometry(
    file: Exporter, x: str, op: Any, window: Sequence[int], dilation: Sequence[int], gaps: Any = None
) -> _Geometry:
    """ONNX Runtime's auto_pad ignores dilation, and shifts the windows if a stride exceeds them."""
    extents, reach = file.shapes[x][1:-1], spans(window, dilation)
    gaps = gaps or (1,) * len(window)
    sizes = spans([extent.example for extent in extents], gaps)
    pads, strides = list(explicit_padding(op.padding, sizes, reach, op.strides)), list(op.strides)
    free = [axis for axis, extent in enumerate(extents) if not extent.fixed and strides[axis] > 1]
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
            total = most - (Size.of(x, axis + 1) - 1) * gaps[axis] % strides[axis]
            thinning.append((before - (Size("max", (total, 0)) + odd) // 2, _END, axis + 2, strides[axis]))
            strides[axis] = 1
    return _Geometry(tuple(pads), strides, thinning)


def _finish(file: Exporter, node: Node, y: str, geometry: _Geometry) -> None:
    y = file.quantized(node.output, file.named(node, y), node.clip)
    file.keep(node, geometry.thinned(file, y), channels_first(file.rank(node.output)))


def _conv(file: Exporter, node: Node, op: Any) -> None:
    """A transposed convolution has no integer kernel, so it is a plain one on a spread-out input."""
    x, weight = node.inputs[:2]
    rank, window = file.rank(x), file.specs[weight].shape[:-2]
    held = file.stored(x, channels_first(rank))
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
        input_of(file, node, _crop(file, held, geometry.pads)),
        file.real(weight, (rank - 1, rank - 2, *range(rank - 2))),
        bias_of(file, node),
        kernel_shape=window,
        dilations=op.dilation,
        group=op.groups,
        **geometry.attributes(op.padding),
    )
    _finish(file, node, y, geometry)


def _spread(file: Exporter, tensor: str, x: str, gaps: tuple[int, ...]) -> str:
    """Puts `gap - 1` zeros after each pixel of a channels-first tensor."""
    batch, *spatial, channels = file.sizes(tensor)
    after = [0, 0, *(count for gap in gaps for count in (0, gap - 1))]
    x = file.op("Unsqueeze", x, int64s(range(3, len(after), 2)))
    x = file.op("Pad", x, int64s([0] * len(after) + after), file.zero(tensor))
    return file.reshape(x, [batch, channels, *(size * gap for size, gap in zip(spatial, gaps, strict=True))])


def _crop(file: Exporter, x: str, pads: Pads | None) -> str:
    """Cuts off what negative padding stands for."""
    if pads is None or np.min(pads) >= 0:
        return x
    starts, ends = [max(-before, 0) for before, _ in pads], [min(after, 0) or _END for _, after in pads]
    return file.op("Slice", x, int64s(starts), int64s(ends), int64s(range(2, 2 + len(pads))))


def _padded(file: Exporter, x: str, attributes: dict[str, Any], fill: Any) -> str:
    """Makes a pool's padding part of its input."""
    before, after = np.split(int64s(attributes.pop("pads")), 2)
    return file.op("Pad", x, int64s([0, 0, *before, 0, 0, *after]), fill)


def _pool(file: Exporter, node: Node, op: Any) -> None:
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
            f"ONNX Runtime has no pool whose padding is as wide as its window, as that of {node.name!r} is. "
            "Pad the input before the pool."
        )
    if op.kind == "max_pool":
        held = _crop(file, file.movable(node, order), pads)
        held = _padded(file, held, attributes, _lowest(file, node)) if too_wide else held
        file.moved(node, geometry.thinned(file, file.op("MaxPool", held, **attributes)), order)
        return
    held, counts_padding = _crop(file, file.stored(x, order), pads), op.count_padding
    fixed = all(extent.fixed for extent in file.shapes[x][1:-1])
    if ceil_mode and fixed and op.pads(file.specs[x].shape[1:-1]) == pads:
        attributes["ceil_mode"] = 0
    elif too_wide or (ceil_mode and counts_padding):
        # QLinearAveragePool would count a last window's overhang as well.
        held, counts_padding = _padded(file, held, attributes, file.zero(x)), False
    y = file.op(
        "AveragePool", input_of(file, node, held), count_include_pad=int(counts_padding), **attributes
    )
    _finish(file, node, y, geometry)


def _lowest(file: Exporter, node: Node) -> np.ndarray:
    x = node.inputs[0]
    if file.moves_codes(node):
        return file.storage(x).of(file.qparams[x].scheme.qmin)
    dtype = file.specs[x].dtype
    return np.asarray(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)


WRITERS: dict[str, Writer] = {"average_pool": _pool, "conv": _conv, "max_pool": _pool}
