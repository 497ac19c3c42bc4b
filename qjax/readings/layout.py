"""How an integer model's weights lie in a GPU's memory. Their shapes, values and files do not change."""

import jax
import jax.numpy as jnp
from jax import Array

from qjax import devices
from qjax.kernels.tensor_cores import by_columns
from qjax.readings.integer import IntegerModel

# Laying out a smaller matrix is not worth its compilation.
_LARGE = 2**19


def laid_out(model: IntegerModel) -> IntegerModel:
    """The same model. On a GPU, the matrices that its dense layers multiply as bytes lie by columns."""
    # A layout commits an array to its device, so that it could not follow a batch to other GPUs.
    if len(gpus := {*devices.accelerators()}) != 1 or jax.process_count() > 1:
        return model
    plan, weights = model.plan, dict(model.weights)
    for node in plan.graph.live_nodes:
        if node.op.kind == "dense" and (node.name in plan.integer_nodes or node.name in plan.dynamic):
            w = weights.get(node.inputs[1])
            if not isinstance(w, Array) or isinstance(w, jax.core.Tracer) or w.devices() != gpus:
                continue
            if w.dtype == jnp.int8 and w.size >= _LARGE and devices.passes_trial("columns"):
                weights[node.inputs[1]] = by_columns(w)
    return IntegerModel(plan, weights, model.scales, model.zero_points, model.constants)
