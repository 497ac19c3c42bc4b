import numpy as np
import pytest

from qjax.methods.adaround import _uniform
from qjax.methods.blocks import blocks
from tests.methods.models import chain, convnet, error, quantized

WEIGHTS_ONLY = {"weights": "int3", "activations": None, "ranges": "minmax"}


def test_a_residual_block_stays_together():
    graph = convnet()[0].graph
    names = [[node.name for node in block] for block in blocks(graph)]
    assert names == [["stem"], ["depthwise", "grouped", "add", "max_pool", "reshape"], ["head"]]
    assert len(blocks(graph, single_layers=True)) == 4


def test_learned_rounding_beats_nearest_and_moves_no_weight_past_a_neighbour():
    model, _ = chain()
    nearest = quantized(chain(), **WEIGHTS_ONLY)
    # With fewer steps, so small a model's result hangs on the last bit of its gradients.
    options = {"steps": 1000, "batch_size": 64, "scale_rate": 0}
    learned = quantized(chain(), **WEIGHTS_ONLY, methods=[{"adaround": options}])
    assert error(chain(), learned) < error(chain(), nearest) / 3
    for name, params in nearest.qparams.items():
        np.testing.assert_array_equal(learned.qparams[name].scale, params.scale)
        assert (
            np.abs(learned.params["weights"][name] - model.params[name]) <= np.asarray(params.scale) * 1.001
        ).all()


@pytest.mark.long
def test_ranges_are_learned_alongside_with_qdrop():
    fields = {"weights": "int3", "activations": "uint3"}
    plain = quantized(chain(), **fields)
    learned = quantized(
        chain(), **fields, methods=[{"adaround": {"steps": 200, "drop": 0.5, "scale_rate": 0.01}}]
    )
    assert learned.qparams["middle"].scale < 0.9 * plain.qparams["middle"].scale
    assert error(chain(), learned) < 0.7 * error(chain(), plain)


def test_qdrop_drops_its_share_independently_at_each_seed():
    first, second = (np.asarray(_uniform(np.uint32([seed]), (100, 100))) < 0.3 for seed in (1, 2))
    np.testing.assert_allclose([first.mean(), (first & second).mean()], [0.3, 0.09], atol=0.015)


def test_a_block_that_diverges_stays_as_it_was():
    x = chain()[1]
    diverged = quantized(chain(), **WEIGHTS_ONLY, methods=[{"adaround": {"steps": 5, "scale_rate": 1e6}}])
    np.testing.assert_array_equal(diverged(x), quantized(chain(), **WEIGHTS_ONLY)(x))
