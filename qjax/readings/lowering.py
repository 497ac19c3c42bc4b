"""`lower`: from the simulation to integer tensors, with a proof that no accumulator overflows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qjax.devices import check_devices
from qjax.errors import QjaxError
from qjax.graph.deferred import Deferred, any_deferred, loaded
from qjax.graph.op import WeightedOp
from qjax.programs import program
from qjax.progress import track
from qjax.readings import encoding, streamed
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.integer import IntegerModel, assemble
from qjax.readings.layout import laid_out
from qjax.readings.model import stored_constants
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.readings.simulated import SimulatedModel, in_force, unquantized
from qjax.schemes.params import encode


def lower(sim: SimulatedModel) -> IntegerModel:
    """Turns a simulation into integer tensors, and proves that no accumulator can overflow.

    Args:
        sim: The result of `quantize`, trained further or not.

    Returns:
        The integer model, whose outputs equal those of an exact simulation bit for bit.

    Raises:
        QjaxError: If some input could overflow a layer's accumulator, or if a weight or a range is not
            finite.
    """
    if not isinstance(sim, SimulatedModel):
        raise QjaxError(f"lower takes the SimulatedModel from qjax.quantize, not {type(sim).__name__}.")
    check_finite(sim.stored["weights"], "Weight")
    check_finite(sim.stored["ranges"], "The range of")
    sim = SimulatedModel(sim.plan.replace(graph=sim.graph.forward_only(), train=None), sim.stored)
    if any_deferred(sim.stored["weights"]):
        return _lower_in_turn(sim)
    check_devices(sim)
    return _assembled(sim.plan, *encode_weights(sim))


def _assembled(plan: Plan, qparams: ParamsByTensor, weights: Tensors) -> IntegerModel:
    plan = prove_accumulators(plan, qparams, weights)
    return laid_out(assemble(plan, qparams, weights))


def _lower_in_turn(sim: SimulatedModel) -> IntegerModel:
    """Each weight is read, rounded and packed before the next."""
    qparams, floats = sim.qparams, stored_constants(unquantized(sim))
    names, rest = streamed.apart(sim.plan, floats)

    def stored(name: str) -> Any:
        if name not in qparams:
            return loaded(floats[name])
        codes = (streamed.codes_of if isinstance(floats[name], Deferred) else encode)(
            qparams[name], floats[name]
        )
        return streamed.packed(qparams[name].scheme, codes) if name in names else codes

    read = encoding.read_constants(sim.plan)
    weights = {name: stored(name) for name in track(read, "Packing weights", len(read))}
    large = {
        name: weights.pop(name)
        for name in read
        if name in names or (isinstance(floats[name], Deferred) and name not in qparams)
    }
    own = {name: qparams.pop(name) for name in names}
    model = _assembled(rest, qparams, encoding.with_integer_biases(rest, qparams, weights))
    return IntegerModel(
        model.plan.replace(schemes=sim.plan.schemes),
        model.weights | large,
        model.scales | {name: params.scale for name, params in own.items()},
        model.zero_points | encoding.integer_zero_points(own),
        model.constants,
    )


def encode_weights(sim: SimulatedModel) -> tuple[ParamsByTensor, Tensors]:
    """The parameters in force, and each constant as the integer model holds it."""
    qparams, weights = _encode_weights(sim)
    return encoding.with_schemes(sim.plan, qparams), weights


@program(shared=True)
def _encode_weights(sim: SimulatedModel) -> tuple[ParamsByTensor, Tensors]:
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
    """A deferred weight is checked whenever it is read."""
    for name, value in tensors.items():
        if not isinstance(value, Deferred) and not all(
            np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)
        ):
            raise QjaxError(f"{what} {name!r} holds NaN or infinity.")
