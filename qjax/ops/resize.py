"""Resizing of the spatial axes of `[batch, *spatial, channels]`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim

from qjax.errors import unknown
from qjax.graph.axes import Axes, aligned
from qjax.graph.op import Op, Range
from qjax.graph.size import Dim, Shape, Size
from qjax.graph.target import Codes, Constants, Operand, Site, with_zero_point
from qjax.kernels import fixed_point
from qjax.limits import check_tensor
from qjax.schemes import QuantParams

# A mix of 16-bit codes with this many fractional bits still fits an int32.
_FRACTION_BITS = 14

MODES = ("nearest", "linear")
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
)
NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Resize(Op):
    """Nearest or linear interpolation, to `sizes` or by `scales`: one entry for each spatial axis.

    `coordinates` and `nearest` are ONNX's `coordinate_transformation_mode` and `nearest_mode`. TFLite and
    Arm NN set `reciprocal`, and their flags mean:

        flag                  linear          nearest
        neither               asymmetric      asymmetric, floor
        align_corners         align_corners   align_corners, round_prefer_ceil
        half_pixel_centers    half_pixel      tf_half_pixel_for_nn, floor

    Positions are float32, as in the runtimes, whose last bit decides ties: ONNX Runtime divides by
    `new / old`, and with `reciprocal` they are multiplied by `old / new`.

    Nearest runs on codes as they are. Linear mixes two codes per axis with 14-bit weights, and rescales.
    """

    kind = "resize"

    sizes: tuple[int | Size, ...] | None = None
    scales: tuple[float, ...] | None = None
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    nearest: str = "round_prefer_floor"
    reciprocal: bool = False

    def __post_init__(self) -> None:
        for field, known in (("mode", MODES), ("coordinates", COORDINATES), ("nearest", tuple(NEAREST))):
            if getattr(self, field) not in known:
                raise unknown(f"resize {field}", getattr(self, field), known)

    def output_sizes(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        """The spatial sizes after resizing these."""
        if self.scales is None:
            return self.sizes or ()
        return tuple(int(np.float32(s) * np.float32(n)) for s, n in zip(self.scales, sizes, strict=True))

    def positions(self, sizes: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each tensor axis that changes, and where its outputs lie on the input's pixels."""
        for index, (old, new) in enumerate(zip(sizes, self.output_sizes(sizes), strict=True)):
            scale = np.float32(self.scales[index]) if self.scales else np.float32(new) / np.float32(old)
            if scale != 1:
                yield index + 1, np.clip(self._positions(old, new, scale), 0, old - 1).astype(np.float64)

    def _positions(self, old: int, new: int, scale: np.float32) -> np.ndarray:
        x = np.arange(new, dtype=np.float32)
        if new == 1 and self.coordinates in ("align_corners", "pytorch_half_pixel"):
            return x
        if self.coordinates == "align_corners":
            return x * np.float32((old - 1) / (new - 1)) if self.reciprocal else x * (old - 1) / (new - 1)
        if self.coordinates != "asymmetric":
            x = x + 0.5
        x = x * np.float32(old / new) if self.reciprocal else x / scale
        if self.coordinates == "half_pixel_symmetric":
            x = x + old / 2 * (1 - new / (scale * old))
        return x if self.coordinates in ("asymmetric", "tf_half_pixel_for_nn") else x - 0.5

    def nearest_pixels(self, positions: np.ndarray) -> np.ndarray:
        """The input pixel that stands for each position."""
        if not self.reciprocal:  # ONNX Runtime takes what is this close to a tie for one
            ties = np.floor(positions) + 0.5
            positions = np.where(np.abs(positions - ties) <= 1e-6, ties, positions)
        return NEAREST[self.nearest](positions)

    def apply(self, x: Array) -> Array:
        batch = 1 if is_symbolic_dim(x.shape[0]) else x.shape[0]
        check_tensor("Its result", (batch, *self.output_sizes(x.shape[1:-1]), x.shape[-1]))
        for axis, positions in self.positions(x.shape[1:-1]):
            if self.mode == "nearest":
                x = _take(x, self.nearest_pixels(positions), axis)
            else:
                before, after, share = _neighbours(x, positions, axis)
                x = before * (1 - share).astype(x.dtype) + after * share.astype(x.dtype)
        return x

    def result_axes(self, x: Shape) -> Axes:
        batch, *_, channels = aligned(x)
        return [batch, *(self.sizes or map(_scaled, x[1:-1], self.scales or ())), channels]

    def static_range(self, *inputs: Range) -> Range:
        return inputs[0]

    def keeps_params(self, op: Any) -> bool:
        return self.mode == "nearest"

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        if self.mode == "nearest":
            return {}
        scales = [operands[0].params.scale, jnp.float32(2.0**-_FRACTION_BITS)]
        return site.rescaler.prepare(scales, output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        if self.mode == "nearest":
            return self.apply(inputs[0].values)
        one = 1 << _FRACTION_BITS
        x = inputs[0].steps * one
        for axis, positions in self.positions(x.shape[1:-1]):
            before, after, share = _neighbours(x.astype(jnp.int64), positions, axis)
            weight = np.rint(share * one).astype(np.int64)
            total = before * (one - weight) + after * weight
            x = fixed_point.round_to_odd(total >> _FRACTION_BITS, total & (one - 1)).astype(jnp.int32)
        return with_zero_point(site.rescaler.apply(x, constants, site.rounding), constants)


def _scaled(size: Dim, scale: float) -> Dim | None:
    """A free size has a formula where its product with the scale is exact in float32."""
    numerator, denominator = float(scale).as_integer_ratio()
    if isinstance(size, int):
        return int(np.float32(scale) * np.float32(size))
    return size * numerator // denominator if numerator <= 256 else None


def _take(x: Array, indices: np.ndarray, axis: int) -> Array:
    return jnp.take(x, indices.astype(np.int32), axis, mode="clip")


def _neighbours(x: Array, positions: np.ndarray, axis: int) -> tuple[Array, Array, np.ndarray]:
    """The pixels on either side of each position, and the share of the second."""
    first = np.floor(positions)
    share = (positions - first).reshape(*(1,) * axis, -1, *(1,) * (x.ndim - axis - 1))
    return _take(x, first, axis), _take(x, np.ceil(positions), axis), share
