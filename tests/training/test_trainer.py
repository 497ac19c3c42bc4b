import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import qjax
from qjax import QjaxError, Recipe
from tests.random_graphs import random_model
from tests.small_models import perceptron, squared_error

LOW = Recipe(weights="int3", activations="uint3", ranges="minmax")


@pytest.fixture(scope="module")
def calibrated():
    return qjax.quantize(perceptron()[0], LOW, perceptron()[1])


@pytest.mark.long
def test_learned_ranges_improve_on_their_start_and_change_no_weight(calibrated):
    model, data = perceptron()
    recipe = LOW.replace(ranges={"learned": {"steps": 200, "start": "minmax"}}, input_ranges={"x": (-3, 4)})
    sim = qjax.quantize(model, recipe, iter([data["x"][:128], data["x"][128:]]))
    assert squared_error(sim) < 0.6 * squared_error(calibrated)
    jax.tree.map(np.testing.assert_array_equal, sim.params["weights"], model.params)
    assert (sim.qparams["x"].scale, sim.qparams["x"].zero_point) == (1, 3)
    np.testing.assert_array_equal(qjax.lower(sim)(data["x"]), sim(data["x"]))


@pytest.mark.long
def test_training_from_labels_moves_the_weights_and_follows_the_seed(calibrated):
    model, data = perceptron()
    recipe = LOW.replace(train={"steps": 300, "loss": "labels"})
    first, again, other = (qjax.quantize(model, recipe, train=data, seed=seed) for seed in (0, 0, 1))
    assert qjax.evaluate(first, data) > qjax.evaluate(calibrated, data) + 0.1
    jax.tree.map(np.testing.assert_array_equal, first.params, again.params)
    assert (first.params["weights"]["middle/weight"] != other.params["weights"]["middle/weight"]).any()


@pytest.mark.long
def test_a_loss_and_an_optimizer_of_the_user_s_own():
    model, data = perceptron()
    own = {
        "steps": 100,
        "loss": lambda ours, theirs, labels: jnp.square(ours - 1).mean(),
        "optimizer": optax.rmsprop,
    }
    sim = qjax.quantize(model, Recipe(train={**own, "learning_rate": 0.1}), data)
    assert np.abs(sim(data["x"]) - 1).mean() < 0.3 < np.abs(model(data["x"]) - 1).mean()


@pytest.mark.long
def test_divergence_is_an_error_and_missing_labels_are_found_first():
    model, data = perceptron()
    with pytest.raises(QjaxError, match=r"diverged|loss became"):
        qjax.quantize(model, LOW.replace(train={"steps": 30, "optimizer": "sgd", "scale_rate": 1e9}), data)
    with pytest.raises(QjaxError, match="needs labels"):
        qjax.quantize(model, LOW.replace(train={"loss": "labels"}), data["x"])


@pytest.mark.long
def test_gradients_are_those_of_textbook_fake_quantization():
    """With power-of-two scales and biases on their grid, float arithmetic is exact, so values agree too."""
    model, inputs = random_model(5, layers=("conv", "depthwise", "relu", "add", "concat", "max_pool"))
    model = model.replace(params={name: w * float(w.ndim > 1) for name, w in model.params.items()})
    recipe = Recipe(weights="int4/pow2", activations="uint6/pow2", ranges="minmax")
    narrower = {name: 0.5 * x for name, x in inputs.items()}

    def gradients(simulation):
        sim = qjax.quantize(model, recipe.replace(simulation=simulation), narrower)
        return jax.jit(
            jax.grad(lambda params: sum(jnp.sin(y).sum() for y in jax.tree.leaves(sim.apply(params, inputs))))
        )(sim.params)

    exact, textbook = gradients("exact"), gradients("float")
    assert all(np.any(leaf) for leaf in jax.tree.leaves(exact["weights"]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), exact, textbook)


@pytest.mark.long
def test_a_training_step_runs_no_float_product_forwards(calibrated, without_native_kernels):
    x = perceptron()[1]["x"][:7]  # a shape that no other test has traced
    program = jax.jit(jax.grad(lambda params: jnp.square(calibrated.apply(params, x)).sum())).lower(
        calibrated.params
    )
    # A single row is not a layer's product, but the sum of its weights for the zero point.
    products = re.findall(r"= (\w+)\[(?!1,)\S+ dot\(", program.compile().as_text())
    # Each of the three layers has one integer product, and a float one for each of its two gradients.
    assert sorted(products) == ["f32"] * 6 + ["s32"] * 3


@pytest.mark.long
def test_stochastic_schemes_use_the_key_and_otherwise_match_the_integer_model():
    model, data = perceptron()
    sim = qjax.quantize(model, Recipe(weights="int4/stochastic", activations="uint4/stochastic"), data)
    first, again, other = (sim.apply(sim.params, data["x"], key=jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()
    np.testing.assert_array_equal(sim(data["x"]), qjax.lower(sim)(data["x"]))
