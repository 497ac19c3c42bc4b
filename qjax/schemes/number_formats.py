"""Number formats: the finite sets of values that a scaled number is rounded to."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from qjax.schemes.rounding import Rounding, divide, is_nearest, round_values

# Around this number, neighbouring float32 values differ by 1, and so do their bits.
_UNIT_SPACING = np.float32(1.5 * 2**23)
# Up to this many, comparing with each level is faster than a search.
_FEW_LEVELS = 16


class NumberFormat(Protocol):
    """Rounds a value, already divided by its scale, to a code, and back."""

    @property
    def code_range(self) -> tuple[int, int]:
        """The lowest and the highest code."""

    @property
    def value_range(self) -> tuple[float, float]:
        """What the lowest and the highest code decode to."""

    def encode(self, scaled: Array, zero_point: Array, rounding: Rounding, noise: Array | None) -> Array:
        """The code of each value, as a whole number of any dtype."""

    def decode(self, codes: Array) -> Array:
        """The float32 value of each code, before the zero point and the scale."""


@dataclass(frozen=True)
class Grid:
    """The integers from `qmin` to `qmax`: the format that integer kernels compute in."""

    qmin: int
    qmax: int

    @property
    def code_range(self) -> tuple[int, int]:
        return self.qmin, self.qmax

    @property
    def value_range(self) -> tuple[float, float]:
        return self.qmin, self.qmax

    def encode(self, scaled: Array, zero_point: Array, rounding: Rounding, noise: Array | None) -> Array:
        codes = jnp.clip(round_values(scaled, rounding, noise) + zero_point, self.qmin, self.qmax)
        return lax.platform_dependent(codes, cpu=_int32_from_bits, default=lambda x: x.astype(jnp.int32))

    def decode(self, codes: Array) -> Array:
        return codes.astype(jnp.float32)


def _int32_from_bits(whole: Array) -> Array:
    """On the CPU, XLA's conversion to an integer saturates, which takes as long as all the rest of encoding.

    On a GPU this is wrong: ptxas 13.0 stores the low bits of a float by converting its value.
    """
    return (whole.astype(jnp.float32) + _UNIT_SPACING).view(jnp.int32) - _UNIT_SPACING.view(np.int32)


@dataclass(frozen=True)
class Codebook:
    """Any ascending list of values. A code is an index into it."""

    levels: tuple[float, ...]

    @property
    def code_range(self) -> tuple[int, int]:
        return 0, len(self.levels) - 1

    @property
    def value_range(self) -> tuple[float, float]:
        return self.levels[0], self.levels[-1]

    def encode(self, scaled: Array, zero_point: Array, rounding: Rounding, noise: Array | None) -> Array:
        levels = jnp.asarray(self.levels, jnp.float32)
        if len(self.levels) <= _FEW_LEVELS:
            passed = ((scaled >= np.float32(level)).astype(jnp.int32) for level in self.levels[1:-1])
            below = sum(passed, jnp.zeros(scaled.shape, jnp.int32))
        else:
            below = jnp.clip(jnp.searchsorted(levels, scaled, side="right") - 1, 0, len(self.levels) - 2)
        past, gap = scaled - levels[below], levels[below + 1] - levels[below]
        # A GPU only approximates the quotient of two float32 values.
        fraction = jnp.clip(lax.platform_dependent(past, gap, cpu=jnp.divide, default=divide), 0, 1)
        # Counting from the level nearest zero gives "away from zero" and "even" their usual meaning.
        centre = min(range(len(self.levels)), key=lambda index: abs(self.levels[index]))
        # Whole pairs of steps are set aside, since a large sum would lose the fraction's last bits.
        steps = below - centre
        near = steps if callable(rounding) else jnp.where(steps < 0, -1 - (-1 - steps) % 2, steps % 2)
        rounded = round_values(near.astype(jnp.float32) + fraction, rounding, noise).astype(jnp.int32)
        return jnp.clip(rounded + below - near, *self.code_range)

    def decode(self, codes: Array) -> Array:
        return jnp.asarray(self.levels, jnp.float32)[codes.astype(jnp.int32)]


class OneBit(Codebook):
    """The two levels of one bit. The point halfway, and so the sign of zero, goes to the upper one."""

    def encode(self, scaled: Array, zero_point: Array, rounding: Rounding, noise: Array | None) -> Array:
        if noise is None and is_nearest(rounding):
            return scaled >= np.float32(sum(self.levels) / 2)
        return super().encode(scaled, zero_point, rounding, noise)


# Quantiles of a normal distribution, from QLoRA (Dettmers et al. 2023, arXiv 2305.14314, appendix E).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _small_float(dtype: Any) -> dict[str, Any]:
    """Every finite value of the type. Counted from zero, even places have even mantissas, so ties agree."""
    bits = ml_dtypes.finfo(dtype).bits
    values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return {"bits": bits, "levels": tuple((np.unique(values[np.isfinite(values)]) + 0.0).tolist())}


def _powers_of_two(bits: int) -> dict[str, Any]:
    """Zero, and ±1, ±2, ±4 and so on (Miyashita et al. 2016, arXiv 1603.01025)."""
    powers = [2.0**exponent for exponent in range(2 ** (bits - 1) - 1)]
    return {"bits": bits, "levels": (*(-power for power in powers[::-1]), 0.0, *powers)}


_MX = {"granularity": "group", "group_size": 32, "power_of_two": "exponent"}
_GGML = {"bits": 4, "signed": False, "symmetric": False, "group_size": 32, "scale_format": "float16"}
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# The block types of ggml, which llama.cpp runs.
GGML_FORMATS: dict[str, dict[str, Any]] = {
    "q8_0": _GGML | {"bits": 8, "signed": True, "symmetric": True, "narrow": True},
    "q4_0": _GGML | {"mirrored": True},
    "q4_1": _GGML | {"offset": True},
    "iq4_nl": _GGML | {"mirrored": True, "levels": _IQ4_NL},
    "q4_k": _GGML | {"offset": True, "scale_format": "uint6", "outer_format": "float16", "outer_groups": 8},
}
# The OCP Microscaling Formats specification, version 1.0.
MX_FORMATS: dict[str, dict[str, Any]] = {
    "mxfp4": _small_float(ml_dtypes.float4_e2m1fn) | _MX,
    "mxfp6": _small_float(ml_dtypes.float6_e2m3fn) | _MX,
    "mxfp6-e3m2": _small_float(ml_dtypes.float6_e3m2fn) | _MX,
    "mxfp8": _small_float(ml_dtypes.float8_e4m3fn) | _MX,
    "mxfp8-e5m2": _small_float(ml_dtypes.float8_e5m2) | _MX,
}
# The small floats, codebooks and block types that have a short name, as the fields of a `Scheme`.
NAMED_FORMATS: dict[str, dict[str, Any]] = {
    # Micikevicius et al. 2022, arXiv 2209.05433.
    "fp8-e4m3": _small_float(ml_dtypes.float8_e4m3fn),
    "fp8-e5m2": _small_float(ml_dtypes.float8_e5m2),
    **MX_FORMATS,
    "nvfp4": _small_float(ml_dtypes.float4_e2m1fn)
    | {"group_size": 16, "scale_format": "fp8-e4m3", "outer_format": "float32"},
    "nf4": {"bits": 4, "levels": _NF4, "granularity": "group", "group_size": 64},
    "binary": {"bits": 1, "levels": (-1.0, 1.0), "scale_rule": "absmean"},
    "ternary": {"bits": 2, "levels": (-1.0, 0.0, 1.0), "scale_rule": "absmean"},
    **{f"pot{bits}": _powers_of_two(bits) for bits in (3, 4, 5)},
    **GGML_FORMATS,
    **{name.upper(): fields for name, fields in GGML_FORMATS.items()},
}
