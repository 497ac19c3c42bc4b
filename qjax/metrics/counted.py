"""Which values of a batch count, and sums over them. Filler rows and masked tokens do not.

Metrics and diagnosis look for the batch axis nowhere but here. Sums take NumPy's arrays and JAX's alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qjax.batching.batches import Batch
from qjax.errors import QjaxError
from qjax.importers.hub.transformer import IDS, MASK


class Tokens(NamedTuple):
    """Both are `[batch, length]`. A token is real unless it is masked."""

    ids: np.ndarray
    real: np.ndarray

    @staticmethod
    def of(inputs: Mapping[str, np.ndarray]) -> "Tokens | None":
        """None unless there is `input_ids`, or a lone input like it."""
        ids = next(iter(inputs.values())) if len(inputs) == 1 else inputs.get(IDS)
        if ids is None or ids.ndim != 2 or ids.dtype.kind not in "iu":
            return None
        mask = inputs[MASK] if MASK in inputs and inputs[MASK].shape == ids.shape else np.ones_like(ids)
        return Tokens(ids, mask != 0)


def real_rows(batch: Batch) -> np.ndarray:
    """False for each filler row."""
    return np.arange(len(next(iter(batch.inputs.values())))) < batch.size


def real_places(batch: Batch) -> np.ndarray:
    """Which rows count; or for text, which tokens, `[batch, length]`."""
    tokens = Tokens.of(batch.inputs)
    return real_rows(batch) if tokens is None else real_rows(batch)[:, None] & tokens.real


def by_example(batch: Batch, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Inputs, labels or outputs of a batch, with a row for each example and no filler."""
    rows = len(real_rows(batch))

    def batch_first(name: str, x: np.ndarray) -> np.ndarray:
        if x.shape[:1] == (rows,):
            return x
        if x.ndim and len(x) % rows == 0:
            return x.reshape(rows, -1, *x.shape[1:])
        if rows in x.shape:
            return np.moveaxis(x, x.shape.index(rows), 0)
        raise QjaxError(f"The output {name!r} has shape {x.shape} for {rows} examples: it has no batch axis.")

    return {name: batch_first(name, x)[: batch.size] for name, x in arrays.items()}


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
