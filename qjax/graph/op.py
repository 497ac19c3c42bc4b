"""What every op defines: its float form, static range rule, role in quantization and integer form."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from qjax.graph.axes import Along, Axes, Order, aligned, with_axis
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, IntegerForm, Operand, Site, with_zero_point
from qjax.promotion import lifted
from qjax.schemes import QuantParams

Range = tuple[float, float]

# Arm NN's guess for a tensor that nothing is known about.
DEFAULT_RANGE: Range = (-15.0, 15.0)

OPS: dict[str, type["Op"]] = {}


class Role(Enum):
    """How a float input of an op is quantized."""

    ACTIVATION = "activation"  # by the activation scheme; if it is constant, by the scheme for constants
    WEIGHT = "weight"  # by the weight scheme
    BIAS = "bias"  # to the unit of the accumulator
    PARAMETER = "parameter"  # not at all: it ends up in the node's multipliers
    MASK = "mask"  # not at all, and neither is what only serves to compute it
    PASSIVE = "passive"  # not on this op's account, since the op computes no value from it


class Op(IntegerForm):
    """Subclasses are frozen dataclasses whose fields hold numbers, strings, sizes and tuples of those.

    Giving one a `kind` registers it, which is all that saving, loading and selecting by kind need.
    """

    kind: ClassVar[str]
    roles: ClassVar[tuple[Role, ...]] = ()  # by position; later inputs are activations
    # What passes may do with the op. Leaving these off is always right, and at worst less efficient.
    pointwise: ClassVar[bool] = False  # it treats all axes alike, and broadcasts its inputs
    along_axis: ClassVar[bool] = False  # it does so but for its field `axis`
    takes_clip: ClassVar[bool] = False  # it rounds to a grid of its own, which can span a clipped range alone
    homogeneous: ClassVar[bool] = False  # a positive factor on all its real inputs is that on its result
    keeps_offsets: ClassVar[bool] = False  # the same holds for an offset that is added to them
    varies: ClassVar[bool] = False  # its result is no constant, even if all its inputs are

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            OPS[cls.kind] = cls

    def role(self, index: int) -> Role:
        return self.roles[index] if index < len(self.roles) else Role.ACTIVATION

    def apply(self, *inputs: Any, **named: Any) -> Array:
        """The float form. Each op narrows this signature to its own inputs."""
        raise NotImplementedError

    def surrogate(self, *inputs: Array) -> Array:
        """The float form whose gradients stand for the integer form's. Its inputs have been rounded."""
        return self.apply(*inputs)

    def forward_only(self) -> "Op":
        """The op that gives the same values, for a model that is never differentiated."""
        return self

    def spec(self, *inputs: Any, **named: Any) -> Any:
        """The shape and dtype of the result."""
        return jax.eval_shape(self.apply, *inputs)

    def result_axes(self, *shapes: Any, **named: Any) -> Axes | None:
        """What the result's axes are, for inputs of these shapes. None leaves it to JAX to work them out."""
        if not self.pointwise and not self.along_axis:
            return None
        axes, axis = aligned(*shapes), getattr(self, "axis", 0)
        return with_axis(axes, axis, shapes[0][axis]) if self.along_axis else axes

    def batched(
        self, shapes: Sequence[Shape], result: Shape, axes: Mapping[int, int]
    ) -> "tuple[Op, int] | None":
        """The op for inputs that hold several examples, and the axis of its result that holds them.

        `axes` has that axis of each such input by position. None if the op may mix the examples.
        """
        for place, axis in enumerate(self.result_axes(*shapes) or ()):
            if isinstance(axis, Along) and axes.items() <= set(axis.sources):
                fits = (
                    shapes[i][own] == result[place] if i in axes else axis.broadcasts and shapes[i][own] == 1
                    for i, own in axis.sources
                )
                return (self, place) if all(fits) else None
        return None

    def commutes_with_scaling(self, *shapes: Any) -> bool:
        """Whether dividing a channel, along the last axis, divides that channel of the result alone."""
        axes = self.result_axes(*shapes) if self.homogeneous else None
        last = axes[-1] if axes else None
        return isinstance(last, Along) and all(axis == len(shapes[i]) - 1 for i, axis in last.sources)

    def reordered(self, order: Order, result_rank: int) -> "tuple[Op, Order] | None":
        """The op for a first input that is stored in `order`, and its result's order; if there is one."""
        return None

    def along(self: Any, order: Order) -> "Op":
        """An op with a field `axis`, for inputs whose axes are stored in `order`."""
        return dataclasses.replace(self, axis=order.index(self.axis % len(order)))

    def static_range(self, *inputs: Range) -> Range | None:
        """The output's range without data, given the inputs'. None means that there is no rule."""
        return None


