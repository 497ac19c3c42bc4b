"""Convolutions: strided, dilated, grouped, depthwise and transposed."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from qjax.errors import QjaxError
from qjax.graph.axes import Axes, aligned
from qjax.graph.op import DEFAULT_RANGE, Range
from qjax.graph.size import Shape
from qjax.kernels import wide
from qjax.kernels.conv import conv_float, conv_int8
from qjax.ops.weighted import Product
from qjax.ops.window import Padding, explicit_padding, spans, window_counts
from qjax.promotion import lifted


@dataclass(frozen=True)
class Conv(Product):
    """`x [batch, *spatial, in]` correlated with `w [*window, in / groups, out]`, plus `bias [out]`.

    The fields are those of `lax.conv_general_dilated`. A transposed convolution is one whose
    `input_dilation` puts zeros between the inputs. Padding may be negative.
    """

    kind = "conv"

    strides: tuple[int, ...] = (1, 1)
    padding: Padding = "VALID"
    dilation: tuple[int, ...] | None = None
    groups: int = 1
    input_dilation: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for field in ("dilation", "input_dilation"):
            if getattr(self, field) is None:
                object.__setattr__(self, field, (1,) * len(self.strides))

    @property
    def transposed(self) -> bool:
        return any(gap > 1 for gap in self.input_dilation or ())

    def geometry(
        self, x: Array, window: tuple[int, ...], fill: Array | float
    ) -> tuple[Array, dict[str, Any]]:
        """`x` with any input dilation and cropping applied, and the kernels' arguments for the rest."""
        assert self.dilation is not None and self.input_dilation is not None
        sizes = spans(x.shape[1:-1], self.input_dilation)
        pads = explicit_padding(self.padding, sizes, spans(window, self.dilation), self.strides)
        if self.transposed or any(is_symbolic_dim(pad) or pad < 0 for pair in pads for pad in pair):
            spatial = [(*pair, gap - 1) for pair, gap in zip(pads, self.input_dilation, strict=True)]
            x = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
            pads = ((0, 0),) * len(pads)
        return x, {"strides": self.strides, "dilation": self.dilation, "groups": self.groups, "padding": pads}

    def apply(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        x, geometry = self.geometry(x, w.shape[:-2], 0.0)
        y = conv_float(x, w, **geometry)
        return y if bias is None else y + lifted(bias, y.ndim)

    def result_axes(self, x: Shape, w: Shape, *bias: Shape) -> Axes:
        sizes, reach = spans(x[1:-1], self.input_dilation or ()), spans(w[:-2], self.dilation or ())
        return [aligned(x)[0], *window_counts(self.padding, sizes, reach, self.strides), w[-1]]

    def static_range(self, *inputs: Range) -> Range | None:  # type: ignore[override]
        return None if self.transposed else DEFAULT_RANGE

    def byte_product(self, x: Array, w: Array, fill: Array, bounded: bool = False) -> Array:
        if (terms := math.prod(w.shape[:-1])) > wide.MAX_TERMS:
            raise QjaxError(f"A convolution sums {terms} products per output; the limit is {wide.MAX_TERMS}.")
        x, geometry = self.geometry(x, w.shape[:-2], fill)
        return conv_int8(x, w, pad_value=fill, bounded=bounded, **geometry)

    def input_sums(self, x: Array, weight_shape: tuple[int, ...], fill: Array) -> Array:
        sums = self.byte_product(x, jnp.ones((*weight_shape[:-1], self.groups), jnp.int8), fill)
        if self.groups == 1:
            return sums
        repeated = jnp.broadcast_to(sums[..., None], (*sums.shape, weight_shape[-1] // self.groups))
        return repeated.reshape(*sums.shape[:-1], -1)
