import jax
import numpy as np

import qjax
from tests.loose import loose


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def kinds(model):
    return [node.op.kind for node in model.graph.live_nodes]


def assert_same(model, fn, params, *inputs, tolerance=2e-5):
    expected = jax.tree.leaves(jax.jit(lambda *xs: loose(fn)(params, *xs))(*inputs))
    for got, wanted in zip(jax.tree.leaves(model(*inputs)), expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, np.asarray(wanted, got.dtype), rtol=tolerance, atol=tolerance)


def traced(fn, params, *inputs, **options):
    """The model traced on one example, after checking it against the function on the whole batch."""
    model = qjax.trace(loose(fn), params, *(x[:1] for x in inputs))
    assert all(spec.shape[0] is None for spec in model.graph.inputs)
    assert_same(model, fn, params, *inputs, **options)
    return model
