"""Exact products of signed bytes, accumulated in int32.

XLA's fast CPU path takes only int8 × int8: callers shift unsigned codes by 128 and split wider ones.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def accumulator_dtype(x: jax.Array) -> DTypeLike:
    """The type in which products of `x` are summed: int32 for integers, and a float's own."""
    return jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) else x.dtype


def full_precision(x: jax.Array) -> str | None:
    """The `precision` that keeps a GPU from cutting floats to TF32. Integers need none."""
    return None if jnp.issubdtype(x.dtype, jnp.integer) else "highest"


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.matmul` of two int8 or two float arrays, with nothing lost to a narrow type."""
    return jnp.matmul(a, b, precision=full_precision(a), preferred_element_type=accumulator_dtype(a))
