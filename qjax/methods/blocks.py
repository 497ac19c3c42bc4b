"""Cuts a graph into layers or blocks, and carries examples through them, in float and quantized."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.analysis.derivatives import frozen_constants, ruled_constants
from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.batching.rows import Arrays, count_rows, joined_calls, smallest_batch, take_rows
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.loops import Scan, flattened, schedule
from qjax.graph.op import ForwardingOp, WeightedOp
from qjax.ops.movement import Identity
from qjax.ops.tokens import RoundTokens
from qjax.passes.tidy import rebuild
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.model import Model, constant_values
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams
from qjax.schemes.params import fake_quantize, values_of

# A skip connection over more layers than this is cut, so that a U-Net is not one block.
_MAX_BLOCK_LAYERS = 8
_PART_VALUES = 2**21

# Takes a tensor's name, its parameters and its value to the value that nodes read.
Quantizer = Callable[[str, QuantParams, Array], Array]


def is_layer(graph: Graph, node: Node) -> bool:
    """Whether the node is a dense layer or a convolution whose weight and bias are constants."""
    return isinstance(node.op, WeightedOp) and all(map(graph.is_constant, node.inputs[1:]))


def layers(graph: Graph) -> list[Node]:
    return [node for node in graph.live_nodes if is_layer(graph, node)]


def changeable(graph: Graph, wanted: Sequence[Node], method: str, first: int = 1) -> list[Node]:
    """The layers whose inputs from `first` on have no latent weights behind them. It warns of the rest."""
    latent = ruled_constants(graph) - frozen_constants(graph)
    if left := [layer.name for layer in wanted if latent.intersection(layer.inputs[first:])]:
        warnings.warn(
            f"{method} leaves {left} as they are, since their weights are computed from latent ones, which a "
            "change would cut off. Recipe(train=True) trains those.",
            QjaxWarning,
            stacklevel=3,
        )
    return [layer for layer in wanted if layer.name not in left]


def units(graph: Graph) -> list[tuple[Node, ...]]:
    """What can run on its own, in order: a live node, or all the nodes of a loop."""
    return [tuple(flattened([item])) for item in schedule(graph.live_nodes)]


def blocks(graph: Graph, *, single_layers: bool = False) -> list[tuple[Node, ...]]:
    """The live nodes in runs that end where the fewest computed tensors are still needed.

    That is one tensor after a residual block. Tensors that no layer has touched, such as masks, do not count.
    A loop is never cut, and counts as one layer.
    """
    parts = units(graph)
    last_read = {name: index for index, unit in enumerate(parts) for node in unit for name in node.inputs}
    waiting: set[str] = set()
    gaps: list[tuple[int, int]] = []  # after each layer: the narrowest place before the next, and its width
    for index, unit in enumerate(parts):
        if has_layer := any(is_layer(graph, node) for node in unit):
            gaps.append((index + 1, len(parts)))
        if has_layer or any(waiting.intersection(node.inputs) for node in unit):
            waiting.update(node.output for node in unit)
        waiting = {name for name in waiting if last_read.get(name, 0) > index}
        if gaps and len(waiting) <= gaps[-1][1]:
            gaps[-1] = index + 1, len(waiting)
    cuts = [0]
    while gaps:
        widths = [max(width, 1) for _, width in gaps[: 1 if single_layers else _MAX_BLOCK_LAYERS]]
        chosen = widths.index(min(widths))
        cuts.append(gaps[chosen][0])
        gaps = gaps[chosen + 1 :]
    return [tuple(chain(*parts[start:stop])) for start, stop in pairwise(cuts)]


@dataclass(frozen=True)
class Piece:
    """Some nodes under numbered names, so that pieces which are built alike share one compilation.

    A tensor is quantized where it is read, not where it is made. The range of a piece's output can then be
    learned by the piece that has to work with it.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    owners: tuple[tuple[str, str], ...]  # each rounded copy of a tensor, with the owner of its range

    def run(
        self,
        constants: Tensors,
        ranges: ParamsByTensor | None,
        inputs: Tensors,
        quantizer: Quantizer = lambda _, params, x: fake_quantize(params, x),
    ) -> Tensors:
        """The outputs for one example, before their own quantizers. Without `ranges`, the float model's."""
        owners = dict(self.owners)

        def apply(node: Node, tensors: Mapping[str, Array]) -> Array:
            if ranges is not None and isinstance(node.op, RoundTokens):
                return node.op.rounded(tensors[node.inputs[0]])
            if ranges is None or node.output not in owners:
                return node.apply(tensors)
            return quantizer(node.inputs[0], ranges[owners[node.output]], tensors[node.inputs[0]])

        tensors = interpret(self.nodes, constants | inputs, apply)
        return {name: tensors[name] for name in self.outputs}


