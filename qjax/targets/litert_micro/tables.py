"""Runs a spelled-out function on every input code, as TFLite Micro would. That gives the node's table."""

import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.graph.target import Constants
from qjax.ops.elementwise import FUNCTIONS
from qjax.schemes import QuantParams
from qjax.schemes.params import encode
from qjax.schemes.rounding import divide_wide, round_values
from qjax.schemes.scaling import MIN_SCALE
from qjax.targets.litert import forms
from qjax.targets.litert.rescalers import TWICE, multiply
from qjax.targets.litert_micro import functions
from qjax.targets.litert_micro.spelling import Program, Step

# The addition aborts the process if its output's grid is far finer than an input's.
_FINEST_SUM = 2.0**-12


class _Value(NamedTuple):
    """A step's int64 distances from its zero point, for each input code."""

    steps: Array
    scale: Array
    zero_point: Any  # in the step's type

    @property
    def real(self) -> Array:
        return self.steps.astype(jnp.float64) * self.scale.astype(jnp.float64)


def tabulate(program: Program, x: QuantParams, output: QuantParams) -> Constants:
    """The "table", and for each step but the last its grid and, if it is a constant, its code."""
    first, *inner, last = program.steps
    codes = jnp.arange(x.scheme.qmin, x.scheme.qmax + 1, dtype=jnp.int64)
    zero = x.zero_point.astype(jnp.int64)
    carried = 0 * zero if first.dtype == "int16" else zero - 128 - int(np.iinfo(x.scheme.dtype).min)
    values = [_Value(codes - zero, x.scale, carried)]
    for step in inner:
        operands = [values[place] for place in step.operands]
        scale, zero_point = _grid(step, operands)
        limits = np.iinfo(step.dtype)
        steps = jnp.clip(_run(step, operands, scale), limits.min - zero_point, limits.max - zero_point)
        values.append(_Value(steps, scale, zero_point))
    steps = _run(last, [values[place] for place in last.operands], output.scale)
    lowest, highest = encode(output, jnp.float32(program.bounds)).astype(jnp.int64)
    table = jnp.clip(steps + output.zero_point.astype(jnp.int64), lowest, highest)
    return {
        "table": table.astype(output.scheme.dtype),
        "scales": jnp.stack([value.scale for value in values]),
        "zero_points": jnp.stack([value.zero_point for value in values]).astype(jnp.int32),
        "codes": jnp.stack([value.steps[0] + value.zero_point for value in values]).astype(jnp.int32),
    }


def _grid(step: Step, operands: list[_Value]) -> tuple[Array, Array]:
    """One that holds all that the step can give, unless its kernel prescribes one."""
    limits, wide = np.iinfo(step.dtype), step.dtype == "int16"
    if step.code in ("BOUND", "MAXIMUM", "MINIMUM"):
        return operands[0].scale, operands[0].zero_point
    if step.code in ("LOGISTIC", "TANH"):
        unit, zero_point = functions.s_curve_grid(step.code == "TANH", wide)
        return jnp.float32(unit), jnp.int64(zero_point)
    if step.code == "CONSTANT":
        return jnp.float32(max(abs(step.number) / limits.max, MIN_SCALE)), jnp.int64(0)
    function = FUNCTIONS.get(step.code.lower(), operator.pos)
    real = function(*(x.real for x in operands), *[step.number] * (step.code == "LEAKY_RELU"))
    real = jnp.where(jnp.isfinite(real), real, 0)
    lo, hi = jnp.minimum(real.min(), 0), jnp.maximum(real.max(), 0)
    extent = jnp.maximum(hi, -lo) if wide else hi - lo
    finest = jnp.stack([x.scale for x in operands]).max() * (_FINEST_SUM * (step.code in ("ADD", "SUB")))
    scale = divide_wide(extent, jnp.float64(limits.max if wide else 255)).astype(jnp.float32)
    scale = jnp.maximum(scale, jnp.maximum(finest, MIN_SCALE))
    return scale, jnp.int64(0) if wide else _nearest(-lo, scale) - 128


def _nearest(real: Array, scale: Array) -> Array:
    return round_values(jnp.clip(divide_wide(real, scale), -(2**17), 2**17), "half_away").astype(jnp.int64)


def _run(step: Step, operands: list[_Value], scale: Array) -> Array:
    """The distances from the zero point of a grid with this scale, before they are clamped."""
    if step.code in ("CONSTANT", "BOUND"):
        return _nearest(jnp.full(1, step.number, jnp.float64), scale)
    x, y, wide = operands[0], operands[-1], step.dtype == "int16"

    def rescaled(steps: Array, *factors: Array) -> Array:
        return multiply(steps, TWICE.prepare([x.scale, *factors], scale))

    match step.code:
        case "MAXIMUM":
            return jnp.maximum(x.steps, y.steps)
        case "MINIMUM":
            return jnp.minimum(x.steps, y.steps)
        case "QUANTIZE":
            return rescaled(x.steps)
        case "MUL":
            return rescaled(x.steps * y.steps, y.scale)
        case "ADD" | "SUB":
            multipliers = forms.sum_multipliers(x.scale, y.scale, scale, wide)
            return forms.signed_sum(x.steps, y.steps, 1 if step.code == "ADD" else -1, multipliers, wide)
        case "ABS":
            return rescaled(jnp.abs(x.steps))
        case "LEAKY_RELU":
            return jnp.where(x.steps >= 0, rescaled(x.steps), rescaled(x.steps, jnp.float32(step.number)))
        case "HARD_SWISH":
            return forms.hard_swish(x.steps, x.scale, scale)
        case "RSQRT":
            return functions.inverse_root(x.steps, x.scale, scale)
    return (functions.s_curve_16 if wide else functions.s_curve_8)(x.steps, x.scale, step.code == "TANH")
