"""A cache with scales per token beside the other features, on one traced attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.methods.spaces import value_heads
from qjax.pipeline import prepare
from tests.loose import loose

RANDOM = np.random.default_rng(0)
PARAMS = {name: RANDOM.normal(0, 0.5, (8, 8)).astype(np.float32) for name in ("table", *"qkvo")}
IDS = RANDOM.integers(0, 8, (2, 5), np.int32)


@loose
def decoder(p, ids):
    """`einsum` puts the values first."""
    x = p["table"][ids]
    q, k, v = ((x @ p[name]).reshape(*ids.shape, 2, 4) for name in "qkv")
    scores = jnp.where(jnp.tri(ids.shape[1], dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ p["o"]


@pytest.fixture(scope="module")
def model():
    return qjax.trace(decoder, PARAMS, IDS)


def recipe(cache, **fields):
    return qjax.Recipe(**{"weights": None, "activations": None, "ranges": "minmax", "cache": cache} | fields)


class Halved(qjax.Scheme):
    def params(self, lo, hi):
        return super().params(lo / 2, hi / 2)


def test_your_own_loop_refuses_it(model):
    with pytest.raises(qjax.QjaxError, match="Training cannot round a cache"):
        qjax.Training(model, recipe("int4/token"))


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        (qjax.Scheme(4, granularity="token", scale_rule=lambda x: jnp.abs(x).max(0)), "the scale rule"),
        (Halved(4, granularity="token"), "the scheme Halved"),
    ],
)
def test_a_file_refuses_code_that_finds_its_scales(model, cache, message, tmp_path):
    with pytest.raises(qjax.QjaxError, match=f":cache' runs {message}"):
        qjax.save(qjax.quantize(model, recipe(cache)), tmp_path / "m.safetensors")


def test_a_file_holds_its_rounding_function(model, tmp_path):
    sim = qjax.quantize(model, recipe(qjax.Scheme(4, granularity="token", rounding=lambda x: jnp.floor(x))))
    qjax.save(qjax.lower(sim), path := tmp_path / "m.safetensors")
    np.testing.assert_array_equal(qjax.load(path)(IDS), sim(IDS))


@pytest.mark.long
def test_a_key_rounds_it_at_random(model):
    sim = qjax.quantize(model, recipe("int4/token/stochastic"))
    assert not np.array_equal(*(sim.apply(sim.params, IDS, key=jax.random.key(seed)) for seed in (0, 1)))


def test_diagnose_measures_it_against_the_original_weights(model):
    sim = qjax.quantize(model, recipe("int4/token")).declare("logits")
    found = qjax.diagnose(sim, IDS)
    assert [name.endswith(":cache") for name in found.layers.index] == [True, True]
    assert (found.layers.sqnr < 40).all() and "straight from" not in "".join(found.warnings)


def test_diagnose_charges_a_tied_table_to_both_of_its_layers():
    tied = qjax.trace(lambda table, ids: jnp.tanh(table[ids]) @ table.T, PARAMS["table"], IDS)
    sim = qjax.quantize(tied, recipe(None, weights="int4", constants="int4/group4"))
    assert np.isfinite(qjax.diagnose(sim, IDS).layers.sqnr).tolist() == [True, True]


def test_rotate_turns_its_keys_and_values(model):
    turned = prepare(model, recipe("int4/token", methods=["rotate"])).model
    assert len(value_heads(model)) == 1 and not np.allclose(turned.params["v"], PARAMS["v"], atol=0.1)
    assert [node.op.kind for node in turned.graph.nodes].count("hadamard") == 2
    np.testing.assert_allclose(turned(IDS), model(IDS), atol=1e-5)


def test_a_model_with_adapters_generates(model):
    adapted = qjax.lora(
        qjax.lower(qjax.quantize(model, recipe(None, weights="int8", constants=None))), rank=1
    )
    adapted = adapted.replace(params=jax.tree.map(lambda x: x + 0.5, adapted.params))
    tokens, logits = qjax.generate(adapted, IDS[:, :4], 1, return_logits=True)
    np.testing.assert_allclose(logits[:, 0], adapted(tokens)[:, 3], atol=1e-4)
