import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe, Scheme
from qjax.batching.batches import Batches
from qjax.importers.builder import Builder
from qjax.ops.movement import Transpose
from qjax.ops.requantize import Requantize
from qjax.pipeline import prepare
from qjax.ranges import KL, MSE, Percentile, statistics
from tests.small_models import perceptron, squared_error

X = np.random.default_rng(0).laplace(0.5, 1, (1000, 100)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    """`inner` is the input again, as a tensor that is at no edge and has its batch on the last axis."""
    builder = Builder()
    inner = builder.add(
        Requantize(), builder.add(Transpose((1, 0)), builder.input("x", (None, 100))), name="inner"
    )
    return builder.build(builder.add(Requantize(), inner, name="y"))


def found(model, ranges, data=X, activations="uint8"):
    task = prepare(model, Recipe(activations=activations)).replace(calibration=Batches(model.graph, data))
    return {name: tuple(map(float, bounds)) for name, bounds in Recipe(ranges=ranges).ranges(task).items()}


def test_minmax_is_the_global_extremes(model):
    assert found(model, "minmax")["inner"] == (X.min(), X.max())


def test_percentile_matches_numpy_and_spares_the_edges(model):
    ranges = found(model, Percentile(percentile=99.9))
    assert ranges["inner"] == pytest.approx(np.percentile(X, [0.1, 99.9]), rel=0.01)
    assert ranges["x"] == ranges["y"] == (X.min(), X.max())


@pytest.mark.long
@pytest.mark.parametrize("activations", ["uint4", "int4", "uint8"])
def test_mse_is_as_good_as_a_search_on_the_values_themselves(model, activations):
    scheme = Scheme.parse(activations)

    def error(lo, hi):
        return float(np.square(scheme.params(lo, hi).fake_quantize(X) - X).mean())

    fractions = np.linspace(0.2, 1, 12)
    best = min(error(a * X.min(), b * X.max()) for a in fractions for b in fractions)
    assert error(*found(model, MSE(), activations=activations)["inner"]) < 1.06 * best


def test_kl_ignores_an_outlier(model):
    spoiled = X.copy()
    spoiled[0, 0] = 60
    assert 5 < found(model, KL(), spoiled)["inner"][1] < 15


def test_counts_do_not_depend_on_batching_or_padding(model):
    def counts(data):
        task = prepare(model, Recipe()).replace(calibration=Batches(model.graph, data))
        return statistics.collect(task, histograms=True)["inner"].counts

    expected = np.bincount(X.view(np.uint32).ravel() >> 16, minlength=2**16)
    np.testing.assert_array_equal(counts(X), expected)
    np.testing.assert_array_equal(counts(iter([X[872:], X[:5], *np.array_split(X[5:872], 7)])), expected)


def test_recipes_share_one_pass_over_the_data(model):
    once = Batches(model.graph, iter([X[:128]]))
    scales = [
        qjax.quantize(model, Recipe(ranges=name), once).qparams["inner"].scale for name in ("mse", "minmax")
    ]
    assert scales[0] < scales[1]


@pytest.mark.parametrize("ranges", ["minmax", "percentile", "mse", "kl"])
@pytest.mark.parametrize("value", [0.0, -3.0])
def test_a_constant_tensor_is_represented(model, ranges, value):
    x = np.full((128, 100), value, np.float32)
    inner = qjax.quantize(model, Recipe(ranges=ranges), x).qparams["inner"]
    assert inner.fake_quantize(value) == pytest.approx(value)


def test_input_ranges_win(model):
    sim = qjax.quantize(model, Recipe(input_ranges={"x": (0, 255)}), X)
    assert (sim.qparams["x"].scale, sim.qparams["x"].zero_point) == (1, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs calibration data"),
        (X[:0], "is empty"),
        ([], "is empty"),
        (X[:, :7], r"shape \(any, 100\), but has \(1000, 7\)"),
        ([X, X[:, :7]], "in batch 1"),
        ({"z": X}, "Unknown input"),
        ({"x": X, "label": np.zeros(3)}, "differ in length"),
        ((X, X), "inputs and labels, or two batches"),
        ("data.npz", "qjax.data.load"),
    ],
)
def test_bad_data_is_named(model, data, message):
    with pytest.raises(QjaxError, match=message):
        qjax.quantize(model, Recipe(), data)


@pytest.mark.long
@pytest.mark.parametrize("weights", ["int3", "uint3/tensor", "int3/group8"])
def test_searching_weight_ranges_lowers_the_error_of_the_output(weights):
    model, data = perceptron()
    plain, searched = (
        squared_error(qjax.quantize(model, Recipe(weights=weights, ranges=MSE(weights=on)), data))
        for on in (False, True)
    )
    assert searched < 0.9 * plain
