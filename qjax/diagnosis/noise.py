"""Signal and noise power, summed over batches that may be padded."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.batching.batches import Batch
from qjax.metrics.tokens import Tokens, is_by_token


def unpadded(batch: Batch) -> np.ndarray:
    """Which rows are real; or for text, which tokens, `[batch, length]`."""
    rows = np.arange(len(next(iter(batch.inputs.values())))) < batch.size
    tokens = Tokens.of(batch.inputs)
    return rows if tokens is None else rows[:, None] & tokens.real


def total(values: Array, counted: Array) -> Array:
    """The float32 sum over the `counted` rows or tokens, or over all of a tensor that has no batch axis."""
    if counted.ndim == 2 and is_by_token(values, counted.shape):
        values, counted = values.reshape(counted.size, -1), counted.ravel()
    elif counted.ndim == 2:
        counted = counted.any(axis=1)
    if values.ndim == 0 or len(values) % len(counted):
        return values.sum(dtype=jnp.float32)
    return jnp.where(counted, values.reshape(len(counted), -1).sum(axis=1, dtype=jnp.float32), 0).sum()


def powers(exact: Array, noisy: Array, counted: Array) -> Array:
    """`[sum(exact²), sum((noisy - exact)²)]`. Infinite values, such as a mask's, are left out."""
    parts = (jnp.where(jnp.isfinite(exact), jnp.square(x), 0) for x in (exact, noisy - exact))
    return jnp.stack([total(part, counted) for part in parts])


def decibels(signal: Any, noise: Any) -> float:
    """The SQNR, `10 log10(signal / noise)`: infinite without noise. Each bit is worth about 6 dB."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(signal) / noise)) if noise else np.inf
