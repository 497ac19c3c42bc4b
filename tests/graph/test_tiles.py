import jax
import numpy as np
import pytest

import qjax
from qjax import nn
from qjax.readings import tiles


@pytest.mark.long
@pytest.mark.parametrize("batch", [1, 7, 12])
@pytest.mark.parametrize("fields", [{}, {"activations": "int16"}, {"target": "litert"}])
def test_tiles_change_no_code(monkeypatch, batch, fields):
    monkeypatch.setattr(tiles, "_TILE", 16)
    keys = jax.random.split(jax.random.key(batch), 3)
    params = nn.init_conv(keys[0], 3, 8), nn.init_dense(keys[1], 8, 5)
    x = jax.random.normal(keys[2], (batch, 9, 9, 3))
    model = qjax.trace(lambda p, x: nn.dense(p[1], nn.relu(nn.conv(p[0], x))), params, x)
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax", **fields), x)
    integer = qjax.lower(sim)
    assert str(jax.make_jaxpr(integer)(x)).count("scan[") == 2
    np.testing.assert_array_equal(integer(x), sim(x))
