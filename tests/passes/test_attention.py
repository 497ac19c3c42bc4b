"""Norms and masks are recognised however they are spelled."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.pipeline import prepare
from tests.jaxprs import float_primitives
from tests.loose import loose
from tests.transformers import norm

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(0.5, 2, (4, 5, 8)).astype(np.float32)
KEEP = np.arange(5) < np.array([[5], [3], [1], [4]])
VECTOR = np.linspace(0.5, 2, 8, dtype=np.float32)
CAUSAL = np.tril(np.ones((5, 5), bool))


def kinds(model):
    return [node.op.kind for node in model.graph.live_nodes]


def flax_module(module):
    return module.apply, jax.tree.map(lambda w: w + VECTOR, module.init(KEY, X))


NORMS = {
    "by hand": lambda: (norm, {"gamma": VECTOR, "beta": -VECTOR}),
    "flax": lambda: flax_module(linen.LayerNorm()),
    "flax, two passes": lambda: flax_module(linen.LayerNorm(use_fast_variance=False, use_bias=False)),
    "flax rms": lambda: flax_module(linen.RMSNorm()),
    "equinox": lambda: (lambda m, x: jax.vmap(jax.vmap(m))(x), eqx.nn.LayerNorm(8)),
    "equinox rms": lambda: (lambda m, x: jax.vmap(jax.vmap(m))(x), eqx.nn.RMSNorm(8)),
    "standardize": lambda: (lambda _, x: jax.nn.standardize(x), None),
}


@pytest.mark.long
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_becomes_one_node(name):
    fn, params = NORMS[name]()
    model = qjax.trace(fn, params, X)
    assert kinds(model) == ["rms_norm" if "rms" in name else "layer_norm"]
    np.testing.assert_allclose(model(X), fn(params, X), atol=1e-5)


def test_a_near_miss_is_not_taken_for_a_norm():
    def unbiased(_, x):
        return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True, ddof=1) + 0.1)

    model = qjax.trace(unbiased, None, X)
    assert "layer_norm" not in kinds(model)
    np.testing.assert_allclose(model(X), unbiased(None, X), atol=1e-5)


MASKINGS = {
    "where": lambda s, keep: jax.nn.softmax(jnp.where(keep[:, None], s, -1e9)),
    "where, reversed": lambda s, keep: jax.nn.softmax(jnp.where(~keep[:, None], -jnp.inf, s)),
    "added": lambda s, keep: jax.nn.softmax(s + (1.0 - keep[:, None]) * jnp.finfo(jnp.float32).min),
    "subtracted": lambda s, keep: jax.nn.softmax(s / 2 - 1e4 * (1 - keep[:, None].astype(jnp.float32))),
    "scaled afterwards": lambda s, keep: jax.nn.softmax(jnp.where(keep[:, None], s, -1e9) * 0.25),
    "with a causal one": lambda s, keep: jax.nn.softmax(
        s + jnp.where(CAUSAL, 0, -1e9) + jnp.where(keep[:, None], 0, -1e9)
    ),
    "softmax's own": lambda s, keep: jax.nn.softmax(s, where=keep[:, None]),
}


@pytest.mark.long
@pytest.mark.parametrize("name", MASKINGS)
def test_no_sentinel_reaches_a_quantizer(name):
    scores = X[..., :5]
    model = qjax.trace(lambda _, s, keep: loose(MASKINGS[name])(s, keep), None, scores, KEEP)
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax"), {"s": scores, "keep": KEEP}))
    expected = np.asarray(loose(MASKINGS[name])(scores, KEEP))
    np.testing.assert_allclose(model(scores, KEEP), expected, atol=1e-6)
    found = np.asarray(integer(scores, KEEP))
    np.testing.assert_allclose(found[KEEP], expected[KEEP], atol=0.02)
    assert integer.float_ops == () and not found[expected == 0].any()


FLAX_MASKS = {
    "booleans": lambda keep: keep[:, None, None],
    "make_attention_mask": lambda keep: linen.make_attention_mask(keep, keep),
    "combined": lambda keep: linen.combine_masks(
        linen.make_attention_mask(keep, keep), linen.make_causal_mask(keep)
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FLAX_MASKS)
def test_flax_attention_lowers_with_no_float(name):
    attention = linen.MultiHeadDotProductAttention(num_heads=2)
    params = attention.init(KEY, X)

    def block(params, x, keep):
        return attention.apply(params, x, mask=FLAX_MASKS[name](keep))

    model = qjax.trace(block, params, X, KEEP)
    sim = qjax.quantize(model, qjax.Recipe(), {"x": X, "keep": KEEP})
    integer = qjax.lower(sim)
    assert integer.float_ops == ()
    assert not float_primitives(integer.run_codes, integer.qparams["x"].quantize(X), KEEP)
    np.testing.assert_array_equal(integer(X, KEEP), sim(X, KEEP))
    np.testing.assert_allclose(integer(X, KEEP)[KEEP], block(params, X, KEEP)[KEEP], atol=0.35)


def test_the_inverted_mask_of_torch_exports_leaves_no_float():
    @loose
    def attend(_, s, keep):
        inverted = 1.0 - keep[:, None]
        return jax.nn.softmax(s + jnp.where(inverted.astype(bool), jnp.finfo(jnp.float32).min, inverted))

    inputs = X[..., :5], KEEP.astype(np.int32)
    model = qjax.trace(attend, None, *inputs)
    assert prepare(model, qjax.Recipe()).plan.float_ops == {} and "cast" not in kinds(model)
    np.testing.assert_allclose(model(*inputs), attend(None, *inputs), atol=1e-6)
