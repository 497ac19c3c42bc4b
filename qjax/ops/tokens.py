"""Rounding with scales that are found on each call, as a node of its own."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qjax.graph.op import FloatOp, Range
from qjax.schemes import Scheme
from qjax.schemes.tokens import round_tokens


@dataclass(frozen=True)
class RoundTokens(FloatOp):
    """Each vector along `axis`, such as one head's key for one token, rounded with scales of its own.

    Like any quantizer it leaves the float model as it is, which ranges, methods and checks compare with.
    """

    kind = "round_tokens"
    along_axis = True

    scheme: Scheme
    axis: int = -1

    def apply(self, x: Array) -> Array:
        return x

    @jax.jit(static_argnums=0)
    def rounded(self, x: Array) -> Array:
        return self.with_gradients(x)

    def with_gradients(self, x: Array, *options: Any) -> Array:
        """`rounded`, with the options that `round_tokens` has for training."""
        return jnp.moveaxis(
            round_tokens(self.scheme, jnp.moveaxis(x, self.axis, -1), *options), -1, self.axis
        )

    def static_range(self, *inputs: Range) -> Range:
        return inputs[0]
