"""Rounding rules, and a division that gives the same bits on every backend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.errors import QjaxError, unknown
from qjax.promotion import same_rank

NamedRounding = Literal["half_even", "half_away", "half_up", "floor", "toward_zero", "stochastic"]
Rounding = NamedRounding | Callable[[Array], Array]
ROUNDINGS = get_args(NamedRounding)


def _half_up(x: Array) -> Array:
    # floor(x + 0.5) would send 0.49999997 to 1, because the sum itself is rounded.
    below = lax.floor(x)
    return below + (x - below >= 0.5).astype(x.dtype)


_RULES: dict[str, Callable[[Array], Array]] = {
    "half_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "half_away": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "half_up": _half_up,
    "floor": lax.floor,
    "toward_zero": lambda x: lax.sign(x) * lax.floor(lax.abs(x)),
}


def check_rounding(rounding: Any) -> None:
    if callable(rounding):
        _check_function(rounding)
    elif rounding not in ROUNDINGS:
        raise unknown("rounding", rounding, ROUNDINGS)


@lru_cache(maxsize=256)
def _check_function(rounding: Callable[[Array], Array]) -> None:
    """A table, a simulation and a trainer call it on other arrays, so each value must be rounded alone."""
    probe = np.arange(-64, 64, dtype=np.float32) * np.float32(0.37)
    wanted = "A rounding function takes a JAX array of floats, and makes each by itself a whole number"
    try:
        with jax.core.eval_context():
            whole, part = jax.device_get(jax.jit(lambda x: (rounding(x), rounding(x[:90:3])))(probe))
    except Exception as error:
        raise QjaxError(f"{wanted}. Under jax.jit, this one raised: {error}") from error
    if np.shape(whole) != probe.shape or np.any(whole != np.round(whole)) or np.any(whole[:90:3] != part):
        raise QjaxError(f"{wanted}, which {getattr(rounding, '__name__', rounding)} does not.")
    if (np.diff(whole) < 0).any():
        raise QjaxError("A rounding function must not take a larger value to a smaller whole number.")


@dataclass(frozen=True)
class Thresholds:
    """A rounding function as data: `lowest`, plus one for each of the `points` that a value has reached."""

    lowest: int
    points: tuple[float, ...]

    def __call__(self, x: Array) -> Array:
        return (self.lowest + jnp.searchsorted(np.array(self.points, np.float32), x, side="right")).astype(
            x.dtype
        )

    @staticmethod
    def of(rounding: Callable[[Array], Array], reach: int) -> "Thresholds | None":
        """Those that give the same for every float32, up to ±`reach`. None if the function ever falls."""

        def floats(places: np.ndarray) -> np.ndarray:
            """Float32 values by their place in order. XLA has none between zero and the least normal one."""
            bits = np.where(places == 0, 0, np.abs(places) + 2**23 - 1)
            return np.sign(places).astype(np.float32) * bits.astype(np.int32).view(np.float32)

        wanted, rounded = np.arange(1 - reach, reach + 1), jax.jit(rounding)
        beyond = int(np.float32(4 * reach).view(np.int32)) - 2**23
        below, above = np.full(len(wanted), -beyond), np.full(len(wanted), beyond)
        for _ in range(32):
            middle = (below + above + 1) // 2
            reached = np.asarray(rounded(floats(middle))) >= wanted
            below, above = np.where(reached, below, middle), np.where(reached, middle, above)
        probe = np.linspace(-2 * reach, 2 * reach, 2**18 + 1, dtype=np.float32)
        counted = np.searchsorted(floats(above), probe, "right") - reach
        same = np.array_equal(counted, np.clip(np.asarray(rounded(probe)), -reach, reach))
        return Thresholds(-reach, tuple(floats(above).tolist())) if same else None


def is_nearest(rounding: Rounding) -> bool:
    return deterministic(rounding) in ("half_even", "half_away", "half_up")


def deterministic(rounding: Rounding) -> Rounding:
    """The rule used where there is no randomness, as in an integer model."""
    return "half_even" if rounding == "stochastic" else rounding


def round_values(x: Array, rounding: Rounding, noise: Array | None = None) -> Array:
    """Rounds to whole numbers, keeping the float dtype.

    With `noise`, uniform on [0, 1), x goes up with probability x - floor(x) (Gupta et al. 2015,
    "Deep Learning with Limited Numerical Precision").
    """
    if noise is None:
        rule = deterministic(rounding)
        return rule(x).astype(x.dtype) if callable(rule) else _RULES[rule](x)
    below = lax.floor(x)
    return below + (noise < x - below).astype(x.dtype)


@jax.jit
def to_float32(x: Array) -> Array:
    """Rounds a float64 for good. Call it where 64-bit types are enabled.

    XLA for a GPU drops a plain cast if the result is cast back to float64, and so keeps the extra bits.
    """
    return lax.platform_dependent(
        x,
        cpu=lambda x: x.astype(jnp.float32),
        default=lambda x: lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23).astype(jnp.float32),
    )


def divide(x: Array, divisor: Array) -> Array:
    """The correctly rounded float32 quotient of float32 values.

    XLA turns a division by a scalar into a multiplication, and approximates it on GPU. A quotient of two
    float32 values is at least 2^-49 (relative) away from a rounding boundary, so a float64 product with
    the reciprocal, whose error is 2^-52, always rounds to the right one.
    """
    x, divisor = same_rank(*lax.stop_gradient((x, divisor)))
    with jax.enable_x64(True):
        return to_float32(x.astype(jnp.float64) * (1 / divisor.astype(jnp.float64)))


def divide_wide(x: Array, divisor: Array) -> Array:
    """The true float64 quotient. Call it where 64-bit types are enabled."""
    x, divisor = jnp.broadcast_arrays(x.astype(jnp.float64), divisor.astype(jnp.float64))
    return lax.div(x, lax.optimization_barrier(divisor))
