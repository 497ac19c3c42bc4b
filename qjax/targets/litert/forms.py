"""LiteRT's addition, averages, interpolation and activations (tflite/kernels and its internal/reference)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.target import Codes, Constants, IntegerForm, Operand, Site, with_zero_point
from qjax.kernels import fixed_point
from qjax.kernels.fixed_point import shift_right
from qjax.promotion import lifted, same_rank
from qjax.schemes import QuantParams, Scheme
from qjax.schemes.params import decode, encode
from qjax.schemes.rounding import divide, divide_wide, round_values
from qjax.targets.litert.constraints import is_16_bit, is_whole_byte
from qjax.targets.litert.rescalers import (
    MEAN_FRACTION_BITS,
    TWICE,
    multiply,
    quantize_multiplier,
    shorten,
    unless_wrapped,
)

_PIXEL_BITS = 10


def headroom(wide: bool) -> int:
    """By how many bits the 16-bit or the 8-bit addition shifts its inputs."""
    return 15 if wide else 20


def sum_multipliers(a: Array, b: Array, output: Array, wide: bool) -> Constants:
    """From the scales of both inputs to twice the larger one, and from there to the output's."""
    common = 2 * jnp.maximum(a, b)
    divisors = jnp.stack([common, common, output * 2 ** headroom(wide)])
    return quantize_multiplier(divide_wide(jnp.stack([a, b, common]), divisors))


def signed_sum(a: Array, b: Array, sign: int, multipliers: Constants, wide: bool) -> Array:
    """`a + sign * b`, from and in steps."""
    a, b = same_rank(*(multiply(steps << headroom(wide), multipliers, i) for i, steps in enumerate((a, b))))
    return multiply(a + sign * b, multipliers, 2)


class Add(IntegerForm):
    """Both inputs are shifted left and brought to twice the larger scale. Their sum is then rescaled."""

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        a, b = (operand.params.scale for operand in operands)
        return sum_multipliers(a, b, output.scale, is_16_bit(site))

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        a, b = (codes.steps for codes in inputs)
        return with_zero_point(signed_sum(a, b, site.op.sign, constants, is_16_bit(site)), constants)


