"""`Packed`: codes of fewer than 8 bits that stay packed in memory, and are unpacked inside a program."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree that NumPy reads as the array of its codes.

    A code is cut into fields of 4, 2 and 1 bits, which no byte boundary crosses. Each plane holds one field
    of every code, with those in a byte far apart, so that unpacking is a shift of whole vectors.
    """

    planes: tuple[Array, ...]
    bits: int = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})

    @staticmethod
    def of(codes: Array, bits: int) -> "Packed":
        flat, planes = codes.reshape(-1).astype(jnp.uint8), []
        for position, width in _fields(bits):
            parts = jnp.pad((flat >> position) & (2**width - 1), (0, -flat.size % (8 // width)))
            planes.append((parts.reshape(8 // width, -1) << _shifts(width)).sum(axis=0, dtype=jnp.uint8))
        return Packed(tuple(planes), bits, codes.shape, codes.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(unpacked(self), dtype)


def unpacked(codes: Array | Packed) -> Array:
    return _unpack(codes) if isinstance(codes, Packed) else codes


@jax.jit
def _unpack(packed: Packed) -> Array:
    flat = jnp.zeros(packed.size, jnp.uint8)
    for plane, (position, width) in zip(packed.planes, _fields(packed.bits), strict=True):
        flat |= ((plane[None] >> _shifts(width)) & (2**width - 1)).reshape(-1)[: packed.size] << position
    spare = 8 - packed.bits  # shifting back down extends the sign of a signed type
    return ((flat << spare).view(packed.dtype) >> spare).reshape(packed.shape)


def _fields(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each field."""
    return [(bits % width, width) for width in (4, 2, 1) if bits & width]


def _shifts(width: int) -> np.ndarray:
    return np.arange(0, 8, width, dtype=np.uint8)[:, None]
