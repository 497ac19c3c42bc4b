"""Reading, writing and masking at a position that is only known when the model runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax

RANDOM = np.random.default_rng(0)
CACHE, NEW = (RANDOM.normal(size=(4, length, 6)).astype("f") for length in (8, 3))

SHARED = {
    "one": lambda c, x, p: lax.dynamic_update_slice(c, x[:, :1], (0, p, 0)),
    "block": lambda c, x, p: lax.dynamic_update_slice(c, x[..., :2], (0, p, 3)),
    "set": lambda c, x, p: c.at[:, p].set(x[:, 0]),
    "ring": lambda c, x, p: c.at[:, p % 8].set(x[:, 0]),
    "static": lambda c, x, p: c.at[:, 2:5].set(x),
    "read": lambda c, x, p: lax.dynamic_slice_in_dim(c, p, 3, 1) + x,
    "mask": lambda c, x, p: jax.nn.softmax(x @ c.swapaxes(1, 2), where=jnp.arange(8) <= jnp.abs(p)),
}
BY_ROW = {
    "vmap": lambda c, x, p: jax.vmap(lambda c, x, p: lax.dynamic_update_slice(c, x, (p, 0)))(c, x, p),
    "rows": lambda c, x, p: c.at[jnp.arange(c.shape[0]), p].set(x[:, 0]),
    "picked": lambda c, x, p: jax.vmap(lambda c, p: c[p])(c, p),
    "last state": lambda c, x, p: c.swapaxes(0, 1)[p, jnp.arange(c.shape[0])],
    "last column": lambda c, x, p: c[jnp.arange(c.shape[0]), :, p],
    "first mask": lambda c, x, p: jax.nn.softmax(c[..., 0], where=jnp.arange(8) <= jnp.abs(p[0])),
}


@pytest.mark.long
@pytest.mark.parametrize("name", [*SHARED, *BY_ROW])
def test_it_equals_jax_at_any_position_and_runs_on_codes(name):
    fn = (SHARED | BY_ROW)[name]
    positions = [np.int32(p) if name in SHARED else np.int32([p, -10, 7, -2]) for p in (3, 0, 7, 11, -1, -20)]
    model = qjax.trace(lambda _, c, x, p: fn(c, x, p), None, CACHE, NEW, positions[0])
    for position in positions:
        np.testing.assert_allclose(
            model(CACHE, NEW, position), fn(jnp.asarray(CACHE), NEW, position), atol=1e-5
        )
    sim = qjax.quantize(model, qjax.Recipe(ranges="static"))
    integer = qjax.lower(sim)
    assert integer.float_ops == ()
    np.testing.assert_array_equal(integer(CACHE, NEW, positions[0]), sim(CACHE, NEW, positions[0]))
