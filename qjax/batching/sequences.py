"""Data for a model with state. Sequences become plain calls, each with the state that the last one left."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from qjax import sharding
from qjax.batching.batches import HEAD_ROWS, Batches, one_call
from qjax.batching.forms import attempt, is_data_set, is_one_batch, named_arrays, read_rows
from qjax.batching.rows import (
    LABEL,
    Arrays,
    Batch,
    Rows,
    batch_axes,
    fullest,
    row_shapes,
    sharded,
    spread,
    take_rows,
)
from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.state import count_steps, frames_of, state_shapes
from qjax.readings.reading import Reading, check_constraints, compute

_FORMS = (
    "A model with state takes: batches that hold the state too; the other inputs with an axis of steps right "
    "after the batch axis, as [sequences, steps, ...], or [steps, ...] for a shared input; a list or "
    "iterator of consecutive calls; a list of such lists, one for each sequence; or, with a free time axis, "
    "one array of whole sequences."
)
# Of sequences that differ in length, so many are held and run side by side.
_ABREAST = 32


def batches_for(model: Reading, source: Any, what: str) -> Batches:
    """The batches of any data source. Where it leaves the state out, `model` is run to give it."""
    graph = model.graph
    if isinstance(source, Batches):
        return source
    if not graph.state or isinstance(source, str | bytes) or not (is_data_set(source) or np.iterable(source)):
        return Batches(graph, source, what)
    frames, stored = frames_of(graph), is_data_set(source)
    whole = stored or is_one_batch(graph, source, what) or is_one_batch(frames, source, what)
    if whole:
        first = source.take(np.arange(1)) if stored else source
    else:
        first, source = _peeked(source)
    if not whole and _is_sequence(graph, first, what):
        parts = [_read(frames, calls, what) for calls in source]
        return Sequences(model, parts, what, consecutive=True)
    if first is None or not frames.inputs or _holds_state(graph, first, stored):
        return Batches(graph, source, what)
    try:
        stepped = _stepped(frames, named_arrays(frames, first, what, ""), stored)
        frames = frames_of(graph, stepped)
        read_rows(frames, first, what, stored=stored)
    except QjaxError as error:
        raise QjaxError(f"{error} {_FORMS}") from None
    if stored and stepped and getattr(source, "_ragged", False):
        return RaggedSequences(model, [_read(frames, source, what)], what, False, stepped)
    if stored and stepped and batch_axes(frames):
        _check_steps(frames, source, stepped, what)
    if whole and not stepped and not any(None in shape[1:] for shape in row_shapes(frames).values()):
        raise QjaxError(f"The {what} lacks the state {list(dict(graph.state))}, and has no steps. {_FORMS}")
    return Sequences(model, [_read(frames, source, what)], what, not whole and not stepped, stepped)


class Runner:
    """Runs one reading on batches in their order. Within a sequence, it carries a state of its own."""

    def __init__(self, model: Reading) -> None:
        self.model, self.state = model, Arrays()

    def __call__(self, batch: Batch) -> Arrays:
        graph = self.model.graph
        inputs = sharded(graph, batch.inputs | self.state if batch.step else batch.inputs)
        found = sharding.gather(compute(self.model, inputs, graph.outputs))
        outputs = dict(zip(graph.outputs, found, strict=True))
        self.state = {name: outputs[output] for name, output in graph.state}
        return outputs


class Sequences(Batches):
    """Sequences that start from a state of zeros. Each batch is one step of several of them.

    Each of `parts` is one sequence of `consecutive` calls. Otherwise each of its rows is a sequence: with an
    axis of steps in the `stepped` inputs, or whole in one call.
    """

    def __init__(
        self, model: Reading, parts: list[Batches], what: str, consecutive: bool, stepped: Sequence[str] = ()
    ) -> None:
        self._model, self._parts, self._consecutive, self._stepped = model, parts, consecutive, stepped
        self.graph, self.what = model.graph, what
        super().__init__(model.graph, self._started(next(self._sequences())[0]), what)
        self._most = self.batch_size
        for part in parts if stepped else ():
            part.batch_size = self._most  # a call holds one step, however long the sequences are
        self.batch_size = self._first.fitting(len(next(self._sequences())[0]))

    @cached_property
    def count(self) -> int:
        sized = ((calls, self._first.fitting(len(calls[0]))) for calls in self._sequences())
        return sum(-(-len(call) // size) for calls, size in sized for call in calls)

    def __iter__(self) -> Iterator[Batch]:
        runner, most = Runner(sharding.replicate(self._model)), 0
        for index, (first, *rest) in enumerate(self._sequences()):
            where, first, most = (
                f"sequence {index} of the {self.what}",
                self._started(first),
                max(most, len(first)),
            )
            size = first.fitting(most, f" in {where}")
            for rows in (slice(start, start + size) for start in range(0, len(first), size)):
                yield (batch := first.take(rows).batch(size))
                for step, call in enumerate(rest, 1):
                    if len(call) <= rows.start:
                        break
                    runner(batch)
                    batch = call.take(rows).batch(size, step)
                    batch.inputs.update(runner.state)
                    if len(call) < len(first):  # a sequence that has ended leaves filler
                        places = np.arange(size)
                        batch.inputs.update(
                            take_rows(self.graph, batch.inputs, places * (places < batch.size))
                        )
                    check_constraints(self.graph, batch.inputs, f" in call {step} of {where}")
                    yield batch

    def sample(self, count: int) -> Batch:
        """From all over the sequences. If steps cannot share a call, the last, whose state is the fullest."""
        count = max(count, min(self._most, HEAD_ROWS))  # one sequence alone makes batches of one row
        if (key := ("sample", count)) not in self.cache:
            chosen = set(self.count - 1 - spread(self.count, count))
            held = [batch.rows.spread(count) for index, batch in enumerate(self) if index in chosen]
            self.cache[key] = fullest(reversed(held)).spread(count)
        return one_call(self.cache[key])

    def shuffled(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """The calls of all sequences, each with its state, in any order."""
        held = [batch.rows for batch in self]
        order = np.random.default_rng(seed).permutation(len(held))
        return Batches(self.graph, [held[index] for index in order], self.what).shuffled(
            batch_size, seed, start
        )

    def _sequences(self) -> Iterator[list[Rows]]:
        """The calls of each batch of sequences, without their state."""
        for part in self._parts:
            if not self._consecutive:
                yield from (self._steps(run) for rows in part.read() for run in rows.runs())
                continue
            calls = list(part.read())
            for index, call in enumerate(calls):
                if len(call) != len(calls[0]) or len(call.runs()) > 1:
                    raise QjaxError(
                        f"The {self.what} is read as consecutive calls, so each needs {len(calls[0])} "
                        f"examples and one value for each shared input. Call {index} differs. {_FORMS}"
                    )
            yield [Rows(self.graph, call.arrays) for call in calls]

    def _steps(self, rows: Rows) -> list[Rows]:
        axes = {name: (self.graph.batch_axis(name) or 0) + 1 for name in self._stepped}
        if not axes:
            return [Rows(self.graph, rows.arrays)]
        axes |= {LABEL: 1} if LABEL in rows.arrays else {}
        lengths = {name: (*rows.arrays[name].shape, 0)[axis] for name, axis in axes.items()}
        by_step = {
            name: np.moveaxis(rows.arrays[name], axis, 0) for name, axis in axes.items() if lengths[name]
        }
        return [
            Rows(self.graph, rows.arrays | {name: x[step] for name, x in by_step.items()})
            for step in range(count_steps(lengths, f" of the {self.what}, labels too,"))
        ]

    def _started(self, call: Rows) -> Rows:
        frame, dtypes = call.batch(len(call)).inputs, {spec.name: spec.dtype for spec in self.graph.inputs}
        shapes = state_shapes(self.graph, self._model.constant_specs, len(call), frame)
        zeros = {name: np.zeros(shape, dtypes[name]) for name, shape in shapes.items()}
        return Rows(self.graph, call.arrays | Rows.of(self.graph, zeros).arrays)


class RaggedSequences(Sequences):
    """Rows of a data set that differ in length. The longest lead, so that each call has the first few."""

    def _sequences(self) -> Iterator[list[Rows]]:
        (part,) = self._parts
        part.batch_size = 1
        singles = map(self._steps, part.read())
        while group := list(itertools.islice(singles, _ABREAST if batch_axes(self.graph) else 1)):
            steps = itertools.zip_longest(*sorted(group, key=len, reverse=True))
            yield [Rows.joined([call for call in calls if call is not None]) for calls in steps]


def _read(frames: Graph, source: Any, what: str) -> Batches:
    batches = Batches(frames, source, what)
    batches.keep()  # the frames are small beside the state, which is worked out anew in each pass
    return batches


def _peeked(source: Any) -> tuple[Any, Any]:
    """The first item, or None, and all the items."""
    first = next(items := iter(source), None)
    return first, itertools.chain([first], items) if items is source and first is not None else source


def _holds_state(graph: Graph, batch: Any, stored: bool = False) -> bool:
    named = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if isinstance(named, Mapping):
        return any(name in named for name, _ in graph.state)
    return isinstance(batch, Rows) or attempt(graph, batch, stored) is not None


def _is_sequence(graph: Graph, item: Any, what: str) -> bool:
    """Whether an item holds calls. A list of arrays may also be one batch, as loaders give them."""
    if not isinstance(item, list):
        return isinstance(item, Iterator)
    calls = bool(item) and all(attempt(frames_of(graph), call) is not None for call in item)
    if calls and len(item) > 1 and attempt(graph, item) is not None:
        raise QjaxError(
            f"The {what} holds lists of like arrays: the inputs of one call, or a sequence of calls? "
            "Give each call as a dict by input name."
        )
    return calls


def _stepped(frames: Graph, arrays: Arrays, stored: bool) -> list[str]:
    """The inputs that have an axis of steps. Beside plain calls, a shared one's would be its rows."""
    extra = [
        spec.name
        for spec in frames.inputs
        if arrays[spec.name].ndim > len(spec.shape) + (stored and spec.batch_axis is None)
    ]
    batched = batch_axes(frames)
    return extra if not batched or batched.keys() & extra else []


def _check_steps(frames: Graph, data_set: Any, stepped: list[str], what: str) -> None:
    """With as many sequences as steps, a shared input's one axis may count either."""
    rows = read_rows(frames, data_set.take(spread(len(data_set), 2)), what, stored=True)
    steps = rows.arrays[stepped[0]].shape[(frames.batch_axis(stepped[0]) or 0) + 1]
    for name, x in rows.shared.items():
        if name not in stepped and steps == len(data_set) and (x != x[:1]).any():
            raise QjaxError(
                f"Does {name!r} in the {what} have a value for each sequence, or for each step? Store it as "
                "[sequences, steps]."
            )
