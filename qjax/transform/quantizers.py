"""How each quantizer of a training function finds its range, and rounds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.promotion import lifted
from qjax.ranges.search import best_for_weight
from qjax.schemes import QuantParams, scaling
from qjax.schemes.estimators import straight_through
from qjax.schemes.params import decode, encode, make_valid, steps_of, steps_with_gradients
from qjax.schemes.rounding import round_values, to_float32
from qjax.schemes.tokens import round_tokens
from qjax.schemes.widths import finer
from qjax.training.schedules import estimator_at, value_at
from qjax.training.settings import Train
from qjax.training.variables import Offsets, moved_range
from qjax.transform.sites import Quantizer

Bounds = tuple[Array, Array]

# Of a tensor's extremes, the candidates for a learned range to start from.
_FRACTIONS = np.geomspace(1, 0.1, 24).astype(np.float32)


class TrainingState(NamedTuple):
    """What `Training` keeps beside the learned ranges. It is a pytree of arrays that no optimizer should see.

    Attributes:
        step: How many times the wrapped function has been called.
    """

    step: Array
    # `(lo, hi)` by quantizer: a moving average, or where a learned range started. A weight's are in units of
    # its root mean square, so that its range keeps up as it grows.
    bounds: dict[str, Bounds]
    fault: Array  # the step at which a value first was not finite, and which one that was; or -1 and -1


class Quantizers:
    """All of them at one step."""

    def __init__(self, settings: Train, offsets: Offsets, state: TrainingState) -> None:
        self.settings, self.offsets, self.state = settings, offsets, state

    def rule(self, own: Quantizer) -> str:
        return "fixed" if own.pinned else self.settings.range_rule(own.scheme, own.is_weight)

    def params(self, own: Quantizer, x: Array | None = None, bounds: Bounds | None = None) -> QuantParams:
        """The scale and zero point in force. Those of a weight may depend on it."""
        rule, x = self.rule(own), lax.stop_gradient(x)
        if rule == "derived":
            assert x is not None
            return own.scheme.params(*own.scheme.observe(x))
        lo, hi = lax.stop_gradient(bounds or self.state.bounds[own.name])
        unit = _unit(own, rule, x)
        start = own.scheme.params(lo * unit, hi * unit)
        return make_valid(moved_range(own.name, start, self.offsets))

    def start(self, own: Quantizer, x: Array) -> Bounds:
        """The bounds to begin with: for a learned range, those with the least squared error on `x`."""
        rule, scheme = self.rule(own), own.scheme
        lo, hi = scheme.observe(x)
        if own.pinned:
            return jnp.full_like(lo, own.pinned[0]), jnp.full_like(hi, own.pinned[1])
        if rule == "learned":

            def errors(bounds: Bounds) -> Array:
                params = scheme.params(*bounds)
                return jnp.square(decode(params, encode(params, x)) - x)

            tried = tuple(_FRACTIONS.reshape(-1, *[1] * bound.ndim) * bound[None] for bound in (lo, hi))
            lo, hi = best_for_weight(scheme, tried, errors)
        return lo / _unit(own, rule, x), hi / _unit(own, rule, x)

    def round(self, own: Quantizer, x: Array, key: Array, bounds: Bounds | None = None) -> Array:
        """The values that the integer model will have, with the estimator's gradients."""
        bits = None if self.settings.widths is None else value_at(self.settings.widths, self.state.step)
        estimator = estimator_at(self.settings.estimator, self.state.step)
        if own.scheme.dynamic and not own.is_weight:
            return round_tokens(own.scheme, x, bits, estimator, key)
        params = self.params(own, x, bounds)
        if not own.is_weight and self.rule(own) == "learned":
            # The input's gradient now waits for the scale's, which XLA would keep in memory to the end.
            scale = straight_through(params.scale, params.scale + 0 * x.sum())
            params = QuantParams.tree_unflatten(own.scheme, (scale, params.zero_point))
        steps = steps_of(params, encode(params, x, key)) if own.is_weight else _quick_steps(params, x, key)
        if bits is not None:
            steps = finer(lax.stop_gradient(params), x, steps, bits)
        # A range that follows the weights has nothing to learn from those beyond it, and they must stay free.
        return steps_with_gradients(params, steps, x, estimator, clips=self.rule(own) != "derived")


def _quick_steps(params: QuantParams, x: Array, key: Array) -> Array:
    """Those of an activation, all in float32. Unlike a weight's, they need not match to the last tie."""
    scheme = params.scheme
    if not scheme.uniform or scheme.rounding == "stochastic":
        return steps_of(params, encode(params, x, key))
    scale, zero_point = (
        lifted(part, x.ndim) for part in lax.stop_gradient((params.scale, params.zero_point))
    )
    steps = round_values(lax.stop_gradient(x) * (1 / scale), scheme.rounding)
    return jnp.clip(steps, scheme.qmin - zero_point, scheme.qmax - zero_point)


def _unit(own: Quantizer, rule: str, x: Array | None) -> Any:
    """Summed in float64, so that the result does not depend on how the weight is laid out."""
    if not own.is_weight or rule != "learned":
        return 1.0
    assert x is not None
    values = scaling.blocks(own.scheme, x)
    with jax.enable_x64(True):
        rms = to_float32(lax.sqrt(lax.square(values.astype(jnp.float64)).mean(axis=0)))
    return jnp.where(rms > 0, rms, 1)
