"""Carries examples through a graph's layers or blocks, in float and quantized, while its weights change."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.batching.rows import Arrays, count_rows, joined_calls, smallest_batch, take_rows
from qjax.errors import QjaxError
from qjax.graph.deferred import Deferred, OnDemand
from qjax.graph.graph import Node
from qjax.methods.blocks import Cut, is_layer, run_examples, units
from qjax.passes.tidy import rebuild
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.model import Model, stored_constants
from qjax.readings.reading import Tensors
from qjax.readings.simulated import SimulatedModel, unquantized
from qjax.readings.streamed import from_codes
from qjax.schemes import QuantParams
from qjax.schemes.params import fake_quantize, values_of

_PART_VALUES = 2**21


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
        self.constants = OnDemand(stored_constants(unquantized(sim)))
        self.reference = OnDemand(stored_constants(task.model))
        self.qparams = dict(sim.qparams)
        self.groups = _read_examples(task, samples)
        self.rows_per_example = smallest_batch(self.graph)
        self._chunk = max(task.data.batch_size // self.rows_per_example, 1)
        self._model = task.model
        self._padding = [_padding_of(task.model, group) for group in self.groups]
        self._units = {node.name: unit for unit in units(self.graph) for node in unit}
        self.nodes = tuple(chain(*units(self.graph)))
        self.position = 0
        self.changed: set[str] = set()

    def layers(self, wanted: Sequence[Node], description: str) -> Iterator[Node]:
        """Advances to each of these layers in turn. Stopping at all others lets pieces share compilations."""
        left, stops = {layer.name for layer in wanted}, [n for n in self.nodes if is_layer(self.graph, n)]
        for layer in track(stops, description, len(stops)):
            if left:
                self.advance_to(layer)
            if layer.name in left:
                yield layer
                left.remove(layer.name)

    def siblings(self, wanted: Sequence[Node], description: str) -> Iterator[list[Node]]:
        """Advances to these layers in turn. Dense ones that read the same values come together."""
        together: dict[Any, list[Node]] = defaultdict(list)
        for layer in (node for node in self.nodes if is_layer(self.graph, node)):
            is_plain = layer.op.kind == "dense" and len(self._units[layer.name]) == 1
            read = layer.inputs[0], len(layer.inputs), self.plan.dynamic.get(layer.name)
            together[read if is_plain else layer.name].append(layer)
        places, names = {node.name: i for i, node in enumerate(self.nodes)}, {layer.name for layer in wanted}
        last = max(map(places.__getitem__, names), default=-1)
        stops = [own for own in together.values() if self.position <= places[own[0].name] <= last]
        for own in track(stops, description, len(stops)):
            self.advance_to(own[0])
            if chosen := [layer for layer in own if layer.name in names]:
                yield chosen

    def advance_to(self, node: Node) -> None:
        """Runs the nodes before this one or its loop, and forgets the tensors that nothing reads any more."""
        stop = self.nodes.index(self._units[node.name][0])
        nodes, self.position = self.nodes[self.position : stop], stop
        needed = {name for later in self.nodes[stop:] for name in later.reads}
        cut = Cut(self.plan, nodes, [node.output for node in nodes if node.output in needed])
        for index in range(len(self.groups)):
            for side in ("exact", "quantized"):  # one at a time, so that less is held
                tensors, count = getattr(self.groups[index], side), self.groups[index].size
                tensors = tensors | self.run(cut, tensors, count, quantize=side == "quantized")
                tensors = {name: x for name, x in tensors.items() if name in needed}
                self.groups[index] = self.groups[index]._replace(**{side: tensors})  # type: ignore[arg-type]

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
                if rounding := self.plan.by_token.get(layer.name):
                    x = np.asarray(rounding.rounded(x))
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
        self.changed.add(constant)

    def set_codes(self, layer: Node, params: QuantParams, codes: Any) -> None:
        """Gives the layer a weight that rounds to these codes."""
        if callable(params.scheme.rounding):
            raise QjaxError(
                f"GPTQ and AdaRound choose the codes of {layer.name!r} themselves, in place of the rounding "
                f"function of {params.scheme.name}. Remove the method, or the function."
            )
        self.qparams[layer.inputs[1]] = params
        self.set(layer, layer.inputs[1], values_of(params, codes))
        if isinstance(self.reference.stored[layer.inputs[1]], Deferred):
            self.constants[layer.inputs[1]] = from_codes(params, jnp.asarray(codes))

    def result(self) -> SimulatedModel:
        """The changed model. Each use of a tied weight that was changed now has a weight of its own."""
        nodes = (node for node in self.graph.nodes if node.output not in self.changed)
        changed = {name: self.constants.stored[name] for name in self.changed}
        model = rebuild(unquantized(self.sim), nodes, changed)
        ranges = {name: self.qparams[self.plan.grid(name)] for name in self.plan.schemes}
        return SimulatedModel(
            self.plan.replace(graph=model.graph), {"weights": model.stored, "ranges": ranges}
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
