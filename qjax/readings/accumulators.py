"""Keeps a layer within a narrow accumulator, after A2Q+ (Colbert et al. 2024, arXiv 2401.10432).

For any input, a channel's sum lies within the bounds that its positive and its negative codes give
separately. A2Q+ meets them by capping the weights' l1 norm at a multiple of the scale. Here the same
inequality raises the scale, so that the layer's output keeps its size, and it is checked on the rounded
codes, so that they can round to nearest and need not sum to zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.op import WeightedOp
from qjax.graph.target import Operand, Site
from qjax.schemes import QuantParams, scaling
from qjax.schemes.estimators import straight_through
from qjax.schemes.params import encode, make_valid, with_values
from qjax.schemes.views import View

# Bisection in log space: from 2^32 times the scale down to within 0.3% of the smallest that fits.
_HEADROOM = 2.0**32
_DESCENT = (2.0 ** -(2.0 ** np.arange(4, -9, -1))).astype(np.float32)


def fit_accumulator(
    op: WeightedOp, site: Site, operands: list[Operand], bits: int, view: View | None
) -> QuantParams:
    """The weight's parameters, coarser in the channels that could overflow. `operands` hold floats.

    A raised scale has the gradient of the channel's l1 norm, so that training weighs each weight's cost.
    """
    x, (params, weight), *bias = lax.stop_gradient(operands)

    def scaled(factor: Array) -> QuantParams:
        return make_valid(with_values(params, params.scale * factor, params.zero_point))

    def fits(candidate: QuantParams) -> Array:
        codes = encode(candidate, weight)
        encoded = [
            x,
            Operand(view.params(candidate), view.read(codes)) if view else Operand(candidate, codes),
        ]
        with jax.enable_x64(True):
            encoded += [Operand(b.params, op.encode_bias(site, [*encoded, b])) for b in bias]
            within = op.accumulator_reach(site, encoded) < 2 ** (bits - 1)
        return within if params.scale.ndim else within.all()

    def descend(factor: Array, step: Array) -> tuple[Array, None]:
        return jnp.where(fits(scaled(factor * step)), factor * step, factor), None

    if not scaling.holds_zero(params.scheme):  # no scale makes such codes smaller, so `lower` alone decides
        return operands[1].params
    fine = fits(params)
    start = jnp.full(fine.shape, _HEADROOM, jnp.float32)
    factor = lax.cond(fine.all(), lambda: start, lambda: lax.scan(descend, start, jnp.asarray(_DESCENT))[0])
    raised = scaled(factor).scale
    live, live_weight = operands[1]
    norm = scaling.blocks(params.scheme, jnp.abs(live_weight), "constant").sum(axis=0) + raised
    raised = straight_through(raised, raised * norm / lax.stop_gradient(norm))
    return with_values(params, jnp.where(fine, live.scale, raised), live.zero_point)
