import numpy as np
import pytest

import qjax
from qjax.batching.batches import Batches
from qjax.importers.builder import Builder
from qjax.methods import Equalize
from qjax.methods.channels import find_links
from qjax.ops.dense import Dense
from qjax.pipeline import prepare
from tests.methods.models import awkward, chain, convnet, correlated, layer


def equalized(model, data=None, **options):
    task = prepare(model, qjax.Recipe(weights="int8/tensor"))
    return Equalize(**options).rewrite(
        task.replace(calibration=data if data is None else Batches(model.graph, data))
    )


def spread(weight):
    ranges = np.abs(weight).reshape(-1, weight.shape[-1]).max(axis=0)
    return ranges.max() / ranges.min()


@pytest.mark.parametrize("with_data", [False, True])
def test_uneven_channels_are_evened_out_through_a_residual_block(with_data):
    model, x = convnet()
    gains, params = np.float32(np.geomspace(1, 300, 8)), dict(model.params)
    for name in ("stem.weight", "stem.bias", "grouped.weight", "grouped.bias"):
        params[name] = np.asarray(params[name]) * gains
    params["depthwise.weight"] = np.asarray(params["depthwise.weight"]) / np.repeat(gains, 2)
    params["head.weight"] = params["head.weight"] / np.tile(gains, 4)[:, None]
    result = equalized(model.replace(params=params), x if with_data else None)
    np.testing.assert_allclose(result(x), model(x), atol=1e-4)
    for name in ("stem.weight", "depthwise.weight"):
        assert spread(result.params[name]) < 8 < 100 < spread(params[name])


def test_relu6_and_tied_weights_are_left_alone():
    assert [len(link.producers) for link in find_links(convnet()[0])] == [2, 1]
    assert find_links(convnet((0.0, 6.0))[0]) == find_links(awkward()[0]) == []


def test_a_high_bias_moves_into_the_next_layer():
    builder, rng = Builder(), np.random.default_rng(0)
    hidden = layer(builder, rng, Dense(), builder.input("x", (None, 16)), (16, 8), "hidden", bias=50.0)
    model, x = (
        builder.build(layer(builder, rng, Dense(), hidden, (8, 4), "last", None, None)),
        correlated(rng, 256, 16),
    )
    result = equalized(model, x)
    np.testing.assert_allclose(result(x), model(x), atol=1e-3)
    assert result.capture(x)["hidden"].max() < 15


def test_a_dead_channel_stays_finite():
    model, x = chain()
    params = {name: value.at[..., 0].set(0) for name, value in model.params.items()}
    dead = model.replace(params=params | {"middle.weight": params["middle.weight"].at[1].set(0)})
    np.testing.assert_allclose(equalized(dead, x)(x), dead(x), atol=1e-4)
