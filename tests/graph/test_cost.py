import re

import numpy as np
import pytest

import qjax
from qjax.experiment.compare import bit_operations
from qjax.importers.builder import Builder
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.pipeline import prepare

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
