"""Indices, ids and counts that travel as floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import Recipe

random = np.random.default_rng(0)
PLACES = random.choice(1681, 16, replace=False)
HEAT = np.eye(1681, dtype=np.float32)[PLACES]
LABELS = random.permutation(1681).astype(np.float32)


def lowered(function, x, params=None, **fields):
    sim = qjax.quantize(qjax.trace(function, params, x), Recipe(ranges="minmax", **fields), x)
    integer = qjax.lower(sim)
    np.testing.assert_array_equal(integer(x), sim(x))
    return integer


def index(x):
    return x.argmax(-1, keepdims=True).astype(jnp.float32)


def column(x):
    return index(x) - jnp.floor(index(x) / 41) * 41


@pytest.mark.long
@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        (column, PLACES % 41),
        (lambda x: jnp.concatenate([x.max(-1, keepdims=True), index(x)], -1)[:, 1:], PLACES),
        (lambda x: column(x) + x.max(-1, keepdims=True), PLACES % 41 + 1),
        (lambda x: jnp.asarray(LABELS)[x.argmax(-1)], LABELS[PLACES]),
        (lambda x: (jnp.cumsum(x, -1) < 0.5).astype(jnp.float32).sum(-1), PLACES),
        (lambda x: index(x) * (x.sum(-1, keepdims=True) * 0 + 1), PLACES),
        (
            lambda x: jnp.concatenate([index(x), column(x)], -1) @ np.float32([[2], [-1]]),
            2 * PLACES - PLACES % 41,
        ),
    ],
    ids=["column", "joined", "offset", "label", "count", "scaled", "combined"],
)
def test_a_decoded_index_is_exact(decode, expected):
    np.testing.assert_array_equal(np.ravel(lowered(lambda _, x: decode(x), HEAT)(HEAT)), expected)


@pytest.mark.long
def test_ids_that_arrive_as_floats_beside_features():
    table, x = random.normal(size=(1681, 4)).astype(np.float32), np.float32([PLACES, HEAT[:, 0] + 0.5]).T
    integer = lowered(lambda p, x: p[x[:, 0].astype(jnp.int32)] * x[:, 1:], x, table)
    np.testing.assert_allclose(integer(x), table[PLACES] * x[:, 1:], atol=0.05)


def test_a_rounded_output_is_whole():
    x = random.normal(size=(32, 4)).astype(np.float32)
    y = np.asarray(lowered(lambda w, x: jnp.round(x @ w), x, np.full((4, 1), 9, np.float32))(x))
    assert (y % 1 == 0).all() and np.abs(y[:, 0] - 9 * x.sum(1)).max() < 1.2


@pytest.mark.long
def test_an_output_declared_as_indices_is_not_rounded():
    x = np.float32(PLACES[:, None])
    assert (lowered(lambda _, x: x + 1, x)(x) != x + 1).any()
    np.testing.assert_array_equal(lowered(lambda _, x: x + 1, x, output_kinds="indices")(x), x + 1)


def test_a_mask_that_scales_activations_stays_on_codes():
    data = {"x": HEAT[:, :8, None] + 1, "mask": np.tri(16, 8, dtype=np.int32)}
    model = qjax.trace(
        lambda _, x, mask: (x * mask[..., None].astype("float32")).sum(1), None, *data.values()
    )
    assert not qjax.lower(qjax.quantize(model, Recipe(ranges="minmax"), data)).float_ops


@pytest.mark.parametrize("divisor", [np.float32(41), np.float32([[41, 47]])], ids=["scalar", "vector"])
def test_a_quotient_by_a_constant_is_the_true_one(divisor):
    x = np.arange(2200, dtype=np.float32)[:, None].repeat(2, axis=1)
    model = qjax.trace(lambda _, x: jnp.floor(x / divisor), None, x)
    np.testing.assert_array_equal(model(x), x // divisor)
    slope = jax.grad(lambda x: qjax.trace(lambda _, x: x / divisor, None, HEAT[:, :2])(x).sum())(x)
    np.testing.assert_allclose(slope, np.broadcast_to(1 / divisor, x.shape), rtol=1e-6)


@pytest.mark.long
def test_so_is_one_in_a_table():
    x = np.arange(256, dtype=np.float32)[:, None]
    integer = lowered(lambda _, x: jnp.floor(x / 49) * 0.25, x)
    assert not integer.float_ops
    np.testing.assert_array_equal(np.rint(np.asarray(integer(x)) * 4), x // 49)