class FloatOp(Op):
    """An op with no integer form."""

    def supports(self, site: Site) -> bool:
        return False


class ForwardingOp(Op):
    """An op that only moves or selects values of its first input, and so runs on codes as they are."""

    def keeps_params(self, op: Any) -> bool:
        return True

    def static_range(self, *inputs: Range) -> Range | None:
        return inputs[0]

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self.apply(*(codes.values for codes in inputs))


class RankingOp(Op):
    """An op that makes indices from the order of its input's values, which is also that of their codes."""

    def supports(self, site: Site) -> bool:
        return True

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self.apply(inputs[0].values)


class NormalizingOp(Op):
    """An op whose inputs after the first are stored vectors, which end up in its multipliers."""

    def static_range(self, *inputs: Range) -> Range:
        return DEFAULT_RANGE

    def result_axes(self, x: Shape, *vectors: Shape) -> Axes:
        return with_axis(aligned(x), -1, x[-1])

    def supports(self, site: Site) -> bool:
        return site.output is not None and all(site.constant[1:])


class AccumulatingOp(Op):
    """An op whose integer form is an exact integer sum followed by the target's rescaling."""

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        """The result in units of `prod(self.scales(...))`: int32 where that cannot overflow, else int64."""
        raise NotImplementedError

    def scales(self, site: Site, operands: Sequence[Operand]) -> list[Array]:
        return [operand.params.scale for operand in operands if operand.params is not None]

    def unit(self, site: Site, operands: Sequence[Operand]) -> Array:
        """What one step of the accumulator is worth, in float32."""
        return jnp.asarray(math.prod(self.scales(site, operands)), jnp.float32)

    def supports(self, site: Site) -> bool:
        return True

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        if site.output is None:
            return {"unit": self.unit(site, operands)}
        return site.rescaler.prepare(self.scales(site, operands), output.scale)

    def finish(self, site: Site, constants: Constants, accumulator: Array) -> Array:
        if site.output is None:
            return accumulator.astype(jnp.float32) * lifted(constants["unit"], accumulator.ndim)
        return with_zero_point(site.rescaler.apply(accumulator, constants, site.rounding), constants)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self.finish(site, constants, self.accumulate(site, constants, *inputs))


class WeightedOp(AccumulatingOp):
    """A linear map of `(x, weight, optional bias)`. Output channels are the last axis of all three."""

    roles = (Role.ACTIVATION, Role.WEIGHT, Role.BIAS)
    takes_clip = True

    def supports(self, site: Site) -> bool:
        return all(site.constant[1:])

    def accumulate_per_token(self, site: Site, x: Codes, weight: Codes) -> Array:
        """The product without the bias, for an input whose zero points `[..., 1]` were found in this call."""
        raise NotImplementedError

    def min_weight_scale(
        self, site: Site, operands: Sequence[Operand], weight_shape: tuple[int, ...]
    ) -> Array:
        """The smallest weight scale, per channel, at which the float bias fits the accumulator."""
        raise NotImplementedError

    def encode_bias(self, site: Site, operands: Sequence[Operand]) -> Array:
        """The float bias in accumulator units: int32 `[channels]`, or `[channels, 2]` words of an int64."""
        raise NotImplementedError

    def accumulator_reach(self, site: Site, operands: Sequence[Operand]) -> Any:
        """Each channel's largest accumulator on any input. A sum of -n counts as n - 1.

        Concrete operands give Python's integers, which prove the bound, and traced ones give float64.
        """
        raise NotImplementedError


def clip_values(x: Array, lo: float, hi: float) -> Array:
    """`min(max(x, lo), hi)` with ReLU's gradient, 0 at a bound, where `jnp.clip` has 0.5."""
    if lo > -math.inf:
        x = jnp.where(x <= lo, lo, x)
    return jnp.where(x >= hi, hi, x) if hi < math.inf else x


def is_scale_free(clip: Range | None) -> bool:
    """ReLU is. ReLU6 is not: its bound would have to differ by channel."""
    return all(bound == 0 or math.isinf(bound) for bound in clip or ())


def clip_range(lo: float, hi: float) -> Range:
    """The static range after a clip: its bounds, with the default in place of an open one."""
    low, high = (lo if lo > -math.inf else DEFAULT_RANGE[0]), (hi if hi < math.inf else DEFAULT_RANGE[1])
    return min(low, hi), max(high, lo)
