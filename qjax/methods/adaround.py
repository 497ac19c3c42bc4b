"""AdaRound, by layer or by block, with learned ranges and QDrop."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from qjax.batching.rows import Arrays
from qjax.graph.graph import Node
from qjax.methods.blocks import Cut, Piece, blocks, changeable, is_layer
from qjax.methods.method import Method
from qjax.methods.walk import BlockWalk
from qjax.programs import program
from qjax.progress import track
from qjax.promotion import lifted
from qjax.ranges.task import Task
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.model import is_float
from qjax.readings.reading import Tensors
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import decode, encode, fake_quantize, grid_of, make_valid
from qjax.training.descent import Descent, Point
from qjax.training.losses import logits_of
from qjax.training.variables import Offsets, by_kind, free_ranges, moved_range, range_offsets

# The sigmoid is stretched by this much at each end and then clipped, so that it reaches 0 and 1.
_STRETCH = 0.1
# The share of the steps before the penalty on undecided weights starts.
_WARM_UP = 0.2
_PROBE_BATCHES = 4


class _Choice(NamedTuple):
    """The two codes that each weight may take."""

    params: QuantParams
    nearest: Array
    other: Array


class _Block(NamedTuple):
    """What stays fixed while a block learns, under the names of its piece."""

    constants: Tensors
    ranges: ParamsByTensor
    choices: dict[str, _Choice]
    unit: Any = 1.0  # the error before learning


class _Phase(NamedTuple):
    progress: float  # from 0 to 1
    drop: float
    hard: bool  # whether every weight takes its likelier code
    seed: np.uint32


class AdaRound(Method):
    """Learns whether each weight rounds up or down, so that a block's output stays near the float one.

    A weight is `code + h · (other code - code)` with `h = clip(1.2 · sigmoid(v) - 0.1, 0, 1)`, and the
    penalty `1 - |2h - 1|^β` drives h to 0 or 1 as β falls from 20 to 2. A block whose error does not fall,
    as when it diverges, stays as it was.

    It follows Nagel et al. 2020 (arXiv 2004.10568), with the blocks of BRECQ (Li et al. 2021, arXiv
    2102.05426) and with QDrop (Wei et al. 2022, arXiv 2203.05740).

    Attributes:
        unit: What learns together: a "block", such as a residual one, or a "layer". A loop is never cut.
        steps: The number of steps for each unit.
        batch_size: The number of examples in each step.
        samples: The most calibration examples to use.
        drop: The share of activations that stay in float at each step. QDrop's paper has 0.5.
        rounding_rate: The learning rate of v.
        scale_rate: The learning rate of log scales and zero points. With 0, ranges stay as they are.
    """

    name = "adaround"

    unit: Literal["block", "layer"] = "block"
    steps: PositiveInt = 500
    batch_size: PositiveInt = 16
    samples: PositiveInt = 512
    drop: float = Field(0.0, ge=0, lt=1)
    rounding_rate: PositiveFloat = 0.1
    scale_rate: NonNegativeFloat = 3e-3

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        walk, rng = BlockWalk(sim, task, self.samples), np.random.default_rng(task.seed)
        learnable = range_offsets(free_ranges(sim)) if self.scale_rate else {}
        learnable = {
            kind: {name: x for name, x in offsets.items() if not sim.plan.schemes[name].scale_rule}
            for kind, offsets in learnable.items()
        }
        quantized = [n for n in walk.nodes if is_layer(sim.graph, n) and n.inputs[1] in walk.qparams]
        wanted = set(changeable(sim.graph, quantized, self.name))
        for nodes in track(blocks(sim.graph, single_layers=self.unit == "layer"), "AdaRound"):
            walk.advance_to(nodes[0])
            cut = _cut(walk, nodes)
            layers = [node for node in nodes if node in wanted]
            if layers and cut.piece.outputs:
                self._learn(walk, cut, layers, learnable, rng)
            # Earlier layers were fitted to these ranges, so a later block that reads them leaves them alone.
            learnable = {
                kind: {name: x for name, x in offsets.items() if name not in cut.owners.values()}
                for kind, offsets in learnable.items()
            }
        return walk.result()

    def _learn(
        self, walk: BlockWalk, cut: Cut, layers: list[Node], learnable: Offsets, rng: np.random.Generator
    ) -> None:
        weights = [layer.inputs[1] for layer in layers]
        started = {w: _start(walk.qparams[w], walk.constants[w], walk.reference[w]) for w in weights}
        choices = cut.inward({name: choice for name, (choice, _) in started.items()})
        block = _Block(walk.rounded_constants(cut), cut.ranges(walk.qparams), choices)
        owners = [name for name in cut.owners.values() if not walk.graph.is_constant(name)]
        variables = {
            kind: {cut.names[name]: offsets[name] for name in names if name in offsets}
            for kind, names in (("scales", owners + weights), ("zero_points", owners))
            for offsets in [learnable.get(kind, {})]
        }
        variables["rounding"] = cut.inward({name: logits for name, (_, logits) in started.items()})
        descent = _descent(self, cut.piece)
        point = descent.start(variables)
        batches = _batches(walk, cut, self.batch_size, rng)
        probes = [next(batches) for _ in range(_PROBE_BATCHES)]

        def error(point: Point) -> float:
            phase = _Phase(0.0, 0.0, True, np.uint32(0))
            return float(np.mean([descent.run(point, [(block, phase, *batch)]).found for batch in probes]))

        if not 0 < (before := error(point)) < math.inf:
            return
        block = block._replace(unit=before)
        phases = (
            _Phase(index / self.steps, self.drop, False, rng.integers(2**32, dtype=np.uint32))
            for index in range(self.steps)
        )
        point = descent.run(point, ((block, phase, *next(batches)) for phase in phases))
        if error(point) < before and all(np.isfinite(x).all() for x in jax.tree.leaves(point.variables)):
            ranges, codes = map(cut.outward, _decide(block, point.variables))
            walk.qparams |= ranges
            for layer, name in zip(layers, weights, strict=True):
                walk.set_codes(layer, ranges[name], codes[name])


def _cut(walk: BlockWalk, nodes: Sequence[Node]) -> Cut:
    """The block up to the tensors that later nodes read. A final softmax is left out, as in training."""
    graph = walk.graph
    later = walk.nodes[walk.nodes.index(nodes[-1]) + 1 :]
    needed = {name for node in later for name in node.inputs} | {logits_of(graph, x) for x in graph.outputs}
    return Cut(walk.plan, nodes, [node.output for node in nodes if node.output in needed])


def _batches(walk: BlockWalk, cut: Cut, size: int, rng: np.random.Generator) -> Iterator[list[Arrays]]:
    """Endless batches of the block's quantized inputs, its float inputs and its float outputs."""
    groups = []
    for count, exact, quantized in walk.groups:
        wanted = {cut.names[name]: x for name, x in walk.run(cut, exact, count, quantize=False).items()}
        groups.append((cut.inward(quantized), cut.inward(exact), wanted))
    counts = np.array([group.size for group in walk.groups])
    size = max(size // walk.rows_per_example, 1)
    while True:
        index = rng.choice(len(groups), p=counts / counts.sum())
        rows = rng.choice(counts[index], min(size, counts[index]), replace=False)
        yield [{name: x[rows] for name, x in side.items()} for side in groups[index]]


@program
def _start(params: QuantParams, weight: Array, original: Array) -> tuple[_Choice, Array]:
    """A weight that an earlier method put on a code may move one code towards the original."""
    scheme, nearest = params.scheme, encode(params, weight)
    value = decode(params, nearest)
    upward = jnp.where(weight == value, original, weight) > value
    upward ^= grid_of(params, weight.shape)[0] < 0  # the values of a mirrored codebook fall as its codes rise
    code = nearest.astype(jnp.int32)
    other = jnp.clip(code + jnp.where(upward, 1, -1), scheme.qmin, scheme.qmax)
    share = jnp.where(other == code, 0, (weight - value) / (decode(params, other) - value))
    stretched = (jnp.clip(share, 0.01, 0.99) + _STRETCH) / (1 + 2 * _STRETCH)
    return _Choice(params, nearest, other.astype(scheme.dtype)), jax.scipy.special.logit(stretched)


def _moved(name: str, params: QuantParams, variables: Offsets) -> QuantParams:
    return make_valid(moved_range(name, params, variables))


@program
def _decide(block: _Block, variables: Offsets) -> tuple[ParamsByTensor, Tensors]:
    ranges = block.ranges | {name: choice.params for name, choice in block.choices.items()}
    codes = {
        name: jnp.where(variables["rounding"][name] > 0, other, nearest)
        for name, (_, nearest, other) in block.choices.items()
    }
    return {name: _moved(name, params, variables) for name, params in ranges.items()}, codes


@lru_cache(maxsize=256)
def _descent(settings: AdaRound, piece: Piece) -> Descent:
    """Pieces that are built alike share one, and so its compilation."""
    progress = np.float32(np.arange(settings.steps + 1) / settings.steps)

    def range_rate(index: Array) -> Array:
        return settings.scale_rate * (1 + jnp.cos(jnp.pi * jnp.asarray(progress)[index])) / 2

    rates = {"rounding": settings.rounding_rate, "scales": range_rate, "zero_points": range_rate}
    # The gradient of one weight among millions is small beside Adam's usual epsilon.
    adam = by_kind(partial(optax.adam, b2=0.99, eps=1e-14), rates)
    return Descent(partial(_loss, piece, bool(settings.drop)), adam, compiler=program)


def _loss(
    piece: Piece, drops: bool, variables: Offsets, block: _Block, phase: _Phase, *batch: Tensors
) -> tuple[Array, Array]:
    """What is minimized on one of `_batches`, and the squared error alone."""
    inputs, exact_inputs, wanted = batch
    annealed = jnp.maximum(phase.progress - _WARM_UP, 0) / (1 - _WARM_UP)
    # Against an error of 1, a weight of about 3 decides every weight. It grows past that by the end.
    penalty = jnp.where(annealed > 0, 0.02 * 500**annealed, 0)
    constants, undecided = dict(block.constants), []
    for name, (params, nearest, other) in block.choices.items():
        h = jnp.clip(jax.nn.sigmoid(variables["rounding"][name]) * (1 + 2 * _STRETCH) - _STRETCH, 0, 1)
        undecided.append((1 - jnp.maximum(jnp.abs(2 * h - 1), 1e-2) ** (20 - 18 * annealed)).mean())
        h = jnp.where(phase.hard, (h > 0.5).astype(h.dtype), h)
        gain = scaling.spread(params.scheme, _moved(name, params, variables).scale / params.scale, h.shape)
        constants[name] = gain * ((1 - h) * decode(params, nearest) + h * decode(params, other))
    ranges = {name: _moved(name, params, variables) for name, params in block.ranges.items()}

    def run(example: Tensors, exact: Tensors, seed: Array) -> Tensors:
        def dropped(name: str, kept: Array, x: Array) -> Array:
            if not drops or not is_float(x):
                return kept
            return jnp.where(_uniform(seed + np.uint32(int(name)), x.shape) < phase.drop, x, kept)

        example = {name: dropped(name, x, exact[name]) for name, x in example.items()}
        return piece.run(constants, ranges, example, lambda n, p, x: dropped(n, fake_quantize(p, x), x))

    seeds = jax.random.bits(jax.random.key(phase.seed), (len(next(iter(wanted.values()))),))
    found = jax.vmap(run)(inputs, exact_inputs, seeds)
    errors = [jnp.square(found[name] - x).mean() for name, x in wanted.items() if is_float(x)]
    error = jnp.sum(jnp.array(errors))
    return error / block.unit + penalty * jnp.stack(undecided).mean(), error


def _uniform(seed: Array, shape: tuple[int, ...]) -> Array:
    """Noise in [0, 1) from MurmurHash3's finalizer. JAX's generator would cost as much as the layers do."""
    offset = lifted(seed, len(shape)) * np.uint32(0x9E3779B9)
    bits = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + offset
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
