"""Broadcasting and promotion said out loud, so that qjax runs where JAX is set to refuse the silent kind."""

from typing import Any

import jax
import numpy as np


def lifted(x: Any, rank: int) -> Any:
    """`x` with leading axes of length 1, up to this rank. A scalar stays one."""
    return x.reshape((1,) * (rank - x.ndim) + x.shape) if 0 < np.ndim(x) < rank else x


def same_rank(*arrays: Any) -> tuple[Any, ...]:
    """Arrays that broadcast against one another as in NumPy."""
    rank = max(map(np.ndim, arrays), default=0)
    return tuple(lifted(x, rank) for x in arrays)


def standard_promotion() -> Any:
    """A block in which types mix by JAX's default rules: a user's formula, or an optimizer of Optax's."""
    return jax.numpy_dtype_promotion("standard")


def elementwise(function: Any, *operands: Any) -> Any:
    """The float form of an op, whose operands broadcast and promote as in NumPy."""
    with standard_promotion():
        return function(*same_rank(*operands))