@jax.jit(static_argnums=0)
def run_examples(piece: Piece, constants: Tensors, ranges: ParamsByTensor | None, inputs: Tensors) -> Tensors:
    return jax.vmap(lambda example: piece.run(constants, ranges, example))(inputs)


class Cut:
    """A piece of a plan, with the way between the graph's names and the piece's."""

    def __init__(self, plan: Plan, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        # Nodes that only move codes commute with rounding.
        forwarded = {n.output for n in nodes if isinstance(n.op, ForwardingOp) and n.output in plan.shared}
        forwarded |= {node.output for node in nodes if isinstance(node.op, Scan)}
        self.owners = {
            name: plan.grid(name)
            for node in nodes
            for name in node.inputs
            if node.output not in forwarded and plan.scheme(name) and not plan.graph.is_constant(name)
        }
        used = [*(name for node in nodes for name in (*node.reads, node.output)), *self.owners.values()]
        self.read = {name for node in nodes for name in node.reads}
        self.names = {name: str(index) for index, name in enumerate(dict.fromkeys(used))}
        copies = {self.names[name]: f"{self.names[name]}:rounded" for name in self.owners}
        own: dict[str, Node] = {}
        for node in nodes:
            step = node.renamed(self.names).replace(name=node.op.kind)
            if node.output not in forwarded:
                for x in filter(copies.get, step.inputs):
                    own.setdefault(copies[x], Node("round", Identity(), (x,), copies[x]))
                step = step.replace(inputs=tuple(copies.get(x, x) for x in step.inputs))
            own[step.output] = step
        owners = tuple((copies[self.names[name]], self.names[owner]) for name, owner in self.owners.items())
        self.piece = Piece(tuple(own.values()), tuple(self.names[name] for name in outputs), owners)

    def inward(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that the piece reads, under its names."""
        return {self.names[name]: value for name, value in values.items() if name in self.read}

    def ranges(self, qparams: ParamsByTensor) -> ParamsByTensor:
        """The ranges of the activations that the piece reads, under its names."""
        return {self.names[owner]: qparams[owner] for owner in self.owners.values()}

    def outward(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[own] for name, own in self.names.items() if own in values}


class Examples(NamedTuple):
    """The tensors that later nodes still need, for `size` examples of one shape.

    Each array has an added first axis over the examples, since a tensor may have its batch on any axis or
    none. For a graph with a fixed batch size, an example is one such batch.
    """

    size: int
    exact: Arrays
    quantized: Arrays


class BlockWalk:
    """A simulated model that is being changed from its inputs to its outputs.

    Attributes:
        constants, qparams: the float value of every constant and the parameters in force, as changed so far.
        nodes: the live nodes in the order of the walk, with those of each loop together.
        reference: the float model's constants.
        groups: the examples by shape, at the place that the walk has reached.
    """

    def __init__(self, sim: SimulatedModel, task: Task, samples: int) -> None:
        self.sim, self.plan, self.graph = sim, sim.plan, sim.graph
        self.constants = constant_values(Model(sim.graph, sim.params["weights"]))
        self.reference = constant_values(task.model)
        self.qparams = dict(sim.qparams)
        self.groups = _read_examples(task, samples)
        self.rows_per_example = smallest_batch(self.graph)
        self._chunk = max(task.data.batch_size // self.rows_per_example, 1)
        self._model = task.model
        self._padding = [_padding_of(task.model, group) for group in self.groups]
        self._units = {node.name: unit for unit in units(self.graph) for node in unit}
        self.nodes = tuple(chain(*units(self.graph)))
        self._position = 0
        self._changed: set[str] = set()

    def layers(self, wanted: Sequence[Node], description: str) -> Iterator[Node]:
        """Advances to each of these layers in turn. Stopping at all others lets pieces share compilations."""
        left, stops = {layer.name for layer in wanted}, [n for n in self.nodes if is_layer(self.graph, n)]
        for layer in track(stops, description, len(stops)):
            if left:
                self.advance_to(layer)
            if layer.name in left:
                yield layer
                left.remove(layer.name)

    def advance_to(self, node: Node) -> None:
        """Runs the nodes before this one or its loop, and forgets the tensors that nothing reads any more."""
        stop = self.nodes.index(self._units[node.name][0])
        nodes, self._position = self.nodes[self._position : stop], stop
        needed = {name for later in self.nodes[stop:] for name in later.reads}
        cut = Cut(self.plan, nodes, [node.output for node in nodes if node.output in needed])
        for index, (count, exact, quantized) in enumerate(self.groups):
            exact = exact | self.run(cut, exact, count, quantize=False)
            quantized = quantized | self.run(cut, quantized, count, quantize=True)
            kept = ({name: side[name] for name in side if name in needed} for side in (exact, quantized))
            self.groups[index] = Examples(count, *kept)

    def run(
        self, cut: Cut, tensors: Arrays, count: int, *, quantize: bool, spared: Container[str] = ()
    ) -> Arrays:
        """The outputs of a piece that starts here, for a group. `spared` weights are not rounded."""
        if not cut.piece.outputs:
            return {}
        constants = self.rounded_constants(cut, spared) if quantize else cut.inward(self.reference)
        ranges, inputs = cut.ranges(self.qparams) if quantize else None, cut.inward(tensors)
        outputs: Arrays = {}
        for rows in _chunks(count, self._chunk):
            found = run_examples(cut.piece, constants, ranges, {name: x[rows] for name, x in inputs.items()})
            for name, value in cut.outward(found).items():
                if name not in outputs:
                    outputs[name] = np.empty((count, *value.shape[1:]), value.dtype)
                outputs[name][rows] = value
        return outputs

    def rounded_constants(self, cut: Cut, spared: Container[str] = ()) -> Tensors:
        """The constants that a piece reads, as the quantized model has them."""
        names = cut.read & self.constants.keys()
        return cut.inward({n: self.constants[n] if n in spared else self.rounded(n) for n in names})

    def rounded(self, constant: str) -> Array:
        value, params = self.constants[constant], self.qparams.get(self.plan.grid(constant))
        return value if params is None else fake_quantize(params, value)

    def _reaching(self, layer: Node, spared: Container[str]) -> list[Examples]:
        """The groups with a layer's input. In a loop, that takes a run of it, and has all the steps."""
        if len(loop := self._units[layer.name]) == 1:
            return self.groups
        run = partial(self.run, Cut(self.plan, loop, layer.inputs[:1]), spared=spared)
        return [
            Examples(count, run(exact, count, quantize=False), run(quantized, count, quantize=True))
            for count, exact, quantized in self.groups
        ]

    def inputs(
        self, layer: Node, spared: Container[str] = ()
    ) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """What the layer reads in the float and in the quantized model, in parts, and each part's share."""
        name, groups = layer.inputs[0], self._reaching(layer, spared)
        total = sum(group.exact[name].size for group in groups)
        params = self.qparams.get(self.plan.grid(name))
        for (count, exact, quantized), padded in zip(groups, self._padding, strict=True):
            shape, padding = exact[name].shape[2:], padding_at(self._model, layer, padded)
            for index, rows in enumerate(_chunks(count, max(_PART_VALUES // exact[name][0].size, 1))):
                x = quantized[name][rows]
                x = x if params is None else np.asarray(fake_quantize(params, x))
                fresh = rows >= index * len(rows)
                x = x[fresh].reshape(-1, *shape)
                hidden = None if padding is None else np.concatenate(padding[rows[fresh]])
                pair = exact[name][rows[fresh]].reshape(x.shape), x
                yield *(without_padding(side, hidden) for side in pair), x.size / total  # type: ignore[misc]

    def set(self, layer: Node, constant: str, value: Any) -> None:
        if not np.isfinite(value).all():
            raise QjaxError(
                f"Correcting {layer.name!r} made {constant!r} NaN or infinite. Its inputs overflow float32: "
                "check the scaling of the calibration data."
            )
        self.constants[constant] = jnp.asarray(value, jnp.float32)
        self._changed.add(constant)

    def set_codes(self, layer: Node, params: QuantParams, codes: Any) -> None:
        """Gives the layer a weight that rounds to these codes."""
        if callable(params.scheme.rounding):
            raise QjaxError(
                f"GPTQ and AdaRound choose the codes of {layer.name!r} themselves, in place of the rounding "
                f"function of {params.scheme.name}. Remove the method, or the function."
            )
        self.qparams[layer.inputs[1]] = params
        self.set(layer, layer.inputs[1], values_of(params, codes))

    def result(self) -> SimulatedModel:
        """The changed model. Each use of a tied weight that was changed now has a weight of its own."""
        nodes = (node for node in self.graph.nodes if node.output not in self._changed)
        changed = {name: self.constants[name] for name in self._changed}
        model = rebuild(Model(self.graph, self.sim.params["weights"]), nodes, changed)
        ranges = {name: self.qparams[self.plan.grid(name)] for name in self.plan.schemes}
        return SimulatedModel(
            self.plan.replace(graph=model.graph), {"weights": model.params, "ranges": ranges}
        )


def _padding_of(model: Model, group: Examples) -> np.ndarray | None:
    """`[examples, rows of an example, length]`, if there is any."""
    found = [(call.size, find_padding(model, call.inputs)) for call in joined_calls(model.graph, group.exact)]
    lengths = {padding.shape[-1] for _, padding in found if padding is not None}
    if len(lengths) != 1:
        return None
    parts = [np.zeros((size, *lengths), bool) if padding is None else padding for size, padding in found]
    return np.concatenate(parts).reshape(group.size, -1, *lengths)


def _chunks(count: int, size: int) -> Iterator[np.ndarray]:
    """Indices of one length, so that nothing recompiles: the last chunk wraps around."""
    size = min(size, count)
    return (np.arange(start, start + size) % count for start in range(0, count, size))


def _read_examples(task: Task, samples: int) -> list[Examples]:
    """At most `samples` rows. They are spread over a data set of known size, which may be sorted by class."""
    unit = smallest_batch(graph := task.model.graph)
    share = min(samples / (task.data.count * task.data.batch_size), 1) if task.data.count else 1
    by_shape: dict[Any, list[Arrays]] = defaultdict(list)
    seen = taken = 0
    for batch in task.data:
        for start in range(0, batch.size, unit):
            if taken <= seen * share and taken < samples:
                rows = np.arange(start, start + unit) % count_rows(graph, batch.inputs)
                example = take_rows(graph, batch.inputs, rows)
                by_shape[tuple(x.shape for x in example.values())].append(example)
                taken += unit
            seen += unit
        if taken >= samples:
            break
    stacked = [(len(group), jax.tree.map(lambda *xs: np.stack(xs), *group)) for group in by_shape.values()]
    return [Examples(count, inputs, inputs) for count, inputs in stacked]
