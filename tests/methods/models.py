"""Small models with correlated inputs, which give the methods something to exploit."""

from functools import cache

import numpy as np

import qjax
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add, Divide, Power
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.movement import Reshape, Transpose
from qjax.ops.pooling import MaxPool

RELU = (0.0, np.inf)


def layer(builder, rng, op, x, shape, name, clip=RELU, bias=0.0, gains=1.0):
    weight = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) * gains
    constants = [builder.constant(f"{name}.weight", weight)]
    if bias is not None:
        constants.append(builder.constant(f"{name}.bias", (bias + rng.normal(0, 0.1, shape[-1])) * gains))
    return builder.add(op, x, *constants, name=name, clip=clip)


def correlated(rng, rows, columns):
    return np.float32(rng.normal(size=(rows, 4)) @ rng.normal(size=(4, columns)) / 2 + 0.5)


@cache
def chain():
    """Three dense layers, the middle one large and without a bias."""
    builder, rng = Builder(), np.random.default_rng(0)
    x = layer(builder, rng, Dense(), builder.input("x", (None, 16)), (16, 32), "first")
    x = layer(builder, rng, Dense(), x, (32, 32), "middle", bias=None)
    return builder.build(layer(builder, rng, Dense(), x, (32, 8), "last", None)), correlated(rng, 256, 16)


@cache
def convnet(clip=RELU):
    """A residual block with a depthwise and a grouped layer, then pooling and flattening."""
    builder, rng = Builder(), np.random.default_rng(1)
    x = builder.input("x", (None, 6, 6, 3))
    stem = layer(builder, rng, Conv(), x, (3, 3, 3, 8), "stem", clip)
    x = layer(builder, rng, Conv(padding="SAME", groups=8), stem, (3, 3, 1, 16), "depthwise", clip)
    x = layer(builder, rng, Conv(groups=2), x, (1, 1, 8, 8), "grouped", None)
    x = builder.add(MaxPool((2, 2), (2, 2)), builder.add(Add(), x, stem, clip=clip))
    x = layer(builder, rng, Dense(), builder.add(Reshape((-1, 32)), x), (32, 8), "head", None)
    return builder.build(x), correlated(rng, 256, 108).reshape(-1, 6, 6, 3)


@cache
def awkward():
    """A fixed batch of two that leaves the first axis, two inputs, a tied weight and a float node."""
    builder, rng = Builder(), np.random.default_rng(2)
    a, b = builder.input("a", (2, 3, 16)), builder.input("b", (2, 3, 16))
    tied = builder.constant("tied", rng.normal(0, 0.25, (16, 16)))
    x = builder.add(Transpose((1, 0, 2)), builder.add(Divide(), a, builder.add(Power(), b, b)))
    x = builder.add(Dense(), x, tied, name="encode", clip=RELU)
    x = builder.add(Dense(), x, builder.add(Transpose((1, 0)), tied), name="decode")
    data = {"a": correlated(rng, 3 * 126, 16).reshape(-1, 3, 16), "b": rng.uniform(1, 1.2, (126, 3, 16))}
    return builder.build(builder.add(Transpose((1, 0, 2)), x)), data


def quantized(source, **fields):
    model, data = source
    return qjax.quantize(model, qjax.Recipe(**{"ranges": "minmax", **fields}), data)


def error(source, reading):
    model, data = source
    return float(np.square(reading(data) - model(data)).mean())
