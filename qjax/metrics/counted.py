"""Which values of a batch count, and sums over them. Filler rows and masked tokens do not.

Values come with their examples first, from `examples_first`. Sums take NumPy's arrays and JAX's alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qjax.batching.rows import Batch, Rows, batch_first, count_rows, example_axis
from qjax.errors import QjaxError
from qjax.importers.hub.transformer import IDS, MASK
from qjax.readings.reading import Reading


class Tokens(NamedTuple):
    """Both are `[batch, length]`. A token is real unless it is masked."""

    ids: np.ndarray
    real: np.ndarray

    @staticmethod
    def of(rows: Rows) -> "Tokens | None":
        """None unless there is `input_ids`, or a lone input like it."""
        inputs = {name: x for name, x in rows.arrays.items() if name in rows.graph.input_names}
        ids = next(iter(inputs.values())) if len(inputs) == 1 else inputs.get(IDS)
        if ids is None or ids.ndim != 2 or ids.dtype.kind not in "iu" or len(ids) != len(rows):
            return None
        mask = inputs[MASK] if MASK in inputs and inputs[MASK].shape == ids.shape else np.ones_like(ids)
        return Tokens(ids, mask != 0)


def real_rows(batch: Batch) -> np.ndarray:
    """False for each filler row."""
    return np.arange(count_rows(batch.graph, batch.inputs)) < batch.size


def real_places(batch: Batch) -> np.ndarray:
    """Which rows count; or for text, which tokens, `[batch, length]`."""
    tokens = Tokens.of(Rows.of(batch.graph, batch.inputs))
    return real_rows(batch) if tokens is None else real_rows(batch)[:, None] & tokens.real


def by_example(model: Reading, batch: Batch, outputs: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    """The results of a call, with a row for each example and no filler. What they share is repeated."""
    rows, names = len(real_rows(batch)), model.graph.results

    def own(name: str) -> np.ndarray:
        axis = example_axis(model, name)
        x = batch_first(outputs[name], axis)
        if axis is None and name != names[0]:
            return np.broadcast_to(x, (rows, *x.shape[1:]))
        if len(x) % rows:
            shape = outputs[name].shape
            raise QjaxError(
                f"The output {name!r} has shape {shape} for {rows} examples: it has no batch axis."
            )
        return x if len(x) == rows else x.reshape(rows, -1, *x.shape[1:])

    return tuple(own(name)[: batch.size] for name in names)


def is_by_token(values: Any, shape: tuple[int, ...]) -> bool:
    """Whether an array has a vector or a decision for each token. Floats `[batch, n]` are taken as pooled."""
    return values.shape[:2] == shape and (values.ndim == 3 or values.dtype.kind in "biu")


def by_place(values: Any, real: Any) -> tuple[Any, Any]:
    """A row of values for each token or example, and which count. With no batch axis, all is one row."""
    if real.ndim == 2 and is_by_token(values, real.shape):
        return values.reshape(real.size, -1), real.ravel()
    if values.ndim == 0 or len(values) % len(real):
        return values.reshape(1, -1), np.ones(1, bool)
    return values.reshape(len(real), -1), real if real.ndim == 1 else real.any(axis=1)


def total(values: Any, real: Any) -> Any:
    """The sum over the `real` places, in float32 at least."""
    values, real = by_place(values, real)
    sums = values.sum(axis=1, dtype=np.promote_types(values.dtype, np.float32))
    return values.__array_namespace__().where(real, sums, 0).sum()


def powers(exact: Any, noisy: Any, real: Any) -> Any:
    """`[sum(exact²), sum((noisy - exact)²)]`. Infinite values, such as a mask's, are left out."""
    xp = exact.__array_namespace__()
    squares = (xp.where(xp.isfinite(exact), xp.square(x), 0) for x in (exact, noisy - exact))
    return xp.stack([total(square, real) for square in squares])
