"""A traced function keeps the derivatives that it asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax

RANDOM = np.random.default_rng(0)
W, X = RANDOM.normal(size=(6, 5)).astype("f"), RANDOM.normal(size=(16, 6)).astype("f")


@jax.custom_vjp
def sign(x):
    return jnp.sign(x)


sign.defvjp(lambda x: (sign(x), x), lambda x, g: (jnp.where(jnp.abs(x) < 1, g, 0),))

tripled = jax.custom_jvp(jnp.tanh)
tripled.defjvps(lambda tangent, y, x: 3 * tangent)


@jax.custom_gradient
def reversed_gradient(x):
    return x, lambda g: -g / x.shape[0]


FUNCTIONS = {
    "stopped": lambda w, x: x @ w + 2 * lax.stop_gradient(jnp.sin(x @ w)),
    "stopped weight": lambda w, x: x @ w + jnp.tanh(x) @ lax.stop_gradient(w),
    "straight-through weight": lambda w, x: x @ (w + lax.stop_gradient(jnp.sign(w) - w)),
    "straight-through activation": lambda w, x: (y := x @ w) + lax.stop_gradient(jnp.tanh(y) - y),
    "custom_vjp weight": lambda w, x: x @ sign(w),
    "custom_jvp": lambda w, x: tripled(x @ w),
    "custom_gradient": lambda w, x: reversed_gradient(x @ w) * 2,
    "in a loop": lambda w, x: lax.scan(lambda h, _: (tripled(h), None), x @ w, length=2)[0],
}


@pytest.mark.long
@pytest.mark.parametrize("name", FUNCTIONS)
def test_float_and_simulated_gradients_are_the_functions_own(name):
    fn = FUNCTIONS[name]
    expected = jax.grad(lambda w: fn(w, X).sum())(W)
    model = qjax.trace(lambda p, x: fn(p["w"], x), {"w": W}, X[:2])
    assert list(model.params) == ["w"]
    np.testing.assert_array_equal(model.params["w"], W)
    np.testing.assert_allclose(
        jax.grad(lambda p: model.apply(p, X).sum())(model.params)["w"], expected, atol=1e-4
    )

    # Ranges with room to spare, since what is clipped has no gradient.
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax"), np.concatenate([X, 2 * X, -2 * X]))
    found = jax.grad(lambda p: sim.apply(p, X).sum())(sim.params)["weights"]["w"]
    assert np.median(np.abs(found - expected)) < 0.05 * np.abs(expected).mean()
    integer = qjax.lower(sim)
    assert integer.float_ops == () and not any("gradient" in repr(n.op).lower() for n in integer.graph.nodes)
    np.testing.assert_array_equal(integer(X), sim(X))


def test_jaxs_own_rules_leave_no_node():
    model = qjax.trace(lambda w, x: jax.nn.softmax(jax.nn.softplus(jax.nn.relu6(x) @ w)), W, X)
    assert [node.op.kind for node in model.graph.nodes] == ["elementwise", "dense", "elementwise", "softmax"]


def test_a_file_keeps_a_stopped_gradient_and_warns_of_a_rule(tmp_path):
    path = tmp_path / "m.safetensors"
    qjax.save(qjax.trace(FUNCTIONS["straight-through weight"], W, X), path)
    model = qjax.load(path)
    (gradient,) = jax.grad(lambda p: model.apply(p, X).sum())(model.params).values()
    np.testing.assert_allclose(gradient[:, 0], X.sum(0), atol=1e-5)
    with pytest.warns(qjax.QjaxWarning, match="custom derivatives"):
        qjax.save(qjax.trace(FUNCTIONS["custom_jvp"], W, X), path)
    np.testing.assert_allclose(qjax.load(path)(X), np.tanh(X @ W), atol=1e-5)


def test_a_backward_rule_of_several_results_is_right_or_warns():
    def network(backward):
        pair = jax.custom_vjp(lambda x: (x, 2 * x))
        pair.defvjp(lambda x: (pair(x), None), lambda _, g: (backward(*g),))
        return lambda p, x: sum(pair(x @ p["w"]))

    linear = network(lambda a, b: a - 3 * b)
    model = qjax.trace(linear, {"w": W}, X)
    found, expected = (jax.grad(lambda p, f=f: f(p, X).sum())({"w": W})["w"] for f in (model.apply, linear))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.warns(qjax.QjaxWarning, match="not linear"):
        qjax.trace(network(lambda a, b: jnp.clip(a + b, -1, 1)), {"w": W}, X)
