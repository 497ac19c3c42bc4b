"""What each layer costs when it alone is quantized. The layer's index is data, so all share one program."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.analysis.decibels import decibels
from qjax.batching.batches import Batches
from qjax.batching.rows import examples_first
from qjax.graph.graph import Node
from qjax.graph.interpreter import interpret
from qjax.metrics.counted import powers, real_places, total
from qjax.progress import track
from qjax.ranges.known import with_tied
from qjax.readings.model import Model, constant_values, is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors, over_batch
from qjax.readings.simulated import SimulatedModel, in_force
from qjax.schemes.params import decode, encode

_NO_LAYER = -1


def layer_tensors(plan: Plan) -> dict[str, list[str]]:
    """By name, the inputs and nodes that have a quantizer, each with its constants and its output."""
    graph = plan.graph
    nodes = {node.name: (*filter(graph.is_constant, node.inputs), node.output) for node in graph.live_nodes}
    layers = {f"{name} (input)" if name in nodes else name: (name,) for name in graph.input_names} | nodes
    return {
        name: own
        for name, own in with_tied(plan, layers).items()
        if name in plan.by_token or any(t in plan.schemes for t in own)
    }


def sensitivities(sim: SimulatedModel, reference: Model, data: Batches) -> list[tuple[str, float, float]]:
    """For each layer, the SQNR of the worst output, and how often the first output's top class stays."""
    names = list(layer_tensors(sim.plan))
    quantized, sums = _quantized_constants(sim), [np.zeros(())] * len(names)
    for batch in track(data, "Measuring sensitivity", data.count):
        real = real_places(batch)
        exact = _outputs(quantized, reference, batch.inputs, _NO_LAYER)
        for index in range(len(names)):
            outputs = _outputs(quantized, reference, batch.inputs, index)
            sums[index] = sums[index] + np.asarray(_compare(exact, outputs, real), np.float64)
    return [
        (name, min((decibels(*pair) for pair in noise), default=np.nan), same / count if count else np.nan)
        for name, ((same, count), *noise) in zip(names, sums, strict=True)
    ]


@jax.jit
def _quantized_constants(sim: SimulatedModel) -> SimulatedModel:
    """The same plan, holding every constant's quantized value and the ranges in force."""
    floats, qparams = in_force(sim)
    rounded = {
        name: decode(qparams[name], encode(qparams[name], floats[name])) for name in floats if name in qparams
    }
    return SimulatedModel(sim.plan, {"weights": floats | rounded, "ranges": qparams})


@jax.jit
def _outputs(quantized: SimulatedModel, reference: Model, inputs: Tensors, layer: int) -> tuple[Array, ...]:
    plan, weights, qparams = quantized.plan, quantized.params["weights"], quantized.params["ranges"]
    graph = plan.graph
    layers, chosen = layer_tensors(plan), dict[str, Any]()
    for index, own in enumerate(layers.values()):  # an embedding and a head may share a table
        chosen |= {name: chosen.get(name, False) | (layer == index) for name in own}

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
            read[node.inputs[0]] = jnp.where(layer == list(layers).index(node.name), rounding.rounded(x), x)
        return gated(node.output, node.apply(read))

    def forward(inputs: Tensors) -> Tensors:
        tensors = {name: gated(name, x) for name, x in (constant_values(reference) | inputs).items()}
        return interpret(graph.live_nodes, tensors, step)

    names = sorted(graph.outputs, key=lambda name: name not in graph.results)
    return examples_first(reference, names, over_batch(graph, forward, inputs, names))


@jax.jit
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
