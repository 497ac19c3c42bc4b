from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from tests.formats.jaxpr.checks import assert_same, kinds, normal, traced
from tests.loose import loose

W, B, X = normal(4, 4), normal(4), normal(6, 4)


@jax.custom_vjp
def with_own_gradient(x, w):
    return x @ w


with_own_gradient.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, None))

PRODUCTS = {
    "dot": lambda w, x: jnp.dot(x, w),
    "einsum": lambda w, x: jnp.einsum("io,bi->bo", w, x),
    "jit": jax.jit(lambda w, x: x @ w),
    "checkpoint": jax.checkpoint(lambda w, x: x @ w),
    "custom_vjp": lambda w, x: with_own_gradient(x, w),
    "scan": lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w[None])[0],
    "closed over": lambda _, x: x @ W,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_the_same_model_however_it_is_written(name):
    model = traced(PRODUCTS[name], W, X)
    node, *rules = model.graph.nodes
    assert node.op.kind == "dense" and len(rules) == (name == "custom_vjp")
    np.testing.assert_array_equal(model.params[node.inputs[1]], W)


@pytest.mark.long
def test_what_stays_in_float_is_reported_by_its_primitive():
    model = qjax.trace(lambda w, x: jnp.cumsum(x @ w, 1) @ w.T, W, X[:1])
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax"), X)
    integer = qjax.lower(sim)
    assert list(integer.float_ops) == ["cumsum"]
    np.testing.assert_array_equal(integer(X), sim(X))


@pytest.mark.parametrize("closed_over", [False, True])
def test_tied_weights_stay_one_weight_whose_gradients_add_up(closed_over):
    given = {"w": jnp.asarray(W), "b": jnp.asarray(B)}

    @loose
    def fn(p, x):
        p = given if closed_over else p
        return x @ p["w"] + p["b"], jax.jit(lambda x: (100 * x) @ p["w"].T + p["b"])(x)

    def gradients(apply, params):
        return jax.jit(jax.grad(lambda p: sum(jnp.tanh(y / 100).sum() for y in apply(p, X))))(params)

    model = traced(fn, given, X, tolerance=1e-4)
    assert sorted(value.shape for value in model.params.values()) == [(4,), (4, 4)]
    if not closed_over:
        jax.tree.map(
            partial(np.testing.assert_allclose, atol=1e-5),
            gradients(model.apply, model.params),
            gradients(fn, given),
        )


BATCH_NORMS = [
    lambda p, x: p["g"] * (x - p["m"]) / jnp.sqrt(p["v"] + 1e-3) + p["b"],
    lambda p, x: p["b"] + (x - p["m"]) * (1 / jnp.sqrt(1e-3 + p["v"])) * p["g"],
    lambda p, x: (x - p["m"]) * (p["v"] + 1e-3) ** -0.5 * p["g"] + p["b"],
    lambda p, x: x * (s := p["g"] * lax.rsqrt(p["v"] + 1e-3)) + (p["b"] - p["m"] * s),
]


@pytest.mark.parametrize("fn", BATCH_NORMS)
def test_hand_written_batch_norm_keeps_its_statistics(fn):
    (node,) = traced(
        fn, {name: normal(4, seed=i) ** 2 for i, name in enumerate("gbmv")}, X, tolerance=1e-4
    ).graph.nodes
    assert (node.op.kind, node.op.epsilon, node.inputs) == ("batch_norm", 1e-3, ("x", "g", "b", "m", "v"))


def test_scan_is_unrolled_up_to_its_limit():
    def recurrent(p, x):
        step = lambda h, row: (h := jnp.tanh(h @ p + row), 2 * h)  # noqa: E731
        last, states = lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=True)
        return last, states.swapaxes(0, 1)

    model = traced(recurrent, W, normal(2, 3, 4))
    assert "opaque" not in kinds(model)
    assert [value.shape for value in model.params.values()].count((4, 4)) == 1


