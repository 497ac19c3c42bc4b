"""Notices a model that was left in training mode, whose results no quantized copy could reproduce."""

import warnings
from typing import Any

from qjax.errors import QjaxWarning
from qjax.graph.shapes import batch_axes, graph_shapes
from qjax.importers.jaxpr.calls import equations
from qjax.ops.pooling import Mean, Sum
from qjax.readings.model import Model, infer_specs, is_float

_ADVICE = (
    "If it is in training mode, trace it in inference mode: after module.eval() in Flax NNX, with "
    "use_running_average=True and deterministic=True in Linen, or through eqx.nn.inference_mode in Equinox."
)


def warn_of_training_mode(jaxpr: Any, model: Model) -> None:
    """`model` is the jaxpr's graph before any pass. A draw from a stored key has been folded away there."""
    if any(equation.primitive.name in ("random_bits", "threefry2x32") for equation in equations(jaxpr)):
        problem = "draws random numbers, as dropout does, and the model would repeat the same ones"
    elif _sums_over_examples(model):
        problem = "sums over its examples, as batch norm does in training, so results depend on the batch"
    else:
        return
    warnings.warn(f"The function {problem}. {_ADVICE}", QjaxWarning, stacklevel=3)


def _sums_over_examples(model: Model) -> bool:
    sums = [(node.inputs[0], node.op) for node in model.graph.live_nodes if isinstance(node.op, Sum | Mean)]
    specs = infer_specs(model) if sums else {}
    shapes = graph_shapes(model.graph, specs) if sums else {}
    return any(is_float(specs[x]) and {*op.axes} & {*batch_axes(model.graph, shapes[x])} for x, op in sums)
