"""Arithmetic on two tensors, which broadcast as in NumPy."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from qjax.graph.op import AccumulatingOp, FloatOp, Op, Range
from qjax.graph.target import Codes, Constants, Operand, Site, scale_ratio, with_zero_point
from qjax.kernels import fixed_point
from qjax.ops.elementwise import quotient
from qjax.ops.requantize import Merging, rescale_one
from qjax.ops.weighted import code_span
from qjax.promotion import elementwise, same_rank
from qjax.schemes import QuantParams


@dataclass(frozen=True)
class Add(Op):
    """`a + b`. In integers: `round((Ma * (a - za) + Mb * (b - zb)) / 2^shift)`, with one rounding."""

    kind = "add"
    homogeneous = True
    pointwise = True
    takes_clip = True
    sign: ClassVar[int] = 1

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(operator.add, a, b)

    def static_range(self, *inputs: Range) -> Range | None:
        return -20.0, 20.0

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        a, b = (operand.params.scale for operand in operands)
        ratios = scale_ratio([jnp.stack([a, self.sign * b])], output.scale)
        multiplier, shift = fixed_point.to_fixed_point(ratios, largest=jnp.abs(ratios).max())
        return {"multiplier": multiplier, "shift": shift}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        multipliers = constants["multiplier"].astype(jnp.int64)
        a, b = same_rank(*(codes.steps.astype(jnp.int64) * multipliers[i] for i, codes in enumerate(inputs)))
        return with_zero_point(fixed_point.shift_right(a + b, constants["shift"], site.rounding), constants)


@dataclass(frozen=True)
class Subtract(Add):
    """`a - b`."""

    kind = "subtract"
    sign: ClassVar[int] = -1

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(operator.sub, a, b)

    def static_range(self, *inputs: Range) -> Range | None:
        return None


@dataclass(frozen=True)
class Multiply(AccumulatingOp):
    """`a * b`."""

    kind = "multiply"
    pointwise = True
    takes_clip = True

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(operator.mul, a, b)

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return _product(site, *inputs)


def _product(site: Site, a: Codes, b: Codes) -> Array:
    fits = code_span(site.scheme(0)) * code_span(site.scheme(1)) < 2**31
    return jnp.multiply(
        *same_rank(*(codes.steps.astype(jnp.int32 if fits else jnp.int64) for codes in (a, b)))
    )


@dataclass(frozen=True)
class Maximum(Merging):
    """`max(a, b)`. Rescaling keeps order, so it is the maximum of the rescaled codes."""

    kind = "maximum"
    homogeneous = True
    pointwise = True

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(jnp.maximum, a, b)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self.apply(*(rescale_one(site, constants, i, codes.steps) for i, codes in enumerate(inputs)))


@dataclass(frozen=True)
class Minimum(Maximum):
    """`min(a, b)`."""

    kind = "minimum"
    homogeneous = False  # it is, but equalized models would get other codes than they have had

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(jnp.minimum, a, b)


@dataclass(frozen=True)
class PRelu(Op):
    """`x` where it is positive, else `x * slope`."""

    kind = "prelu"
    pointwise = True

    def apply(self, x: Array, slope: Array) -> Array:
        x, slope = same_rank(x, slope)
        return jnp.where(x >= 0, x, x * slope)

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        x, slope = (operand.params.scale for operand in operands)
        return site.rescaler.prepare([x, jnp.stack([jnp.ones_like(slope), slope])], output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        steps = inputs[0].steps
        sloped = rescale_one(site, constants, 1, _product(site, *inputs))
        return jnp.where(steps >= 0, rescale_one(site, constants, 0, steps), sloped)


@dataclass(frozen=True)
class Divide(Op):
    """`a / b`. In integers: `round(M * (a - za) / ((b - zb) * 2^shift))`, which no runtime has.

    A divisor of zero saturates the result, and 0 / 0 is 0.
    """

    kind = "divide"
    pointwise = True

    def apply(self, a: Array, b: Array) -> Array:
        return quotient(a, b)

    def surrogate(self, *inputs: Array) -> Array:
        """A divisor that the model keeps above zero by an epsilon can still round to zero."""
        a, b = same_rank(*inputs)
        return jnp.where(b == 0, jnp.sign(a) * 1e20, a / jnp.where(b == 0, 1, b))

    def supports(self, site: Site) -> bool:
        return site.target.unrestricted and site.output is not None

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        a, b = (operand.params.scale for operand in operands)
        divisor = b.astype(jnp.float64) * output.scale.astype(jnp.float64)
        multiplier, shift = fixed_point.to_fixed_point(scale_ratio([a], divisor))
        return {"multiplier": multiplier, "shift": shift}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        a, b = same_rank(*(codes.steps.astype(jnp.int64) for codes in inputs))
        # The extra bit lets the remainder break a tie at the smallest shift too.
        scaled = jnp.where(b < 0, -a, a) * constants["multiplier"].astype(jnp.int64) * 2
        ratio = fixed_point.round_to_odd(*jnp.divmod(scaled, jnp.maximum(jnp.abs(b), 1)))
        steps = fixed_point.shift_right(ratio, constants["shift"] + 1, site.rounding)
        return with_zero_point(jnp.where(b == 0, jnp.sign(a) << 30, steps), constants)


@dataclass(frozen=True)
class Power(FloatOp):
    """`a ** b`."""

    kind = "power"
    pointwise = True

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(operator.pow, a, b)
