"""Matrix products: with a weight, and of two activations."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import jax.numpy as jnp
from jax import Array

from qjax.errors import QjaxError
from qjax.graph.axes import Along, Axes, aligned, with_axis
from qjax.graph.op import AccumulatingOp
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, Site
from qjax.kernels import wide
from qjax.kernels.dot import chosen_precision, matmul
from qjax.ops.weighted import Product, code_span
from qjax.promotion import lifted, same_rank


@dataclass(frozen=True)
class Dense(Product):
    """`x [..., in] @ w [in, out] + bias [out]`."""

    kind = "dense"

    def apply(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        y = jnp.matmul(x, w, precision=chosen_precision(x))
        return y if bias is None else y + lifted(bias, y.ndim)

    def result_axes(self, x: Shape, w: Shape, *bias: Shape) -> Axes:
        return with_axis(aligned(x), -1, w[-1])

    def byte_product(self, x: Array, w: Array, fill: Array, bounded: bool = False) -> Array:
        if len(w) <= wide.MAX_TERMS:
            return matmul(x, w)
        parts = (slice(start, start + wide.MAX_TERMS) for start in range(0, len(w), wide.MAX_TERMS))
        return reduce(add, (matmul(x[..., part], w[part]).astype(jnp.int64) for part in parts))

    def input_sums(self, x: Array, weight_shape: tuple[int, ...], fill: Array) -> Array:
        return x.sum(axis=-1, keepdims=True, dtype=jnp.int32)

    def accumulate_per_token(self, site: Site, x: Codes, weight: Codes) -> Array:
        return MatMul().accumulate(site, {}, x, weight)


@dataclass(frozen=True)
class MatMul(AccumulatingOp):
    """`a [..., m, k] @ b [..., k, n]`, with the leading axes broadcast."""

    kind = "matmul"
    takes_clip = True

    def apply(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=chosen_precision(a))

    def result_axes(self, a: Shape, b: Shape) -> Axes:
        rows, columns = Along(((0, len(a) - 2),)), Along(((1, len(b) - 1),))
        return [*aligned(a[:-2], b[:-2]), *[rows] * (len(a) > 1), *[columns] * (len(b) > 1)]

    def accumulate(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        a, b = inputs
        terms = a.values.shape[-1]
        if terms > wide.MAX_TERMS:
            raise QjaxError(f"Node {site.name!r} sums {terms} products; the limit is {wide.MAX_TERMS}.")
        dtype = jnp.int32 if sums_fit_int32(site, terms) else jnp.int64
        total = wide.sum_of_byte_products(
            lambda _, x, y: matmul(x, y), wide.signed_bytes(a.values), wide.signed_bytes(b.values), dtype
        )
        a_offset, b_offset = (wide.byte_offset(codes.values.dtype) for codes in inputs)
        row_sums = (a.values.astype(dtype) - a_offset).sum(axis=-1, keepdims=True, dtype=dtype)
        column_sums = b.steps.sum(axis=-2, keepdims=True, dtype=dtype)
        a_shift, b_shift = (a_offset - a.zero_point).astype(dtype), (b_offset - b.zero_point).astype(dtype)
        total, a_shift, b_shift, row_sums, column_sums = same_rank(
            total, a_shift, b_shift, row_sums, column_sums
        )
        return total + b_shift * row_sums + a_shift * column_sums


def sums_fit_int32(site: Site, terms: int) -> bool:
    """For a product of two activations."""
    return terms * code_span(site.scheme(0)) * code_span(site.scheme(1)) < 2**31
