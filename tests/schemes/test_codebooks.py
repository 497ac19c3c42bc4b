"""Codebooks in integers, and rules of one's own, against NumPy and the real runtimes."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe, Scheme, nn
from tests.deployed import Deployed

pytestmark = pytest.mark.filterwarnings("ignore::qjax.QjaxWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 10)).astype(np.float32)
LAYER = {"weight": RNG.normal(size=(10, 24)).astype("f"), "bias": RNG.normal(size=24).astype("f")}
TENTHS = Scheme(3, levels=(-1, -0.5, -0.2, 0, 0.3, 0.7))


def late(x):
    return jnp.floor(x + 0.25)


def two_sigma(values):
    return 2 * values.std(axis=0)


@cache
def layer():
    return qjax.trace(nn.dense, LAYER, X)


def quantized(**fields):
    return qjax.quantize(layer(), Recipe(**{"ranges": "minmax"} | fields), X)


def weight_name(sim):
    return sim.graph.live_nodes[-1].inputs[1]


def nearest(params, x):
    levels, scale = np.array(params.scheme.levels), np.asarray(params.scale, np.float64)
    return levels[np.abs((x / scale + 1e-6)[..., None] - levels).argmin(axis=-1)] * scale


def test_binary_takes_the_sign_and_ternary_is_bitnets():
    binary = Scheme.parse("binary").params(-2.0, 2.0)
    assert binary.fake_quantize([-1e-30, -0.0, 0.0, np.nan, 9.0]).tolist() == [-2, 2, 2, 2, 2]
    scheme, w = Scheme.parse("ternary/tensor"), LAYER["weight"]
    mean = np.abs(w).mean(dtype=np.float64).astype("f")
    found = scheme.params(*scheme.observe(w)).fake_quantize(w)
    np.testing.assert_array_equal(found, np.clip(np.round(w / mean), -1, 1) * mean)
    assert np.abs(Scheme.parse("binary").params(0.0, 0.0).fake_quantize(0.0)) < 1e-9


@pytest.mark.long
@pytest.mark.parametrize(("weights", "activations"), [("binary", "binary"), ("pot4", TENTHS)], ids=str)
def test_a_layer_of_codebooks_is_its_numpy_twin_with_no_float_op(weights, activations, tmp_path):
    sim = quantized(weights=weights, activations=activations)
    integer, qparams = qjax.lower(sim), sim.qparams
    x, w = qparams["x"], qparams[weight_name(sim)]
    total = nearest(x, X) @ nearest(w, LAYER["weight"])
    # Both weights count as multiples up to 64, and the inputs as multiples of 1 and of 0.1.
    step = 0.1 if activations is TENTHS else 1
    unit = float(x.scale) * step * np.float64(w.scale) * max(w.scheme.levels) / 64
    expected = nearest(qparams[sim.outputs[0]], total + np.round(LAYER["bias"] / unit) * unit)
    np.testing.assert_allclose(integer(X), expected, rtol=1e-6)
    np.testing.assert_array_equal(sim(X), integer(X))
    assert "f32" not in str(jax.make_jaxpr(integer.run_codes)(x.quantize(X)).jaxpr.eqns[-1].params["jaxpr"])
    largest = np.abs(nearest(w, LAYER["weight"]) / unit * float(x.scale)).sum(axis=0).max()
    assert 2 ** (max(integer.accumulator_bits.values()) - 1) > largest
    assert integer.weight_bytes(weight_name(sim)) == 240 * w.scheme.bits // 8
    qjax.save(integer, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(qjax.load(tmp_path / "model.safetensors")(X), integer(X))


def test_binary_weights_alone_take_a_bit_in_memory_and_no_search_moves_their_scale():
    integer = qjax.lower(qjax.quantize(layer(), Recipe(weights="binary", activations=None), X))
    w = LAYER["weight"]
    assert integer.weights[weight_name(integer)].nbytes == 30
    np.testing.assert_allclose(integer(X), X @ (np.sign(w) * np.abs(w).mean(0)) + LAYER["bias"], atol=1e-5)


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_both_runtimes_run_codebooks_and_a_rounding_function_exactly(target, tmp_path):
    def network(p, x):
        y = jnp.pad(nn.conv(p["first"], x), ((0, 0), (1, 1), (0, 1), (0, 0)))
        y = nn.relu(nn.conv(p["second"], y))
        return nn.dense(p["last"], jnp.tanh(y - 1).reshape(len(y), -1))

    rng = np.random.default_rng(1)
    shapes = {"first": (3, 3, 2, 4), "second": (3, 3, 4, 2), "last": (60, 5)}
    params = {
        name: {
            "weight": rng.normal(0, 0.3, shape).astype("f"),
            "bias": rng.normal(0, 0.3, shape[-1]).astype("f"),
        }
        for name, shape in shapes.items()
    }
    x = rng.normal(size=(32, 4, 4, 2)).astype("f")
    overrides = {
        "x": {"activations": "pot3"},
        "second": {
            "weights": "ternary",
            "activations": Scheme(3, signed=False, symmetric=False, rounding=late),
        },
        "last": {"weights": TENTHS, "activations": "uint8"},
    }
    recipe = Recipe(
        weights="binary", activations="binary", ranges="minmax", overrides=overrides, target=target
    )
    deployed = Deployed(qjax.quantize(qjax.trace(network, params, x), recipe, x), tmp_path)
    assert not deployed.integer.float_ops
    assert len(np.unique(deployed(x))) > 5
    assert not qjax.verify(deployed.path, x, deployed.integer).mismatches


def test_rules_of_ones_own_reach_the_integer_model_and_its_file_needs_no_code(tmp_path):
    own = Scheme(4, narrow=True, rounding=late, scale_rule=two_sigma)
    integer = qjax.lower(quantized(weights=own, activations=own))

    def rounded(values, like, axis):
        scale = 2 * like.std(axis, dtype=np.float64) / 7
        return np.clip(np.floor(values / scale + 0.25), -7, 7) * scale, scale

    (x, sx), (w, sw) = rounded(X, X, None), rounded(LAYER["weight"], LAYER["weight"], 0)
    total = x @ w + np.round(LAYER["bias"] / (sx * sw)) * sx * sw
    expected, _ = rounded(total, np.asarray(layer()(X)), None)
    assert not integer.float_ops
    assert np.isclose(integer(X), expected, rtol=1e-5).mean() > 0.998
    qjax.save(integer, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(qjax.load(tmp_path / "model.safetensors")(X), integer(X))


def test_a_mean_is_that_of_each_token_or_group_alone():
    w = LAYER["weight"]
    means = [np.abs(w[start : start + 4]).mean(axis=0) for start in (0, 4, 8)]
    np.testing.assert_allclose(Scheme.parse("int2/group4/absmean").observe(w)[1], means, rtol=1e-6)
    integer = qjax.lower(quantized(weights="binary", activations="binary/token"))
    x = np.sign(X) * np.abs(X).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(integer(X), x @ (np.sign(w) * np.abs(w).mean(0)) + LAYER["bias"], atol=1e-5)
    assert "in integers" in str(integer.float_reasons)


@pytest.mark.long
def test_gptq_keeps_a_rules_scales():
    sim = quantized(weights="ternary", activations=None, methods=["gptq"])
    np.testing.assert_allclose(
        sim.qparams[weight_name(sim)].scale, np.abs(LAYER["weight"]).mean(0), rtol=1e-6
    )


def test_training_derives_a_rules_scales_and_hands_over_the_codes_of_a_rounding_function():
    own = Scheme(4, narrow=True, rounding=jnp.ceil, scale_rule=two_sigma)
    training = qjax.Training(layer(), Recipe(weights=own, activations=None))
    ranges, state = training.init(nn.dense, LAYER, X)
    scale = 2 * LAYER["weight"].std(axis=0) / 7
    expected = X @ (np.clip(np.ceil(LAYER["weight"] / scale), -7, 7) * scale) + LAYER["bias"]
    np.testing.assert_allclose(
        jax.jit(training.wrap(nn.dense))(LAYER, ranges, state, X)[0], expected, atol=1e-5
    )
    np.testing.assert_allclose(training.finish(layer(), ranges, state)(X), expected, atol=1e-5)


def test_what_would_need_code_or_more_bits_is_refused(tmp_path):
    tokens = Scheme(granularity="token", scale_rule=two_sigma)
    with pytest.raises(QjaxError, match="runs the scale rule"):
        qjax.save(quantized(activations=tokens), tmp_path / "model.safetensors")
    with pytest.raises(QjaxError, match="choose the codes"):
        quantized(weights=Scheme(4, rounding=late), activations=None, methods=["gptq"])
    with pytest.raises(QjaxError, match="cannot tell the thresholds"):
        quantized(activations=Scheme(8, rounding=late), target="onnxruntime")
    with pytest.raises(QjaxError, match="needs the values"):
        qjax.quantize(layer(), Recipe(activations="ternary", ranges="static"))
    with pytest.raises(QjaxError, match="Reduce over axis 0"):
        Scheme(granularity="channel", scale_rule=jnp.max).observe(X)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bits": 1}, "two levels"),
        ({"rounding": np.floor}, "this one raised"),
        ({"rounding": jnp.tanh}, "whole number"),
        ({"rounding": lambda x: -jnp.round(x)}, "larger value"),
        ({"scale_rule": "absmaen"}, "absmean"),
    ],
)
def test_a_scheme_that_cannot_work_is_refused_at_once(fields, message):
    with pytest.raises(QjaxError, match=message):
        Scheme(**fields)
