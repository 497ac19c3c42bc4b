"""A quantized backward pass: the two products that give a layer's gradients take rounded operands.

Scales are found from each gradient as it arrives. With stochastic rounding it stays unbiased (Gupta et al.
2015, arXiv 1502.02551; for MXFP4, Tseng et al. 2025, arXiv 2502.20586).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.schemes import Scheme, scaling
from qjax.schemes.params import decode, encode

Axes = tuple[int, ...]


class Layout(NamedTuple):
    """The axes of a product `y = x · w`.

    Attributes:
        x_summed, w_summed: those that are summed over. The first `window` of the weight's are spatial.
        w_channels, y_channels: the weight's other axes, and where the outputs' channels are.
    """

    x_summed: Axes
    w_summed: Axes
    w_channels: Axes
    y_channels: Axes
    window: int = 0

    @staticmethod
    def channels_last(x_rank: int, w_rank: int) -> "Layout":
        return Layout((x_rank - 1,), tuple(range(w_rank - 1)), (w_rank - 1,), (x_rank - 1,), w_rank - 2)

    def as_stored(self, function: Callable[[Array], Array], w: Array) -> Array:
        """A function of the weight as a graph holds it, `[*window, inputs, outputs]`."""
        window = [(axis,) for axis in self.w_summed[: self.window]]
        return regrouped(function, w, [*window, self.w_summed[self.window :], self.w_channels])


def regrouped(function: Callable[[Array], Array], x: Array, groups: Sequence[Axes]) -> Array:
    """A function of `x` with each group of its axes merged into one, in the layout of `x` again."""
    order = [axis for group in groups for axis in group]
    moved = x.transpose(order)
    result = function(moved.reshape([math.prod(x.shape[axis] for axis in group) for group in groups]))
    return result.reshape(moved.shape).transpose(np.argsort(order))


def other_axes(x: Array, axes: Axes) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


class Gradients(NamedTuple):
    """The schemes of the products for the input's and for the weight's gradient. None is float."""

    inputs: Scheme | None = None
    weights: Scheme | None = None

    def product(
        self,
        function: Callable[[Array, Array], Array],
        layout: Layout,
        rounded: tuple[bool, bool],
        key: Array,
    ) -> Callable[[Array, Array], Array]:
        """`function`, which is linear in each operand. Those that are `rounded` already stay as they are."""
        if not any(self):
            return function

        @jax.custom_vjp
        def product(x: Array, w: Array, key: Array) -> Array:
            return function(x, w)

        def backward(given: tuple[Array, Array, Array], g: Array) -> tuple[Array, Array, None]:
            x, w, key = given
            keys = jax.random.split(key, 4)
            g_for_x = _rounded(self.inputs, g, layout.y_channels, keys[0])
            g_for_w = _rounded(self.weights, g, other_axes(g, layout.y_channels), keys[1])
            w_for_x = w if rounded[1] else _rounded(self.inputs, w, layout.w_channels, keys[2])
            x_for_w = x if rounded[0] else _rounded(self.weights, x, other_axes(x, layout.x_summed), keys[3])
            (by_x,) = jax.vjp(lambda x: function(x, w_for_x), x)[1](g_for_x)
            (by_w,) = jax.vjp(partial(function, x_for_w), w)[1](g_for_w)
            return by_x, by_w, None

        product.defvjp(lambda *given: (function(*given[:2]), given), backward)
        return lambda x, w: product(x, w, key)


def _rounded(scheme: Scheme | None, x: Array, summed: Axes, key: Array) -> Array:
    """`x` on a grid. Channels and groups lie so that their scales come out of the sum over these axes."""
    if scheme is None:
        return x

    def on_grid(matrix: Array) -> Array:
        lo, hi = scheme.observe(matrix)
        # The MX formats clip their largest values, which would bias a gradient.
        params = scheme.replace(power_of_two=bool(scheme.power_of_two)).params(lo, hi)
        # A NaN must not become a code, since the run could then go on as if nothing had happened.
        finite = scaling.spread(scheme, jnp.isfinite(hi - lo), matrix.shape) & ~jnp.isnan(matrix)
        return jnp.where(finite, decode(params, encode(params, matrix, key)), jnp.nan)

    return regrouped(on_grid, x.astype(jnp.float32), [summed, other_axes(x, summed)]).astype(x.dtype)
