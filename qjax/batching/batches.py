"""Any data source as checked batches of one size, so that a short last batch does not recompile."""

import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.batching.forms import check_layout, is_data_set, is_one_batch, named_arrays, read_rows
from qjax.batching.rows import LABEL, Batch, Rows, batch_axes, fullest, spread
from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.masks import mask_logic

# Of a stream, so many rows are held for the passes that look at a sample.
HEAD_ROWS = 32


class Batches:
    """A data source, seen through a graph's inputs. `batches_for` also takes sequences, for a model's state.

    A source is an array, a dict of arrays by input name (labels under "label"), a tuple `(*inputs, labels)`,
    a data set with `len` and `take(indices)`, or an iterable of batches in any of the first three forms.
    """

    def __init__(self, graph: Graph, source: Any, what: str = "data", batch_size: int | None = None) -> None:
        self.graph, self.what = graph, what
        self.cache: dict[Any, Any] = {}  # what passes measured on this data, for recipes to share
        self._rows: Any = None
        self._stream: Any = None
        self._consumed = False
        if is_one_batch(graph, source, what):
            self._rows = read_rows(graph, source, what)
        elif is_data_set(source):
            self._rows = source
        elif hasattr(source, "__iter__") and not isinstance(source, str | bytes):
            self._stream = source
        else:
            hint = (
                " Open a file or folder with qjax.data.load." if isinstance(source, str | os.PathLike) else ""
            )
            raise QjaxError(
                f"The {what} must be an array, a dict of arrays or batches, not {source!r:.60}.{hint}"
            )
        self._head: list[Rows] = []  # the first batches of an iterator, once it has been read
        self._first = self._peek()
        if isinstance(self._rows, Rows):
            self._first.fitting(len(self._rows), f" in the {what}")
        elif self._rows is not None and any(batch_axes(graph).values()):
            stored = named_arrays(graph, source.take(np.arange(1)), what, "")
            check_layout(graph, self._first, len(source), stored, what)
        self.batch_size = self._first.fitting(batch_size or self._default_batch_size(), self._in_batch(0))
        if isinstance(self._rows, Rows):
            self._check_finite(self._rows, None)

    @property
    def labelled(self) -> bool:
        return LABEL in self._first.arrays

    @property
    def example(self) -> Batch:
        """Some rows, to learn shapes and dtypes from."""
        return one_call(self._first.runs()[0])

    @property
    def count(self) -> int | None:
        """The number of batches, if it is known in advance. There are more where a shared input changes."""
        return None if self._rows is None else math.ceil(len(self._rows) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        sizes: dict[Any, int] = {}
        for rows in (run for read in self.read() for run in read.runs()):
            sizes[rows.shapes] = max(sizes.get(rows.shapes, 0), len(rows))
            size = rows.fitting(sizes[rows.shapes])
            for start in range(0, len(rows), size):
                yield rows.take(slice(start, start + size)).batch(size)

    def sample(self, count: int) -> Batch:
        """Up to `count` rows that can share a call: spread over a data set, or the first of a stream."""
        held = self._leading() if self._rows is None else [self._spread(count)]
        return one_call(fullest(run for rows in held for run in rows.runs()).take(slice(count)))

    def keep(self) -> None:
        """Holds a one-shot iterator's batches in memory, for work that goes over them more than once."""
        if isinstance(self._stream, Iterator):
            self._stream = list(self.read())

    def shuffled(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """Endless full batches. Batch n depends on the seed alone, so that training can resume at `start`."""
        self.keep()
        if self._rows is None and isinstance(self._stream, list | tuple):
            held = [run for rows in self.read() for run in rows.runs()]
            if len({rows.kind for rows in held}) == 1:
                self._rows = Rows.joined(held)
        if self._rows is None:  # a lazy loader shuffles itself
            yield from itertools.islice(itertools.chain.from_iterable(itertools.repeat(self)), start, None)
            return
        count = len(self._rows)
        size = self._first.fitting(min(batch_size, count))
        steps_per_epoch = max(count // size, 1)
        for step in itertools.count(start):
            epoch, index = divmod(step, steps_per_epoch)
            if index == 0 or step == start:
                order = np.resize(
                    np.random.default_rng([seed, epoch]).permutation(count), steps_per_epoch * size
                )
            rows = self._checked(self._rows.take(order[index * size : (index + 1) * size]), step)
            alike = np.flatnonzero(~rows.differs(slice(None), slice(1)))
            yield (rows if len(alike) == size else rows.take(np.resize(alike, size))).batch(size)

    def read(self) -> Iterator[Rows]:
        """The checked rows of each batch, before they are cut or filled up to make calls."""
        if self._rows is not None:
            count = len(self._rows)
            starts = range(0, count, self.batch_size)
            raw = (self._rows.take(np.arange(start, min(start + self.batch_size, count))) for start in starts)
        elif isinstance(self._stream, Iterator) and self._consumed:
            raise QjaxError(
                f"The {self.what} is an iterator that has been used up. Pass a list of its batches."
            )
        else:
            self._consumed, raw = True, self._stream
        checked = (self._checked(batch, index) for index, batch in enumerate(raw))
        return map(self._noted, filter(len, checked))

    def _noted(self, rows: Rows) -> Rows:
        if isinstance(self._stream, Iterator) and sum(map(len, self._head)) < HEAD_ROWS:
            self._head.append(rows)
        return rows

    def _peek(self) -> Rows:
        if self._rows is None:
            head = self._leading(count=1)
        else:
            head = list(self._named([self._rows.take(np.arange(1))] if len(self._rows) else []))
        if not head:
            raise QjaxError(f"The {self.what} is empty.")
        return head[0]

    def _spread(self, count: int) -> Rows:
        return self._checked(self._rows.take(spread(len(self._rows), count)), 0)

    def _leading(self, count: int = HEAD_ROWS) -> list[Rows]:
        """The first batches of a stream, which is left as it was."""
        one_shot = isinstance(self._stream, Iterator)
        if one_shot and self._consumed:
            return self._head or [self._first]
        head: list[Rows] = []
        batches = self._named(self._stream)
        while sum(map(len, head)) < count and (rows := next(batches, None)):
            head.append(rows)
        if one_shot:
            self._stream = itertools.chain(head, self._stream)
        return head

    def _named(self, batches: Any) -> Iterator[Rows]:
        return filter(len, (self._parsed(batch, index) for index, batch in enumerate(batches)))

    def _checked(self, batch: Any, index: int) -> Rows:
        if rows := self._parsed(batch, index):
            rows.fitting(len(rows), self._in_batch(index))
        self._check_finite(rows, index)
        return rows

    def _in_batch(self, index: int) -> str:
        return f" in batch {index} of the {self.what}"

    def _check_finite(self, rows: Rows, index: int | None) -> None:
        for name, array in rows.arrays.items():
            if name in mask_logic(self.graph):
                array = np.maximum(array, 0)  # a mask may hold minus infinity
            if jnp.issubdtype(array.dtype, jnp.floating) and not (finite := np.isfinite(array)).all():
                row = int(np.argwhere(~finite)[0][0])
                where = f"batch {row // self.batch_size if index is None else index}, row {row}"
                raise QjaxError(
                    f"The {self.what} holds NaN or infinity in {name!r} ({where}). Remove or repair it."
                )

    def _parsed(self, batch: Any, index: int) -> Rows:
        rows = read_rows(self.graph, batch, self.what, f" in batch {index}", stored=self._rows is not None)
        # A loader may refill its buffers, while a batch is held or JAX has yet to read it.
        return (
            rows if rows is batch else Rows(self.graph, {name: x.copy() for name, x in rows.arrays.items()})
        )

    def _default_batch_size(self) -> int:
        """About a thousand tokens, each of which may become 50,000 logits; else 2^18 input values."""
        inputs = [self._first.arrays[name] for name in batch_axes(self.graph)]
        if inputs and all(array.ndim == 2 and array.dtype.kind == "i" for array in inputs):
            # The first row of a data set may be much shorter than the rest.
            rows = self._first if self._rows is None else self._spread(256)
            longest = max(rows.arrays[name].shape[1] for name in batch_axes(self.graph))
            return int(np.clip(2 ** math.floor(math.log2(2**10 / max(longest, 1))), 1, 128))
        values = sum(array[0].size * (64 if array.dtype.kind == "i" else 1) for array in inputs)
        return int(np.clip(2 ** math.floor(math.log2(2**18 / max(values, 1))), 8, 128))


def one_call(rows: Rows) -> Batch:
    """As many of a run's examples as the graph takes at once."""
    return rows.batch(rows.fitting(len(rows)))
