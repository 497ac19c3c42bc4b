"""Tables that hold what LiteRT's own activation operators compute (tflite/kernels/activations.cc)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.target import Codes, Constants, IntegerForm, Operand, Site
from qjax.kernels.fixed_point import shift_right
from qjax.schemes import QuantParams, Scheme
from qjax.schemes.params import decode, encode
from qjax.schemes.rounding import divide, round_values
from qjax.targets.litert.constraints import is_16_bit
from qjax.targets.litert.rescalers import TWICE, multiply, quantize_multiplier, shorten


def is_whole_byte(scheme: Scheme) -> bool:
    """Whether a scheme has all 256 codes and may take any zero point."""
    return scheme.qmax - scheme.qmin == 255 and scheme.bits == 8 and not scheme.symmetric


def _function(op: Any) -> str | None:
    """The name of the function, if the op is a single one."""
    return op.steps[0][0] if len(op.steps) == 1 else None


class Activation(IntegerForm):
    """Any elementwise op is still a table. Only its entries follow the runtime."""

    def fixed_output(self, op: Any, scheme: Scheme) -> tuple[float, int] | None:
        fixed = {"sigmoid": (1 / 256, scheme.qmin), "tanh": (1 / 128, scheme.qmin + 128)}
        return fixed.get(_function(op) or "") if is_whole_byte(scheme) else None

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        scheme, x = site.scheme(0), operands[0].params
        codes = lax.iota(jnp.int32, scheme.qmax - scheme.qmin + 1) + scheme.qmin
        steps, function = codes - x.zero_point.astype(jnp.int32), _function(site.op)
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
            result = _hard_swish(steps, x.scale, output.scale)
        else:
            values = site.op.apply(decode(x, codes).astype(jnp.float64)).astype(jnp.float32)
            scaled = jnp.where(jnp.isnan(values), 0, values) * divide(jnp.float32(1), output.scale)
            result = jnp.clip(round_values(scaled, "half_away"), -(2**20), 2**20).astype(jnp.int32)
        table = jnp.clip(result.astype(jnp.int64) + output.zero_point.astype(jnp.int64), lowest, highest)
        return {"table": table.astype(output.scheme.dtype)}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return site.op.execute(site, constants, *inputs)


def _hard_swish(steps: Array, input_scale: Array, output_scale: Array) -> Array:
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
