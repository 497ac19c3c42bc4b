"""Methods on models with frozen weights, latent weights and derivative rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax.passes.rules import without_rules

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 6)).astype("f")
SHAPES = {"w": (8, 6), "v": (8, 4), "gamma": (8,), "beta": (8,), "mean": (8,)}
P = {name: RANDOM.normal(size=shape).astype("f") for name, shape in SHAPES.items()} | {"var": np.ones(8, "f")}
COARSE = qjax.Recipe(weights="int4", activations=None, ranges="minmax")


def hidden(p, x, weight=lambda w: w):
    y = (x @ weight(p["w"]).T - p["mean"][None]) * lax.rsqrt(p["var"] + 1e-3)[None]
    return jax.nn.relu(y * p["gamma"][None] + p["beta"][None])


def plain(p, x):
    return hidden(p, x) @ p["v"]


def frozen(p, x):
    return hidden(lax.stop_gradient(p), x) @ p["v"]


def sign(w):
    return w + lax.stop_gradient(jnp.sign(w) - w)


@jax.custom_gradient
def reversed_gradient(x):
    return x, lambda g: -g


@pytest.mark.long
def test_frozen_weights_are_folded_equalized_and_rounded_but_not_trained():
    recipe = COARSE.replace(methods=["equalize", "gptq"])
    ours, theirs = (qjax.quantize(qjax.trace(fn, P, X[:2]), recipe, X) for fn in (frozen, plain))
    assert len(ours.nodes) == len(theirs.nodes) == 2
    np.testing.assert_allclose(ours(X), theirs(X), atol=1e-4)
    gradients = jax.grad(lambda params: ours.apply(params, X).sum())(ours.params)["weights"]
    assert [name for name, gradient in gradients.items() if np.any(gradient)] == ["v"]


def test_latent_weights_are_kept_and_named():
    def binary(p, x):
        return hidden(p, x, sign) @ p["v"]

    with pytest.warns(qjax.QjaxWarning, match=r"gptq leaves \['w.*latent"):
        sim = qjax.quantize(qjax.trace(binary, P, X[:2]), COARSE.replace(methods=["gptq"]), X)
    assert len(sim.nodes) == 2 and np.std(sim(X) - binary(P, X)) < 0.15 * np.std(binary(P, X))
    with pytest.warns(qjax.QjaxWarning, match="folded away"):
        np.testing.assert_array_equal(qjax.read_back(sim, P)["w"], P["w"])
    assert np.any(jax.grad(lambda params: sim.apply(params, X).sum())(sim.params)["weights"]["w"])


@pytest.mark.long
@pytest.mark.parametrize("rule", [lax.stop_gradient, reversed_gradient])
def test_sensitivities_follow_the_values(rule):
    ours, theirs = (qjax.trace(fn, P, X[:2]) for fn in (lambda p, x: rule(hidden(p, x)) @ p["v"], plain))
    found, expected = (jax.grad(lambda x, m=m: m(x).sum())(X) for m in (without_rules(ours), theirs))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    sim = qjax.quantize(ours, COARSE.replace(methods=["bias_correction"]), X)
    assert [node.op for node in sim.graph.nodes if "gradient" in node.op.kind] == [
        node.op for node in ours.graph.nodes if "gradient" in node.op.kind
    ]


def test_a_rule_that_bridges_a_step_stays():
    model = without_rules(qjax.trace(lambda p, x: sign(x @ p["w"].T) @ p["v"], P, X[:2]))
    assert np.all(jax.grad(lambda x: model(x).sum())(X))
