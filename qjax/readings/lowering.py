"""`lower`: from the simulation to integer tensors, with a proof that no accumulator overflows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qjax.devices import check_devices
from qjax.errors import QjaxError
from qjax.graph.op import WeightedOp
from qjax.readings import encoding
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.integer import IntegerModel, assemble
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.readings.simulated import SimulatedModel, in_force


def lower(sim: SimulatedModel) -> IntegerModel:
    """The integer model whose outputs equal the simulation's, bit for bit."""
    if not isinstance(sim, SimulatedModel):
        raise QjaxError(f"lower takes the SimulatedModel from qjax.quantize, not {type(sim).__name__}.")
    check_devices(sim)
    check_finite(sim.params["weights"], "Weight")
    check_finite(sim.params["ranges"], "The range of")
    sim = SimulatedModel(sim.plan.replace(graph=sim.graph.forward_only(), train=None), sim.params)
    qparams, weights = encode_weights(sim)
    plan = prove_accumulators(sim.plan, qparams, weights)
    return IntegerModel(plan, *assemble(by_width(plan), qparams, weights).tree_flatten()[0])


def by_width(plan: Plan) -> Plan:
    """The same program. Kernels only ask whether a sum fits 32 bits, so these plans share compilations."""
    widths = {name: 32 if bits <= 32 else 64 for name, bits in plan.accumulator_bits.items()}
    return plan.replace(accumulator_bits=widths)


@jax.jit
def encode_weights(sim: SimulatedModel) -> tuple[ParamsByTensor, Tensors]:
    """The parameters in force, and each constant as the integer model holds it."""
    floats, qparams = in_force(sim)
    return qparams, encoding.encode_constants(sim.plan, qparams, floats, keys={})


def accumulator_bounds(plan: Plan, qparams: ParamsByTensor, weights: Tensors) -> dict[str, tuple[int, int]]:
    """By weighted node, what its accumulator reaches on the worst input, and the bits that this takes."""
    bounds = {}
    for node in plan.graph.live_nodes:
        if node.name in plan.integer_nodes and isinstance(node.op, WeightedOp):
            with jax.enable_x64(True):
                reach = node.op.accumulator_reach(
                    plan.site(node), encoding.operands(plan, node, qparams, weights)
                )
            bound = int(reach.max(initial=0))
            bounds[node.name] = bound, bound.bit_length() + 1
    return bounds


def prove_accumulators(plan: Plan, qparams: ParamsByTensor, weights: Tensors) -> Plan:
    """The plan with the bits that each layer's accumulator needs, given these weights."""
    check_devices(qparams, weights)  # every importer of an integer model comes this way
    bounds = accumulator_bounds(plan, qparams, weights)
    for node in (node for node in plan.graph.live_nodes if node.name in bounds):
        bound, bits = bounds[node.name]
        overflow = f"The accumulator of {node.name!r} can reach {bound}, which takes {bits} bits"
        if bits > (limit := plan.target.accumulator_bits(plan.site(node))):
            raise QjaxError(
                f"{overflow}, but the {plan.target.name} target has {limit}. "
                "Give the layer fewer bits with overrides."
            )
        if bits > (limit := plan.accumulator_limits.get(node.name, limit)):
            raise QjaxError(
                f"{overflow}, but accumulator_bits is {limit}. Raise it for this layer with overrides."
            )
    return plan.replace(accumulator_bits={name: bits for name, (_, bits) in bounds.items()})


def check_finite(tensors: Mapping[str, Any], what: str) -> None:
    for name, value in tensors.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
            raise QjaxError(f"{what} {name!r} holds NaN or infinity.")
