"""`QuantParams`: a scheme with its scale and zero point."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qjax.devices import check_devices, cpu_barrier
from qjax.errors import QjaxError
from qjax.programs import StaticNeeded, program
from qjax.promotion import lifted
from qjax.schemes import scale_formats, scaling
from qjax.schemes.estimators import Estimator, Rounded, lsq, straight_through
from qjax.schemes.number_formats import Grid, NumberFormat
from qjax.schemes.rounding import divide, divide_wide, round_values
from qjax.schemes.scheme import Scheme
from qjax.schemes.storage_class import StorageClass, storage_class

# The largest weight divided by its own abs-max scale may land a few float32 steps beyond the last code.
_BOUND_TOLERANCE = 2.0**-22


@jax.tree_util.register_pytree_with_keys_class
class QuantParams:
    """The map `x ≈ (code - zero_point) * scale`, as a pytree of two float32 arrays of one shape.

    Args:
        scheme: A `Scheme`, or its short name.
        scale: Positive values that broadcast against the tensor, where a vector lies along its last axis. For
            a scheme with groups they are `[groups, channels]`.
        zero_point: The code of zero, which broadcasts against `scale`.

    Attributes:
        scheme: The scheme.
        scale: The size of a step.
        zero_point: A whole number that is held as a float, so that it can take gradients. `Scheme` says what
            it is under `mirrored` and `offset`.
    """

    scheme: Scheme
    scale: Array
    zero_point: Array
    _limits: Any = None  # a third leaf, `[qmin, qmax]`, where the scheme is a `StorageClass`

    def __init__(self, scheme: Scheme | str, scale: ArrayLike, zero_point: ArrayLike = 0) -> None:
        self.scheme = Scheme.parse(scheme)
        if isinstance(scheme, StorageClass):
            raise StaticNeeded
        if not isinstance(scale, jax.core.Tracer):
            scales = np.asarray(scale, np.float32)
            if not (np.isfinite(scales) & (scales >= scaling.MIN_SCALE)).all():
                raise QjaxError(f"A scale must be positive and finite, but got {scale}.")
        if not isinstance(zero_point, jax.core.Tracer) and not np.isfinite(np.asarray(zero_point)).all():
            raise QjaxError(f"A zero point must be finite, but got {zero_point}.")
        pair = jnp.asarray(scale, jnp.float32), jnp.asarray(zero_point, jnp.float32)
        self.scale, self.zero_point = pair if pair[0].shape == pair[1].shape else jnp.broadcast_arrays(*pair)

    def quantize(self, x: ArrayLike, key: Array | None = None) -> Array:
        """Rounds real values to codes. NaN becomes the code of zero.

        Args:
            x: The values, in any shape that the scale fits.
            key: A JAX random key, which stochastic rounding needs.

        Returns:
            Codes in the shape of `x`, of the type `scheme.dtype`.
        """
        check_devices(self, x)
        return encode(self, jnp.asarray(x, jnp.float32), self._checked(key))

    def dequantize(self, codes: ArrayLike) -> Array:
        """Turns codes into the values that they stand for.

        Args:
            codes: Whole numbers from `scheme.qmin` to `scheme.qmax`.

        Returns:
            float32 values in the shape of `codes`.
        """
        check_devices(self, codes)
        return decode(self, jnp.asarray(codes))

    def fake_quantize(self, x: ArrayLike, key: Array | None = None) -> Array:
        """Gives exactly `dequantize(quantize(x))`, with gradients to `x`, the scale and the zero point.

        The gradients are those of LSQ+ (Bhalgat et al. 2020, arXiv 2004.09576).

        Args:
            x: The values, in any shape that the scale fits.
            key: A JAX random key, which stochastic rounding needs.

        Returns:
            float32 values in the shape of `x`.
        """
        check_devices(self, x)
        return fake_quantize(self, jnp.asarray(x, jnp.float32), self._checked(key))

    @property
    def range(self) -> tuple[Array, Array]:
        """The lowest and the highest value that can be represented."""
        return scaling.ends(jnp, self.scheme, self.scale, self.zero_point)

    def _checked(self, key: Array | None) -> Array | None:
        if key is None and self.scheme.rounding == "stochastic":
            raise QjaxError("Stochastic rounding needs randomness: pass key=jax.random.key(seed).")
        return key

    def _as_data(self) -> "QuantParams":
        if (stand_in := storage_class(self.scheme)) == self.scheme:
            return self
        return self.tree_unflatten(stand_in, (self.scale, self.zero_point, code_limits(self.scheme)))

    def __repr__(self) -> str:
        return f"QuantParams({self.scheme.name}, scale={self.scale}, zero_point={self.zero_point})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], Scheme]:
        fields = ("scale", "zero_point", "_limits")[: 2 + isinstance(self.scheme, StorageClass)]
        return [(jax.tree_util.GetAttrKey(field), getattr(self, field)) for field in fields], self.scheme

    @classmethod
    def tree_unflatten(cls, scheme: Scheme, leaves: Any) -> "QuantParams":
        # Gradients and optimizer states share this structure, so nothing may be checked here.
        params = object.__new__(cls)
        params.scheme, (params.scale, params.zero_point, *limits) = scheme, leaves
        if isinstance(scheme, StorageClass):
            if not limits:
                raise StaticNeeded
            (params._limits,) = limits
        return params


def with_values(params: QuantParams, scale: Array, zero_point: Array) -> QuantParams:
    """The same scheme with another scale and zero point, which are not checked."""
    return QuantParams.tree_unflatten(params.scheme, (scale, zero_point, params._limits))


def code_limits(scheme: Scheme) -> np.ndarray:
    return np.array(scheme.format.code_range, np.float32)


def format_of(params: QuantParams) -> NumberFormat:
    """The scheme's, with limits that may be arrays."""
    if isinstance(params.scheme, StorageClass):
        return Grid(*lax.stop_gradient(params._limits))
    return params.scheme.format


