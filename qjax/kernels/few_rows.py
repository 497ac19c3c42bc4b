"""The product of a few rows of floats with a weight that stays as codes, as in decoding.

A matrix product leaves the order of its sums open. This one fixes it, so that a kernel can give the same
bits: each block of rows is summed from its first row on and then scaled, and the blocks are summed likewise.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.kernels.dot import matmul
from qjax.schemes.packed import Packed, unpacked

_BLOCK = 32


class GroupedCodes(NamedTuple):
    """Whole `codes [depth, outputs]` of up to 8 bits, in which each `group` rows share their parameters.

    The float32 `scales`, and `zero_points` of the codes' type, are `[groups, outputs]` or `[1, 1]`.
    """

    codes: Array | Packed
    scales: Array
    zero_points: Array
    group: int

    @property
    def block(self) -> int:
        return math.gcd(_BLOCK, self.group, self.codes.shape[0])


def product(x: Array, weight: GroupedCodes) -> Array:
    """`x [..., depth] @ ((codes - zero_points) * scales)`. Only the CPU keeps to the order."""
    (depth, outputs), block = weight.codes.shape, weight.block
    groups = np.arange(0, depth, block) // weight.group
    codes = unpacked(weight.codes).reshape(-1, block, outputs)
    scales, zero_points = (
        part[np.minimum(groups, len(part) - 1), None] for part in (weight.scales, weight.zero_points)
    )
    steps = codes.astype(jnp.float32) - zero_points.astype(jnp.float32)

    def in_order() -> Array:
        rows = x.reshape(-1, depth // block, block).transpose(2, 1, 0)
        sums = _in_turn(rows[..., None] * steps.swapaxes(0, 1)[:, :, None])  # [blocks, rows, outputs]
        return _in_turn(sums * scales).reshape(*x.shape[:-1], outputs)

    return lax.platform_dependent(
        cpu=in_order, default=lambda: matmul(x, (steps * scales).reshape(depth, -1))
    )


def _in_turn(terms: Array) -> Array:
    """The sum along the first axis. A loop's operands lie in memory, so no product is fused with a sum."""
    return lax.scan(lambda total, term: (total + term, None), jnp.zeros_like(terms[0]), terms)[0]
