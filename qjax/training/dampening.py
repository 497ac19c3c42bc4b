"""Oscillation dampening (Nagel et al. 2022, arXiv 2203.11086)."""

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.op import WeightedOp
from qjax.readings.simulated import SimulatedModel, in_force
from qjax.schemes import scaling
from qjax.schemes.params import fake_quantize


def distance_from_codes(sim: SimulatedModel) -> Array:
    """The mean of `((w - quantized w) / scale)²` over the layers' weights, with gradients to w alone.

    A weight whose best value lies between two codes flips between them for as long as training lasts. As a
    penalty, this pulls it to one. Weights outside the range are not pulled.
    """
    floats, qparams = in_force(sim)
    names = [node.inputs[1] for node in sim.graph.live_nodes if isinstance(node.op, WeightedOp)]
    total, count = jnp.float32(0), 0
    for name in (name for name in names if name in floats and name in qparams):
        weight, params = floats[name], lax.stop_gradient(qparams[name])
        scale, lo, hi = (
            scaling.spread(params.scheme, x, weight.shape) for x in (params.scale, *params.range)
        )
        steps = (weight - lax.stop_gradient(fake_quantize(params, weight))) / scale
        total += jnp.where((weight >= lo) & (weight <= hi), jnp.square(steps), 0).sum()
        count += weight.size
    return total / max(count, 1)
