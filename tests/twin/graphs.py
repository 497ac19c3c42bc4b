"""Seeded random graphs over all the ops, and recipes that give each node schemes of its own.

Every layer reads an early tensor, so that coarse schemes do not pile up until nothing is left to compare.
"""

import math

import numpy as np

from qjax import Recipe, Scheme
from qjax.ops import arithmetic, discrete, indexing, layer_norm, movement, normalize, pooling, softmax
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.elementwise import Elementwise
from qjax.ops.hadamard import Hadamard
from qjax.ops.lookup import Lookup
from qjax.ops.requantize import Requantize, Where
from qjax.ops.resize import COORDINATES, NEAREST, Resize
from qjax.ops.rotary import Rotary
from tests.random_graphs import RandomGraph

INTEGER_LAYERS = (
    "conv", "grouped", "depthwise", "transposed", "dense", "matmul", "batch_norm", "layer_norm", "rms_norm",
    "norm_in_pieces", "softmax", "masked_softmax", "relu", "activation", "add", "subtract", "multiply",
    "divide", "maximum", "minimum", "prelu", "concat", "where", "requantize", "max_pool", "average_pool",
    "sum", "extremes", "nearest", "linear", "pad", "filled", "moved", "gather", "embedding", "argmax", "top",
    "lookup", "rotary", "router", "hadamard",
)  # fmt: skip
FLOAT_LAYERS = ("power", "log_softmax", "instance_norm", "response_norm", "cumulative_sum", "compared")
ACTIVATIONS = (
    ("tanh",), ("sigmoid",), ("leaky_relu", 0.1), ("hard_swish",), ("silu",), ("gelu",), ("gelu_tanh",),
    ("elu", 1.0), ("softplus",), ("erf",), ("sin",),
)  # fmt: skip
ROUNDINGS = ("half_even", "half_away", "half_up", "floor", "toward_zero", "stochastic")
BATCH = 4


def branching_model(seed, layers, fenced=False):
    """A model with each of these layers, whose outputs are all the loose ends, and inputs for it.

    If `fenced`, each layer stands between two sums, named "fence", and its own result is an output too.
    """
    graph = _Branching(np.random.default_rng(seed))
    shape = graph.pick(5, 6, 8), graph.pick(5, 7), graph.pick(4, 6)
    for name in ("a", "b"):
        values = graph.rng.normal(graph.rng.normal(0, 0.5), 1, (BATCH, *shape))
        graph.tensors.append(graph.input(name, values.astype(np.float32)))
    if fenced:
        graph.tensors = [graph.fence(x) for x in graph.tensors]
    results = []
    for layer in graph.rng.permutation(layers):
        y = getattr(graph, layer)(graph.pick(*graph.tensors[:5]))
        if fenced:
            results.append(y)
            y = graph.fence(y)
        if len(sizes := graph.shape(y)[1:]) == 3 and min(sizes) >= 4 and math.prod(sizes) <= 400:
            graph.tensors.append(y)
    nodes = graph.builder.nodes.values()
    read = {name for node in nodes for name in node.inputs}
    results += [node.output for node in nodes if node.output not in read]
    return graph.builder.build(*results), graph.inputs


def random_scheme(rng, granularities=("tensor",), bits=(2, 3, 4, 6, 8, 8, 8, 11, 16, 16)):
    granularity = rng.choice(granularities).item()
    return Scheme(
        bits=rng.choice(bits).item(),
        granularity=granularity,
        group_size=2 if granularity == "group" else None,
        rounding=rng.choice(ROUNDINGS).item(),
        power_of_two=bool(rng.random() < 0.3),
        **{field: bool(rng.random() < 0.5) for field in ("signed", "symmetric", "narrow")},
    )


def random_recipe(seed, model, inputs):
    rng = np.random.default_rng(seed)
    overrides = {name: {"activations": random_scheme(rng, bits=(5, 8, 8, 12, 16))} for name in ("a", "b")}
    for node in model.graph.live_nodes:
        if not node.op.keeps_params(node.op):
            weights = random_scheme(rng, ("tensor", "channel", "group"))
            # Mostly wide, since a coarse result hides a small error.
            activations = random_scheme(rng, bits=(2, 4, 8, 8, 11, 16, 16, 16, 16, 16))
            overrides[node.name] = {"weights": weights, "activations": activations}
    return unfused_recipe(inputs, overrides=overrides)


