"""Seeded random float models: DAGs over `[batch, height, width, channels]` with one or two inputs."""

import math

import numpy as np

from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Pad, Reshape, Transpose
from qjax.ops.pooling import AveragePool, MaxPool, Mean
from qjax.ops.requantize import Concat
from qjax.ops.softmax import Softmax

LAYERS = (
    "conv", "grouped", "depthwise", "transposed", "batch_norm", "relu", "activation", "add", "subtract",
    "multiply", "concat", "max_pool", "average_pool", "pad", "transpose",
)  # fmt: skip
ACTIVATIONS = (("tanh",), ("sigmoid",), ("leaky_relu", 0.1), ("hard_swish",), ("silu",))


def random_model(seed, layers=LAYERS, depth=6, batch=5):
    """A model and a dict of inputs for it. It ends in a pooled dense layer, sometimes with a softmax."""
    graph = RandomGraph(np.random.default_rng(seed))
    rng, builder = graph.rng, graph.builder
    shape = (None, graph.pick(5, 6, 8), graph.pick(5, 7), graph.pick(2, 3, 4))
    graph.tensors = [builder.input(name, shape) for name in ("a", "b")[: graph.pick(1, 1, 2)]]
    inputs = {
        name: rng.normal(rng.normal(), 1, (batch, *shape[1:])).astype(np.float32) for name in graph.tensors
    }
    x = graph.tensors[0] if len(inputs) == 1 else builder.add(Add(), *graph.tensors)
    for layer in rng.choice(layers, depth, replace=depth > len(layers)):
        graph.tensors.append(x := getattr(graph, layer)(x))
    pooled = graph.pick(Mean((1, 2)), Reshape((-1, math.prod(graph.shape(x)[1:]))))
    y = builder.add(pooled, x)
    y = builder.add(Dense(), y, graph.weight(graph.shape(y)[-1], 4), graph.vector(4))
    y = builder.add(Softmax(), y) if graph.pick(True, False) else y
    return builder.build(*graph.pick((y,), (y, x))), inputs


class RandomGraph:
    def __init__(self, rng):
        self.rng, self.builder, self.tensors = rng, Builder(), []
        self.node = self.builder.add

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, x):
        return self.builder.specs[x].shape

    def weight(self, *shape):
        values = self.rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape)
        return self.builder.constant("weight", values * self.rng.uniform(0.5, 2, shape[-1]))

    def vector(self, size, lo=-0.5, hi=0.5):
        return self.builder.constant("vector", self.rng.uniform(lo, hi, size))

    def partner(self, x):
        """An earlier tensor of the same shape, or else a new branch."""
        earlier = [name for name in self.tensors if name != x and self.shape(name) == self.shape(x)]
        channels = self.shape(x)[-1]
        return self.pick(*earlier) if earlier else self.node(Conv(), x, self.weight(1, 1, channels, channels))

    def conv(self, x, groups=1, channels=None):
        size, stride = self.pick(1, 2, 3), self.pick(1, 1, 2)
        dilation = self.pick(1, 2) if stride == 1 else 1
        fits = min(self.shape(x)[1:3]) > (size - 1) * dilation + 1
        padding = self.pick("SAME", "VALID", ((1, 0), (0, 1))) if fits else "SAME"
        channels = channels or groups * self.pick(2, 3, 4)
        weight = self.weight(size, size, self.shape(x)[-1] // groups, channels)
        bias = [self.vector(channels)] if self.pick(True, True, False) else []
        return self.node(Conv((stride, stride), padding, (dilation, dilation), groups), x, weight, *bias)

    def grouped(self, x):
        return self.conv(x if self.shape(x)[-1] % 2 == 0 else self.conv(x, channels=4), groups=2)

    def depthwise(self, x):
        return self.conv(x, self.shape(x)[-1], self.shape(x)[-1] * self.pick(1, 1, 2))

    def transposed(self, x):
        op = Conv(padding=self.pick(((2, 1), (2, 1)), ((1, 1), (1, 1))), input_dilation=(2, 2))
        return self.node(op, x, self.weight(3, 3, self.shape(x)[-1], 2), self.vector(2))

    def batch_norm(self, x):
        size = self.shape(x)[-1]
        vectors = (
            self.vector(size, -1.5, 1.5),
            self.vector(size),
            self.vector(size),
            self.vector(size, 0.5, 2),
        )
        return self.node(BatchNorm(), x, *vectors)

    def relu(self, x):
        return self.node(Elementwise.of("clip", *self.pick((0, np.inf), (0, 6), (-1, 1))), x)

    def activation(self, x):
        return self.node(Elementwise.of(*self.pick(*ACTIVATIONS)), x)

    def add(self, x):
        return self.node(Add(), x, self.partner(x))

    def subtract(self, x):
        return self.node(Subtract(), x, self.partner(x))

    def multiply(self, x):
        return self.node(Multiply(), x, self.partner(x))

    def concat(self, x):
        return self.node(Concat(self.pick(1, 3, 3)), x, self.partner(x))

    def max_pool(self, x):
        return self.node(MaxPool(self.pick((2, 2), (3, 3)), self.pick((1, 1), (2, 2)), "SAME"), x)

    def average_pool(self, x):
        return self.node(AveragePool(self.pick((2, 2), (3, 3)), self.pick((1, 1), (2, 2)), "SAME"), x)

    def pad(self, x):
        return self.node(Pad(((0, 0), (1, 0), (0, 2), (0, 0))), x)

    def transpose(self, x):
        return self.node(Transpose((0, 2, 1, 3)), x)
