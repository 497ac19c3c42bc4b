"""What metrics need to know of text: the ids, which positions are padding, and a language model's loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.errors import QjaxError
from qjax.importers.hub.transformer import IDS, MASK


class Tokens(NamedTuple):
    """Both are `[batch, length]`."""

    ids: np.ndarray
    real: np.ndarray

    @staticmethod
    def of(inputs: Mapping[str, np.ndarray], rows: int | None = None) -> "Tokens | None":
        """Of the first `rows` examples. None unless there is `input_ids`, or a lone input like it."""
        ids = next(iter(inputs.values())) if len(inputs) == 1 else inputs.get(IDS)
        if ids is None or ids.ndim != 2 or ids.dtype.kind not in "iu":
            return None
        mask = inputs[MASK] if MASK in inputs and inputs[MASK].shape == ids.shape else np.ones_like(ids)
        return Tokens(ids[:rows], mask[:rows] != 0)


def is_by_token(values: Any, shape: tuple[int, ...]) -> bool:
    """Whether an array has a vector or a decision for each token. Floats `[batch, n]` are taken as pooled."""
    return values.shape[:2] == shape and (values.ndim == 3 or values.dtype.kind in "biu")


def surprisals(logits: np.ndarray, tokens: Tokens | None) -> tuple[np.ndarray, np.ndarray]:
    """`-log p(token | those before)` of each token but a row's first, and which of them count."""
    if tokens is None or logits.shape[:-1] != tokens.ids.shape or tokens.ids.max() >= logits.shape[-1]:
        raise QjaxError(
            f"Perplexity is for language models: from {IDS} (batch, length) to a score for each token of "
            f"the vocabulary at each position. This model's output has shape {logits.shape}."
        )
    return np.asarray(_surprisals(logits, tokens.ids)), tokens.real[:, :-1] & tokens.real[:, 1:]


@jax.jit
def _surprisals(logits: Array, ids: Array) -> Array:
    # The ids are shifted rather than the logits, which would be copied.
    following = jnp.take_along_axis(logits, jnp.roll(ids, -1, axis=1)[..., None], axis=-1)[..., 0]
    return (jax.nn.logsumexp(logits, axis=-1) - following)[:, :-1]
