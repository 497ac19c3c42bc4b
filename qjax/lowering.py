"""`lower`: from the simulation to integer tensors, with a proof that no accumulator overflows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.graph import derive
from qjax.graph.derive import Ranges
from qjax.graph.integer import IntegerModel, assemble
from qjax.graph.op import WeightedOp
from qjax.graph.plan import Plan
from qjax.graph.reading import Tensors
from qjax.graph.simulated import SimulatedModel, resolve


def lower(sim: SimulatedModel) -> IntegerModel:
    """The integer model whose outputs equal the simulation's, bit for bit."""
    if not isinstance(sim, SimulatedModel):
        raise QjaxError(f"lower takes the SimulatedModel from qjax.quantize, not {type(sim).__name__}.")
    check_finite(sim.params["weights"], "Weight")
    check_finite(sim.params["ranges"], "The range of")
    qparams, weights = _encode(sim)
    return assemble(prove_accumulators(sim.plan, qparams, weights), qparams, weights)


@jax.jit
def _encode(sim: SimulatedModel) -> tuple[Ranges, Tensors]:
    floats, qparams = resolve(sim)
    return qparams, derive.encode_constants(sim.plan, qparams, floats, keys={})


def prove_accumulators(plan: Plan, qparams: Ranges, weights: Tensors) -> Plan:
    """The plan with the bits that each layer's accumulator needs on its worst input, given these weights."""
    needed = {}
    for node in plan.graph.live_nodes:
        if node.name in plan.integer_nodes and isinstance(node.op, WeightedOp):
            site = plan.site(node)
            with jax.enable_x64(True):
                bound = node.op.accumulator_bound(site, derive.operands(node, qparams, weights))
            needed[node.name] = bound.bit_length() + 1
            if needed[node.name] > (limit := plan.target.accumulator_bits(site)):
                raise QjaxError(
                    f"The accumulator of {node.name!r} can reach {bound}, which takes {needed[node.name]} bits, "
                    f"but the {plan.target.name} target has {limit}. Give the layer fewer bits with overrides."
                )
            if needed[node.name] > (limit := plan.accumulator_limits.get(node.name, limit)):
                raise QjaxError(
                    f"The accumulator of {node.name!r} can reach {bound}, which takes {needed[node.name]} bits, "
                    f"but accumulator_bits is {limit}. Raise it for this layer with overrides."
                )
    return plan.replace(accumulator_bits=needed)


def check_finite(tensors: Mapping[str, Any], what: str) -> None:
    for name, value in tensors.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
            raise QjaxError(f"{what} {name!r} holds NaN or infinity.")