def unfused_recipe(inputs, **fields):
    """Keeps every node. Its ranges are a little too narrow, so that the inputs saturate here and there."""

    def ranges(task):
        tensors = task.model.capture(inputs)
        return {
            name: tuple(np.quantile(np.float64(tensors[name]), (0.01, 0.99))) for name in task.activations
        }

    return Recipe(ranges=ranges, fold_batch_norm=False, fuse_activations=False, **fields)


class _Branching(RandomGraph):
    def __init__(self, rng):
        super().__init__(rng)
        self.inputs = {}

    def input(self, name, values):
        self.inputs[name] = values
        return self.builder.input(name, (None, *values.shape[1:]), values.dtype)

    def fence(self, x):
        return self.node(arithmetic.Add(), x, self.vector(1), name="fence")

    def flag(self):
        return self.pick(True, False)

    def axis(self):
        return self.pick(1, 2, -1)

    def clip(self):
        return self.pick(None, None, (0.0, np.inf), (-1.0, 1.0))

    def partner(self, x):
        """An earlier tensor of the same shape, or else `x` with its rows in reverse."""
        earlier = [name for name in self.tensors if name != x and self.shape(name) == self.shape(x)]
        backwards = movement.Slice(((None, None, None), (None, None, -1)))
        return self.pick(*earlier) if earlier else self.node(backwards, x)

    def operand(self, x):
        return self.partner(x) if self.pick(True, True, False) else self.vector(self.shape(x)[-1], -2, 2)

    def mask(self, name, x, axis):
        """Of its first example it keeps nothing."""
        shape = [BATCH, 1, 1, 1]
        shape[axis] = self.shape(x)[axis]
        keep = self.rng.random(shape) < 0.7
        keep[0] = False
        return self.input(name, keep)

    def norm_vectors(self, x):
        return self.vector(self.shape(x)[-1], -1.5, 1.5), self.vector(self.shape(x)[-1])

    def window(self):
        padding = self.pick("SAME", "SAME_LOWER", "VALID", ((1, 0), (1, 1)))
        dilation = self.pick(None, None, (2, 1))
        ceil_mode = padding not in ("SAME", "SAME_LOWER") and self.flag()
        return self.pick((2, 2), (2, 3)), self.pick((1, 1), (2, 2), (1, 3)), padding, dilation, ceil_mode

    def transposed(self, x):
        padding, gaps = self.pick(((2, 1), (2, 1)), ((-1, 2), (1, 1))), self.pick((2, 2), (1, 3))
        weight = self.weight(self.pick(2, 3), 3, self.shape(x)[-1], 2)
        return self.node(Conv(padding=padding, input_dilation=gaps), x, weight, self.vector(2))

    def dense(self, x):
        return self.node(Dense(), x, self.weight(self.shape(x)[-1], 5), self.vector(5), clip=self.clip())

    def matmul(self, x):
        return self.node(MatMul(), x, self.node(movement.Transpose((0, 1, 3, 2)), self.partner(x)))

    def layer_norm(self, x):
        return self.node(layer_norm.LayerNorm(self.pick(1e-12, 1e-5, 0.1)), x, *self.norm_vectors(x))

    def rms_norm(self, x):
        return self.node(layer_norm.RMSNorm(self.pick(1e-6, 0.1)), x, *self.norm_vectors(x))

    def norm_in_pieces(self, x):
        """Over other axes than the last, a norm is made of simpler ops."""
        mean = pooling.Mean(self.pick((1,), (2,), (1, 2), (1, 2, 3)), keepdims=True)
        centred = self.node(arithmetic.Subtract(), x, self.node(mean, x))
        variance = self.node(mean, self.node(Elementwise.of("square"), centred))
        inverse = self.node(Elementwise((("add", "x", 0.1), ("rsqrt", "t0"))), variance)
        return self.node(arithmetic.Multiply(), centred, inverse)

    def softmax(self, x):
        return self.node(softmax.Softmax(self.axis()), x)

    def masked_softmax(self, x):
        axis = self.axis()
        return self.node(softmax.Softmax(axis), x, self.mask("keep", x, axis))

    def activation(self, x):
        return self.node(Elementwise.of(*self.pick(*ACTIVATIONS)), x)

    def add(self, x):
        return self.node(arithmetic.Add(), x, self.operand(x), clip=self.clip())

    def divide(self, x):
        """Some of the divisors round to zero."""
        divisors = self.rng.normal(size=(BATCH, *self.shape(x)[1:])).astype(np.float32)
        divisors[0, 0, 0] = 1e-7
        return self.node(arithmetic.Divide(), x, self.input("divisors", divisors))

    def maximum(self, x):
        return self.node(arithmetic.Maximum(), x, self.operand(x))

    def minimum(self, x):
        return self.node(arithmetic.Minimum(), x, self.operand(x))

    def prelu(self, x):
        return self.node(arithmetic.PRelu(), x, self.vector(self.shape(x)[-1]))

    def where(self, x):
        return self.node(Where(), self.mask("condition", x, self.axis()), x, self.operand(x))

    def requantize(self, x):
        return self.node(Requantize(), x)

    def max_pool(self, x):
        return self.node(pooling.MaxPool(*self.window()), x)

    def average_pool(self, x):
        return self.node(pooling.AveragePool(*self.window(), count_padding=self.flag()), x, clip=self.clip())

    def sum(self, x):
        return self.node(pooling.Sum(self.pick((1,), (-1,), (1, 3)), self.flag()), x)

    def extremes(self, x):
        x = self.node(pooling.ReduceMax((self.axis(),), self.flag()), x)
        return self.node(pooling.ReduceMin((self.axis(),), self.flag()), x)

    def nearest(self, x, mode="nearest"):
        size = self.pick(
            {"sizes": (7, 4)}, {"sizes": (3, 9)}, {"scales": (1.5, 0.75)}, {"scales": (2.0, 1.0)}
        )
        rules = {"coordinates": self.pick(*COORDINATES), "nearest": self.pick(*NEAREST)}
        return self.node(Resize(mode=mode, reciprocal=self.flag(), **size, **rules), x)

    def linear(self, x):
        return self.nearest(x, "linear")

    def pad(self, x):
        mode = self.pick("constant", "constant", "reflect", "symmetric", "edge", "wrap")
        return self.node(movement.Pad(((0, 0), (1, 0), (1, 2), (0, 0)), mode), x)

    def filled(self, x):
        return self.node(movement.Pad(((0, 0), (0, 1), (1, 0), (0, 1)), value=self.pick(-4.0, 0.3, 7.0)), x)

    def moved(self, x):
        x = self.node(movement.Slice(((None, None, None), (1, -1, None), (None, None, -2))), x)
        _, height, width, channels = self.shape(x)
        x = self.node(movement.Reshape((-1, 1, height * width, channels)), x)
        return self.node(movement.Identity(), self.node(movement.Broadcast((2, 1, 1)), x))

    def gather(self, x):
        return self.node(movement.Gather(self.axis()), x, self.builder.constant("places", [2, -1, 0, 99]))

    def embedding(self, x):
        ids = self.input("ids", self.rng.integers(-9, 12, (BATCH, 4, 4), np.int32))
        return self.node(movement.Embedding(), self.weight(9, 4), ids)

    def lookup(self, x):
        ids = self.input("tokens", self.rng.integers(-9, 12, (BATCH, 4, 4), np.int32))
        return self.node(Lookup(), self.weight(5, 9), ids)

    def rotary(self, x):
        x = self.node(movement.Slice((*[(None, None, None)] * 3, (0, 4, None))), x)
        positions = self.input("positions", self.rng.integers(0, 2**17, (BATCH, self.shape(x)[1]), np.int32))
        return self.node(Rotary((1.0, 0.0031), self.pick(1.0, 0.3)), x, positions)

    def hadamard(self, x):
        axis = self.axis()
        return self.node(Hadamard(self.shape(x)[axis], axis), x)

    def router(self, x):
        return self.node(softmax.TopSoftmax(self.axis(), self.pick(2, 3)), x)

    def argmax(self, x):
        indices = self.node(discrete.ArgMax(self.axis(), self.flag(), self.flag()), x)
        return self.node(arithmetic.Multiply(), self.node(discrete.Cast("float32"), indices), self.vector(1))

    def top(self, x):
        axis = self.axis()
        indices = self.node(indexing.TopIndices(3, axis, self.flag()), x)
        return self.node(indexing.GatherElements(axis), self.partner(x), indices)

    def power(self, x):
        return self.node(arithmetic.Power(), self.vector(self.shape(x)[-1], 0.8, 1.3), x)

    def log_softmax(self, x):
        return self.node(softmax.LogSoftmax(self.axis()), x)

    def instance_norm(self, x):
        return self.node(normalize.InstanceNorm(), x, *self.norm_vectors(x))

    def response_norm(self, x):
        return self.node(normalize.LocalResponseNorm(3, 0.1, 0.75), x)

    def cumulative_sum(self, x):
        return self.node(indexing.CumulativeSum(self.axis()), x)

    def compared(self, x):
        other = self.partner(x)
        return self.node(Where(), self.node(discrete.Compare("gt"), x, other), x, other)
