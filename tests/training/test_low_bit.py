import jax
import numpy as np
import pytest

import qjax
from qjax.schemes.params import fake_quantize
from qjax.training.settings import Train
from tests.methods.models import chain, quantized

X, UPSTREAM = np.float32([0.6, 1.4, 0.6, 9.0]), np.float32([1, 1, -2, 3])
ERRORS = np.array([0.2, -0.2, 0.2])  # x / s - round(x / s), inside the grid


def gradients(choice):
    estimator = Train(estimator=choice).estimator
    by_params, by_x = jax.grad(lambda p, x: fake_quantize(p, x, estimator=estimator) @ UPSTREAM, (0, 1))(
        qjax.QuantParams("uint4", 0.5), X
    )
    return by_x, by_params.scale


def test_pact_learns_the_range_from_clipped_values_alone():
    by_x, by_scale = gradients("pact")
    np.testing.assert_array_equal(by_x, [1, 1, -2, 0])
    assert by_scale == 15 * 3 != gradients("lsq")[1]


def test_ewgs_scales_each_gradient_by_its_rounding_error():
    by_x, by_scale = gradients({"ewgs": {"delta": 0.5}})
    through = UPSTREAM[:3] * (1 + 0.5 * np.sign(UPSTREAM[:3]) * ERRORS)
    np.testing.assert_allclose(by_x, [*through, 0], rtol=1e-6)
    np.testing.assert_allclose(by_scale, UPSTREAM @ [1, 3, 1, 15] - through @ X[:3] / 0.5, rtol=1e-6)


@pytest.mark.parametrize("estimator", ["pact", {"ewgs": {"delta": 0.5}}])
def test_an_estimator_survives_a_config(estimator):
    assert qjax.Recipe(train={"estimator": estimator}).to_config() == {"train": {"estimator": estimator}}


def test_dampening_takes_weights_off_the_boundaries_between_codes():
    def undecided(dampening):
        train = {"steps": 200, "dampening": dampening, "estimator": "ewgs", "scale_rate": 0}
        sim = quantized(chain(), weights="int3", activations=None, train=train)
        steps = np.divide(sim.params["weights"]["middle.weight"], sim.qparams["middle.weight"].scale)
        return np.mean(np.abs(steps - steps.round()) > 0.48)

    assert undecided(1.0) < undecided(0.0) / 4
