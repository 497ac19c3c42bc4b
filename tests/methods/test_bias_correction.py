import numpy as np

from tests.methods.models import chain, quantized


def test_outputs_get_their_float_mean_back_and_a_missing_bias_is_added():
    model, x = chain()
    plain, corrected = (
        quantized(chain(), weights="int3", activations=None, methods=methods)
        for methods in ([], ["bias_correction"])
    )
    assert np.abs(np.mean(plain(x) - model(x), axis=0)).max() > 0.02
    np.testing.assert_allclose(np.mean(corrected(x), axis=0), np.mean(model(x), axis=0), atol=1e-5)
    assert np.abs(corrected.params["weights"]["middle:bias"]).max() > 0.02