def _spread(params: QuantParams, shape: tuple[int, ...]) -> tuple[Array, Array]:
    scheme, zero_point = params.scheme, params.zero_point
    zero_point = zero_point if scheme.offset else straight_through(jnp.round(zero_point), zero_point)
    scale, zero_point = scaling.signed(jnp, scheme, params.scale, zero_point)
    return scaling.spread(scheme, scale, shape), scaling.spread(scheme, zero_point, shape)


def _steps(params: QuantParams, codes: Array, zero_point: Array) -> Array:
    scheme, levels = params.scheme, format_of(params).decode(codes)
    if scheme.offset:
        return levels
    if scheme.mirrored and scheme.uniform:  # under a file's negative scale, zero has a sign
        return jnp.where(scaling.is_mirrored(scheme, zero_point), -(zero_point - levels), levels - zero_point)
    return levels - zero_point


def _values(scheme: Scheme, steps: Array, scale: Array, zero_point: Array) -> Array:
    if not scheme.offset:
        return steps * scale
    offset = scale_formats.offsets(jnp, *lax.stop_gradient((scale, zero_point)))
    return steps * scale - straight_through(offset, scale * zero_point)


@program(shared=True)
def encode(params: QuantParams, x: Array, key: Array | None = None) -> Array:
    """`QuantParams.quantize`, except that a stochastic scheme without a key rounds to the nearest code."""
    scheme = params.scheme
    scale, zero_point = _spread(lax.stop_gradient(params), x.shape)
    x = lax.stop_gradient(jnp.where(jnp.isnan(x), 0, x))
    noise = None
    if scheme.rounding == "stochastic" and key is not None:
        noise = jax.random.uniform(key, x.shape, jnp.float32)
    if scheme.zero_point_first and scheme.uniform:
        with jax.enable_x64(True):
            shifted = round_values(
                divide_wide(x, scale) + zero_point.astype(jnp.float64), scheme.rounding, noise
            )
            return jnp.clip(shifted, *map(jnp.float64, format_of(params).code_range)).astype(scheme.dtype)
    scaled = divide(x, scale)
    if scheme.offset:
        scaled, zero_point = scaled + zero_point, jnp.zeros_like(zero_point)
    return format_of(params).encode(scaled, zero_point, scheme.rounding, noise).astype(scheme.dtype)


@program(shared=True)
def decode(params: QuantParams, codes: Array) -> Array:
    scale, zero_point = _spread(params, codes.shape)
    return _values(params.scheme, _steps(params, codes, zero_point), scale, zero_point)


@program(shared=True)
def values_of(params: QuantParams, codes: Array) -> Array:
    """`decode`, moved by a few last bits where the scheme would not round the result to `codes` again."""
    values = decode(params, codes)
    # A scheme that rounds down would take a product that fell just short of its code to the code below.
    short = jnp.sign(codes.astype(jnp.int32) - encode(params, values).astype(jnp.int32))
    scale, zero_point = _spread(params, codes.shape)
    size = jnp.abs(values) + scale * zero_point if params.scheme.offset else jnp.abs(values)
    return values + short.astype(values.dtype) * jnp.sign(scale) * size * 2.0**-20


def decode_with_gradients(params: QuantParams, codes: Array, x: Array, estimator: Estimator = lsq) -> Array:
    """The value of `codes`, differentiable as if they had come from quantizing `x`."""
    return steps_with_gradients(params, steps_of(params, codes), x, estimator)


def steps_of(params: QuantParams, codes: Array) -> Array:
    """What `codes` stand for, in units of the scale of `grid_of`, before any offset."""
    return _steps(params, codes, _spread(lax.stop_gradient(params), codes.shape)[1])


def values_of_steps(params: QuantParams, steps: Array) -> Array:
    return _values(params.scheme, steps, *_spread(params, steps.shape))


