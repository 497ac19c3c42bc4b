"""Small graphs that between them reach every way in which an op is written to a .tflite file."""

import math

import numpy as np

from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops import arithmetic, movement, pooling
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.discrete import ArgMax
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import Arange, GatherElements, TopIndices
from qjax.ops.requantize import Concat, Where
from qjax.ops.resize import Resize
from qjax.ops.softmax import Softmax

SHAPE = (6, 7, 4)
ALL = (None, None, None)
RELU, RELU6 = (0.0, math.inf), (0.0, 6.0)


class Graph(Builder):
    """Two images `a` and `b` with different ranges."""

    def __init__(self, shape):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.a, self.b = (self.input(name, shape, example=(2, *SHAPE)) for name in "ab")

    def weight(self, *shape):
        return self.constant("weight", self.rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape))

    def rows(self):
        return self.add(movement.Reshape((-1, 42, 4)), self.a)


def convolutions(g):
    yield g.add(Conv((2, 2), "SAME"), g.a, g.weight(3, 3, 4, 3), g.weight(3), clip=RELU)
    yield g.add(Conv((2, 1), ((1, 1), (-1, 2))), g.a, g.weight(3, 2, 4, 3), clip=(-0.5, 0.7))
    yield g.add(Conv(padding="SAME", dilation=(2, 1), groups=4), g.a, g.weight(3, 3, 1, 8), g.weight(8))
    yield g.add(Conv(groups=2), g.b, g.weight(1, 1, 2, 6), g.weight(6), clip=RELU6)
    yield g.add(Dense(), g.a, g.weight(4, 5), g.weight(5), clip=(-1.0, 1.0))


def transposed_convolutions(g):
    yield g.add(Conv(padding=((2, 2), (2, 1)), input_dilation=(2, 2)), g.a, g.weight(4, 3, 4, 2), g.weight(2))
    odd = Conv((1, 2), ((1, 2), (3, 0)), (1, 2), groups=2, input_dilation=(2, 3))
    yield g.add(odd, g.a, g.weight(3, 3, 2, 4), clip=RELU)


def sequences(g):
    rows = g.rows()
    yield g.add(Conv((2,), ((2, 0),), (2,)), rows, g.weight(3, 4, 3), g.weight(3), clip=RELU)
    yield g.add(Conv((1,), ((1, 2),), input_dilation=(2,)), rows, g.weight(3, 4, 3))
    yield g.add(pooling.AveragePool((4,), (3,), "SAME"), rows)
    yield g.add(Resize((50,), mode="linear"), rows)
    yield g.add(MatMul(), g.add(movement.Transpose((0, 2, 1)), rows), rows)


def pools(g):
    ones = ((1, 1), (1, 1))
    yield g.add(pooling.MaxPool((3, 3), (2, 2), ones), g.a)
    yield g.add(pooling.AveragePool((2, 2), (2, 2), "SAME"), g.a, clip=RELU)
    yield g.add(pooling.AveragePool((3, 3), (2, 2), ones), g.a)
    yield g.add(pooling.AveragePool((3, 3), (2, 2), ones, ceil_mode=True, count_padding=True), g.b)
    yield g.add(pooling.Mean((1, 2)), g.a)
    yield g.add(pooling.Sum((3,), keepdims=True), g.a)
    yield g.add(pooling.ReduceMax((1,)), g.a)
    yield g.add(ArgMax(2, keepdims=True, minimum=True), g.a)


def sums(g):
    yield g.add(arithmetic.Add(), g.a, g.b, clip=RELU)
    yield g.add(arithmetic.Subtract(), g.weight(4), g.b)
    yield g.add(arithmetic.Multiply(), g.a, g.b, clip=RELU6)
    yield g.add(arithmetic.Maximum(), g.a, g.b)
    yield g.add(arithmetic.PRelu(), g.a, g.weight(4))
    yield g.add(Concat(2), g.a, g.b, clip=RELU)
    yield g.add(Where(), g.constant("mask", np.arange(4) % 2 == 0), g.a, g.b)


def norms(g):
    statistics = [g.constant("statistic", g.rng.uniform(0.5, 2, 4)) for _ in range(4)]
    yield g.add(BatchNorm(), g.a, *statistics, clip=RELU)
    yield g.add(BatchNorm(), g.add(movement.Reshape((-1, 4)), g.b), *statistics)
    yield g.add(Softmax(), g.a)
    yield g.add(Softmax(1), g.b)


def activations(g):
    for function in ("sigmoid", "tanh", "hard_swish", "abs", "gelu", "silu"):
        yield g.add(Elementwise.of(function), g.a, name=function)
    yield g.add(Elementwise.of("leaky_relu", 0.15), g.a, name="leaky_relu")
    yield g.add(Elementwise.of("clip", *RELU6), g.b, name="relu6")
    yield g.add(Elementwise.of("clip", -0.3, 0.9), g.b, name="clip")


def moves(g):
    batch = Size.of(g.a, 0)
    yield g.add(movement.Reshape((batch * 2, -1)), g.a)
    yield g.add(movement.Slice((ALL, (-2, None, -2), (1, Size.of(g.a, 2) - 1, None))), g.a)
    for mode, value in (("constant", 0), ("constant", 9.5), ("reflect", 0), ("edge", 0)):
        yield g.add(movement.Pad(((0, 0), (1, 2), (0, 1), (0, 0)), mode, value), g.a)
    yield g.add(movement.Gather(3), g.a, g.constant("indices", [[-1, 0], [2, 2]]))
    yield g.add(movement.Broadcast((batch, 3, 4)), g.weight(4))
    yield g.add(movement.Identity(), g.b)


def rankings(g):
    top = g.add(TopIndices(2), g.a)
    yield top
    yield g.add(GatherElements(3), g.b, top)
    yield g.add(Arange(1, Size.of(g.a, 0) + 3))


def resizes(g):
    for coordinates in ("half_pixel", "align_corners", "asymmetric"):
        yield g.add(Resize((9, 5), mode="linear", coordinates=coordinates), g.a)
    yield g.add(Resize(scales=(2.0, 2.0)), g.a)
    yield g.add(Resize((8, 11), nearest="ceil"), g.a)


FAMILIES = (
    convolutions,
    transposed_convolutions,
    sequences,
    pools,
    sums,
    norms,
    activations,
    moves,
    rankings,
    resizes,
)


def build(*families, shape=(None, *SHAPE)):
    graph = Graph(shape)
    return graph.build(*[output for family in families for output in family(graph)])


def inputs(seed, shape=(24, *SHAPE), spread=1.0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(mean, spread * deviation, shape).astype(np.float32)
        for name, mean, deviation in (("a", 0.4, 1.7), ("b", -0.3, 0.6))
    }
