"""Converters for normalization."""

import numpy as np

from qjax.importers.onnx.context import Context, converts
from qjax.importers.onnx.values import Value, refuse_if
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.normalize import InstanceNorm, LocalResponseNorm
from qjax.ops.pooling import Mean


@converts("BatchNormalization")
def batch_norm(
    g: Context,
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
def instance_norm(g: Context, x: Value, gamma: Value, beta: Value, *, epsilon: float = 1e-5) -> Value:
    return g.channels_last(InstanceNorm(epsilon), x, gamma, beta)


@converts("LRN")
def local_response_norm(
    g: Context, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return g.channels_last(LocalResponseNorm(size, alpha / size, beta, bias), x)


@converts("LayerNormalization", "RMSNormalization")
def layer_norm(
    g: Context,
    x: Value,
    gamma: Value,
    beta: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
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
    g: Context,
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
