"""Ops whose result is a boolean or an index, and casts."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.axes import Axes, Order, aligned, with_axis, without
from qjax.graph.op import FloatOp, Op, RankingOp
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, Operand, Site, with_zero_point
from qjax.ops.elementwise import FUNCTIONS
from qjax.promotion import elementwise
from qjax.schemes import QuantParams


@dataclass(frozen=True)
class Compare(FloatOp):
    """A boolean function of two tensors: "gt", "ge", "lt", "le", "eq", "ne", "and" or "or"."""

    kind = "compare"
    pointwise = True

    function: str

    def apply(self, a: Array, b: Array) -> Array:
        return elementwise(FUNCTIONS[self.function], a, b)


@dataclass(frozen=True)
class ArgMax(RankingOp):
    """The int32 index of the first maximum, or minimum."""

    kind = "argmax"

    axis: int = -1
    keepdims: bool = False
    minimum: bool = False

    def apply(self, x: Array) -> Array:
        # jnp.argmax would ask for int64 where integer forms run, and then fail to compile.
        indices = (lax.argmin if self.minimum else lax.argmax)(x, self.axis % x.ndim, jnp.int32)
        return jnp.expand_dims(indices, self.axis) if self.keepdims else indices

    def result_axes(self, x: Shape) -> Axes:
        return with_axis(aligned(x), self.axis, *[1] * self.keepdims)

    def reordered(self, order: Order, result_rank: int) -> tuple[Op, Order]:
        return self.along(order), order if self.keepdims else without(order, [self.axis % len(order)])


@dataclass(frozen=True)
class Cast(FloatOp):
    """In float, but for one case: to an unrestricted target, whole numbers are codes with a scale of 1."""

    kind = "cast"
    pointwise = True

    dtype: str

    def apply(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def supports(self, site: Site) -> bool:
        to_codes = self.dtype == "float32" and site.inputs[0] is None and site.output is not None
        return to_codes and site.target.unrestricted

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return site.rescaler.prepare([jnp.float32(1)], output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return with_zero_point(site.rescaler.apply(inputs[0].steps, constants, site.rounding), constants)


@dataclass(frozen=True)
class Literal(FloatOp):
    """Indices or a mask, held in the graph so that all the weights of a simulated model take gradients."""

    kind = "literal"

    shape: tuple[int, ...]
    dtype: str
    data: str = field(repr=False)  # little-endian bytes, in base64

    @staticmethod
    def of(value: np.ndarray) -> "Literal":
        data = value.astype(value.dtype.newbyteorder("<")).tobytes()
        return Literal(value.shape, value.dtype.name, base64.b64encode(data).decode())

    def apply(self) -> Array:
        values = np.frombuffer(base64.b64decode(self.data), np.dtype(self.dtype).newbyteorder("<"))
        return jnp.asarray(values.astype(self.dtype).reshape(self.shape))
