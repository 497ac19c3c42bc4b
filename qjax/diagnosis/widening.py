"""What the whole model gains when its most harmful layers get more bits, and the overrides for that."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qjax.batching.batches import Batches
from qjax.diagnosis.sensitivity import Rounded, layer_name, scores
from qjax.graph.graph import Node
from qjax.graph.op import Role
from qjax.readings.model import Model
from qjax.readings.plan import Plan
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import Scheme

# Nodes that placing quantizers adds, which no override can name.
_ADDED = (":quantize", ":requantize", ":initial")


class _Change(NamedTuple):
    name: str
    fields: dict[str, str]
    tensors: set[str]  # that it makes finer


def widenings(
    sim: SimulatedModel, reference: Model, data: Batches, ranked: Sequence[str]
) -> list[tuple[int, float, float, dict[str, Any]]]:
    """For the first 0, 1, 2, 4, ... of the `ranked` layers that can be wider: the scores, and the overrides.

    Four or eight more bits leave little error, so a wider tensor is measured as one that is not rounded.
    """
    plan = sim.plan
    by_layer = {layer: change for layer, change in _changes(plan) if change.fields}
    changes = [by_layer[layer] for layer in ranked if layer in by_layer]
    counts = sorted({0, len(changes), *(2**power for power in range(len(changes).bit_length()))})
    finer = [{name for change in changes[:count] for name in change.tensors} for count in counts]
    trials = [
        Rounded({name for name in plan.graph.tensors if plan.grid(name) not in left}, plan.by_token)
        for left in finer
    ]
    found = scores(sim, reference, data, trials, "Widening layers")
    return [
        (count, *pair, {change.name: dict(change.fields) for change in changes[:count]})
        for count, pair in zip(counts, found, strict=True)
    ]


def _changes(plan: Plan) -> Iterator[tuple[str, _Change]]:
    graph = plan.graph
    for name in graph.input_names:
        wider = _wider(plan, name)
        yield layer_name(plan, name), _Change(name, {"activations": wider} if wider else {}, {name})
    for node in (node for node in graph.live_nodes if not node.name.endswith(_ADDED)):
        fields, tensors = {}, set()
        constants = {x: node.op.role(i) for i, x in enumerate(node.inputs) if graph.is_constant(x)}
        weights = {name for name, role in constants.items() if role is Role.WEIGHT and name in plan.schemes}
        if any(plan.schemes[name].bits < 8 for name in weights):
            fields["weights"], tensors = "int8", set(weights)
        if wider := _wider(plan, node.output):
            fields["activations"] = wider
            tensors |= {node.output, *(constants.keys() & plan.schemes.keys() - weights)}
        yield node.name, _Change(node.name, fields, tensors)


def _wider(plan: Plan, tensor: str) -> str | None:
    """The next scheme for an activation, if it has its own and the target can make and read that one."""
    scheme, target = plan.schemes.get(tensor), plan.target
    if scheme is None or tensor in plan.tied or scheme.bits > 8:
        return None
    name = target.activations.name if scheme.bits < 8 else "int16"
    wider = target.adapt(Scheme.parse(name).replace(granularity=scheme.granularity))

    def is_refused(node: Node) -> bool:
        own = [plan.grid(x) == tensor for x in (*node.inputs, node.output)]
        if not any(own):
            return False
        site = plan.site(node)
        *inputs, output = (
            wider if is_own else old for is_own, old in zip(own, (*site.inputs, site.output), strict=True)
        )
        return bool(target.objection(dataclasses.replace(site, inputs=tuple(inputs), output=output)))

    return None if any(map(is_refused, plan.graph.live_nodes)) else name
