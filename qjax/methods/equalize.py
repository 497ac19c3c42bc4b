"""Cross-layer equalization with bias absorption."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import PositiveInt

from qjax.analysis.im2col import as_matrices, group_count
from qjax.graph.graph import Node
from qjax.methods.bias_correction import with_biases
from qjax.methods.blocks import changeable, layers
from qjax.methods.channels import Link, find_links
from qjax.methods.method import Method
from qjax.ops.conv import Conv
from qjax.programs import program
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors, compute

_SWEEPS = 20
# A channel this far below the largest on both sides is dead, and stays as it is.
_FLOOR = 1e-3
# A channel that is quiet on the calibration data may not be so on other data.
_ACTIVATION_FLOOR = 1 / 16
# Errors of weights add up over positions and those of activations do not, so per-tensor weights count more.
_BESIDE_WEIGHTS = 1 / 8


class _Channels(NamedTuple):
    """Statistics of an activation, by channel."""

    lowest: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    reach: np.ndarray  # the root of the mean fourth power: near the maximum, but steady


class Equalize(Method):
    """Divides each channel by `sqrt(r1 / r2)` where it is made, and multiplies it back where it is read.

    r2 is the channel's range in the weights that read it. r1 is its range in whatever has one scale for all
    channels: the activations, if there is calibration data, and per-tensor weights that make it.
    This passes through ReLU, pooling, flattening and residual sums. ReLU6 and tied weights stop it.

    It follows Nagel et al. 2019 (arXiv 1906.04721).

    Attributes:
        absorb: Moves the part of a channel that ReLU never cuts into the next layer's bias. It needs data.
        samples: The most calibration examples to use.
    """

    name = "equalize"

    absorb: bool = True
    samples: PositiveInt = 256

    def rewrite(self, task: Task) -> Model:
        changeable(task.model.graph, layers(task.model.graph), self.name)
        model, links = task.model, find_links(task.model, task.plan.pinned)
        seen = {} if task.calibration is None else _observe(task, links, self.samples)
        offsets = [(link, _offset(model, link, seen)) for link in links if self.absorb and seen]
        for link, offset in offsets:
            if offset.any():
                model = _absorbed(model, link, offset)
                for name in link.tensors:
                    seen[name] = seen[name]._replace(reach=seen[name].reach - offset)
        links = find_links(model, task.plan.pinned)
        params = {name: np.asarray(value) for name, value in model.params.items()}
        for link, scale in zip(links, _balance(task, params, links, seen), strict=True):
            _rescale(params, link, scale)
        return model.replace(params=jax.device_put(params))


def _observe(task: Task, links: list[Link], samples: int) -> dict[str, _Channels]:
    tensors = tuple((name, link.channels) for link in links for name in link.tensors)
    wanted = math.ceil(samples / task.data.batch_size)
    stride = max((task.data.count or 0) // wanted, 1)
    batches = track(itertools.islice(task.data, 0, wanted * stride, stride), "Equalizing")
    found = [jax.device_get(_moments(task.model, batch.inputs, tensors)) for batch in batches]
    seen = {}
    for name, _ in tensors:
        lowest, mean, second, fourth = np.stack([batch[name] for batch in found], axis=1).astype(np.float64)
        deviation = np.sqrt(np.maximum(second.mean(axis=0) - mean.mean(axis=0) ** 2, 0))
        seen[name] = _Channels(lowest.min(axis=0), mean.mean(axis=0), deviation, fourth.mean(axis=0) ** 0.25)
    # Calibration names the batch at fault if the model overflows.
    return seen if all(np.isfinite(channels).all() for channels in seen.values()) else {}


@program(static="tensors")
def _moments(model: Model, inputs: Tensors, tensors: tuple[tuple[str, int], ...]) -> dict[str, Array]:
    values = compute(model, inputs, tuple(name for name, _ in tensors))
    rows = {name: x.reshape(-1, channels) for (name, channels), x in zip(tensors, values, strict=True)}
    return {name: jnp.stack([x.min(0), *((x**n).mean(0) for n in (1, 2, 4))]) for name, x in rows.items()}


def _offset(model: Model, link: Link, seen: dict[str, _Channels]) -> np.ndarray:
    """`max(0, mean - 3 deviations)`, and no more than any value seen. Padding would not carry it."""
    padded = any(
        isinstance(node.op, Conv)
        and (node.op.transposed or not _is_unpadded(node.op, model.params[node.inputs[1]].shape[:-2]))
        for node in link.consumers
    )
    if padded or not all(node.op.keeps_offsets for node in link.between):
        return np.zeros(link.channels)
    channels = seen[link.producers[0].output]
    return np.maximum(np.minimum(channels.mean - 3 * channels.deviation, channels.lowest), 0)


def _is_unpadded(op: Conv, window: tuple[int, ...]) -> bool:
    if isinstance(op.padding, str):
        return op.padding == "VALID" or math.prod(window) == 1
    return not np.any(np.array(op.padding) > 0)


def _absorbed(model: Model, link: Link, offset: np.ndarray) -> Model:
    """`W · relu(y) + b = W · relu(y - c) + (b + W · c)` wherever y ≥ c."""
    model = with_biases(model, {node.name for node in (*link.producers, *link.consumers)})
    params, nodes = dict(model.params), model.graph.producers
    params[nodes[link.producers[0].output].inputs[2]] -= offset.astype(np.float32)
    for consumer in link.consumers:
        _, weight, bias = nodes[consumer.output].inputs
        carried = np.asarray(params[weight]) * _by_input(consumer, params[weight].shape, offset)
        params[bias] += as_matrices(consumer, carried).sum(axis=1).reshape(-1).astype(np.float32)
    return model.replace(params=params)


def _by_input(layer: Node, shape: tuple[int, ...], vector: np.ndarray) -> np.ndarray:
    """A value for each channel of a link, as `[inputs / groups, outputs]` to multiply the layer's weight."""
    groups = group_count(layer)
    return np.repeat(np.resize(vector, (groups, shape[-2])).T, shape[-1] // groups, axis=1)


def _rescale(params: dict[str, np.ndarray], link: Link, scale: np.ndarray) -> None:
    scale = scale.astype(np.float32)
    for name in (name for layer in link.producers for name in layer.inputs[1:]):
        params[name] = params[name] / scale
    for layer in link.consumers:
        weight = params[layer.inputs[1]]
        params[layer.inputs[1]] = weight * _by_input(layer, weight.shape, scale)


def _balance(
    task: Task, params: dict[str, np.ndarray], links: list[Link], seen: dict[str, _Channels]
) -> list[np.ndarray]:
    """The scale of each link. Neighbours share a layer, so they are balanced in turn until they settle."""
    touched = {name for link in links for node in link.producers + link.consumers for name in node.inputs[1:]}
    sizes = {name: np.abs(params[name]) for name in touched}
    sizes = {name: w.max(axis=tuple(range(w.ndim - 2))) for name, w in sizes.items()}
    scales = [np.ones(link.channels) for link in links]
    for link, scale in itertools.chain.from_iterable([list(zip(links, scales, strict=True))] * _SWEEPS):
        observed = [name for name in link.tensors if name in seen and task.plan.scheme(name)]
        made = [_relative(seen[name].reach / scale, _ACTIVATION_FLOOR) for name in observed]
        if makers := [layer for layer in link.producers if not observed or _is_per_tensor(task, layer)]:
            ranges = (_output_range(layer, sizes, params[layer.inputs[1]].shape) for layer in makers)
            made = [*(_relative(own, _FLOOR) for own in ranges), *(own * _BESIDE_WEIGHTS for own in made)]
        read = [_relative(_input_range(task, layer, sizes, link), _FLOOR) for layer in link.consumers]
        step = np.sqrt(np.max(made, axis=0) / np.max(read, axis=0))
        step /= np.median(step)
        _rescale(sizes, link, step)
        scale *= step
    return scales


def _is_per_tensor(task: Task, layer: Node) -> bool:
    scheme = task.plan.scheme(layer.inputs[1])
    return scheme is not None and scheme.granularity == "tensor"


def _relative(ranges: np.ndarray, floor: float) -> np.ndarray:
    return np.maximum(ranges / (ranges.max() or 1), floor)


def _output_range(layer: Node, sizes: dict[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Counts the bias as spread over the weights, so that a channel which is all bias is not blown up."""
    biases = [sizes[name].reshape(-1) / math.prod(shape[:-1]) for name in layer.inputs[2:]]
    return np.max([sizes[layer.inputs[1]].max(axis=0), *biases], axis=0)


def _input_range(task: Task, layer: Node, sizes: dict[str, np.ndarray], link: Link) -> np.ndarray:
    by_input = as_matrices(layer, sizes[layer.inputs[1]])
    ranges = by_input.max(axis=2) if _is_per_tensor(task, layer) else np.linalg.norm(by_input, axis=2)
    return ranges.reshape(-1, link.channels).max(axis=0)
