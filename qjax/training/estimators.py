"""The estimators that a recipe can name."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import Field

from qjax.options import Options
from qjax.schemes.estimators import Rounded, lsq
from qjax.training.schedules import value_at


class NamedEstimator(Options):
    """An estimator with options, which a config gives as `{name: {option: value}}`."""

    name: ClassVar[str]

    def __call__(self, rounded: Rounded) -> Array:
        raise NotImplementedError


class LSQ(NamedEstimator):
    """LSQ+, the default."""

    name = "lsq"

    def __call__(self, rounded: Rounded) -> Array:
        return lsq(rounded)


class PACT(NamedEstimator):
    """PACT (Choi et al. 2018, arXiv 1805.06085).

    The range learns from the values that it clips, and not from the rounding of those inside it.
    Inside the grid:  d/dx = 1,  d/ds = 0.   Outside, as LSQ+.
    """

    name = "pact"

    def __call__(self, rounded: Rounded) -> Array:
        scale = jnp.where(rounded.inside, lax.stop_gradient(rounded.scale), rounded.scale)
        return lsq(rounded._replace(scale=scale))


class EWGS(NamedEstimator):
    """Element-wise gradient scaling (Lee et al. 2021, arXiv 2104.00903).

    Scales the gradient g that passes through rounding by `1 + delta · sign(g) · (x/s - round(x/s))`.
    A value that has far to go before its code changes is pushed harder. It is not linear in g, so it works in
    reverse mode only.

    Attributes:
        delta: 0 is LSQ+. The rounding error is counted in steps, where the paper counts it in whole ranges.
            It may be a schedule.
    """

    name = "ewgs"

    delta: Annotated[float, Field(ge=0, le=2)] | dict[int, float] | Callable[..., Any] = 0.2

    def __call__(self, rounded: Rounded, step: Array | int = 0) -> Array:
        value, scale, _, scaled, steps, inside = rounded
        # Only x/s is rounded, so the extra term reaches x and s through that quotient alone.
        quotient = value - scaled * (scale - lax.stop_gradient(scale))
        return lsq(rounded) + _extra(
            quotient, jnp.where(inside, value_at(self.delta, step) * (scaled - steps), 0)
        )


@jax.custom_vjp
def _extra(quotient: Array, error: Array) -> Array:
    return jnp.zeros_like(quotient)


_extra.defvjp(
    lambda quotient, error: (jnp.zeros_like(quotient), error),
    lambda error, gradient: (jnp.abs(gradient) * error, None),
)
