"""Measures the statistics of batch norms again, on the quantized network (Nagel et al. 2022, 2203.11086)."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax import sharding
from qjax.batching.rows import Batch, sharded
from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.weights import batch_norms, frozen_by, sources
from qjax.programs import program
from qjax.readings.reading import Tensors, compute
from qjax.readings.simulated import SimulatedModel
from qjax.training.settings import Train


def normalized(graph: Graph, settings: Train) -> dict[tuple[str, ...], list[str]]:
    """For each stored mean and variance that is not frozen, the tensors that they normalize."""

    def stored(name: str) -> str | None:
        while (node := graph.producers.get(name)) and node.op.kind in ("identity", "stop_gradient"):
            name = node.inputs[0]
        return None if node or name in graph.input_names else name

    frozen, found = frozen_by(graph, settings.freeze), dict[tuple[str, ...], list[str]]()
    for node in batch_norms(graph):
        if graph.is_constant(node.output) or not frozen.isdisjoint(sources(graph, node.inputs[3:])):
            continue
        pair = tuple(filter(None, map(stored, node.inputs[3:])))
        if len(set(pair)) < 2 or any(other != pair and {*other} & {*pair} for other in found):
            raise QjaxError(
                f"The batch norm {node.name!r} has no stored statistics of its own to estimate. Freeze it."
            )
        found.setdefault(pair, []).append(node.inputs[0])
    if not found:
        raise QjaxError(
            "batch_norm_batches finds no batch norm that is neither folded nor frozen. "
            "Remove it, or set fold_batch_norm=False."
        )
    return found


@program(static="names", shared=True)
def _moments(sim: SimulatedModel, inputs: Tensors, names: tuple[str, ...]) -> dict[str, tuple[Any, ...]]:
    rows = (x.reshape(-1, x.shape[-1]) for x in compute(sim, inputs, names))
    return {name: (len(x), x.mean(axis=0), x.var(axis=0)) for name, x in zip(names, rows, strict=True)}


def estimated(sim: SimulatedModel, settings: Train, batches: Sequence[Batch]) -> SimulatedModel:
    """One batch norm after another, since each changes what the later ones see."""
    found = normalized(sim.graph, settings)
    names = tuple(name for inputs in found.values() for name in inputs)
    for pair, inputs in found.items():
        copies = sharding.replicate(sim)
        seen = [
            sharding.gather(_moments(copies, sharded(sim.graph, batch.inputs), names)) for batch in batches
        ]
        counts, means, variances = (
            np.array([s[x][i] for s in seen for x in inputs], float) for i in range(3)
        )
        mean = np.average(means, axis=0, weights=counts)
        variance = np.average(variances + np.square(means - mean[None]), axis=0, weights=counts)
        new = dict(zip(pair, jax.device_put([np.float32(mean), np.float32(variance)]), strict=True))
        ranges = {
            name: scheme.params(*scheme.observe(new[source]))
            for name, scheme in sim.plan.schemes.items()
            if name not in sim.plan.pinned
            for source in sources(sim.graph, [name]) & new.keys()
        }
        sim = SimulatedModel(
            sim.plan, {"weights": sim.params["weights"] | new, "ranges": sim.params["ranges"] | ranges}
        )
    return sim
