"""Emits the layers that read 4-bit weights in float, with ONNX Runtime's own operators for packed codes."""

from typing import Any, NamedTuple

import numpy as np

from qjax.graph.graph import Node
from qjax.targets.onnxruntime.export.context import RUNTIME_DOMAIN, OnnxExport, int64s

_BITS, _MIDDLE = 4, 8
_BLOCKS = (256, 128, 64, 32, 16)  # those that the runtime has kernels for


class Blocks(NamedTuple):
    """The initializers of a weight `[depth, width]`, each of whose columns is cut into `count` blocks."""

    codes: str  # [width, count, size / 2]
    scales: str  # [width, count]
    zero_points: str | None  # [width, count / 2], unless all are 8
    size: int
    padding: int  # the rows that fill up the last block


def blocks_of(file: OnnxExport, weight: str) -> Blocks | None:
    """None unless the operators can hold the weight. All its readers share one copy."""
    if (name := file.original(weight)) not in file.packed:
        file.packed[name] = _blocks(file, weight)
    return file.packed[name]


def _blocks(file: OnnxExport, weight: str) -> Blocks | None:
    scheme, graph = file.plan.scheme(weight), file.model.graph
    if file.native_types or not (scheme and scheme.bits == _BITS and scheme.uniform):
        return None
    if not graph.is_constant(weight) or any(map(file.is_integer, graph.consumers(weight))):
        return None
    (depth, width), params = file.specs[weight].shape, file.qparams[weight]
    group = min(scheme.group_size or depth, depth)
    grid, shift = (-(-depth // group), width), _MIDDLE * scheme.signed
    sizes = [size for size in _BLOCKS if group == depth or group % size == 0]
    zero_points = params.zero_point + shift
    fits = np.shape(params.scale) in ((), (width,), grid) and np.isin(zero_points, range(2**_BITS)).all()
    if not sizes or not fits:
        return None
    # A scale that spans several blocks is repeated. It takes 4 bytes, and a short last block is filled up.
    size = min(sizes, key=lambda size: -(-depth // size) * (size // 2 + 4))
    groups = np.arange(0, depth, size) // group
    scales, zero_points = (np.broadcast_to(x, grid)[groups].T for x in (params.scale, zero_points))
    codes = _nibbles(np.asarray(file.model.weights[weight]).T + shift, size)
    return Blocks(
        file.constant(codes.reshape(width, len(groups), -1), weight),
        file.constant(scales, f"{weight}/scale"),
        None if (zero_points == _MIDDLE).all() else file.constant(_nibbles(zero_points, 2), f"{weight}/zero"),
        size,
        -depth % size,
    )


def _nibbles(rows: np.ndarray, multiple: int) -> np.ndarray:
    """Two codes in a byte, the first in the low bits."""
    rows = np.pad(rows.astype(np.uint8), ((0, 0), (0, -rows.shape[1] % multiple)))
    return rows[:, ::2] | rows[:, 1::2] << _BITS


def product(file: OnnxExport, node: Node, x: str, blocks: Blocks) -> str:
    """At accuracy level 1 it computes in float32. Higher ones round the input."""
    depth, width = file.sizes(node.inputs[1])
    attributes = {"K": depth, "N": width, "bits": _BITS, "block_size": blocks.size, "accuracy_level": 1}
    return file.op("MatMulNBits", x, *blocks[:3], domain=RUNTIME_DOMAIN, **attributes)


def lookup(file: OnnxExport, node: Node, op: Any) -> None:
    table, rank = node.inputs[0], file.rank(node.output)
    ids = file.real(node.inputs[1])
    ids = ids if file.specs[node.inputs[1]].dtype == np.int32 else file.cast(ids, np.int32)
    if (blocks := blocks_of(file, table)) is None:
        file.finish(file.op("Gather", file.real(table), ids, axis=1), (rank - 1, *range(rank - 1)))
        return
    depth, width = file.sizes(table)
    codes = file.op("Reshape", blocks.codes, int64s([width, -1]))
    attributes = {"gather_axis": 0, "quantize_axis": 1, "bits": _BITS, "block_size": blocks.size}
    rows = file.op("GatherBlockQuantized", codes, ids, *blocks[1:3], domain=RUNTIME_DOMAIN, **attributes)
    file.finish(file.sliced(rows, [(0, depth, rank - 1, 1)] * bool(blocks.padding)))
