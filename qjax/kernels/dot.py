"""Exact products of signed bytes, accumulated in int32, and the precision of float products.

XLA's fast CPU path takes only int8 × int8: callers shift unsigned codes by 128 and split wider ones.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def accumulator_dtype(x: jax.Array) -> DTypeLike:
    """The type in which products of `x` are summed: int32 for integers, and a float's own."""
    return jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) else x.dtype


def full_precision(x: jax.Array) -> str:
    """The `precision` that loses nothing. Left open, it could be TF32 or bfloat16, even for integers."""
    return "default" if jnp.issubdtype(x.dtype, jnp.integer) else "highest"


def chosen_precision(x: jax.Array) -> str:
    """Full precision, unless `x` is float and the user has set `jax.default_matmul_precision`."""
    chosen = jax.config.jax_default_matmul_precision
    return chosen if chosen and jnp.issubdtype(x.dtype, jnp.floating) else full_precision(x)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.matmul` of two int8 or two float arrays, with nothing lost to a narrow type."""
    return jnp.matmul(a, b, precision=full_precision(a), preferred_element_type=accumulator_dtype(a))
