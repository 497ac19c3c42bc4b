"""Ops that rearrange values. Their output keeps the input's scale and zero point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from qjax.graph.op import ForwardingOp, Range
from qjax.graph.size import Size
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.limits import check_pad_copies
from qjax.ops.requantize import prepare_each, rescale_one, union
from qjax.schemes import QuantParams
from qjax.schemes.params import encode


@dataclass(frozen=True)
class Identity(ForwardingOp):
    """Gives a tensor a second name."""

    kind = "identity"
    pointwise = True

    def apply(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Reshape(ForwardingOp):
    """Row-major reshape. One entry may be -1, and takes the place of a lone free size."""

    kind = "reshape"

    shape: tuple[int | Size, ...]

    def __post_init__(self) -> None:
        if sum(isinstance(size, Size) or size == -1 for size in self.shape) == 1:
            object.__setattr__(self, "shape", tuple(-1 if isinstance(s, Size) else s for s in self.shape))

    def apply(self, x: Array) -> Array:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(ForwardingOp):
    """Output axis i is input axis `permutation[i]`."""

    kind = "transpose"

    permutation: tuple[int, ...]

    def apply(self, x: Array) -> Array:
        return x.transpose(self.permutation)


@dataclass(frozen=True)
class Broadcast(ForwardingOp):
    """Broadcasts against `shape`, as NumPy would."""

    kind = "broadcast"

    shape: tuple[int | Size, ...]

    def apply(self, x: Array) -> Array:
        shape: Any = self.shape
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape))


@dataclass(frozen=True)
class Slice(ForwardingOp):
    """`x[start:stop:step, ...]` with Python's rules, one triple for each leading axis."""

    kind = "slice"

    bounds: tuple[tuple[int | Size | None, int | Size | None, int | None], ...]

    def apply(self, x: Array) -> Array:
        return x[tuple(slice(*triple) for triple in self.bounds)]


@dataclass(frozen=True)
class Gather(ForwardingOp):
    """`take(x, indices, axis)`. Negative indices count from the end, and those out of range are clamped."""

    kind = "gather"

    axis: int = 0

    def apply(self, x: Array, indices: Array) -> Array:
        indices = indices.astype(jnp.int32)
        return jnp.take(
            x, jnp.where(indices < 0, indices + x.shape[self.axis], indices), self.axis, mode="clip"
        )


@dataclass(frozen=True)
class Embedding(Gather):
    """The rows of a stored `table [tokens, width]` for some ids, quantized as `Recipe.constants` says."""

    kind = "embedding"


@dataclass(frozen=True)
class Pad(ForwardingOp):
    """`numpy.pad` with mode "constant", "reflect", "symmetric", "edge" or "wrap".

    Every grid holds zero. Any other fill value may lie outside the input's range, so that it is rescaled.
    """

    kind = "pad"

    widths: tuple[tuple[int | Size, int | Size], ...]
    mode: str = "constant"
    value: float = 0.0

    def apply(self, x: Array) -> Array:
        return self._pad(x, self.value)

    def _pad(self, x: Array, fill: Array | float) -> Array:
        widths: Any = self.widths
        if self.mode not in ("constant", "edge"):
            check_pad_copies(x.shape, widths)
        if self.mode != "constant":
            return jnp.pad(x, widths, self.mode)
        return jnp.pad(x, widths, constant_values=jnp.asarray(fill).astype(x.dtype))

    def keeps_params(self, op: Any) -> bool:
        return self.mode != "constant" or self.value == 0

    def static_range(self, *inputs: Range) -> Range:
        return union([inputs[0], (self.value, self.value)]) if self.mode == "constant" else inputs[0]

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        if self.keeps_params(self):
            return {}
        return prepare_each(site, operands, output) | {"fill": encode(output, jnp.float32([self.value]))}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        if self.keeps_params(self):
            return self._pad(inputs[0].values, constants["zero_point"])
        return self._pad(rescale_one(site, constants, 0, inputs[0].steps), constants["fill"][0])
