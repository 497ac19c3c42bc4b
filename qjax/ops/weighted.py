"""The integer form that dense layers and convolutions share."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.op import DEFAULT_RANGE, Range, WeightedOp
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.kernels import fixed_point, wide
from qjax.kernels.dot import matmul
from qjax.promotion import lifted
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.rounding import Rounding, divide, divide_wide, round_values
from qjax.schemes.storage_class import least_bits

# The scale of each group is a multiple of 1 / 32767 of the largest in its channel. Scaled by that, the
# weights are plain integers with one scale per channel.
GROUP_STEPS = 2**15 - 1


def code_span(scheme: Scheme) -> int:
    """The furthest that a code can lie from its zero point."""
    if not scheme.symmetric:
        return scheme.qmax - scheme.qmin
    return max(scheme.qmax - scaling.centre(scheme), scaling.centre(scheme) - scheme.qmin)


class Product(WeightedOp):
    """`accumulator = sum((x - zx) * (w - zw)) + bias`, exactly (Jacob et al. 2018, arXiv 1712.05877).

    With x = X + ox and w = W + ow, where X and W are made of signed bytes, that is
    `sum(X * W) + (ow - zw) * sum(X) + offset`, and `offset = (ox - zx) * sum(w - zw) + bias` is constant.
    """

    def byte_product(self, x: Array, w: Array, fill: Array, bounded: bool = False) -> Array:
        """The op on int8 operands, with `fill` wherever the float form pads with zero.

        `bounded` promises that no input could take a sum beyond ±2^24.
        """
        raise NotImplementedError

    def input_sums(self, x: Array, weight_shape: tuple[int, ...], fill: Array) -> Array:
        """The sum of the int8 inputs that each output sees, broadcastable against the output."""
        raise NotImplementedError

    def static_range(self, *inputs: Range) -> Range:
        return DEFAULT_RANGE

    def scales(self, site: Site, operands: Sequence[Operand]) -> list[Array]:
        weight_scale = operands[1].params.scale
        if site.scheme(1).group_size:
            weight_scale = divide(weight_scale.max(axis=0), jnp.float32(GROUP_STEPS))
        return [operands[0].params.scale, weight_scale]

    def min_weight_scale(
        self, site: Site, operands: Sequence[Operand], weight_shape: tuple[int, ...]
    ) -> Array:
        x, _, bias = operands
        # The margin covers the rounding of this quotient.
        room = (
            _bias_limit(site, weight_shape)
            * (1 - 2.0**-20)
            / (GROUP_STEPS if site.scheme(1).group_size else 1)
        )
        return divide(jnp.abs(bias.data) * jnp.float32(1 / room), x.params.scale)

    def encode_bias(self, site: Site, operands: Sequence[Operand]) -> Array:
        input_scale, weight_scale = (scale.astype(jnp.float64) for scale in self.scales(site, operands))
        limit = _bias_limit(site, operands[1].data.shape)
        ties: Rounding = "half_away" if site.scheme(1).rounding == "half_away" else "half_even"
        steps = round_values(divide_wide(operands[2].data, input_scale * weight_scale), ties)
        return _stored(jnp.clip(steps, -limit, limit).astype(jnp.int64), as_words=limit >= 2**31)

    def accumulator_reach(self, site: Site, operands: Sequence[Operand]) -> Any:
        # Neither type can wrap. Float64 is exact up to 2^53, beyond any limit that a recipe can set.
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands))
        xp, number = (jnp, jnp.float64) if traced else (np, object)
        # On the host if it can be, because JAX would compile each step anew for every weight's shape.
        x, w, *bias = operands if traced else jax.device_get(operands)

        def widened(whole: Any) -> Any:
            return xp.asarray(whole).astype(np.int64).astype(number)

        steps = xp.asarray(_weight_steps(site, _codes(w), _group_multipliers(site, w.params)))
        steps = steps.reshape(-1, steps.shape[-1]).astype(np.int64)
        positive, negative = (widened(part(steps, 0).sum(axis=0)) for part in (xp.maximum, xp.minimum))
        offset = widened(bias_integers(bias[0].data)) if bias else 0
        below, above = (code - widened(x.params.zero_point) for code in site.scheme(0).format.code_range)
        highest = positive * above + negative * below + offset
        return xp.maximum(highest, -1 - (positive * below + negative * above + offset))

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        x, w, *bias = operands
        constants = super().prepare(site, operands, output) | _group_multipliers(site, w.params)
        shift = wide.byte_offset(site.scheme(0).dtype) - x.params.zero_point.astype(jnp.int64)
        is_wide = _is_wide(site, w.data.shape)
        offset = shift * _channel_sums(site, _codes(w), constants, is_wide).astype(jnp.int64)
        offset += bias_integers(bias[0].data).astype(jnp.int64) if bias else 0
        return constants | {"offset": _stored(offset, as_words=is_wide)}

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x, w = inputs[:2]
        dtype = jnp.int64 if _is_wide(site, w.values.shape) else jnp.int32
        weights, weight_zero = w
        if site.scheme(1).group_size:
            weights, weight_zero = _weight_steps(site, w, constants), jnp.int32(0)
        x_bytes, fills = wide.signed_bytes(x.values), wide.signed_bytes(x.zero_point.astype(x.values.dtype))
        is_centred = not needs_input_sums(site, weights.dtype)
        bounded = is_centred and weights.dtype.itemsize == 1 and _sums_fit_float32(site)
        total = wide.sum_of_byte_products(
            lambda place, a, b: self.byte_product(a, b, fills[place], bounded),
            x_bytes,
            wide.signed_bytes(weights),
            dtype,
        )
        if not is_centred:
            sums = wide.sum_of_byte_products(
                lambda place, a, b: self.input_sums(a, b.shape, fills[place]), x_bytes, [weights], dtype
            )
            total += sums * lifted(wide.byte_offset(weights.dtype) - weight_zero, sums.ndim).astype(dtype)
        return total + lifted(bias_integers(constants["offset"]), total.ndim).astype(dtype)


def needs_input_sums(site: Site, weight_type: Any) -> bool:
    """Whether the weights' zero point may be another code than the one that their signed bytes make 0."""
    scheme = site.scheme(1)
    is_centred = scheme.symmetric and scaling.centre(scheme) == wide.byte_offset(weight_type)
    return bool(scheme.group_size) or not is_centred


