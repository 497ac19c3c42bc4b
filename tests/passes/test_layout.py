import numpy as np
import pytest

import qjax
from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.movement import Pad, Reshape, Transpose
from qjax.ops.pooling import Mean
from qjax.passes.layout import channels_last
from tests.passes.random_graphs import assert_same_results, random_model

rng = np.random.default_rng(0)


def conv(builder, x):
    x = builder.add(Transpose((0, 2, 3, 1)), x)
    x = builder.add(Conv(padding="SAME"), x, builder.constant("w", rng.normal(size=(3, 3, 4, 4))))
    return builder.add(Transpose((0, 3, 1, 2)), x)


def kinds(model):
    return [node.op.kind for node in model.graph.live_nodes]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_compute_the_same(seed):
    shape = [(1, 3, 4, 2), (None, 3, None, 1), (2, 1, 4, 3)][seed % 3]
    model = random_model(seed, shape)
    assert_same_results(channels_last(model), model, rng.random([size or 5 for size in shape]))


def test_transposes_remain_at_the_edges_alone():
    builder = Builder()
    x = builder.input("x", (None, 4, None, None))
    x = builder.add(Pad(((0, 0), (0, 0), (1, 0), (0, 2))), x)
    y = builder.add(Add(), conv(builder, x), builder.constant("bias", rng.normal(size=(4, 1, 1))))
    gate = builder.add(Reshape((-1, 4, 1, 1)), builder.add(Mean((2, 3)), y))
    y = builder.add(Add(), x, conv(builder, builder.add(Multiply(), gate, y)), output="y")
    model = builder.build(y)
    moved = channels_last(model)
    assert [i for i, kind in enumerate(kinds(moved)) if kind == "transpose"] == [0, len(kinds(moved)) - 1]
    assert (moved.inputs, moved.outputs) == (("x",), ("y",))
    assert_same_results(moved, model, rng.random((3, 4, 5, 6)))


def test_a_channel_shuffle_stays_channels_last():
    builder = Builder()
    x = conv(builder, builder.input("x", (None, 4, None, None)))
    height, width = Size.of(x, 2), Size.of(x, 3)
    x = builder.add(Transpose((0, 2, 1, 3, 4)), builder.add(Reshape((-1, 2, 2, height, width)), x))
    model = builder.build(conv(builder, builder.add(Reshape((-1, 4, height, width)), x)))
    moved = channels_last(model)
    orders = [node.op.permutation for node in moved.graph.nodes if isinstance(node.op, Transpose)]
    assert orders[1:-1] == [(0, 1, 2, 4, 3)]
    assert_same_results(moved, model, rng.random((3, 4, 5, 6)))


def classifier(flat_is_output):
    builder = Builder()
    flat = builder.add(Reshape((-1, 24)), conv(builder, builder.input("x", (None, 4, 2, 3))))
    y = builder.add(Dense(), flat, builder.constant("head", rng.normal(size=(24, 5))))
    return builder.build(y, *[flat] * flat_is_output)


@pytest.mark.long
def test_a_flatten_goes_into_the_weight_and_changes_no_code():
    model, x = classifier(False), rng.random((8, 4, 2, 3))
    moved = channels_last(model)
    assert kinds(moved) == ["transpose", "conv", "reshape", "dense"]
    before, after = (
        qjax.quantize(each, qjax.Recipe(ranges="static", input_ranges={"x": (0, 1)}))
        for each in (model, moved)
    )
    np.testing.assert_array_equal(after(x), before(x))


def test_a_flatten_that_is_seen_keeps_its_order():
    model = classifier(True)
    assert_same_results(channels_last(model), model, rng.random((8, 4, 2, 3)))