def test_names_of_inputs_and_outputs():
    def fn(w, image, extra):
        return {"kept": jnp.where(extra["mask"], image @ w, 0), "next": extra["ids"] + 1, "same": image}

    extra = {"ids": np.arange(6), "mask": X > 0}
    model = qjax.trace(fn, W, X, extra)
    assert [(spec.name, spec.dtype) for spec in model.graph.inputs] == [
        ("image", "float32"),
        ("ids", "int32"),
        ("mask", "bool"),
    ]
    assert model.outputs == ("kept", "next", "same")
    for got, wanted in zip(model(image=X, **extra), fn(W, X, extra).values(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert qjax.trace(lambda p, *xs: [xs[0], -xs[1]], None, X, X).outputs == ("output_0", "output_1")


def test_names_do_not_collide():
    def fn(p, x):
        return {"x": x @ p["x"] @ p["output"]["w"], "output": jnp.tanh(x)}

    params = {"x": W, "output": {"w": W.T}}
    model = traced(fn, params, X)
    assert len({node.name for node in model.graph.nodes}) == 3
    jax.tree.map(np.testing.assert_array_equal, qjax.read_back(model, params), params)


def test_pixels_become_a_float_input_but_indices_do_not():
    pixels = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)
    model = traced(lambda w, x: x.reshape(x.shape[0], 4) / 255 @ w, W, pixels)
    assert (model.graph.inputs[0].dtype, kinds(model)) == ("float32", ["reshape", "elementwise", "dense"])
    assert (
        traced(lambda w, x: jnp.take(w, x, 0) * x[..., None], W, pixels % 4).graph.inputs[0].dtype == "uint8"
    )


def test_bfloat16_computes_in_float32_and_is_read_back_as_it_was():
    params = {"w": jnp.asarray(W, jnp.bfloat16)}
    model = traced(lambda p, x: jax.nn.relu(x.astype(jnp.bfloat16) @ p["w"]), params, X, tolerance=0.03)
    assert (kinds(model), model.params["w"].dtype) == (["dense", "elementwise"], np.float32)
    np.testing.assert_array_equal(qjax.read_back(model, params)["w"], params["w"], strict=True)


def test_a_function_that_needs_its_batch_size_still_takes_any():
    def fn(w, x):
        return x.reshape(len(x), 2, 2).swapaxes(1, 2).reshape(len(x), 4) @ w

    assert_same(qjax.trace(fn, W, X[:4]), fn, W, X[:3])


def test_a_batch_size_that_matters_stays_fixed():
    def fn(w, x):
        return x.reshape(3, 4) @ w

    model = qjax.trace(fn, W, X[:3])
    np.testing.assert_allclose(model(X), np.concatenate([fn(W, X[:3]), fn(W, X[3:])]), atol=1e-5)
    with pytest.raises(qjax.QjaxError, match=r"\(3, 4\)"):
        model(X[:2])


def test_constraints_on_free_axes_are_kept():
    @loose
    def fn(positions, x):
        return x + positions[: x.shape[1]]

    shape = jax.export.symbolic_shape("2, t, 4", constraints=["t <= 6"])
    assert_same(qjax.trace(fn, X, jax.ShapeDtypeStruct(shape, "float32")), fn, X, normal(3, 4, 4))


def test_read_back_restores_stacked_layers_and_warns_of_folds():
    @loose
    def fn(p, x):
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w.T), None), x, p["stack"])[0]
        return x @ p["last"] * p["scale"]

    params = {"stack": normal(2, 4, 4), "last": W, "scale": B, "note": "text"}
    sim = qjax.quantize(qjax.trace(fn, params, X), qjax.Recipe(ranges="static", input_ranges={"x": (-3, 3)}))
    sim = sim.replace(params=sim.params | {"weights": jax.tree.map(jnp.negative, sim.params["weights"])})
    with pytest.warns(qjax.QjaxWarning, match="as given: last, scale"):
        restored = qjax.read_back(sim, params)
    jax.tree.map(np.testing.assert_array_equal, restored, params | {"stack": -params["stack"]})
    with pytest.raises(qjax.QjaxError, match="no float array at 'stack'"):
        qjax.read_back(sim, {"params": params})
    with pytest.raises(qjax.QjaxError, match=r"traced with \(2, 4, 4\)"):
        qjax.read_back(sim, params | {"stack": W})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda w, x: x @ w, W, X[:, :3]), r"x float32\[6, 3\].*contracting dimensions"),
        ((lambda x: x, W, X), r"fn\(params, \*inputs\).*1 positional argument"),
        ((lambda w, x: x if x.sum() > 0 else -x, W, X), "TracerBoolConversionError"),
        ((lambda w, x: x, W), "needs an example"),
        ((lambda w, x, train: x, W, X, False), "'train' holds a bool"),
        ((lambda w, x: w, W, X), "no array that depends on its inputs"),
        ((W, jnp.dot, X), "takes a function"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.trace(*arguments)
