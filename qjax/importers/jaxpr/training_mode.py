"""Notices a model that was left in training mode, whose results no quantized copy could reproduce."""

import warnings
from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params

from qjax.analysis.axes import batch_axes
from qjax.errors import QjaxWarning
from qjax.importers.jaxpr.calls import body_and_constants
from qjax.ops.pooling import Mean, Sum
from qjax.readings.model import Model

_ADVICE = (
    "If it is in training mode, trace it in inference mode: after module.eval() in Flax NNX, with "
    "use_running_average=True and deterministic=True in Linen, or through eqx.nn.inference_mode in Equinox."
)


def warn_of_training_mode(jaxpr: Any, model: Model) -> None:
    """`model` is the jaxpr's graph before any pass. A draw from a stored key has been folded away there."""
    if any(name in ("random_bits", "threefry2x32") for name in _primitives(body_and_constants(jaxpr)[0])):
        problem = "draws random numbers, as dropout does, and the model would repeat the same ones"
    elif _sums_over_examples(model):
        problem = "sums over its examples, as batch norm does in training, so results depend on the batch"
    else:
        return
    warnings.warn(f"The function {problem}. {_ADVICE}", QjaxWarning, stacklevel=3)


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(body_and_constants(inner)[0])


def _sums_over_examples(model: Model) -> bool:
    sums = [node for node in model.graph.live_nodes if isinstance(node.op, Sum | Mean)]
    axes = batch_axes(model) if sums else {}
    return any(set(node.op.axes) & axes.get(node.inputs[0], set()) for node in sums)  # type: ignore[attr-defined]
