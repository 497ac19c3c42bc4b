"""Ops that bring values to another scale and do nothing else to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from qjax.graph.axes import Axes, aligned, with_axis
from qjax.graph.op import AccumulatingOp, Op, Range
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, Operand, Site, with_zero_point
from qjax.schemes import QuantParams


def union(ranges: Sequence[Range]) -> Range:
    return min(lo for lo, _ in ranges), max(hi for _, hi in ranges)


def prepare_each(site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
    """The target's rescaling of every quantized operand to the output's scale, stacked."""
    scales = jnp.stack([operand.params.scale for operand in operands if operand.params is not None])
    return site.rescaler.prepare([scales], output.scale)


def rescale_one(site: Site, constants: Constants, index: int, steps: Array) -> Array:
    """Output codes, not yet clamped, by one of the stacked rescalings."""
    own = {name: value[index] for name, value in constants.items() if name not in ("zero_point", "limits")}
    return with_zero_point(site.rescaler.apply(steps, own, site.rounding), constants)


class Merging(Op):
    """An op whose every result is a value of one of its inputs, each rescaled on the way in."""

    def static_range(self, *inputs: Range) -> Range:
        return union(inputs)

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return prepare_each(site, operands, output)


@dataclass(frozen=True)
class Requantize(AccumulatingOp):
    """The identity, where a tensor enters a quantizer of its own: from float, or from another scheme."""

    kind = "requantize"
    homogeneous = True
    keeps_offsets = True
    pointwise = True

    def apply(self, x: Array) -> Array:
        return x

    def static_range(self, *inputs: Range) -> Range:
        return inputs[0]

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return inputs[0].steps


@dataclass(frozen=True)
class Concat(Merging):
    """Joins tensors along an axis."""

    kind = "concat"
    along_axis = True
    takes_clip = True

    axis: int = -1

    def apply(self, *inputs: Array) -> Array:
        return jnp.concatenate(inputs, axis=self.axis)

    def result_axes(self, *shapes: Shape) -> Axes:
        return with_axis(
            aligned(*shapes, broadcasts=False), self.axis, sum(shape[self.axis] for shape in shapes)
        )

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        assert site.output is not None
        # Narrowing each part first keeps the copy at one or two bytes a value.
        parts = (rescale_one(site, constants, i, codes.steps) for i, codes in enumerate(inputs))
        return self.apply(
            *(jnp.clip(p, site.output.qmin, site.output.qmax).astype(site.output.dtype) for p in parts)
        )


@dataclass(frozen=True)
class Where(Merging):
    """`a` where a boolean tensor holds, else `b`."""

    kind = "where"
    pointwise = True

    def apply(self, condition: Array, a: Array, b: Array) -> Array:
        return jnp.where(condition, a, b)

    def static_range(self, *inputs: Range) -> Range:
        return union(inputs[1:])

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        branches = (rescale_one(site, constants, i, codes.steps) for i, codes in enumerate(inputs[1:]))
        return self.apply(inputs[0].values, *branches)
