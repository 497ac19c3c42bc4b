"""Any data source as checked batches of one size, so that a short last batch does not recompile."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from qjax import sharding
from qjax.batching.forms import LABEL, Arrays, is_one_batch, named_arrays
from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.masks import mask_logic

# Of a stream, so many rows are held for the passes that look at a sample.
_HEAD_ROWS = 32


class Batch(NamedTuple):
    """Rows past `size` are padding: copies of the first row."""

    inputs: Arrays
    labels: np.ndarray | None
    size: int


class Batches:
    """A data source, seen through a graph's inputs.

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
            self._rows = _InMemory(named_arrays(graph, source, what, ""))
        elif hasattr(source, "take") and hasattr(source, "__len__"):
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
        self._head: list[Arrays] = []  # the first batches of an iterator, once it has been read
        self._first = self._peek()
        self.batch_size = batch_size or self._default_batch_size()
        if isinstance(self._rows, _InMemory):
            self._check_finite(self._rows.arrays, None)

    @staticmethod
    def of(graph: Graph, source: Any, what: str) -> "Batches":
        return source if isinstance(source, Batches) else Batches(graph, source, what)

    @property
    def labelled(self) -> bool:
        return LABEL in self._first

    @property
    def example(self) -> Batch:
        """Some rows, to learn shapes and dtypes from."""
        return self._padded(self._first, _length(self._first))

    @property
    def count(self) -> int | None:
        """The number of batches, if it is known in advance."""
        return None if self._rows is None else math.ceil(len(self._rows) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        sizes: dict[Any, int] = {}
        for arrays in self._read():
            shapes = tuple(array.shape[1:] for array in arrays.values())
            sizes[shapes] = max(sizes.get(shapes, 0), _length(arrays))
            yield self._padded(arrays, sizes[shapes])

    def sample(self, count: int) -> Batch:
        """Up to `count` rows, spread over a data set. Of a stream, the first in its fullest shape."""
        if self._rows is None:
            by_shape = defaultdict(list)
            for arrays in self._leading():
                by_shape[tuple(array.shape[1:] for array in arrays.values())].append(arrays)
            held = max(by_shape.values(), key=lambda group: sum(x.size for a in group for x in a.values()))
            arrays = {name: np.concatenate([a[name] for a in held])[:count] for name in held[0]}
        else:
            indices = np.linspace(0, len(self._rows) - 1, min(count, len(self._rows))).astype(int)
            arrays = self._checked(self._rows.take(indices), 0)
        return self._padded(arrays, _length(arrays))

    def keep(self) -> None:
        """Holds a one-shot iterator's batches in memory, for work that goes over them more than once."""
        if isinstance(self._stream, Iterator):
            self._stream = list(self._read())

    def shuffled(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """Endless full batches. Batch n depends on the seed alone, so that training can resume at `start`."""
        self.keep()
        if self._rows is None and isinstance(self._stream, list | tuple):
            held = list(self._read())
            if len({tuple(array.shape[1:] for array in arrays.values()) for arrays in held}) == 1:
                self._rows = _InMemory({name: np.concatenate([a[name] for a in held]) for name in held[0]})
        if self._rows is None:  # a lazy loader shuffles itself
            yield from itertools.islice(itertools.chain.from_iterable(itertools.repeat(self)), start, None)
            return
        count = len(self._rows)
        size = self._multiple(min(batch_size, count))
        steps_per_epoch = max(count // size, 1)
        for step in itertools.count(start):
            epoch, index = divmod(step, steps_per_epoch)
            if index == 0 or step == start:
                order = np.resize(
                    np.random.default_rng([seed, epoch]).permutation(count), steps_per_epoch * size
                )
            yield self._padded(
                self._checked(self._rows.take(order[index * size : (index + 1) * size]), step), size
            )

    def _read(self) -> Iterator[Arrays]:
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
        return map(self._noted, filter(_length, checked))

    def _noted(self, arrays: Arrays) -> Arrays:
        if isinstance(self._stream, Iterator) and sum(map(_length, self._head)) < _HEAD_ROWS:
            self._head.append(arrays)
        return arrays

    def _peek(self) -> Arrays:
        if self._rows is None:
            head = self._leading(rows=1)
        else:
            head = list(self._named([self._rows.take(np.arange(1))] if len(self._rows) else []))
        if not head:
            raise QjaxError(f"The {self.what} is empty.")
        return head[0]

    def _leading(self, rows: int = _HEAD_ROWS) -> list[Arrays]:
        """The first batches of a stream, which is left as it was."""
        one_shot = isinstance(self._stream, Iterator)
        if one_shot and self._consumed:
            return self._head or [self._first]
        head: list[Arrays] = []
        batches = self._named(self._stream)
        while sum(map(_length, head)) < rows and (arrays := next(batches, None)):
            head.append(arrays)
        if one_shot:
            self._stream = itertools.chain(head, self._stream)
        return head

    def _named(self, batches: Any) -> Iterator[Arrays]:
        named = (self._arrays(batch, f" in batch {index}") for index, batch in enumerate(batches))
        return filter(_length, named)

    def _checked(self, batch: Any, index: int) -> Arrays:
        arrays = self._arrays(batch, f" in batch {index}")
        self._check_finite(arrays, index)
        return arrays

    def _check_finite(self, arrays: Arrays, index: int | None) -> None:
        for name, array in arrays.items():
            if name in mask_logic(self.graph):
                array = np.maximum(array, 0)  # a mask may hold minus infinity
            if jnp.issubdtype(array.dtype, jnp.floating) and not (finite := np.isfinite(array)).all():
                row = int(np.argwhere(~finite)[0][0])
                where = f"batch {row // self.batch_size if index is None else index}, row {row}"
                raise QjaxError(
                    f"The {self.what} holds NaN or infinity in {name!r} ({where}). Remove or repair it."
                )

    def _arrays(self, batch: Any, where: str) -> Arrays:
        arrays = named_arrays(self.graph, batch, self.what, where)
        # A loader may refill its buffers, while a batch is held or JAX has yet to read it.
        return arrays if isinstance(self._rows, _InMemory) else {name: x.copy() for name, x in arrays.items()}

    def _default_batch_size(self) -> int:
        """About a thousand tokens, each of which may become 50,000 logits; else 2^18 input values."""
        inputs = [self._first[name] for name in self.graph.input_names]
        if all(array.ndim == 2 and array.dtype.kind == "i" for array in inputs):
            # The first row of a data set may be much shorter than the rest.
            rows = inputs if self._rows is None else self.sample(256).inputs.values()
            longest = max(array.shape[1] for array in rows)
            return int(np.clip(2 ** math.floor(math.log2(2**10 / max(longest, 1))), 1, 128))
        values = sum(array[0].size * (64 if array.dtype.kind == "i" else 1) for array in inputs)
        return int(np.clip(2 ** math.floor(math.log2(2**18 / max(values, 1))), 8, 128))

    def _multiple(self, size: int) -> int:
        """The next batch size that the graph can take, on each device."""
        unit = (self.graph.inputs[0].shape[0] or 1) * sharding.device_count()
        return -(-size // unit) * unit

    def _padded(self, arrays: Arrays, size: int) -> Batch:
        count, size = _length(arrays), self._multiple(size)
        if count < size:
            rows = np.concatenate([np.arange(count), np.zeros(size - count, int)])
            arrays = {name: array[rows] for name, array in arrays.items()}
        inputs = {spec.name: arrays[spec.name].astype(spec.dtype, copy=False) for spec in self.graph.inputs}
        return Batch(inputs, arrays.get(LABEL), count)


class _InMemory:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return _length(self.arrays)

    def take(self, indices: np.ndarray) -> Arrays:
        return {name: array[indices] for name, array in self.arrays.items()}


def _length(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))
