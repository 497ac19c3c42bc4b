"""The options of `Train`, in the built-in trainer and in `sim.apply`."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax import QjaxError, QjaxWarning, Recipe, nn
from qjax.schemes.estimators import lsq
from qjax.training.rules import carrying
from qjax.training.settings import Train

RANDOM = np.random.default_rng(0)
X, W, G = (RANDOM.normal(size=shape).astype("f") for shape in ((16, 32), (32, 4), (16, 4)))
PARAMS = {"weight": W, "bias": np.ones(4, "f")}
FLOAT_INPUTS = Recipe(weights="int2", activations=None, ranges="minmax")
ONE_STEP = {"steps": 1, "optimizer": "sgd", "scale_rate": 0, "learning_rate": 1}

pytestmark = pytest.mark.filterwarnings("ignore::qjax.QjaxWarning")


@pytest.fixture(autouse=True)
def unexamined(monkeypatch):
    """The check against the float model takes as long to compile as the rest."""
    monkeypatch.setattr("qjax.pipeline.ruin", lambda *_: None)


@cache
def layer():
    return qjax.trace(nn.dense, PARAMS, X)


@cache
def normalized():
    params = {"dense": PARAMS, "first": nn.init_batch_norm(4), "second": nn.init_batch_norm(4)}
    return qjax.trace(
        lambda p, x: nn.batch_norm(p["second"], nn.relu(nn.batch_norm(p["first"], nn.dense(p["dense"], x)))),
        params,
        X,
    )


def total(ours, theirs, labels):
    return ours.sum()


def gradients(model, params=None, **options):
    gradient = jax.jit(jax.grad(lambda p: (model.apply(p, X, **options) * G).sum()))
    return gradient(model.params if params is None else params)


def trained(recipe, model=None, **options):
    return qjax.quantize(model or layer(), recipe.replace(train=options), X)


def test_the_recipe_s_estimator_is_told_the_step_in_the_trainer_and_in_apply(tmp_path):
    def growing(rounded, step):
        return jnp.float32(step) * lsq(rounded)

    sim = trained(FLOAT_INPUTS, **ONE_STEP, estimator=growing, loss=total)
    assert_array_equal(sim.params["weights"]["weight"], W)
    assert_allclose(gradients(sim, step=3)["weights"]["weight"], 3 * X.T @ G, atol=1e-4)
    assert_allclose(gradients(sim, estimator="pact")["weights"]["weight"], X.T @ G, atol=1e-4)
    with pytest.warns(QjaxWarning, match="estimator is left out"):
        qjax.save(sim, tmp_path / "own.safetensors")
    named = carrying(sim, Train(estimator={"ewgs": {"delta": {2: 0, 10: 1}}}, input_gradients="int8/floor"))
    qjax.save(named, tmp_path / "named.safetensors")
    assert qjax.load(tmp_path / "named.safetensors").plan.train == named.plan.train


def test_an_input_may_be_called_step():
    model = qjax.trace(lambda p, step: nn.dense(p, step), PARAMS, X)
    sim = qjax.quantize(model, FLOAT_INPUTS, X)
    assert_array_equal(sim.apply(sim.params, step=X), sim.apply(sim.params, X, step=1))


@pytest.mark.long
def test_statistics_get_no_gradient_and_no_decay():
    sim = qjax.quantize(normalized(), FLOAT_INPUTS.replace(fold_batch_norm=False), X)
    for model in (normalized(), sim):
        optimizer = optax.add_decayed_weights(0.5, mask=model.trainable)
        step = jax.jit(lambda g, p, optimizer=optimizer: optimizer.update(g, optimizer.init(p), p)[0])
        updates = step(gradients(model), model.params)
        still = {name for name, x in updates.get("weights", updates).items() if not np.any(x)}
        assert still == {f"{norm}/{part}" for norm in ("first", "second") for part in ("mean", "variance")}


def test_statistics_are_estimated_again_one_after_another_and_frozen_layers_stay():
    recipe = FLOAT_INPUTS.replace(fold_batch_norm=False)
    sim = trained(recipe, normalized(), steps=2, batch_norm_batches=2, batch_size=8, freeze="dense")
    weights, tensors = sim.params["weights"], sim.capture(X)
    read = {node.name: node.inputs[0] for node in sim.graph.nodes}
    for norm, source in ((norm, read[norm]) for norm in ("first", "second")):
        assert_allclose(weights[f"{norm}/mean"], np.mean(tensors[source], 0), atol=1e-5)
        assert_allclose(weights[f"{norm}/variance"], np.var(tensors[source], 0), rtol=1e-4)
    assert_array_equal(weights["dense/weight"], W)
    assert_array_equal(sim.qparams["dense/weight"].scale, np.abs(W).max(0))
    assert np.all(weights["second/beta"])


@pytest.mark.long
def test_derived_ranges_follow_their_weights_and_a_search_s_stay_until_then():
    sim = qjax.quantize(layer(), Recipe(weights="mxfp4", activations=None, methods=["gptq"]), X)
    assert_array_equal(sim.apply(sim.params, X), sim(X))
    grown = sim.params | {"weights": PARAMS | {"weight": 4 * W}}
    integer = qjax.lower(sim.replace(params=grown))
    assert_array_equal(integer.qparams["weight"].scale, 2 ** np.floor(np.log2(np.abs(W).max(0)))[None])
    assert_array_equal(integer(X), jax.jit(sim.apply)(grown, X))
    assert (np.abs(4 * W) > integer.qparams["weight"].range[1]).any()
    found = gradients(sim, grown)
    assert_allclose(found["weights"]["weight"], X.T @ G, atol=1e-4)
    assert not np.any(found["ranges"]["weight"].scale)


def test_the_trainer_derives_ranges_and_averages_them():
    options = {"weight_ranges": "derived", "activation_ranges": "average", "momentum": 0.75, "loss": total}
    recipe = Recipe(
        weights="int4", activations="int6", ranges=lambda task: dict.fromkeys(task.activations, (-1, 1))
    )
    sim = trained(recipe, **ONE_STEP, **options)
    weight = sim.params["weights"]["weight"]
    assert (weight != W).any()
    assert_allclose(sim.qparams["weight"].scale, np.abs(weight).max(0) / 7, rtol=1e-6)
    assert_allclose(sim.qparams["x"].range[1], 0.75 + 0.25 * np.abs(X).max(), rtol=1e-6)
    assert sim.qparams[sim.outputs[0]].range[1] > 2  # it saw the values before they were clipped


@pytest.mark.parametrize(
    "optimizer", ["adamw", partial(optax.adamw, weight_decay=1e-4)], ids=["named", "own"]
)
def test_weight_decay_pulls_matrices_alone_towards_zero(optimizer):
    nothing = {"loss": lambda ours, *_: 0 * ours.sum(), "learning_rate": 1000}
    sim = trained(FLOAT_INPUTS, steps=1, optimizer=optimizer, **nothing)
    assert_allclose(sim.params["weights"]["weight"], 0.9 * W, rtol=1e-5)
    assert_array_equal(sim.params["weights"]["bias"], 1)
    assert_array_equal(sim.qparams["weight"].scale, np.abs(W).max(0))


@pytest.mark.parametrize("activations", [None, "int8", "int8/token"])
def test_gradients_are_rounded_for_the_weight_but_not_for_the_bias(activations):
    sim = qjax.quantize(layer(), Recipe(activations=activations, ranges="minmax"), 2 * X)
    sim = carrying(sim, Train(weight_gradients="int3"))
    # With the identity as the input, a weight's gradient is the output's.
    gradient = jax.jit(jax.grad(lambda p, key: (sim.apply(p, np.eye(16, 32), key=key) * G).sum()))
    first, second = (gradient(sim.params, jax.random.key(seed))["weights"] for seed in (0, 1))
    steps = first["weight"][:16] / np.abs(first["weight"]).max() * 3
    assert_allclose(steps, np.round(steps), atol=1e-5)
    assert np.abs(steps - G / np.abs(G).max() * 3).max() < 1
    assert (first["weight"] != second["weight"]).any()
    assert_allclose(first["bias"], G.sum(0), atol=1e-5)


@pytest.mark.long
def test_the_trainer_rounds_gradients_in_a_loop_and_in_a_product_of_activations():
    def network(p, x):
        step = lambda h, x: (jnp.tanh(x @ p["w"] + h), None)  # noqa: E731
        h = jax.lax.scan(step, x[:, :4], jnp.stack([x, -x]))[0]
        return (h[:, :, None] @ h[:, None, :]).sum(1)

    model = qjax.trace(network, {"w": W / 8}, X)
    options = ONE_STEP | {"loss": total, "activation_ranges": "average", "learning_rate": 0.01}
    coarse = {"input_gradients": "int4", "weight_gradients": "int4"}
    rounded = trained(Recipe(ranges="minmax"), model, **options, **coarse).params["weights"]["w"] - W / 8
    plain = (
        -0.01 * np.square(W / 8).mean() * jax.jit(jax.grad(lambda p: network(p, X).sum()))({"w": W / 8})["w"]
    )
    assert 0.1 < np.linalg.norm(rounded - plain) / np.linalg.norm(plain) < 0.7


def test_a_schedule_of_widths_narrows_the_grid_step_by_step():
    errors = []

    def loss(ours, theirs, labels):
        jax.debug.callback(lambda error: errors.append(float(error)), jnp.abs(ours - theirs).mean())
        return 0 * ours.sum()

    sim = trained(FLOAT_INPUTS, steps=3, widths={0: 6, 2: 2}, loss=loss)
    steps = (np.abs(W).max(0) / 2**extra for extra in (4, 2, 0))
    assert_allclose(errors, [np.abs(X @ (np.round(W / s) * s - W)).mean() for s in steps], rtol=1e-3)
    assert sim.plan.exact


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "wieght"}, "Did you mean 'weight'"),
        ({"widths": {0: 8, 4000: 2}}, "still at 5 bits"),
        ({"batch_norm_batches": 4}, "no batch norm"),
        ({"keep_codes": True, "weight_ranges": "derived"}, "cannot keep codes"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(QjaxError, match=message):
        trained(FLOAT_INPUTS, **options)


def test_divergence_names_the_step_and_the_gradient_though_the_loss_stays_finite():
    def breaking(rounded, step):
        return jnp.where(step == 27, jnp.nan, 1) * lsq(rounded)

    with pytest.raises(QjaxError, match="at step 27: the gradient of the weight 'weight' is not finite"):
        trained(FLOAT_INPUTS, steps=30, estimator=breaking)


@pytest.mark.long
def test_divergence_names_a_tensor_that_a_quantizer_would_hide():
    params = PARAMS | {"bias": np.full(4, 40, "f"), "last": np.ones((4, 1), "f")}
    model = qjax.trace(lambda p, x: jnp.log(nn.dense(p, x)) @ p["last"], params, X)
    recipe = Recipe(activations=None, product_inputs="uint8", ranges="minmax")
    with pytest.raises(QjaxError, match="at step 1: the tensor 'log' is not finite"):
        trained(recipe, model, **ONE_STEP | {"steps": 9}, loss=total)
