import numpy as np
import pytest

from tests.methods.models import chain, quantized


def mean_errors(*methods):
    model, x = chain()
    sim = quantized(chain(), weights="int3", activations=None, methods=methods)
    return np.abs(np.mean(sim(x) - model(x), axis=0)), sim.params["weights"]


@pytest.mark.long
def test_a_missing_bias_is_added_and_holds_the_mean_error_of_rounding():
    model, x = chain()
    errors, weights = mean_errors("bias_correction")
    weight = np.asarray(model.params["middle.weight"])
    step = np.abs(weight).max(axis=0) / 3
    expected = np.mean(model.capture(x)["first"] @ (weight - np.round(weight / step) * step), axis=0)
    np.testing.assert_allclose(weights["middle:bias"], expected, atol=1e-5)
    assert errors.mean() < mean_errors()[0].mean() / 2


def test_in_sequence_the_outputs_regain_their_float_mean():
    assert mean_errors({"bias_correction": {"sequential": True}})[0].max() < 1e-5
