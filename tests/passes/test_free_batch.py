import numpy as np
import pytest

from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add
from qjax.ops.movement import Gather, Pad, Reshape, Slice, Transpose
from qjax.ops.pooling import Sum
from qjax.ops.softmax import Softmax
from qjax.passes.free_batch import free_batch
from tests.passes.random_graphs import assert_same_results, random_model

rng = np.random.default_rng(0)


def chain(shape, *steps):
    builder = Builder()
    x = builder.input("x", shape)
    for op, *constants in steps:
        x = builder.add(op, x, *(builder.constant("constant", value) for value in constants))
    return builder.build(x)


@pytest.mark.long
def test_random_graphs_equal_their_mapped_form():
    models = [random_model(seed, (1, 3, 4, 2), steps=3) for seed in range(40)]
    freed = [(free, model) for model in models if (free := free_batch(model)) is not model]
    assert len(freed) >= 4
    for free, model in freed:
        assert_same_results(free, model, rng.random((3, 3, 4, 2)))


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        (
            (1, 4, 6),
            [(Reshape((2, 2, 6)),), (Transpose((1, 0, 2)),), (Reshape((2, 1, 2, 6)),), (Gather(0), 1)],
        ),
        ((1, 4, 6), [(Slice(((0, 1, 1), (1, 3, 1))),), (Reshape((1, 12)),)]),
        ((1, None, 6), [(Reshape((1, -1, 3)),)]),
        ((1, None, 6), [(Reshape((1, Size.of("x", 1), 2, 3)),)]),
    ],
)
def test_a_baked_batch_is_freed(shape, steps):
    model = chain(shape, *steps)
    free = free_batch(model)
    assert free.graph.inputs[0].shape == (None, *shape[1:])
    assert_same_results(free, model, rng.random((3, 4, 6)))


@pytest.mark.parametrize(
    "steps",
    [
        [(Softmax(0),)],
        [(Sum((0, 1), keepdims=True),)],
        [(Transpose((1, 0, 2)),)],
        [(Pad(((0, 1), (0, 0), (0, 0))),)],
        [(Add(), np.ones((2, 1, 1)))],
        [(Reshape((4, 6)),), (Slice(((0, 2, 1),)),)],
    ],
)
def test_a_graph_that_would_mix_samples_stays_fixed(steps):
    model = chain((1, 4, 6), *steps)
    assert free_batch(model) is model