class AveragePool(IntegerForm):
    """The mean of the codes themselves, zero point included, rounded half away from zero."""

    def keeps_params(self, op: Any) -> bool:
        return True

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x = inputs[0]
        count = lifted(site.op.count(x.values.shape).astype(np.int64), x.values.ndim)
        steps = x.steps.astype(jnp.int32 if count.max() < 2**15 else jnp.int64)
        total = site.op.total(steps).astype(jnp.int64) + jnp.asarray(count) * x.zero_point.astype(jnp.int64)
        return jnp.sign(total) * ((jnp.abs(total) + count // 2) // count)


class Mean(IntegerForm):
    """The sum is rescaled by a multiplier that was divided by the count, rounding down."""

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return TWICE.prepare([operands[0].params.scale], output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        count, shift = site.op.terms(inputs[0].values.shape), constants["shift"].astype(jnp.int64)
        extra = jnp.minimum(count.bit_length() - 1, fixed_point.MAX_SHIFT - shift)
        multiplier = (constants["multiplier"].astype(jnp.int64) << extra) // count
        total = site.op.total(inputs[0].steps.astype(jnp.int32 if count < 2**15 else jnp.int64))
        result = fixed_point.multiply_rounding_twice(total, multiplier, shift + extra)
        if count >= 2**15:
            mean = lax.div(total << MEAN_FRACTION_BITS, jnp.int64(count))
            result = unless_wrapped(total, result, mean, MEAN_FRACTION_BITS, constants)
        return with_zero_point(result, constants)


class Resize(IntegerForm):
    """Bilinear interpolation mixes signed codes at 10-bit positions, and rounds once, half away from zero."""

    def keeps_params(self, op: Any) -> bool:
        return True

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        op, codes = site.op, inputs[0].values
        if op.mode == "nearest":
            return op.apply(codes)
        offset = 0 if site.scheme(0).signed else 128
        x, sizes, one = codes.astype(jnp.int64) - offset, codes.shape[1:-1], 1 << _PIXEL_BITS
        for axis, (old, new) in enumerate(zip(sizes, op.output_sizes(sizes), strict=True), start=1):
            positions = _positions(op.coordinates, old, new)
            first = np.maximum(positions, 0) // one
            before, after = (jnp.take(x, i, axis, mode="clip") for i in (first, -(-positions // one)))
            share = (positions - first * one).astype(np.int64).reshape(-1, *(1,) * (x.ndim - axis - 1))
            share = lifted(share, x.ndim)
            x = before * (one - share) + after * share
        return fixed_point.shift_right(x, _PIXEL_BITS * len(sizes), "half_away") + offset


def _positions(coordinates: str, old: int, new: int) -> np.ndarray:
    """Where each output lies on the input's pixels, in fixed point."""
    gaps = (old - 1, new - 1) if coordinates == "align_corners" and new > 1 else (old, new)
    step = ((gaps[0] << _PIXEL_BITS) + gaps[1] // 2) // gaps[1]
    start = step // 2 - (1 << _PIXEL_BITS - 1) if coordinates.endswith("half_pixel") else 0
    return np.arange(new, dtype=np.int32) * step + start


def only_function(op: Any) -> str | None:
    """The name of the function, if the op is a single one."""
    return op.steps[0][0] if len(op.steps) == 1 else None


class Activation(IntegerForm):
    """Any elementwise op is still a table. Its entries are what LiteRT's own operator computes."""

    def fixed_output(self, op: Any, scheme: Scheme) -> tuple[float, int] | None:
        fixed = {"sigmoid": (1 / 256, scheme.qmin), "tanh": (1 / 128, scheme.qmin + 128)}
        return fixed.get(only_function(op) or "") if is_whole_byte(scheme) else None

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        scheme, x = site.scheme(0), operands[0].params
        codes = lax.iota(jnp.int32, scheme.qmax - scheme.qmin + 1) + scheme.qmin
        steps, function = codes - x.zero_point.astype(jnp.int32), only_function(site.op)
        lowest, highest = output.scheme.qmin, output.scheme.qmax

        def rescaled(values: Array, *factors: Array) -> Array:
            return multiply(values, TWICE.prepare([x.scale, *factors], output.scale))

        if bounds := site.op.as_clip():
            result = rescaled(steps)
            lowest, highest = encode(output, jnp.float32(bounds)).astype(jnp.int64)
        elif function == "abs":
            result = rescaled(jnp.abs(steps))
        elif function == "leaky_relu":
            result = jnp.where(steps >= 0, rescaled(steps), rescaled(steps, jnp.float32(site.op.steps[0][2])))
        elif function == "hard_swish" and not is_16_bit(site):
            result = hard_swish(steps, x.scale, output.scale)
        else:
            values = site.op.apply(decode(x, codes).astype(jnp.float64)).astype(jnp.float32)
            scaled = jnp.where(jnp.isnan(values), 0, values) * divide(jnp.float32(1), output.scale)
            result = jnp.clip(round_values(scaled, "half_away"), -(2**20), 2**20).astype(jnp.int32)
        table = jnp.clip(result.astype(jnp.int64) + output.zero_point.astype(jnp.int64), lowest, highest)
        return {"table": table.astype(output.scheme.dtype)}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return site.op.execute(site, constants, *inputs)


def hard_swish(steps: Array, input_scale: Array, output_scale: Array) -> Array:
    """x times a gate that rises from 0 at -3 to 1 at 3, both in 16-bit fixed point."""
    x = steps.astype(jnp.int64) << 7

    def times(values: Array, multiplier: Array) -> Array:
        return shift_right(values * multiplier, 15, "half_up")

    def saturated(values: Array) -> Array:
        return jnp.clip(values, -(2**15), 2**15 - 1)

    def fixed(scale: Array) -> tuple[Array, Array]:
        """The multiplier and the left shift that bring x to a scale."""
        constants = quantize_multiplier(divide(input_scale / 128, scale).astype(jnp.float64))
        return shorten(constants["multiplier"]), 31 - constants["shift"].astype(jnp.int64)

    def shifted(values: Array, left: Array) -> Array:
        rounded = shift_right(values, jnp.maximum(-left, 1), "half_away")
        return jnp.where(left < 0, rounded, values << jnp.maximum(left, 0))

    multiplier, left = fixed(jnp.float32(3 / 2**15))
    # All but the last bit of a left shift comes before the product.
    gate = times(saturated(x << jnp.maximum(left - 1, 0)), multiplier)
    gate = (saturated(shifted(gate, jnp.minimum(left, 1))) + 2**15) >> 1
    multiplier, left = fixed(output_scale)
    return shifted(shift_right(gate * times(x, multiplier), 15, "toward_zero"), left)
