"""Frees the batch axis of a graph that was written for one sample.

It is a proof by induction. Every activation gets an axis along which the results for the single samples,
joined in order, are the result for the batch. Each rule below says how an op carries that axis, and rewrites
the op if it has the batch size baked in. Where no rule applies, the graph stays as it is.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from qjax.graph.graph import Graph, Node
from qjax.graph.op import Op
from qjax.graph.size import Size, map_sizes
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.discrete import ArgMax
from qjax.ops.layer_norm import LayerNorm
from qjax.ops.movement import Broadcast, Gather, Pad, Reshape, Slice, Transpose
from qjax.ops.normalize import InstanceNorm, LocalResponseNorm
from qjax.ops.pooling import Pool, Reduction
from qjax.ops.requantize import Concat
from qjax.ops.resize import Resize
from qjax.readings.model import Model, Specs, infer_specs

_BATCH_FIRST = (Conv, InstanceNorm, Pool, Resize)
_ON_LAST_AXIS = (BatchNorm, Dense, LayerNorm, LocalResponseNorm)


class _MixesSamples(Exception):
    """A node may combine samples, or is not known not to."""


def _require(condition: bool) -> None:
    if not condition:
        raise _MixesSamples


def free_batch(model: Model) -> Model:
    """The model with a free first axis, if all its inputs declare 1 there and samples provably stay apart.

    Otherwise the model itself, which is mapped over larger batches when called. The results are the same.
    """
    graph = model.graph
    if not graph.inputs or any(spec.shape[:1] != (1,) for spec in graph.inputs):
        return model
    specs, axes = infer_specs(model), dict.fromkeys(graph.input_names, 0)
    nodes = []
    try:
        for node in graph.nodes:
            if not graph.is_constant(node.output):
                map_sizes(node.op, lambda size: _check_size(size, axes, specs))
                op, axes[node.output] = _carry(graph, node, axes, specs)
                node = node.replace(op=op)
            nodes.append(node)
        _require(all(axes.get(name) == 0 for name in graph.outputs))
    except _MixesSamples:
        return model
    inputs = tuple(
        dataclasses.replace(spec, shape=(None, *spec.shape[1:]), example=(2, *spec.example[1:]))
        for spec in graph.inputs
    )
    return Model(graph.replace(nodes, inputs=inputs), model.params)


def _check_size(size: Size, axes: Mapping[str, int], specs: Specs) -> Size:
    """A size that measures the batch would change its meaning."""
    if size.function == "axis":
        tensor, axis = size.arguments
        _require(axes.get(tensor) != axis % specs[tensor].ndim)
    else:
        map_sizes(size.arguments, lambda part: _check_size(part, axes, specs))
    return size


def _carry(graph: Graph, node: Node, axes: Mapping[str, int], specs: Specs) -> tuple[Op, int]:
    """The op for any batch size, and the axis of its result that holds the batch."""
    op = node.op
    if op.pointwise or op.along_axis or isinstance(op, MatMul):
        return op, _broadcast_axis(node, axes, specs)
    live = [index for index, name in enumerate(node.inputs) if name in axes]
    if isinstance(op, Gather) and live == [1]:
        return op, op.axis % specs[node.inputs[0]].ndim + axes[node.inputs[1]]
    _require(live == [0])
    axis, shape, result = axes[node.inputs[0]], specs[node.inputs[0]].shape, specs[node.output].shape
    rank = len(shape)
    match op:
        case Reshape():
            return _reshape(graph, op, axis, shape, result)
        case Transpose():
            return op, op.permutation.index(axis)
        case Slice():
            bounds: list[Any] = list(op.bounds)
            if axis < len(bounds):
                _require(not any(isinstance(bound, Size) for bound in bounds[axis]))
                _require(range(shape[axis])[slice(*bounds[axis])] == range(shape[axis]))
                _require(axis == 0 or _is_fixed(graph))
                bounds[axis] = (None, None, None)
            return Slice(tuple(bounds)), axis
        case Broadcast():
            axis += len(result) - rank
            sizes = [*(1,) * (len(result) - len(op.shape)), *op.shape]
            _require(sizes[axis] in (1, shape[axis - len(result)]))
            sizes[axis] = 1
            return Broadcast(tuple(sizes)), axis
        case Pad():
            _require(op.widths[axis] == (0, 0))
        case Gather():
            _require(op.axis % rank != axis)
            axis += (len(result) - rank) * (axis > op.axis % rank)
        case Reduction() | ArgMax():
            reduced = [each % rank for each in (op.axes if isinstance(op, Reduction) else [op.axis])]
            _require(axis not in reduced)
            axis -= 0 if op.keepdims else sum(each < axis for each in reduced)
        case _ if isinstance(op, _ON_LAST_AXIS):
            _require(axis < rank - 1)
        case _:
            _require(isinstance(op, _BATCH_FIRST) and axis == 0)
    return op, axis


def _broadcast_axis(node: Node, axes: Mapping[str, int], specs: Specs) -> int:
    """Activations must agree on the axis, counted from the end, and constants must not vary along it."""
    op: Any = node.op
    result = specs[node.output].shape
    found = {axes[name] - specs[name].ndim for name in node.inputs if name in axes}
    _require(len(found) == 1)
    axis = found.pop()
    if isinstance(op, MatMul):
        _require(axis < -2 and all(specs[name].ndim >= 2 for name in node.inputs))
    if op.along_axis:
        _require((op.axis - axis) % len(result) != 0)
    for name in node.inputs:
        size = specs[name].shape[axis] if specs[name].ndim >= -axis else 1
        _require(size == result[axis] if name in axes else size == 1 and not isinstance(op, Concat))
    return axis + len(result)


def _is_fixed(graph: Graph) -> bool:
    return all(None not in spec.shape for spec in graph.inputs)


def _reshape(
    graph: Graph, op: Reshape, axis: int, shape: tuple[int, ...], result: tuple[int, ...]
) -> tuple[Op, int]:
    """In row-major order, the batch stays the outermost part of an axis with as many values before it."""
    _require(bool(result))
    if not _is_fixed(graph):
        _require(axis == 0)
        first = (
            -1 if op.shape[0] == -1 or -1 not in op.shape else Size.of(graph.inputs[0].name, 0) * op.shape[0]
        )
        return Reshape((first, *op.shape[1:])), 0
    places = [place for place in range(len(result)) if math.prod(result[:place]) == math.prod(shape[:axis])]
    _require(bool(places))
    return Reshape((*result[: places[0]], -1, *result[places[0] + 1 :])), places[0]