def bias_integers(stored: Array) -> Array:
    """A stored bias or offset as int32 or int64 `[channels]`. Call it where 64-bit types are enabled."""
    return fixed_point.join_words(stored) if stored.ndim == 2 else stored


def _stored(integers: Array, as_words: bool) -> Array:
    return fixed_point.split_words(integers.astype(jnp.int64)) if as_words else integers.astype(jnp.int32)


def _codes(constant: Operand) -> Codes:
    return Codes(constant.data, constant.params.zero_point.astype(jnp.int32))


def _may_be_wide(site: Site, weight_shape: tuple[int, ...]) -> bool:
    """By schemes and shapes alone. An int32 gives half its range to the products and half to the bias."""
    x, w = site.scheme(0), site.scheme(1)
    terms = math.prod(weight_shape[:-1])
    if least_bits(x) + least_bits(w) > 16 or w.group_size:
        return True
    if x.dtype.itemsize == w.dtype.itemsize == 1 and terms * 255**2 < 2**30:  # at any width
        return False
    return x.bits + w.bits > 16 or terms * code_span(x) * code_span(w) >= 2**30


def _is_wide(site: Site, weight_shape: tuple[int, ...]) -> bool:
    return _may_be_wide(site, weight_shape) if site.accumulator_bits is None else site.accumulator_bits > 32


def _sums_fit_float32(site: Site) -> bool:
    """Whether `128 * sum(|w - zw|) <= 2^24` in each channel, by the width that `lower` proved.

    Over all inputs an accumulator spans `(highest - lowest) * sum(|w - zw|)`, which is below 2^bits.
    """
    lowest, highest = site.scheme(0).format.code_range
    return site.accumulator_bits is not None and 2**site.accumulator_bits <= 2**17 * int(highest - lowest)


def _bias_limit(site: Site, weight_shape: tuple[int, ...]) -> int:
    return 2**46 if _may_be_wide(site, weight_shape) and site.target.accumulator_bits(site) > 32 else 2**30


def _group_multipliers(site: Site, weight: QuantParams) -> Constants:
    if not site.scheme(1).group_size:
        return {}
    ratio = divide(weight.scale, weight.scale.max(axis=0)).astype(jnp.float64)
    return {"group_multiplier": round_values(ratio * GROUP_STEPS, "half_even").astype(jnp.int16)}


def _channel_sums(site: Site, weight: Codes, constants: Constants, is_wide: bool) -> Array:
    if is_wide or site.scheme(1).group_size or weight.values.dtype.itemsize > 1:
        steps = _weight_steps(site, weight, constants)
        return steps.reshape(-1, steps.shape[-1]).sum(axis=0, dtype=jnp.int64 if is_wide else jnp.int32)
    # Training does this at every step, and XLA on CPU multiplies bytes by ones far faster than it adds.
    rows = wide.signed_bytes(weight.values)[0].reshape(-1, weight.values.shape[-1])
    shift = wide.byte_offset(weight.values.dtype) - weight.zero_point.reshape(-1)
    sums = lax.platform_dependent(
        rows,
        cpu=lambda rows: matmul(jnp.ones((1, len(rows)), jnp.int8), rows)[0],
        default=lambda rows: rows.sum(axis=0, dtype=jnp.int32),
    )
    return sums + len(rows) * shift


def _weight_steps(site: Site, weight: Codes, constants: Constants) -> Array:
    """The weights as int32 multiples of their channel's unit."""
    scheme, shape = site.scheme(1), weight.values.shape
    steps = Codes(weight.values, scaling.spread(scheme, weight.zero_point, shape)).steps
    if not scheme.group_size:
        return steps
    return steps * scaling.spread(scheme, constants["group_multiplier"], shape).astype("int32")
