"""Softmax, with an optional boolean mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.op import DEFAULT_RANGE, AccumulatingOp, FloatOp, Range, Role
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.kernels import fixed_point
from qjax.schemes import QuantParams
from qjax.schemes.rounding import round_values

_FRACTION_BITS = 30
# A term this low, added to a score, masks it: whatever the scores, float32's exp underflows to zero.
SENTINEL = -1000.0


@dataclass(frozen=True)
class Softmax(AccumulatingOp):
    """`exp(x) / sum(exp(x))` over the entries that the mask keeps. A row with none kept is uniform.

    In integers, a table gives `exp(-scale * (max - x))` with 30 fractional bits, and each entry is divided
    by the row's sum. The mask is never quantized, so masked entries are exactly zero.
    """

    kind = "softmax"
    along_axis = True
    roles = (Role.ACTIVATION, Role.MASK)

    axis: int = -1

    def apply(self, x: Array, mask: Array | None = None) -> Array:
        return jax.nn.softmax(x if mask is None else jnp.where(mask, x, jnp.finfo(x.dtype).min), self.axis)

    def static_range(self, *inputs: Range) -> Range:
        return 0.0, 1.0

    def scales(self, site: Site, operands: Sequence[Operand]) -> list[Array]:
        return [jnp.float32(2.0**-_FRACTION_BITS)]

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        def table(step: int) -> Array:
            # Rounding to float32 hides the last bits of exp, which differ between backends.
            distances = step * lax.iota(jnp.float64, min(2 ** site.scheme(0).bits // step, 256))
            powers = lax.exp(-distances * operands[0].params.scale.astype(jnp.float64)).astype(jnp.float32)
            return round_values(powers * 2.0**_FRACTION_BITS, "half_even").astype(jnp.int32)

        high = {"high_table": table(256)} if site.scheme(0).bits > 8 else {}
        return super().prepare(site, operands, output) | {"table": table(1)} | high

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x, mask = inputs[0].values.astype(jnp.int32), inputs[1].values if len(inputs) == 2 else None
        if mask is not None:
            x = jnp.where(mask, x, site.scheme(0).qmin)
        distances = x.max(self.axis, keepdims=True) - x
        powers = jnp.take(constants["table"], distances & 255, mode="clip").astype(jnp.int64)
        if "high_table" in constants:  # exp(a + b) = exp(a) * exp(b), with a table for each byte
            high = jnp.take(constants["high_table"], distances >> 8, mode="clip")
            powers = fixed_point.shift_right(powers * high.astype(jnp.int64), _FRACTION_BITS, "half_up")
        if mask is not None:
            mask = jnp.broadcast_to(mask, x.shape)
            powers = jnp.where(mask | ~mask.any(self.axis, keepdims=True), powers, 0)
        # One division a row: the sum is at least 2^30, so its reciprocal times a power stays below 2^62.
        total = powers.sum(self.axis, keepdims=True)
        reciprocal = lax.div(jnp.full_like(total, 1 << 62), total)
        return fixed_point.shift_right(powers * reciprocal, 62 - _FRACTION_BITS, "half_up").astype(jnp.int32)


@dataclass(frozen=True)
class TopSoftmax(Softmax):
    """The softmax over the `count` largest entries, as in a router. Equals keep their order."""

    kind = "top_softmax"

    count: int = 1

    def _top(self, x: Array) -> Array:
        order = jnp.argsort(x, self.axis, stable=True, descending=True)
        return jnp.argsort(order, self.axis) < self.count

    def apply(self, x: Array, mask: Array | None = None) -> Array:
        return super().apply(x, self._top(x))

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return super().accumulate(
            site, constants, inputs[0], inputs[0]._replace(values=self._top(inputs[0].values))
        )


@dataclass(frozen=True)
class Unmask(FloatOp):
    """An additive mask with 0 in place of its sentinels: the bias that it gives the scores which it keeps."""

    kind = "unmask"
    pointwise = True
    roles = (Role.MASK,)

    def apply(self, x: Array) -> Array:
        return jnp.where(x > SENTINEL, x, 0)

    def static_range(self, *inputs: Range) -> Range:
        return DEFAULT_RANGE


@dataclass(frozen=True)
class LogSoftmax(FloatOp):
    kind = "log_softmax"
    along_axis = True

    axis: int = -1

    def apply(self, x: Array) -> Array:
        return jax.nn.log_softmax(x, self.axis)
