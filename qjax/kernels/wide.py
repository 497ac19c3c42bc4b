"""Products of operands of any width from int8 products, the only ones that XLA runs fast."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# An int32 holds a sum of this many products of two signed bytes.
MAX_TERMS = 2**17 - 1


def byte_offset(dtype: DTypeLike) -> int:
    """What `signed_bytes` subtracts from a value of this type: 0 for int8, 128 for uint8 and int16."""
    info = jnp.iinfo(dtype)
    return int(info.min) + sum(128 << (8 * place) for place in range(info.bits // 8))


def signed_bytes(x: Array) -> list[Array]:
    """int8 arrays, lowest first, with `x = sum(bytes[i] * 256^i) + byte_offset(x.dtype)`."""
    if x.dtype == jnp.int8:
        return [x]
    flipped = [(x >> (8 * place)).astype(jnp.uint8) ^ jnp.uint8(128) for place in range(x.dtype.itemsize)]
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        flipped[-1] = flipped[-1] ^ jnp.uint8(128)
    return [byte.view(jnp.int8) for byte in flipped]


def sum_of_byte_products(
    product: Callable[[int, Array, Array], Array],
    left: Sequence[Array],
    right: Sequence[Array],
    dtype: DTypeLike,
) -> Array:
    """`sum(product(i, left[i], right[j]) * 256^(i + j))` in `dtype`.

    Partial sums may wrap: two's complement gives the right total whenever that fits.
    """
    terms = [
        product(i, a, b).astype(dtype) << (8 * (i + j))
        for i, a in enumerate(left)
        for j, b in enumerate(right)
    ]
    return reduce(add, terms)
