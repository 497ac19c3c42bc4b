"""Scales that are found for each token, and weights that stay packed."""

import jax
import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe
from qjax.schemes.packed import Packed

rng = np.random.default_rng(0)
W = rng.normal(size=(256, 12)).astype(np.float32)
X = (rng.normal(size=(3, 5, 256)) * np.geomspace(1e-3, 1e3, 5)[:, None]).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    return qjax.trace(lambda p, x: x @ p["w"], {"w": W}, X)


@pytest.mark.long
def test_per_token_scales_equal_a_numpy_twin(model, tmp_path):
    sim = qjax.quantize(model, Recipe(activations="int8/token", ranges="minmax"))  # needs no data
    integer = qjax.lower(sim)
    token_scale = np.abs(X).max(-1, keepdims=True) / np.float32(127)
    weight_scale = np.abs(W).max(0) / np.float32(127)
    total = np.rint(X / token_scale).astype(np.int64) @ np.rint(W / weight_scale).astype(np.int64)
    expected = total.astype(np.float32) * (token_scale * weight_scale)
    qjax.save(integer, tmp_path / "model.safetensors")
    for reading in (sim, integer, qjax.load(tmp_path / "model.safetensors")):
        np.testing.assert_array_equal(reading(X), expected)
    assert jax.grad(lambda params: sim.apply(params, X).sum())(sim.params)["weights"]["w"].all()
    with pytest.raises(QjaxError, match="finds on each call"):
        qjax.save(integer, tmp_path / "model.onnx")


@pytest.mark.long
def test_asymmetric_tokens_are_accurate_at_every_magnitude(model):
    integer = qjax.lower(qjax.quantize(model, Recipe(weights="uint8", activations="uint8/token"), X))
    errors = np.linalg.norm(integer(X + np.abs(X)) - (X + np.abs(X)) @ W, axis=-1)
    assert (errors < 0.03 * np.linalg.norm((X + np.abs(X)) @ W, axis=-1)).all()


@pytest.mark.long
def test_grouped_weights_stay_packed_in_memory_and_after_loading(model, tmp_path):
    sim = qjax.quantize(model, Recipe(weights="uint4/group128", activations=None))
    qjax.save(qjax.lower(sim), tmp_path / "model.safetensors")
    for integer in (qjax.lower(sim), qjax.load(tmp_path / "model.safetensors")):
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(integer.weights)) == W.size // 2
        np.testing.assert_array_equal(integer.weights["w"], sim.qparams["w"].quantize(W))
        np.testing.assert_array_equal(integer(X), sim(X))


@pytest.mark.long
@pytest.mark.parametrize("bits", range(2, 8))
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_packing_round_trips_every_code(bits, dtype):
    codes = (np.arange(133) % 2**bits - (2 ** (bits - 1) if dtype == np.int8 else 0)).astype(dtype)
    packed = Packed.of(jax.numpy.asarray(codes.reshape(7, 19)), bits)
    np.testing.assert_array_equal(np.asarray(packed), codes.reshape(7, 19), strict=True)
    assert packed.nbytes <= 133 * bits / 8 + 3
