"""Random graphs of the ops that the passes over axes know."""

import jax
import numpy as np

from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Broadcast, Gather, Pad, Reshape, Slice, Transpose
from qjax.ops.pooling import ReduceMax, Sum
from qjax.ops.requantize import Concat
from qjax.ops.softmax import Softmax


def random_step(rng, builder, x):
    """Appends an op that works at any size of the free axes."""
    shape = builder.specs[x].shape
    rank = len(shape)
    axis = int(rng.integers(rank))
    sizes = [Size.of(x, i) if None in builder.inputs[0].shape else n for i, n in enumerate(shape)]
    only = lambda value, other: tuple(value if i == axis else other for i in range(rank))  # noqa: E731
    match int(rng.integers(15)):
        case 0 | 1 | 2:
            return builder.add(Transpose(tuple(rng.permutation(rank).tolist())), x)
        case 3:
            return builder.add(Add(), builder.add(Elementwise.of("tanh"), x), x)
        case 4:
            return builder.add(Concat(axis - rank), x, builder.add(Elementwise.of("abs"), x))
        case 5:
            return builder.add(Pad(only((1, 0), (0, 0))), x)
        case 6:
            return builder.add(Slice(only((None, None, -2), (None, None, None))[: axis + 1]), x)
        case 7 if 2 < rank < 5:
            return builder.add(
                Gather(axis), x, builder.constant("at", rng.choice([-1, 0], (2,) * rng.integers(3)))
            )
        case 8 if rank > 2:
            return builder.add(Sum((axis,), bool(rng.integers(2))), x)
        case 9:
            return builder.add(Multiply(), builder.add(ReduceMax((0,)), x), x)
        case 10:
            return builder.add(Softmax(axis), x)
        case 11 if axis and rank > 2:
            return builder.add(Reshape((*sizes[: axis - 1], -1, *sizes[axis + 1 :])), x)
        case 12 if rank < 5:
            x = builder.add(Reshape((*sizes[:axis], 1, *sizes[axis:])), x)
            return builder.add(Broadcast((2, *(1,) * (rank - axis))), x) if rng.integers(2) else x
        case 13 if None not in builder.inputs[0].shape:
            return builder.add(
                Add(), x, builder.constant("offset", rng.normal(size=only(shape[axis], 1)[axis:]))
            )
        case 14 if None not in builder.inputs[0].shape and axis:
            flat = builder.add(Reshape((*shape[:axis], -1)), x)
            weight = builder.constant("weight", rng.normal(size=(builder.specs[flat].shape[-1], 3)))
            return builder.add(Dense(), flat, weight)
    return x


def random_model(seed, shape, steps=8):
    rng, builder = np.random.default_rng(seed), Builder()
    tensors = [builder.input("x", shape)]
    while len(tensors) <= steps:
        if (tensor := random_step(rng, builder, tensors[-1])) != tensors[-1]:
            tensors.append(tensor)
    return builder.build(*dict.fromkeys([tensors[-1], tensors[rng.integers(1, steps + 1)]]))


def assert_same_results(model, reference, x):
    for result, wanted in zip(jax.tree.leaves(model(x)), jax.tree.leaves(reference(x)), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)
