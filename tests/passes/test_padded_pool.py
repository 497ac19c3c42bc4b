import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax

X = np.random.default_rng(0).normal(-3, 1, (2, 6, 6, 6)).astype(np.float32)


def pool(widths, window=(1, 3, 3, 1), padding="VALID", fill=-np.inf):
    def fn(_, x):
        padded = jnp.pad(x, widths, constant_values=fill)
        return lax.reduce_window(padded, -np.inf, lax.max, window, np.minimum(window, 2).tolist(), padding)

    model = qjax.trace(fn, None, X)
    np.testing.assert_array_equal(model(X), fn(None, X))
    return model, [node.op.kind for node in model.graph.nodes]


def test_padding_with_minus_infinity_becomes_the_pool_s_own():
    model, kinds = pool(((0, 0), (1, 1), (0, 1), (0, 0)), padding=((0, 0), (1, 0), (0, 1), (0, 0)))
    assert kinds == ["max_pool"]
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax"), X))
    np.testing.assert_allclose(integer(X), model(X), atol=float(integer.qparams["x"].scale))
    assert "pad" not in pool(((0, 0), (0, 0), (1, 1), (1, 1)), window=(1, 1, 3, 3))[1]


@pytest.mark.parametrize(
    ("widths", "fill"),
    [
        (((0, 0), (1, 1), (1, 1), (0, 0)), 0.0),
        (((0, 0), (3, 0), (1, 1), (0, 0)), -np.inf),
        (((0, 0), (1, 1), (1, 1), (0, 1)), -np.inf),
    ],
)
def test_other_padding_stays(widths, fill):
    assert pool(widths, fill=fill)[1] == ["pad", "max_pool"]
