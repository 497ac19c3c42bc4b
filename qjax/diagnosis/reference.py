"""The float side of a diagnosis: the simulation's graph, with the weights that it had before any rounding."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qjax.batching.batches import Batches
from qjax.display import first_few
from qjax.errors import QjaxError
from qjax.graph.op import WeightedOp
from qjax.pipeline import folded
from qjax.readings.model import Model, constant_values
from qjax.readings.reading import Tensors, compute
from qjax.readings.simulated import SimulatedModel, unquantized
from qjax.recipe import Recipe

# Folding changes a float model's outputs by less than this share of their norm.
_FOLDING_ERROR = 1e-3

_OWN_WEIGHTS = (
    "This model did not come straight from qjax.quantize, so it is measured against its own float weights. "
    "What a method or training changed in them does not count as error, unless you give reference=."
)
_AS_QUANTIZED = "Give as reference the SimulatedModel as qjax.quantize returned it."


def float_side(sim: SimulatedModel, reference: Any, data: Batches) -> tuple[Model, str | None]:
    """The model to measure `sim` against, and any reason to doubt the result."""
    if isinstance(reference, Model):
        found = next((own for own in _in_graph_of(sim, reference) if _agree(own, reference, data)), None)
        if found is None:
            raise QjaxError(
                "The weights of the reference do not fit this simulation. It is another model, or a method "
                f"has changed the graph. {_AS_QUANTIZED}"
            )
        return found, _moved(sim, found)
    if reference is None:
        weights = sim.params["weights"] | (sim.original_weights or {})
        return Model(sim.graph, weights), _OWN_WEIGHTS if sim.original_weights is None else None
    if not isinstance(reference, SimulatedModel):
        raise QjaxError(f"reference is a Model or a SimulatedModel, not {type(reference).__name__}.")
    if reference.original_weights is None or reference.graph.nodes != sim.graph.nodes:
        raise QjaxError(f"The reference has another graph, or has lost its first weights. {_AS_QUANTIZED}")
    return float_side(reference, None, data)


def _in_graph_of(sim: SimulatedModel, model: Model) -> Iterator[Model]:
    """The simulation's graph with the weights of `model`, folded in each way that a recipe may have asked."""
    own = sim.params["weights"]
    # A method may have added a bias.
    biases = (name for node in sim.graph.nodes if isinstance(node.op, WeightedOp) for name in node.inputs[2:])
    zeros: Tensors = {name: 0 * own[name] for name in biases if name in own}
    for folds in (True, False):
        weights = folded(model, Recipe(target=sim.plan.target, fold_batch_norm=folds)).params
        if all(name in own and own[name].shape == weight.shape for name, weight in weights.items()):
            yield Model(sim.graph, own | zeros | weights)


def _agree(a: Model, b: Model, data: Batches) -> bool:
    if (a.graph.input_shapes, a.outputs) != (b.graph.input_shapes, b.outputs):
        return False
    inputs = next(iter(data)).inputs
    results = ([np.asarray(y, np.float64) for y in compute(own, inputs, own.outputs)] for own in (a, b))
    return all(
        x.shape == y.shape and np.linalg.norm(x - y) <= _FOLDING_ERROR * np.linalg.norm(y)
        for x, y in zip(*results, strict=True)
    )


def _moved(sim: SimulatedModel, reference: Model) -> str | None:
    """A file does not say whether a method rescaled channels, but rounding moves a weight by under a step."""
    before, after = constant_values(reference), constant_values(unquantized(sim))
    moved = [
        repr(name)
        for name, params in sim.qparams.items()
        if name in before and name in sim.plan.schemes
        if np.mean(np.square(np.subtract(after[name], before[name]))) > np.mean(np.square(params.scale))
    ]
    if not moved:
        return None
    return (
        f"The weights {first_few(moved, 3)} lie over a step from the reference's. If training did not do "
        f"that, a method rescaled their channels, and only the errors of the outputs hold. {_AS_QUANTIZED}"
    )
