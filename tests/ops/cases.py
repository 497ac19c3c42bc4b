"""One line for each op: the op, then its inputs. A shape is a float activation; an array is a constant."""

import numpy as np

from qjax.ops import (
    arithmetic,
    batch_norm,
    conv,
    dense,
    discrete,
    division,
    layer_norm,
    movement,
    normalize,
    pooling,
    requantize,
    softmax,
)
from qjax.ops.elementwise import Elementwise
from qjax.ops.hadamard import Hadamard
from qjax.ops.indexing import CumulativeSum, GatherElements, TopIndices
from qjax.ops.lookup import Lookup
from qjax.ops.resize import Resize
from qjax.ops.rotary import Rotary
from qjax.ops.tokens import RoundTokens
from qjax.schemes import Scheme

rng = np.random.default_rng(0)
IMAGE = (3, 5, 6, 4)
MASK = np.array([True, False, True, True])


class Whole(tuple):
    """The shape of an input that holds ids or positions."""


def drawn(shape, rng):
    if isinstance(shape, Whole):
        return rng.integers(-3, 50, shape, np.int32)
    return rng.normal(0.3, 1, shape).astype(np.float32)


def weight(*shape):
    return rng.normal(size=shape).astype(np.float32)


def positive(*shape):
    return rng.uniform(0.5, 2, shape).astype(np.float32)


CASES = [
    (dense.Dense(), IMAGE, weight(4, 3), weight(3)),
    (dense.MatMul(), IMAGE, (3, 5, 4, 2)),
    (conv.Conv((2, 1), "SAME_LOWER", (1, 2), groups=2), IMAGE, weight(2, 3, 2, 6), weight(6)),
    (conv.Conv(padding=((-1, 2), (1, 1)), input_dilation=(2, 3)), IMAGE, weight(3, 3, 4, 2)),
    (conv.Conv((2,), "SAME"), (3, 9, 4), weight(3, 4, 2), weight(2)),
    (batch_norm.BatchNorm(), IMAGE, weight(4), weight(4), weight(4), positive(4)),
    (arithmetic.Add(), IMAGE, weight(6, 1)),
    (arithmetic.Subtract(), IMAGE, IMAGE),
    (arithmetic.Multiply(), IMAGE, (3, 1, 1, 4)),
    (arithmetic.Maximum(), IMAGE, IMAGE),
    (arithmetic.Minimum(), IMAGE, weight(4)),
    (arithmetic.PRelu(), IMAGE, weight(4)),
    (arithmetic.Divide(), IMAGE, positive(4) * np.float32([1, -1, 1, -1])),
    (arithmetic.Power(), positive(4), IMAGE),
    (Elementwise.of("gelu"), IMAGE),
    (pooling.MaxPool((3, 3), (2, 2), ceil_mode=True), IMAGE),
    (pooling.AveragePool((3, 2), (2, 2), "SAME"), IMAGE),
    (pooling.AveragePool((5, 6), (1, 1), ((1, 1), (1, 0)), count_padding=True), IMAGE),
    (pooling.Mean((1, 2)), IMAGE),
    (pooling.Sum((1, 3), keepdims=True), IMAGE),
    (pooling.ReduceMax((2,)), IMAGE),
    (pooling.ReduceMin((-1,)), IMAGE),
    (softmax.Softmax(1), IMAGE),
    (softmax.Softmax(), IMAGE, MASK),
    (softmax.LogSoftmax(), IMAGE),
    (softmax.Unmask(), IMAGE),
    (layer_norm.LayerNorm(), IMAGE, weight(4), weight(4)),
    (layer_norm.RMSNorm(0.1), IMAGE, weight(4), weight(4)),
    (requantize.Requantize(), IMAGE),
    (requantize.Concat(2), IMAGE, IMAGE),
    (requantize.Where(), MASK, IMAGE, weight(4)),
    (movement.Identity(), IMAGE),
    (movement.Reshape((-1, 30, 4)), IMAGE),
    (movement.Transpose((0, 3, 1, 2)), IMAGE),
    (movement.Broadcast((1, 5, 6, 4)), (3, 1, 1, 4)),
    (movement.Slice(((None, None, None), (1, -1, None), (None, None, -2))), IMAGE),
    (movement.Gather(3), IMAGE, np.int32([2, -1, 0])),
    (movement.Embedding(), IMAGE, np.int32([2, 0])),
    (movement.Pad(((0, 0), (1, 2), (0, 1), (0, 0)), value=7.0), IMAGE),
    (movement.Pad(((0, 0), (1, 2), (0, 1), (0, 0)), "reflect"), IMAGE),
    (Resize(sizes=(7, 4), mode="linear"), IMAGE),
    (normalize.InstanceNorm(), IMAGE, weight(4), weight(4)),
    (normalize.LocalResponseNorm(3, 0.1, 0.75), IMAGE),
    (discrete.Compare("gt"), IMAGE, IMAGE),
    (discrete.ArgMax(), IMAGE),
    (TopIndices(2), IMAGE),
    (GatherElements(3), IMAGE, rng.integers(0, 4, (1, 5, 6, 2), np.int32)),
    (CumulativeSum(1), IMAGE),
    (discrete.Cast("int32"), IMAGE),
    (division.Quotient(), IMAGE, np.float32([0.3, -0.7, 1.1, 2])),
    (division.Remainder(), IMAGE, np.float32([0.3, -0.7, 1.1, 2])),
    (division.WholeMean((1,)), IMAGE),
]
DECODER_CASES = [
    (Lookup(), weight(4, 40), Whole((3, 5))),
    (Rotary((1.0, 0.013), 0.7), IMAGE, Whole((3, 5))),
    (softmax.TopSoftmax(count=2), IMAGE),
    (RoundTokens(Scheme.parse("int4/token"), -2), IMAGE),
    (Hadamard(4), IMAGE),
    (Hadamard(12, 1), (3, 12, 2)),
]
