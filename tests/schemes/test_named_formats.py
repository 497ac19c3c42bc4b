import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import qjax
from qjax import QuantParams, Scheme

W = np.random.default_rng(0).normal(size=(128, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8-e4m3", ml_dtypes.float8_e4m3fn), ("fp8-e5m2", ml_dtypes.float8_e5m2)]
)
def test_fp8_rounds_as_ml_dtypes_does_ties_included_and_saturates(name, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = every_half[np.isfinite(every_half)]
    rounded = QuantParams(Scheme.parse(name), 1.0, 0.0).fake_quantize(x)
    np.testing.assert_array_equal(rounded, np.clip(x, -largest, largest).astype(dtype).astype(np.float32))


def rounded_weight(name):
    scheme = Scheme.parse(name)
    return np.asarray(scheme.params(*scheme.observe(W)).fake_quantize(W))


def test_mxfp4_shares_an_exponent_among_32_values():
    blocks = W.reshape(-1, 32, 6)
    scale = 2 ** (np.floor(np.log2(np.abs(blocks).max(axis=1, keepdims=True))) - 2)
    expected = np.clip(blocks / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    np.testing.assert_array_equal(rounded_weight("mxfp4"), expected.reshape(W.shape))


def test_nf4_takes_the_nearest_normal_quantile_in_blocks_of_64():
    tail = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (stats.norm.ppf(np.linspace(tail, 0.5, count)[:-1]) for count in (9, 8))
    levels = np.concatenate([-below, [0], above]) / above[0]
    blocks = W.reshape(-1, 64, 6)
    scale = np.abs(blocks).max(axis=1, keepdims=True)
    nearest = levels[np.abs((blocks / scale)[..., None] - levels).argmin(axis=-1)] * scale
    np.testing.assert_allclose(rounded_weight("nf4"), nearest.reshape(W.shape), atol=1e-5)


@pytest.mark.long
def test_they_are_stored_and_reported_as_having_no_integer_reading(tmp_path):
    x = W.T
    model = qjax.trace(lambda w, x: x @ w, W, x)
    recipes = {
        "fp8": qjax.Recipe(weights="fp8-e4m3", activations="fp8-e5m2"),
        "mxfp4": qjax.Recipe(weights="mxfp4", activations="mxfp4"),
        "nf4": qjax.Recipe(weights="nf4", activations=None),
        "int8": qjax.Recipe(),
    }
    report = qjax.compare(model, recipes, calibration=x, evaluation=x)
    assert [row["mismatches"] for row in report.rows] == [0] * 4
    assert [row["sqnr"] > 12 for row in report.rows] == [True] * 4
    assert ["no integer reading" in " ".join(row["warnings"]) for row in report.rows] == [True] * 3 + [False]
    for name, recipe in recipes.items():
        integer = qjax.lower(qjax.quantize(model, recipe, x))
        qjax.save(integer, tmp_path / f"{name}.safetensors")
        np.testing.assert_array_equal(qjax.load(tmp_path / f"{name}.safetensors")(x), integer(x))
