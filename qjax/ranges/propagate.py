"""Ranges without data, from batch-norm statistics and the weights (Nagel et al. 2019, arXiv 1906.04721).

A batch norm states the mean and the deviation of each channel of its output. The paper carries those through
the next layer by formula. Here random samples carry them, through any op and with the correlations between
pixels and channels that the formulas leave out. The samples start as noise in the inputs' ranges, and are
shifted and scaled to the stated statistics at every batch norm, folded or not.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import PositiveFloat

from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.loops import Handover, Scan, Stacked, Steps, enclosing_loops
from qjax.graph.op import DEFAULT_RANGE, Range, WeightedOp
from qjax.ops.arithmetic import Add
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Gather
from qjax.ops.pooling import Averaging
from qjax.passes.tidy import prune
from qjax.programs import program
from qjax.promotion import same_rank
from qjax.ranges.static import follow_rule
from qjax.ranges.task import RangePass, Ranges, Task
from qjax.readings.model import Model, constant_values, infer_specs, is_float
from qjax.readings.reading import Tensors

# How far beyond its samples the image of a range may reach. Near a pole, it would have no limit.
_MAX_STRETCH = 8
# Noise averages out far more than the features of real examples, which keep up to this share of deviation.
_POOLED_DEVIATION = 0.5
# A model with state is measured in the last of so many calls.
_CALLS = 64


class _Samples(NamedTuple):
    """A node's results before its clip and after it."""

    raw: Array
    value: Array


class Moments(NamedTuple):
    """A node's result before its clip: mean and deviation by channel (the last axis), and its extremes."""

    mean: Array
    deviation: Array
    lo: Array
    hi: Array


class Propagate(RangePass):
    """Ranges without data, from batch-norm statistics and the weights (Nagel et al. 2019, arXiv 1906.04721).

    Each channel gets its mean ± `sigmas` deviations, wherever a range does not follow from the inputs'
    ranges.

    Attributes:
        sigmas: How many standard deviations a range reaches on each side of the mean.
        default: The range of an input that is not in the recipe's `input_ranges`. Each use is reported.
    """

    name = "propagate"

    sigmas: PositiveFloat = 6.0
    default: Range = DEFAULT_RANGE

    def __call__(self, task: Task) -> Ranges:
        if not task.activations:
            return {}
        source = prune(task.source)
        inputs = _noise(task, self.default)
        normalized, state = _normalized(task.model, source), dict(task.model.graph.state)
        inputs |= {name: jnp.zeros_like(inputs[name]) for name in state}
        for _ in range(_CALLS if state else 1):
            found, fed = _propagate(task.model, source, inputs, normalized)
            # Each state meets the next sample's noise. One that grows, as a cache may, stays at its start.
            fed = {name: x for name, x in fed.items() if x.shape == inputs[name].shape}
            inputs |= {name: jnp.roll(x, 1, axis=0) for name, x in fed.items()}
        moments = jax.device_get(found)
        return follow_rule(task, lambda node, ranges: self._rule(node, ranges, moments), self.default)

    def _rule(self, node: Node, inputs: list[Range], moments: dict[str, Moments]) -> Range | None:
        if node.name not in moments:
            return None
        seen = moments[node.name]
        if isinstance(node.op, Elementwise):
            found = node.op.image(*inputs[0])
            reach = _MAX_STRETCH * float(np.maximum(-seen.lo, seen.hi))
            if found and reach and not node.op.as_clip():
                found = max(found[0], -reach), min(found[1], reach)
        else:
            found = None if _is_guess(node) else node.op.static_range(*inputs)
        if found is None:
            spread = self.sigmas * seen.deviation
            lo, hi = np.min(seen.mean - spread), np.max(seen.mean + spread)
            one_sided = seen.lo >= 0 and not isinstance(node.op, WeightedOp | BatchNorm)
            found = 0.0 if one_sided else lo, hi
        lo, hi = np.clip(found, *(node.clip or (-np.inf, np.inf)))
        return float(lo), float(hi)


def _is_guess(node: Node) -> bool:
    """Whether the op's static rule is a fixed guess, not a bound."""
    return isinstance(node.op, Add) or node.op.static_range(*[(0.0, 1.0)] * len(node.inputs)) == DEFAULT_RANGE


