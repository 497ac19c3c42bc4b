"""Converters for normalization."""

import math
from typing import Any

import numpy as np

from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.values import Value, refuse_if
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.layer_norm import MAX_WIDTH, LayerNorm, RMSNorm
from qjax.ops.movement import Broadcast
from qjax.ops.normalize import InstanceNorm, LocalResponseNorm
from qjax.ops.pooling import Mean


@converts("BatchNormalization")
def batch_norm(
    g: OnnxContext,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    refuse_if(training_mode or any(g.node.output[1:]), "training mode")
    refuse_if(not spatial, "spatial=0")
    return g.channels_last(BatchNorm(epsilon), x, *statistics)


@converts("InstanceNormalization")
def instance_norm(g: OnnxContext, x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5) -> Value:
    return g.channels_last(InstanceNorm(epsilon), x, gamma, beta)


@converts("LRN")
def local_response_norm(
    g: OnnxContext, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return g.channels_last(LocalResponseNorm(size, alpha / size, beta, bias), x)


@converts("LayerNormalization", "RMSNormalization")
def layer_norm(
    g: OnnxContext, x: Value, *affine: Any, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """One op over a row, where it has an integer form and the file does not ask for its statistics."""
    sizes, first = g.sizes(x), x.axis(axis)
    row, (gamma, beta) = tuple(sizes[first:]), (*affine, None)[:2]
    vectors: Any = gamma, beta or Value.known(np.float32(0))
    fits = all(isinstance(size, int) for size in row) and 1 < math.prod(row) <= MAX_WIDTH
    if not fits or any(g.node.output[1:]) or not all(v.constant and v.rank <= len(row) for v in vectors):
        return layer_norm_in_pieces(g, x, gamma, beta, axis=axis, epsilon=epsilon)
    kind = LayerNorm if g.node.op_type == "LayerNormalization" else RMSNorm
    op = kind(float(str(np.float32(epsilon))))  # 1e-5 as it was typed
    filled = [v if v.shape == row else g.add(Broadcast(row), v) for v in vectors]
    if len(row) == 1:
        return g.add(op, x, *filled)
    rows = g.reshape(x, (*sizes[:first], math.prod(row)))
    return g.reshape(g.add(op, rows, *(g.reshape(v, (-1,)) for v in filled)), sizes)


def layer_norm_in_pieces(
    g: OnnxContext, x: Value, *affine: Any, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    gamma, beta = (*affine, None)[:2]
    axes = tuple(range(x.axis(axis), x.rank))
    statistics = []
    if g.node.op_type == "LayerNormalization":
        statistics.append(g.add(Mean(axes, keepdims=True), x))
        x = g.add(Subtract(), x, statistics[0])
    variance = g.add(Mean(axes, keepdims=True), g.function(x, "square"))
    statistics.append(g.function(g.function(variance, "add", epsilon), "rsqrt"))
    y = g.add(Multiply(), g.add(Multiply(), x, statistics[-1]), gamma)
    return [y if beta is None else g.add(Add(), y, beta), *statistics]


@converts("GroupNormalization")
def group_norm(
    g: OnnxContext,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    refuse_if(g.opset < 21, "the withdrawn definition before opset 21")
    sizes, ones = g.sizes(x), np.ones(num_groups, np.float32)
    groups = g.reshape(x, (sizes[0], num_groups, -1))
    y = g.reshape(instance_norm(g, groups, Value.known(ones), Value.known(0 * ones), epsilon=epsilon), sizes)
    gamma, beta = (g.reshape(vector, (-1, *(1,) * (x.rank - 2))) for vector in (gamma, beta))
    return g.add(Add(), g.add(Multiply(), y, gamma), beta)
