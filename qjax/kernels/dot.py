"""Exact products of signed bytes, accumulated in int32."""

import jax
import jax.numpy as jnp


def dot_int8(x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiply int8 `x` [..., K] by int8 `w` [K, N], giving int32 [..., N]."""
    return jnp.matmul(x, w, preferred_element_type=jnp.int32)


def matmul_int8(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply int8 `a` [..., M, K] by int8 `b` [..., K, N], broadcasting as `jnp.matmul` does."""
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)
