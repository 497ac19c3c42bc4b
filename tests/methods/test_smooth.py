import numpy as np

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
