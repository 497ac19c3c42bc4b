"""What training minimizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from qjax.batching.batches import Batches
from qjax.batching.rows import batch_first, example_axis, examples_first
from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.op import WeightedOp
from qjax.ops.softmax import LogSoftmax, Softmax
from qjax.readings.model import Model, infer_specs, is_float
from qjax.readings.reading import compute, unwrap
from qjax.readings.simulated import SimulatedModel, in_force
from qjax.schemes import scaling
from qjax.schemes.params import fake_quantize
from qjax.training.settings import Learning


class Objective(NamedTuple):
    """A loss on some tensors: `loss(simulated, float, labels)`. Under `jit`, what it ignores is not run."""

    tensors: tuple[str, ...]
    loss: Callable[[Sequence[Array], Sequence[Array], Array | None], Array]


def logits_of(graph: Graph, output: str) -> str:
    """The input of a final softmax, where gradients are still informative; else the output itself."""
    node = graph.producers.get(output)
    is_softmax = node and isinstance(node.op, Softmax | LogSoftmax) and node.op.axis in (-1, 1)
    return node.inputs[0] if node and is_softmax and len(node.inputs) == 1 else output


def objective(model: Model, data: Batches, settings: Learning) -> Objective:
    """The loss that `settings` asks for, checked against the data."""
    if callable(own := settings.loss):
        return Objective(
            model.outputs,
            lambda ours, theirs, labels: own(unwrap(tuple(ours)), unwrap(tuple(theirs)), labels),
        )
    specs, labels = infer_specs(model), data.example.labels
    has_classes = labels is not None and labels.dtype.kind in "iub"
    outputs = [name for name in model.outputs if is_float(specs[name])]
    if not outputs:
        raise QjaxError("The model has no float output to learn from. Trace it without its final argmax.")
    if settings.loss == "labels":
        if labels is None:
            raise QjaxError(
                f"loss='labels' needs labels, but the {data.what} has none. Add them, or distill."
            )
        answer = min(outputs, key=lambda name: name not in model.graph.results)
        tensor = logits_of(model.graph, answer) if has_classes else answer
        by_example = partial(examples_first, model, (answer,))
        (output,) = jax.eval_shape(by_example, compute.eval_shape(model, data.example.inputs, (tensor,)))
        if labels.size * (_logits_per_label(output.shape) if has_classes else 1) != output.size:
            raise QjaxError(
                f"Labels of shape {labels.shape[1:]} do not fit the output {output.shape[1:]}. "
                "Give classes as integers, or float targets in the output's shape."
            )
        return Objective((tensor,), _FromLabels(example_axis(model, answer)))

    tensors = tuple(logits_of(model.graph, name) for name in outputs)
    shapes = [shape_by_example(model, name) for name in outputs]
    classifies = [
        len(shape) == 2
        and shape[1] > 1
        and (tensor != output or has_classes)
        and output in model.graph.results
        for tensor, output, shape in zip(tensors, outputs, shapes, strict=True)
    ]
    axes = tuple(example_axis(model, name) for name in outputs)
    return Objective(tensors, _Distillation(axes, tuple(classifies), settings.temperature))


# Records and not closures, so that equal runs find each other's program.
@dataclass(frozen=True)
class _FromLabels:
    axis: int | None

    def __call__(self, ours: Sequence[Array], _: Sequence[Array], labels: Array | None) -> Array:
        return supervised(batch_first(ours[0], self.axis), labels)


@dataclass(frozen=True)
class _Distillation:
    axes: tuple[int | None, ...]
    classifies: tuple[bool, ...]
    temperature: float

    def __call__(self, ours: Sequence[Array], theirs: Sequence[Array], _: Array | None) -> Array:
        terms = zip(*(map(batch_first, x, self.axes) for x in (ours, theirs)), self.classifies, strict=True)
        return sum(
            divergence(a, b, self.temperature) if soft else relative_error(a, b) for a, b, soft in terms
        )  # type: ignore[return-value]


def shape_by_example(model: Model, tensor: str) -> tuple[int, ...]:
    """A tensor's shape on the example inputs, with the batch first, as labels have it."""
    return jax.eval_shape(partial(examples_first, model, (tensor,)), [infer_specs(model)[tensor]])[0].shape


def divergence(logits: Array, teacher: Array, temperature: float) -> Array:
    """T² · KL(softmax(teacher / T) ‖ softmax(logits / T)) (Hinton et al. 2015, arXiv 1503.02531)."""
    ours, theirs = (jax.nn.log_softmax(x / temperature) for x in (logits, teacher))
    return temperature**2 * (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1).mean()


def relative_error(values: Array, reference: Array) -> Array:
    """The squared error as a share of the reference's power."""
    power = jnp.maximum(jnp.square(reference).mean(), np.finfo(np.float32).tiny)
    return jnp.square(values - reference).mean() / power


def check_classes(labels: np.ndarray | None, output_shape: tuple[int, ...]) -> None:
    """Refuses an integer label that is no class. Indexing would take -1 for the last one."""
    if labels is None or is_float(labels):
        return
    last = max(_logits_per_label(output_shape), 2) - 1
    if (stray := labels[(labels < 0) | (labels > last)]).size:
        raise QjaxError(
            f"The label {stray[0]} is out of range: the model has the classes 0 to {last}. "
            "For regression, give labels as floats."
        )


def _logits_per_label(output_shape: tuple[int, ...]) -> int:
    """One logit stands for two classes."""
    return output_shape[-1] if len(output_shape) > 1 else 1


def supervised(outputs: Array, labels: Array | None) -> Array:
    assert labels is not None
    if is_float(labels):
        return jnp.square(outputs - labels.reshape(outputs.shape)).mean()
    if _logits_per_label(outputs.shape) == 1:
        truth = labels.reshape(outputs.shape).astype(jnp.float32)
        return optax.sigmoid_binary_cross_entropy(outputs, truth).mean()
    classes = labels.reshape(outputs.shape[:-1]).astype(jnp.int32)
    return optax.softmax_cross_entropy_with_integer_labels(outputs, classes).mean()


def distance_from_codes(sim: SimulatedModel) -> Array:
    """The mean of `((w - quantized w) / scale)²` over the layers' weights, with gradients to w alone.

    A weight whose best value lies between two codes flips between them for as long as training lasts. As a
    penalty, this pulls it to one (Nagel et al. 2022, arXiv 2203.11086). Weights outside the range stay free.
    """
    floats, qparams = in_force(sim)
    names = [node.inputs[1] for node in sim.graph.live_nodes if isinstance(node.op, WeightedOp)]
    total, count = jnp.float32(0), 0
    for name in (name for name in names if name in floats and name in qparams):
        weight, params = floats[name], lax.stop_gradient(qparams[name])
        scale, lo, hi = (
            scaling.spread(params.scheme, x, weight.shape) for x in (params.scale, *params.range)
        )
        steps = (weight - lax.stop_gradient(fake_quantize(params, weight))) / scale
        total += jnp.where((weight >= lo) & (weight <= hi), jnp.square(steps), 0).sum()
        count += weight.size
    return total / max(count, 1)
