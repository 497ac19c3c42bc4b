import re

import jax
import numpy as np
import pytest

import qjax
from qjax.experiment.compare import bit_operations
from qjax.importers.builder import Builder
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.pipeline import prepare
from qjax.readings.cost import multiply_adds
from qjax.readings.memory import activation_bytes, arena_bytes, graph_buffers

# 4 × 4 pixels become 9 × 9, each meeting 3 × 3 × 2 × 6 weights. The last two layers run on 9 × 9 × 9 outputs.
TRANSPOSED, DENSE, MATMUL = 4 * 4 * 3 * 3 * 2 * 6, 9 * 9 * 6 * 9, 9 * 9 * 9 * 9


def network():
    builder, rng = Builder(), np.random.default_rng(0)
    x, w = builder.input("x", (None, 4, 4, 2)), builder.constant("w", rng.normal(size=(3, 3, 2, 6)))
    x = builder.add(Conv(padding=((2, 2), (2, 2)), input_dilation=(2, 2)), x, w)
    x = builder.add(Dense(), x, builder.constant("v", rng.normal(size=(6, 9))))
    return builder.build(builder.add(MatMul(), x, x))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"weights": "int4"}, (TRANSPOSED + DENSE) * 8 * 4 + MATMUL * 8 * 8),
        ({"activations": None}, (TRANSPOSED + DENSE) * 32 * 8 + MATMUL * 32 * 32),
        ({"activations": "int4/token"}, TRANSPOSED * 32 * 8 + DENSE * 4 * 8 + MATMUL * 32 * 32),
    ],
)
def test_the_column_counts_real_multiplications(fields, expected):
    task = prepare(network(), qjax.Recipe(**fields))
    assert bit_operations(task.simulate(dict.fromkeys(task.activations, (-1.0, 1.0)))) == expected


@pytest.mark.long
def test_a_budget_counts_as_the_column_does():
    def quantized(budget):
        method = {"mixed_precision": {"bit_operations": budget, "widths": [3, 8], "samples": 4}}
        x = np.random.default_rng(0).normal(size=(4, 4, 4, 2)).astype(np.float32)
        return qjax.quantize(network(), qjax.Recipe(ranges="minmax", methods=[method]), x)

    with pytest.raises(qjax.QjaxError, match="impossible") as refusal:
        quantized(1)
    smallest = int(re.search(r"smallest is (\d+)", str(refusal.value))[1])
    assert smallest == TRANSPOSED * 8 * 3 + DENSE * 3 * 3 + MATMUL * 8 * 8
    assert bit_operations(quantized(smallest)) == smallest


@pytest.mark.parametrize(
    ("buffers", "size"),
    [
        ([], 0),
        ([(1, 0, 1), (17, 1, 2), (16, 2, 2)], 48),  # aligned, and the last takes the place of the first
        ([(64, 0, 0), (48, 0, 1), (32, 1, 1), (32, 1, 1)], 112),  # two fill a gap exactly
        ([(16, 1, 2), (16, 2, 3), (16, 3, 4), (16, 0, 1)], 48),  # from the last; from the first it is 32
    ],
)
def test_the_arena_is_laid_out_greedily(buffers, size):
    assert arena_bytes(buffers) == size


def test_memory_is_for_one_example_in_the_stored_types():
    task = prepare(network(), qjax.Recipe())
    integer = qjax.lower(task.simulate(dict.fromkeys(task.activations, (-1.0, 1.0))))
    assert graph_buffers(integer) == [(32, 0, 1), (486, 1, 2), (729, 2, 3), (729, 3, 3)]
    assert (activation_bytes(integer), activation_bytes(network())) == (2 * 736, 2 * 2928)
    assert multiply_adds(integer) == multiply_adds(network()) == TRANSPOSED + DENSE + MATMUL


def test_a_loop_counts_every_step_and_keeps_what_later_steps_need():
    def run(w, x):
        return jax.lax.scan(lambda h, _: (y := jax.nn.relu((h * x) @ w), y), x + 1, length=5)[1][-1]

    model = qjax.trace(run, np.ones((8, 8), np.float32), np.ones((3, 8), np.float32))
    assert multiply_adds(model) == 5 * 8 * 8
    buffers = graph_buffers(model)
    series, (x, start, carry, *body) = max(buffers), buffers[:-2]
    assert (x.nbytes, series.nbytes) == (32, 5 * 32)
    assert start.last == carry.first == series.first < body[0].first
    assert x.last == carry.last > body[0].last
