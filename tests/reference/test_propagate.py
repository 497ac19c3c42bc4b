import numpy as np
import pytest

import qjax
from qjax import Recipe
from qjax.importers.builder import Builder
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Gather
from qjax.ops.softmax import Softmax
from qjax.pipeline import prepare
from tests.reference.vectors import planned

RANDOM = np.random.default_rng(0)
FIRST, SECOND = RANDOM.normal(size=(16, 3)), 40 * RANDOM.normal(size=(3, 4))
GAMMA, BETA = np.array([2.0, -5.0, 0.1]), np.array([1.0, 3.0, -2.0])
RECIPE = Recipe(ranges="propagate", input_ranges={"x": (-4, 4)})


def network(normalized):
    builder = Builder()
    x = builder.add(Dense(), builder.input("x", (None, 16)), builder.constant("w", FIRST), name="first")
    if normalized:
        vectors = (GAMMA, BETA, np.zeros(3), np.square(FIRST).sum(axis=0))
        x = builder.add(BatchNorm(), x, *(builder.constant("vector", v) for v in vectors))
    x = builder.add(Elementwise.of("clip", 0, np.inf), x, name="relu")
    x = builder.add(Dense(), x, builder.constant("v", SECOND), name="logits")
    return builder.build(builder.add(Softmax(), x))


@pytest.mark.parametrize("folded", [True, False])
def test_a_batch_norm_gives_beta_and_six_gammas(folded):
    _, ranges, warned = planned(network(True), RECIPE.replace(fold_batch_norm=folded))
    np.testing.assert_allclose(ranges["relu"], (0, 3 + 6 * 5), rtol=1e-3)
    assert ranges["softmax"] == (0, 1) and not warned


def test_statistics_follow_channels_that_a_method_rescaled():
    task = prepare(network(True), RECIPE)
    scaled = {
        name: np.float32([10, 1, 1]) * np.asarray(x) if "folded" in name else x
        for name, x in task.model.params.items()
    }
    ranges = RECIPE.ranges(task.replace(model=task.model.replace(params=scaled)))
    np.testing.assert_allclose(ranges["relu"], (0, 10 * (1 + 6 * 2)), rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("normalized", [True, False])
def test_ranges_hold_the_real_values_without_much_waste(normalized):
    model = network(normalized)
    real = model.capture(np.random.default_rng(1).normal(size=(2000, 16)))
    _, ranges, _ = planned(model, RECIPE)
    for name in ("relu", "logits"):
        lo, hi = ranges[name]
        assert np.mean((real[name] >= lo) & (real[name] <= hi)) > 0.999
        assert hi - lo < 5 * np.ptp(real[name])


def test_indices_reach_the_whole_table():
    builder = Builder()
    table = builder.constant("table", np.arange(50.0)[:, None] * np.ones(2))
    rows = builder.add(Gather(), table, builder.input("ids", (None, 5), "int32"))
    model = builder.build(builder.add(Dense(), rows, builder.constant("w", np.ones((2, 1)))))
    _, ranges, warned = planned(model, Recipe(ranges="propagate"))
    assert 98 < ranges["dense"][1] < 3 * 98 and not warned


@pytest.mark.long
def test_a_network_whose_batch_norms_were_folded_before(shared_data):
    model = qjax.load(shared_data / "mlperf-tiny" / "pretrainedResnet.tflite")
    task, ranges, _ = planned(model, Recipe(ranges="propagate", input_ranges={model.inputs[0]: (0, 255)}))
    real = model.capture(np.load(shared_data / "cifar10" / "calibration.npz")["x"][::10])
    for name in task.activations:
        assert 0.6 < np.abs(ranges[name]).max() / np.abs(real[name]).max() < 8, name
