"""PACT (Choi et al. 2018, arXiv 1805.06085)."""

import jax.numpy as jnp
from jax import Array, lax

from qjax.schemes.estimators import NamedEstimator, Rounded, lsq


class PACT(NamedEstimator):
    """The range learns from the values that it clips, and not from the rounding of those inside it.

    Inside the grid:  d/dx = 1,  d/ds = 0.   Outside, as LSQ+.
    """

    name = "pact"

    def __call__(self, rounded: Rounded) -> Array:
        scale = jnp.where(rounded.inside, lax.stop_gradient(rounded.scale), rounded.scale)
        return lsq(rounded._replace(scale=scale))
