import numpy as np
import pytest

import qjax

rng = np.random.default_rng(0)
W = rng.choice(np.float32([-1, 1]), (64, 8))
X = rng.normal(size=(256, 64)).astype(np.float32) * np.where(np.arange(64) == 1, 64, 1).astype(np.float32)


def moved(alpha=None, **schemes):
    """What the weights of the one loud channel are multiplied by."""
    recipe = qjax.Recipe(activations=None, ranges="minmax", methods=[{"smooth": {"alpha": alpha}}], **schemes)
    sim = qjax.quantize(qjax.trace(lambda p, x: x @ p["w"], {"w": W}, X), recipe, X)
    return np.abs(sim.params["weights"]["w"][1]).max()


def test_a_given_alpha_follows_the_paper():
    reach = np.abs(X).max(axis=0)
    np.testing.assert_allclose(moved(0.5, product_inputs="uint8"), (reach[1] / np.median(reach)) ** 0.5, 1e-5)


def test_by_default_less_moves_into_coarser_weights():
    assert moved(weights="int3", product_inputs="uint12") < moved(weights="int12", product_inputs="uint4") / 4


@pytest.mark.long
def test_channels_that_fire_rarely_are_not_amplified_until_new_data_clips():
    weights = {"w": rng.choice(np.float32([-1, 1]), (512, 8))}
    # Each example lights up one channel, so most channels stay quiet in calibration.
    seen, unseen = rng.uniform(0, 1, (2, 32, 512)).astype(np.float32) + 20 * np.eye(512, dtype="f")[
        :64
    ].reshape(2, 32, -1)
    model = qjax.trace(lambda p, x: x @ p["w"], weights, seen)

    def error(alpha):
        methods = [{"smooth": {"alpha": alpha}}]
        recipe = qjax.Recipe(activations=None, product_inputs="uint8", ranges="minmax", methods=methods)
        return np.square(qjax.quantize(model, recipe, seen)(unseen) - model(unseen)).mean()

    assert error(None) < error(0.5) / 10