def _normalized(model: Model, source: Model) -> tuple[tuple[str, Node], ...]:
    """Each batch norm of the source, with the name of the node that now computes its result."""
    nodes, found = {node.name: node for node in model.graph.live_nodes}, []
    for norm in source.graph.live_nodes:
        if isinstance(norm.op, BatchNorm) and all(map(source.graph.is_constant, norm.inputs[1:])):
            node: Node | None = norm
            while node and node.name not in nodes:  # a folded layer keeps the product's name
                live = [name for name in node.inputs if not source.graph.is_constant(name)]
                node = source.graph.producers.get(live[0]) if live else None
            found += [(node.name, norm)] if node else []
    return tuple(found)


def _noise(task: Task, default: Range) -> Tensors:
    """`[samples, *shape]` for each input, centred in its range with a quarter of that as its deviation."""
    graph, random = task.model.graph, np.random.default_rng(task.seed)
    shapes = {
        spec.name: tuple(
            min(size, 2) if axis == spec.batch_axis and spec.shape[axis] is None else size
            for axis, size in enumerate(spec.example)
        )
        for spec in graph.inputs
    }
    count = int(np.clip(2**19 // sum(map(math.prod, shapes.values())), 8, 256))
    sizes = {name: spec.shape for name, spec in infer_specs(task.model).items()}
    inputs = {}
    for spec in graph.inputs:
        shape = (count, *shapes[spec.name])
        if jnp.issubdtype(spec.dtype, jnp.floating) or spec.name in task.pins:
            lo, hi = task.pins.get(spec.name, default)
            x = np.clip((lo + hi) / 2 + (hi - lo) / 4 * _unit_noise(random, shape), lo, hi)
        else:  # any row of the table that it indexes; or a mask that hides nothing
            rows = _table_rows(graph, spec.name, sizes)
            x = random.integers(rows, size=shape) if rows else np.ones(shape)
        inputs[spec.name] = jnp.asarray(x.astype(spec.dtype))
    return inputs


def _unit_noise(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """White noise for rows of features. For images and signals, equal power in every octave, as in nature."""
    x, axes = random.standard_normal(shape), tuple(axis for axis in range(2, len(shape)) if shape[axis] > 4)
    if len(shape) < 4 or not axes:
        return x
    grid = np.meshgrid(
        *(np.fft.fftfreq(n) if i in axes else [0] for i, n in enumerate(shape)), indexing="ij", sparse=True
    )
    frequency = np.maximum(np.sqrt(sum(part**2 for part in grid)), 1 / max(shape[axis] for axis in axes))
    x = np.fft.ifftn(np.fft.fftn(x, axes=axes) / frequency ** (len(axes) / 2), axes=axes).real
    return x / x.std()


def _table_rows(graph: Graph, indices: str, shapes: dict[str, tuple[int, ...]]) -> int | None:
    for node in graph.consumers(indices):
        if isinstance(node.op, Gather) and node.inputs[1] == indices:
            return shapes[node.inputs[0]][node.op.axis]
        passed_on = node.op.kind == "cast" or node.op.keeps_params(node.op)
        if passed_on and (rows := _table_rows(graph, node.output, shapes)):
            return rows
    return None


@program(static="normalized")
def _propagate(
    model: Model, source: Model, inputs: Tensors, normalized: tuple[tuple[str, Node], ...]
) -> tuple[dict[str, Moments], Tensors]:
    """The moments by node, and the samples of the next state."""
    stated = _stated_moments(model, source, inputs, normalized)

    def corrected(node: Node, read: Tensors, x: Array) -> Array:
        if is_float(x) and node.name in stated:
            return _rescaled(x, *stated[node.name])
        pools = is_float(x) and isinstance(node.op, Averaging)
        if pools and _last_axis(x) == _last_axis(read[node.inputs[0]]) > 1:
            before, after = _moments(read[node.inputs[0]]), _moments(x)
            deviation = jnp.maximum(after.deviation, _POOLED_DEVIATION * before.deviation)
            return jnp.clip(_rescaled(x, after.mean, deviation), before.lo, before.hi)
        return x

    samples, makers = _run(model, inputs, corrected), model.graph.producers
    fed = {name: makers[output] for name, output in model.graph.state if output in makers}
    return (
        {name: _moments(x) for name, x in samples.items() if is_float(x)},
        {name: node.clipped(samples[node.name]) for name, node in fed.items() if node.name in samples},
    )


def _stated_moments(
    model: Model, source: Model, inputs: Tensors, normalized: tuple[tuple[str, Node], ...]
) -> dict[str, tuple[Array, Array]]:
    """The mean and the deviation that batch norms state, by the name of the node in `model`.

    Folding and methods such as equalization may have scaled and shifted a channel since. Both models run on
    the same inputs, so a regression of one on the other finds by how much.
    """
    if not normalized:
        return {}
    ours, theirs, constants, stated = _run(model, inputs), _run(source, inputs), constant_values(source), {}
    for name, norm in normalized:
        if ours[name].shape == theirs[norm.name].shape:
            assert isinstance(norm.op, BatchNorm)
            gamma, beta, _, variance = (constants[tensor] for tensor in norm.inputs[1:])
            x, y = _channels(theirs[norm.name]), _channels(ours[name])
            spread = x.var(axis=0)
            centred_x, centred_y = (side - side.mean(axis=0, keepdims=True) for side in (x, y))
            covariance = (centred_x * centred_y).mean(axis=0)
            slope = jnp.where(spread > 1e-8 * jnp.square(x).mean(axis=0), covariance / spread, 1)
            deviation = jnp.abs(slope * norm.op.factor(gamma, variance)) * jnp.sqrt(variance)
            stated[name] = y.mean(axis=0) + slope * (beta - x.mean(axis=0)), deviation
    return stated


def _run(model: Model, inputs: Tensors, corrected: Callable[..., Array] = lambda node, read, x: x) -> Tensors:
    """Each node's samples before its clip, by the node's name. The steps of a loop count as samples."""
    graph, constants, count = model.graph, constant_values(model), len(next(iter(inputs.values())))
    loops = enclosing_loops(graph.nodes)
    indices = {node.output for node in graph.live_nodes if isinstance(node.op, Steps | Scan)}

    def apply(node: Node, samples: Mapping[str, _Samples]) -> _Samples:
        read = {name: samples[name].value for name in node.reads if name in samples}
        shared = constants | {name: read.pop(name) for name in indices.intersection(read)}
        if isinstance(node.op, Steps):  # all samples go through a loop together
            x = node.apply(shared | {name: own[0] for name, own in read.items()})
        elif isinstance(node.op, Stacked):
            x = read[node.inputs[0]].swapaxes(0, 1)
        else:
            x = jax.vmap(lambda own: node.replace(clip=None).apply(shared | own), axis_size=count)(read)
            x = corrected(node, read, x)
        return _Samples(x, node.clipped(x))

    handed = {name for n in graph.live_nodes if isinstance(n.op, Handover | Scan) for name in n.inputs}
    given = {n: jnp.broadcast_to(x, (count, *x.shape)) for n, x in constants.items() if n in handed} | inputs
    found = interpret(graph.live_nodes, {name: _Samples(x, x) for name, x in given.items()}, apply)
    nodes = (node for node in graph.live_nodes if node.output not in indices)
    return {node.name: lax.collapse(found[node.output].raw, 0, len(loops[node.output]) + 1) for node in nodes}


def _last_axis(samples: Array) -> int:
    return samples.shape[-1] if samples.ndim > 1 else 1


def _channels(samples: Array) -> Array:
    """`[values, channels]`. Noise may stray outside an op's domain; such results count as zero."""
    return jnp.where(jnp.isfinite(samples), samples, 0).reshape(-1, _last_axis(samples))


def _moments(samples: Array) -> Moments:
    x = _channels(samples)
    return Moments(x.mean(axis=0), x.std(axis=0), x.min(), x.max())


def _rescaled(samples: Array, mean: Array, deviation: Array) -> Array:
    own = _moments(samples)
    varies = own.deviation > 1e-4 * jnp.abs(own.mean)
    gain = jnp.where(varies, deviation / own.deviation, 0)
    samples, old_mean, gain, mean = same_rank(samples, own.mean, gain, mean)
    return (samples - old_mean) * gain + mean
