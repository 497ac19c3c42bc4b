"""Divisions whose result is a whole number or a remainder, which a float32 quotient would get wrong."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.op import FloatOp
from qjax.ops.pooling import Reduction
from qjax.schemes.rounding import divide_wide


@dataclass(frozen=True)
class Quotient(FloatOp):
    """`a / b`, rounded down or towards zero. Float64 holds every quotient of int32 values closely enough."""

    kind = "quotient"
    pointwise = True

    floored: bool = True

    def apply(self, a: Array, b: Array) -> Array:
        with jax.enable_x64(True):
            quotient = divide_wide(*lax.stop_gradient((a, b)))
            whole = lax.floor(quotient) if self.floored else lax.sign(quotient) * lax.floor(lax.abs(quotient))
            return whole.astype(a.dtype)


@dataclass(frozen=True)
class Remainder(FloatOp):
    """`a % b`, exactly, with the sign of `b`."""

    kind = "remainder"
    pointwise = True

    def apply(self, a: Array, b: Array) -> Array:
        return jnp.remainder(*jnp.broadcast_arrays(a, b))


@dataclass(frozen=True)
class WholeMean(Reduction, FloatOp):
    """The mean of whole numbers, rounded towards zero."""

    kind = "whole_mean"

    def apply(self, x: Array) -> Array:
        with jax.enable_x64(True):
            total = x.astype(jnp.int64).sum(self.axes, keepdims=self.keepdims)
            return lax.div(total, jnp.int64(self.terms(x.shape))).astype(x.dtype)