def steps_with_gradients(
    params: QuantParams, steps: Array, x: Array, estimator: Estimator, clips: bool = True
) -> Array:
    """The steps' values, differentiable as if they were `x` quantized. Unless it `clips`, all is inside."""
    scale, zero_point = _spread(params, x.shape)
    fixed_scale, fixed_zero_point, fixed_x = lax.stop_gradient((scale, zero_point, x))
    scaled = fixed_x * (1 / fixed_scale)  # XLA would keep a quotient in memory until the backward pass
    lowest, highest = (bound - fixed_zero_point for bound in format_of(params).value_range)
    inside = (scaled >= lowest * (1 + _BOUND_TOLERANCE)) & (scaled <= highest * (1 + _BOUND_TOLERANCE))
    scale, zero_point = (_fence_gradient(jnp.broadcast_to(part, x.shape)) for part in (scale, zero_point))
    values = _values(params.scheme, steps, fixed_scale, fixed_zero_point)
    steps = steps - fixed_zero_point if params.scheme.offset else steps
    surrogate = estimator(Rounded(x, scale, zero_point, scaled, steps, inside | (not clips)))
    return straight_through(values, _fence_gradient(surrogate))


def _fence_gradient(x: Array) -> Array:
    """Makes the gradient to `x` one loop, where XLA would store each of its factors as a float tensor."""
    return straight_through(x, cpu_barrier(x))


@program(static="estimator", shared=True)
def fake_quantize(
    params: QuantParams, x: Array, key: Array | None = None, estimator: Estimator = lsq
) -> Array:
    return decode_with_gradients(params, encode(params, x, key), x, estimator)


@program
def make_valid(params: QuantParams, min_scale: Array | None = None) -> QuantParams:
    """What an optimizer left, moved to parameters that the scheme allows, with gradients passed through.

    Valid parameters keep every bit. A scale that stepped past zero is reflected, so that it can recover.
    """
    scheme = params.scheme
    magnitude = jnp.abs(params.scale)
    # A block takes the largest that any of its channels asks for, and each of them has the gradient of all.
    largest, total = (partial(scale_formats.across_columns, jnp, scheme, kind) for kind in ("max", "sum"))
    scale = jnp.maximum(largest(lax.stop_gradient(magnitude)), scaling.MIN_SCALE)
    if scheme.power_of_two:
        scale = scaling.power_of_two(scale, nearest=True)
    zero_point = largest(lax.stop_gradient(params.zero_point))
    if not scheme.offset:
        allowed = sorted(scaling.mirror_points(scheme)) if scheme.mirrored else format_of(params).code_range
        zero_point = jnp.clip(jnp.round(zero_point), *allowed)
    scale, zero_point = scaling.storable(jnp, scheme, scale, zero_point)
    if min_scale is not None:  # only integer kernels ask for one, and they take no outer scales
        min_scale = lifted(min_scale, scale.ndim)
        for own in scale_formats.formats_of(scheme):
            min_scale = own.round(jnp, min_scale, up=True)
        scale = largest(
            jnp.maximum(scale, scaling.power_of_two(min_scale) if scheme.power_of_two else min_scale)
        )
    if scheme.symmetric:
        zero_point = jnp.full_like(params.zero_point, scaling.centre(scheme))
    else:
        zero_point = straight_through(zero_point, total(params.zero_point))
    return with_values(params, straight_through(scale, total(magnitude)), zero_point)


def grid_of(params: QuantParams, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """A scale and a zero point for each value, such that it is `(level - zero_point) * scale`.

    A mirrored codebook's scale may be negative. With an offset, `decode` may differ in the last bits.
    """
    return jax.tree.map(lambda part: jnp.broadcast_to(part, shape), _spread(params, shape))


def rescaled(params: QuantParams, factor: Array) -> QuantParams:
    """Valid parameters for a range that is `factor` times as wide."""
    return make_valid(with_values(params, *jnp.broadcast_arrays(params.scale * factor, params.zero_point)))


def plain_grid(params: QuantParams) -> np.ndarray:
    """`[3, *the scale's shape]`: a uniform scheme's step, and the lowest and the highest multiple of it."""
    scale, zero_point = np.asarray(params.scale), np.asarray(params.zero_point)
    return np.stack([scale, params.scheme.qmin - zero_point, params.scheme.qmax - zero_point])


def on_grid(xp: Any, x: Any, step: Any, lowest: Any, highest: Any) -> Any:
    """Textbook fake quantization, with ties to even. In NumPy it needs no compiler."""
    with np.errstate(over="ignore"):
        return xp.minimum(xp.maximum(xp.rint(x / step), lowest), highest) * step


def bounds(params: QuantParams) -> tuple[float, float]:
    """`params.range` over all channels. In NumPy, since each eager JAX call would be compiled."""
    scale, zero_point = np.asarray(params.scale, np.float64), np.asarray(params.zero_point)
    lo, hi = scaling.ends(np, params.scheme, scale, zero_point)
    return float(lo.min()), float(hi.max())
