"""SmoothQuant."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field

from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.graph.graph import Node, claim_name
from qjax.graph.target import Target
from qjax.methods.blocks import changeable
from qjax.methods.channels import (
    dense_readers,
    is_dense_layer,
    norm_vectors,
    scaling_node,
    with_scales_moved,
)
from qjax.methods.method import Method
from qjax.passes.tidy import rebuild
from qjax.ranges.statistics import Statistics, channel_extremes
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.place import Settings
from qjax.readings.stepwise import activations
from qjax.schemes import Scheme

# A channel that is quiet on the calibration data may not be so on other data, so it counts as at least
# this share of the median one.
_FLOOR = 1 / 4
# Beyond these, channels fit their calibration so tightly that other data clips.
_ALPHAS = np.linspace(0, 0.8, 9)


class Smooth(Method):
    """Moves the outliers of a dense layer's input into its weights: `x·W = (x / s)·(s W)`.

    For each input channel, `s = max|x|^alpha / max|W|^(1 - alpha)`. The division is folded into the norm
    that makes x, if only dense layers read that. Otherwise, given `product_inputs`, it becomes a node
    "NAME:smooth" on the way into that scheme. Tied weights stay as they are.

    It follows SmoothQuant (Xiao et al. 2022, arXiv 2211.10438).

    Attributes:
        alpha: 0 leaves all the difficulty with the activations, and 1 moves all of it to the weights. With
            None, each tensor gets the one that leaves the least noise in the layers' outputs, from rounding
            and from clipping examples that had no part in the scale.
    """

    name = "smooth"

    alpha: float | None = Field(default=None, ge=0, le=1)

    def restructure(self, model: Model, settings: Mapping[str, Settings], target: Target) -> Model:
        if not target.unrestricted:  # no runtime has the nodes that this adds
            return model
        graph, params = model.graph, dict[str, Any]()
        taken, nodes = graph.names(), []
        scaled: dict[str, str] = {}

        for node in graph.nodes:
            if is_dense_layer(model, node) and settings[node.name].reads and settings[node.name].weights:
                x, source = node.inputs[0], graph.producers.get(node.inputs[0])
                if x not in scaled and not (source and _smoothed_layers(model, source)):
                    name = scaled[x] = claim_name(f"{source.name if source else x}:smooth", taken)
                    scaling, vectors = scaling_node(name, x, model.stored[node.inputs[1]].shape[0], taken)
                    nodes.append(scaling)
                    params |= vectors
                node = node.replace(inputs=(scaled.get(x, x), *node.inputs[1:]))
            nodes.append(node)
        return rebuild(model, nodes, params)

    def rewrite(self, task: Task) -> Model:
        model = task.model
        changeable(
            model.graph, [node for node in model.graph.live_nodes if node.op.kind == "dense"], self.name
        )
        found = {node: layers for node in model.graph.live_nodes if (layers := _smoothed_layers(model, node))}
        found = {
            node: layers
            for node, layers in found.items()
            if any(task.plan.scheme(layer.inputs[0]) or layer.name in task.plan.dynamic for layer in layers)
            if task.plan.pinned.isdisjoint(name for layer in layers for name in layer.inputs[:2])
            if node.output not in task.plan.pinned
        }
        seen = channel_extremes(task, tuple(node.output for node in found))
        samples = _sample(task, found) if found and self.alpha is None else {}
        for node, layers in found.items():
            weights = [layer.inputs[1] for layer in layers]
            rows = np.max([np.abs(np.asarray(model.stored[name])).max(axis=1) for name in weights], axis=0)
            own, alpha = seen[node.output], self.alpha
            if alpha is None:
                alpha = _best_alpha(task, layers, own, samples[node.output], rows)
            scale = balancing_scale(own.lo, own.hi, rows, alpha)
            model = with_scales_moved(model, scale, node.inputs[1:3], weights)
        return model


def _sample(task: Task, found: Mapping[Node, list[Node]]) -> dict[str, np.ndarray]:
    """What each node gives on one batch, as rows `[positions, channels]`."""
    inputs = task.data.sample(task.data.batch_size).inputs
    values = dict(activations(task.model, inputs, [node.output for node in found]))
    padding = find_padding(task.model, inputs)
    real = (
        without_padding(np.asarray(values[node.output]), padding_at(task.model, layers[0], padding))
        for node, layers in found.items()
    )
    return {node.output: x.reshape(-1, x.shape[-1]) for node, x in zip(found, real, strict=True)}


def balancing_scale(lo: np.ndarray, hi: np.ndarray, rows: np.ndarray, alpha: float) -> np.ndarray:
    return _relative(np.maximum(-lo, hi)) ** alpha / _relative(rows) ** (1 - alpha)


def _best_alpha(task: Task, layers: list[Node], seen: Statistics, x: np.ndarray, rows: np.ndarray) -> float:
    alphas = _ALPHAS.tolist()
    noise = np.array(
        [_rounding(task, layers, seen, x, balancing_scale(seen.lo, seen.hi, rows, a)) for a in alphas]
    )
    static = [layer.inputs[1] for layer in layers if task.plan.scheme(layer.inputs[0])]
    if static and len(x) > 1:
        gains = np.sum(
            [np.square(np.asarray(task.model.stored[name])).sum(axis=1) for name in static], axis=0
        )
        first, second = np.array_split(x, 2)
        noise += (_clipping(first, second, rows, gains) + _clipping(second, first, rows, gains)) / 2
    return alphas[np.argmin(noise)]


def _clipping(fitted: np.ndarray, unseen: np.ndarray, rows: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """For each alpha, the output noise from clipping `unseen` to a scale and range found on `fitted`.

    A channel that fires rarely, as one for a single class does, looks quiet and would be amplified.
    """
    lo, hi, noise = fitted.min(axis=0, initial=0), fitted.max(axis=0, initial=0), []
    positions, channels = np.nonzero((unseen < lo) | (unseen > hi))
    beyond = unseen[positions, channels]
    for alpha in _ALPHAS.tolist():
        scale = balancing_scale(lo, hi, rows, alpha)
        kept = np.clip(beyond, (lo / scale).min() * scale[channels], (hi / scale).max() * scale[channels])
        noise.append(np.square(beyond - kept, dtype=np.float64) @ gains[channels] / len(unseen))
    return np.array(noise)


def _rounding(task: Task, layers: list[Node], seen: Statistics, x: np.ndarray, scale: np.ndarray) -> float:
    """The layers' output noise from rounding: `(step(x)² · |W|² + |x|² · step(W)²) / 12`."""
    x, total = x / scale, 0.0
    power = np.square(x, dtype=np.float64).sum(axis=1).mean()
    for layer in layers:
        weight = np.asarray(task.model.stored[layer.inputs[1]]) * scale[:, None]
        if tokens := task.plan.dynamic.get(layer.name):
            steps = _squared_steps(tokens, x.T)
        else:
            extremes = np.concatenate([seen.lo / scale, seen.hi / scale])
            steps = _squared_steps(task.plan.scheme(layer.inputs[0]), extremes[:, None])
        total += steps * float(np.vdot(weight, weight))
        total += power * _squared_steps(task.plan.scheme(layer.inputs[1]), weight) * weight.shape[1]
    return total / 12


def _squared_steps(scheme: Scheme | None, columns: np.ndarray) -> float:
    """The mean squared step of an even grid over each column, or over all if the scheme has one scale."""
    if scheme is None:
        return 0.0
    axis = None if scheme.granularity == "tensor" else 0
    below, above = -columns.min(axis, initial=0), columns.max(axis, initial=0)
    span = 2 * np.maximum(below, above) if scheme.symmetric else below + above
    return float(np.square(span / 2**scheme.bits, dtype=np.float64).mean())


def _relative(reach: np.ndarray) -> np.ndarray:
    typical = np.median(reach[reach > 0]) if reach.any() else 1
    return np.maximum(reach / typical, _FLOOR).astype(np.float32)


def _smoothed_layers(model: Model, node: Node) -> list[Node]:
    """The layers that read a norm, if a scale can move from its gamma and beta into all of them."""
    return dense_readers(model, node.output) if norm_vectors(model, node) else []
