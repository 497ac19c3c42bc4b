"""Hadamard transforms, which spread a few large values over all channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from qjax.graph.op import AccumulatingOp, Range
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.kernels.dot import matmul

# Sums of this many 16-bit steps fit an int32.
_LARGEST_BLOCK = 2**14
_LARGEST_PALEY = 256
_LARGEST_SYLVESTER = 128


@dataclass(frozen=True)
class Hadamard(AccumulatingOp):
    """`x · H / √n` along an axis, where `H` is an `n × n` orthogonal matrix of ±1.

    `H` is a Kronecker product of the matrices of Sylvester and of Paley. A width that has no such matrix is
    cut into the largest blocks that do. In integers the sums are exact.
    """

    kind = "hadamard"
    along_axis = True

    width: int
    axis: int = -1

    @property
    def factor(self) -> float:
        return math.prod(map(len, _factors(self.width))) ** -0.5

    def apply(self, x: Array) -> Array:
        return self._sums(x) * self.factor

    def _sums(self, x: Array) -> Array:
        (outer, inner), moved = _factors(self.width), jnp.moveaxis(x, self.axis, -1)
        y = matmul(moved.reshape(-1, len(inner)), jnp.asarray(inner, x.dtype))
        y = y.reshape(-1, len(outer), len(inner)).swapaxes(1, 2)
        y = matmul(y, jnp.asarray(outer, x.dtype)).swapaxes(1, 2)
        return jnp.moveaxis(y.reshape(moved.shape), -1, self.axis)

    def static_range(self, *inputs: Range) -> Range:
        reach = max(map(abs, inputs[0]))
        return -reach, reach

    def scales(self, site: Site, operands: Sequence[Operand]) -> list[Array]:
        return [operands[0].params.scale, jnp.float32(self.factor)]

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self._sums(inputs[0].steps)


@cache
def _factors(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Two small matrices whose Kronecker product is the transform of one block."""

    def block(order: int) -> int:
        return order * math.gcd(width // order, 2 ** int(math.log2(_LARGEST_BLOCK / order)))

    orders = (n for n in range(1, _LARGEST_PALEY + 1) if width % n == 0 and _paley(n) is not None)
    order = max(orders, key=block)
    inner = min(block(order) // order, _LARGEST_SYLVESTER)
    outer = np.kron(scipy.linalg.hadamard(block(order) // order // inner), _paley(order))
    return outer, scipy.linalg.hadamard(inner)


def _paley(order: int) -> np.ndarray | None:
    """From the squares modulo a prime (Paley 1933), if there is one for this order."""
    if order == 1:
        return np.ones((1, 1), int)
    for prime, remainder in ((order - 1, 3), (order // 2 - 1, 1)):
        if (
            order % 4 == 0
            and prime > 2
            and prime % 4 == remainder
            and all(prime % n for n in range(2, prime))
        ):
            numbers = np.arange(prime)
            signs = np.where(np.isin(numbers, numbers**2 % prime), 1, -1) * (numbers > 0)
            core, one = np.pad(scipy.linalg.circulant(signs), (1, 0)), np.eye(prime + 1, dtype=int)
            core[0, 1:], core[1:, 0] = 1, signs[-1]
            if remainder == 3:
                return core + one
            return np.kron(core, [[1, 1], [1, -1]]) + np.kron(one, [[1, -1], [-1, -1]])
    return None
