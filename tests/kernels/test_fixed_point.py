import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qjax.kernels import fixed_point, wide
from tests.twin import round_fraction, whole


@pytest.mark.parametrize("rounding", ["half_even", "half_away", "half_up", "floor", "toward_zero"])
@pytest.mark.parametrize(("dtype", "bits"), [(np.int32, 31), (np.int64, 62)])
def test_multiply_is_exact_until_it_saturates(rounding, dtype, bits):
    rng = np.random.default_rng(0)
    accumulator = (rng.integers(-(2**bits), 2**bits, 20_000) >> rng.integers(0, bits, 20_000)).astype(dtype)
    # Powers of two make ties; the smallest ratios have multipliers of fewer than 31 bits.
    real = np.ldexp(
        np.where(rng.random(20_000) < 0.5, 1, rng.uniform(0.5, 1, 20_000)), rng.integers(-45, 5, 20_000)
    )
    with jax.enable_x64(True):
        multiplier, shift = jax.jit(fixed_point.to_fixed_point)(real)
        result = np.asarray(
            jax.jit(fixed_point.multiply, static_argnums=3)(accumulator, multiplier, shift, rounding)
        )
    expected = round_fraction(whole(accumulator) * whole(multiplier), 2 ** whole(shift), rounding)
    np.testing.assert_allclose(
        np.ldexp(np.float64(multiplier), -np.int32(shift)), real, rtol=2.0**-31, atol=2.0**-63
    )
    np.testing.assert_array_equal(
        np.clip(result, 1 - 2**17, 2**17 - 1), np.clip(expected, 1 - 2**17, 2**17 - 1)
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32])
def test_signed_bytes_add_up(dtype):
    info = np.iinfo(dtype)
    x = np.append(np.random.default_rng(0).integers(info.min, info.max, 100), [info.min, info.max, 0])
    parts = wide.signed_bytes(jnp.asarray(x.astype(dtype)))
    total = sum(np.asarray(part, np.int64) << (8 * place) for place, part in enumerate(parts))
    assert {part.dtype for part in parts} == {np.dtype(np.int8)}
    np.testing.assert_array_equal(total + wide.byte_offset(dtype), x)
