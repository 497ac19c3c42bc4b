"""Rotary position embeddings (Su et al. 2021, arXiv 2104.09864)."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.graph.axes import Along, Axes, aligned
from qjax.graph.op import AccumulatingOp, Range
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, Operand, Site

_FRACTION_BITS, _TABLE_BITS, _BETWEEN_BITS = 14, 10, 12
_SINES = np.rint(np.sin(np.linspace(0, 2 * np.pi, 2**_TABLE_BITS + 1)) * 2**_FRACTION_BITS).astype(np.int32)


@dataclass(frozen=True)
class Rotary(AccumulatingOp):
    """Turns each pair `(x[i], x[i + n])` by `position * frequencies[i]` radians, and multiplies by `factor`.

    Inputs: `x [batch, tokens, heads, 2n]`, and whole `positions [batch, tokens]`. In integers an angle is a
    32-bit share of a turn, which wraps as the angle does, and its sine comes from one small table.
    """

    kind = "rotary"

    frequencies: tuple[float, ...]
    factor: float = 1.0

    def apply(self, x: Array, positions: Array) -> Array:
        frequencies = np.array(self.frequencies, np.float32).reshape(1, 1, 1, -1)
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies
        return _turned(x, jnp.cos(angles) * self.factor, jnp.sin(angles) * self.factor)

    def result_axes(self, x: Shape, positions: Shape) -> Axes:
        return [Along(((0, 0), (1, 0))), Along(((0, 1), (1, 1))), aligned(x)[2], x[3]]

    def static_range(self, *inputs: Range) -> Range:
        reach = max(map(abs, inputs[0])) * abs(self.factor) * 2**0.5
        return -reach, reach

    def scales(self, site: Site, operands: Sequence[Operand]) -> list[Array]:
        return [operands[0].params.scale, jnp.float32(self.factor * 2.0**-_FRACTION_BITS)]

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        turns = np.rint(np.array(self.frequencies) / (2 * np.pi) % 1 * 2**32).astype(np.int64)
        angles = (
            inputs[1].values.astype(jnp.uint32)[:, :, None, None] * turns.astype(np.uint32)[None, None, None]
        )
        return _turned(inputs[0].steps, _sine(angles + np.uint32(2**30)), _sine(angles))


def _turned(x: Array, cosines: Array, sines: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)


def _sine(angles: Array) -> Array:
    """Interpolated between the entries of the table."""
    places = (angles >> (32 - _TABLE_BITS - _BETWEEN_BITS)).astype(jnp.int32)
    below, above = (jnp.take(_SINES, (places >> _BETWEEN_BITS) + step, mode="clip") for step in (0, 1))
    share = places & (2**_BETWEEN_BITS - 1)
    return below + (((above - below) * share + 2 ** (_BETWEEN_BITS - 1)) >> _BETWEEN_BITS)
