"""What it costs to quantize only some of a model. The choice is data, so all trials share one program."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.analysis.decibels import decibels
from qjax.batching.batches import Batches
from qjax.batching.rows import examples_first
from qjax.graph.graph import Node
from qjax.graph.interpreter import interpret
from qjax.metrics.counted import powers, real_places, total
from qjax.programs import SMALL, program
from qjax.progress import track
from qjax.ranges.known import with_tied
from qjax.readings.model import Model, constant_values, is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors, over_batch
from qjax.readings.simulated import SimulatedModel, in_force
from qjax.schemes.params import decode, encode


class Rounded(NamedTuple):
    """What one trial rounds: tensors, and the inputs of these layers by token."""

    tensors: Container[str]
    by_token: Container[str]


def layer_name(plan: Plan, given: str) -> str:
    """That of one of the model's inputs, which a node may have too."""
    return f"{given} (input)" if any(node.name == given for node in plan.graph.live_nodes) else given


def layer_tensors(plan: Plan) -> dict[str, list[str]]:
    """By name, the inputs and nodes that have a quantizer, each with its constants and its output."""
    graph = plan.graph
    nodes = {node.name: (*filter(graph.is_constant, node.inputs), node.output) for node in graph.live_nodes}
    layers = {layer_name(plan, name): (name,) for name in graph.input_names} | nodes
    return {
        name: own
        for name, own in with_tied(plan, layers).items()
        if name in plan.by_token or any(t in plan.schemes for t in own)
    }


def sensitivities(sim: SimulatedModel, reference: Model, data: Batches) -> list[tuple[str, float, float]]:
    """The scores of each layer when it alone is quantized."""
    layers = layer_tensors(sim.plan)
    trials = [Rounded(own, [name]) for name, own in layers.items()]
    found = scores(sim, reference, data, trials, "Measuring sensitivity")
    return [(name, *pair) for name, pair in zip(layers, found, strict=True)]


def scores(
    sim: SimulatedModel, reference: Model, data: Batches, trials: Sequence[Rounded], title: str
) -> list[tuple[float, float]]:
    """For each trial, the SQNR of the worst output, and how often the first output's top class stays."""
    quantized, sums = _quantized_constants(sim), [np.zeros(())] * len(trials)
    nothing, *switches = (_switches(sim.plan, trial) for trial in (Rounded((), ()), *trials))
    for batch in track(data, title, data.count):
        real = real_places(batch)
        exact = _outputs(quantized, reference, batch.inputs, nothing)
        for index, on in enumerate(switches):
            outputs = _outputs(quantized, reference, batch.inputs, on)
            sums[index] = sums[index] + np.asarray(_compare(exact, outputs, real), np.float64)
    return [
        (min((decibels(*pair) for pair in noise), default=np.nan), same / count if count else np.nan)
        for (same, count), *noise in sums
    ]


def _switched(plan: Plan) -> list[str]:
    """The tensors that a trial can round. A bias is among them, since methods move it with its weights."""
    return sorted({*plan.schemes, *(name for own in layer_tensors(plan).values() for name in own)})


def _switches(plan: Plan, trial: Rounded) -> np.ndarray:
    on = [name in trial.tensors for name in _switched(plan)]
    return np.array([*on, *(name in trial.by_token for name in sorted(plan.by_token))], bool)


@program(quick=SMALL)
def _quantized_constants(sim: SimulatedModel) -> SimulatedModel:
    """The same plan, holding every constant's quantized value and the ranges in force."""
    floats, qparams = in_force(sim)
    rounded = {
        name: decode(qparams[name], encode(qparams[name], floats[name])) for name in floats if name in qparams
    }
    return SimulatedModel(sim.plan, {"weights": floats | rounded, "ranges": qparams})


@program
def _outputs(quantized: SimulatedModel, reference: Model, inputs: Tensors, on: Array) -> tuple[Array, ...]:
    plan, weights, qparams = quantized.plan, quantized.params["weights"], quantized.params["ranges"]
    graph = plan.graph
    chosen = {name: on[index] for index, name in enumerate(_switched(plan))}
    by_token = {name: on[index] for index, name in enumerate(sorted(plan.by_token), len(chosen))}

    def gated(name: str, x: Array) -> Array:
        if name in chosen and name in weights:
            return jnp.where(chosen[name], weights[name], x)
        if name in plan.schemes:
            return jnp.where(chosen[name], decode(qparams[name], encode(qparams[name], x)), x)
        return x

    def step(node: Node, tensors: Mapping[str, Array]) -> Array:
        read = {name: tensors[name] for name in node.reads}
        if rounding := plan.by_token.get(node.name):
            x = read[node.inputs[0]]
            read[node.inputs[0]] = jnp.where(by_token[node.name], rounding.rounded(x), x)
        return gated(node.output, node.apply(read))

    def forward(inputs: Tensors) -> Tensors:
        tensors = {name: gated(name, x) for name, x in (constant_values(reference) | inputs).items()}
        return interpret(graph.live_nodes, tensors, step)

    names = sorted(graph.outputs, key=lambda name: name not in graph.results)
    return examples_first(reference, names, over_batch(graph, forward, inputs, names))


@program(quick=SMALL)
def _compare(exact: tuple[Array, ...], outputs: tuple[Array, ...], real: Array) -> Array:
    """Rows of two sums: agreeing and all predictions, then each float output's signal and noise."""
    first, ours = exact[0], outputs[0]
    if is_float(first) and (first.ndim < 2 or first.shape[-1] == 1):
        agreement = jnp.zeros(2)
    else:
        same = first.argmax(-1) == ours.argmax(-1) if is_float(first) else first == ours
        agreement = jnp.stack([total(same, real), total(jnp.ones_like(same), real)])
    noise = (powers(a, b, real) for a, b in zip(exact, outputs, strict=True) if is_float(a))
    return jnp.stack([agreement, *noise])
