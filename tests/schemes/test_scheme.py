from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qjax import QjaxError, QuantParams, Scheme
from qjax.schemes import bitstream

# A new kind of scheme is tested by adding a line.
SCHEMES = [
    *map(Scheme.parse, ["uint8", "int8", "int8-asym", "int2", "uint3/pow2", "int16", "uint16", "QSymmS8"]),
    Scheme(8, signed=False, symmetric=True),
    Scheme(4, symmetric=False, limits=(-3, 5)),
    Scheme(8, symmetric=False, rounding="half_away", zero_point_first=True),
    Scheme(3, levels=(-1, -0.25, 0, 0.125, 0.5, 1)),
]
X = np.random.default_rng(0).uniform(-1, 3, 1000).astype(np.float32)


@pytest.mark.long
@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_values_go_to_the_nearest_level_and_zero_is_exact(scheme):
    params = scheme.params(-1.0, 3.0)
    levels = np.asarray(params.dequantize(np.arange(scheme.qmin, scheme.qmax + 1)), np.float64)
    x = np.append(X[:-3], [0, -1e9, np.inf]).astype(np.float32)
    codes, faked = params.quantize(x), np.asarray(params.fake_quantize(x))

    assert codes.dtype == scheme.dtype
    np.testing.assert_array_equal(faked, params.dequantize(codes))
    assert list(faked[-3:]) == [0, levels[0], levels[-1]]
    nearest = np.abs(X[:100, None] - levels).min(axis=1)
    np.testing.assert_allclose(np.abs(faked[:100] - X[:100]), nearest, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "codes", "scale", "zero_point"),
    [
        ("uint8", (0, 255), 4 / 255, 64),
        ("int8", (-127, 127), 3 / 127, 0),
        ("int8-asym", (-128, 127), 4 / 255, -64),
        ("int8-full", (-128, 127), 3 / 127, 0),
        ("int2", (-1, 1), 3, 0),
        ("int16", (-32767, 32767), 3 / 32767, 0),
        ("uint4/pow2", (0, 15), 0.5, 2),
    ],
)
def test_names(name, codes, scale, zero_point):
    scheme = Scheme.parse(name)
    params = scheme.params(-1, 3)
    assert (scheme.qmin, scheme.qmax, scheme.name) == (*codes, name)
    assert (params.scale, params.zero_point) == (np.float32(scale), zero_point)
    traced = jax.jit(scheme.params)(-1.0, 3.0)
    assert (traced.scale, traced.zero_point) == (params.scale, params.zero_point)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("half_even", [-2, -2, 0, 0, 0, 2, 2, 3]),
        ("half_away", [-3, -2, -1, 0, 1, 2, 3, 3]),
        ("half_up", [-2, -1, 0, 0, 1, 2, 3, 3]),
        ("floor", [-3, -2, -1, 0, 0, 1, 2, 2]),
        ("toward_zero", [-2, -1, 0, 0, 0, 1, 2, 2]),
    ],
)
def test_rounding(rounding, expected):
    x = [-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.75]
    assert QuantParams(f"int8/{rounding}", 1.0).quantize(x).tolist() == expected


def test_stochastic_rounding_is_unbiased_seeded_and_needs_a_key():
    params, x = QuantParams("int8/stochastic", 1.0), np.full(20_000, 2.3, np.float32)
    codes = np.asarray(params.quantize(x, jax.random.key(0)))
    assert set(codes) == {2, 3}
    assert codes.mean() == pytest.approx(2.3, abs=0.01)
    np.testing.assert_array_equal(params.fake_quantize(x, key=jax.random.key(0)), codes)
    with pytest.raises(QjaxError, match="key="):
        params.quantize(x)


def test_division_is_the_true_one_at_every_tie():
    scale = np.float32(0.0371)
    ties = ((np.arange(-30_000, 30_000) + 0.5) * scale).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, np.float32(9e9))])
    params = QuantParams("int16", scale)
    np.testing.assert_array_equal(params.quantize(x), np.round(x / scale))
    np.testing.assert_array_equal(jax.jit(lambda x: params.quantize(x))(x), np.round(x / scale))


def test_widths_may_be_numpy_integers():
    assert Scheme(np.int64(4), narrow=True, group_size=np.int32(8)).name == "int4/group8"


def test_channels_and_groups_have_their_own_scales():
    weight = np.float32([[1, 10], [-2, 20], [4, -70], [0.5, 7], [0.25, 0.5]])
    channels, groups = Scheme.parse("int4/channel"), Scheme.parse("int4/group2")
    np.testing.assert_allclose(channels.params(*channels.observe(weight)).scale, [4 / 7, 10])
    params = groups.params(*groups.observe(weight))
    np.testing.assert_allclose(params.scale * 7, [[2, 20], [4, 70], [0.25, 0.5]], rtol=1e-6)
    assert params.quantize(weight)[1:].tolist() == [[-7, 7], [7, -7], [1, 1], [7, 7]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scheme.parse("unit8"), "Did you mean 'uint8'"),
        (lambda: Scheme.parse("int17"), "2 to 16 bits"),
        (lambda: Scheme.parse("int8/tensr"), "Did you mean 'tensor'"),
        (lambda: Scheme.parse("int4/group0"), "positive group_size"),
        (lambda: Scheme(group_size=-4), "positive group_size"),
        (lambda: Scheme(group_size=2.5), "positive group_size"),
        (lambda: Scheme("int8"), "Scheme.parse"),
        (lambda: Scheme(limits=(1, 2, 3)), "a pair"),
        (lambda: QuantParams("uint8", 1.0, np.nan), "zero point must be finite"),
        (lambda: Scheme(1), "2 to 16 bits"),
        (lambda: Scheme(4, limits=(-9, 7)), "-8..7"),
        (lambda: Scheme(2, levels=(1, 0)), "ascending"),
        (lambda: Scheme().params(2, 1), "minimum"),
        (lambda: Scheme().params(0, np.nan), "finite"),
        (lambda: QuantParams("int8", 0.0), "positive"),
        (lambda: QuantParams("int8", np.ones(3)).quantize(np.ones((3, 2))), "do not fit"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(QjaxError, match=message):
        make()


@pytest.mark.long
@settings(max_examples=60)
@given(st.integers(2, 16), st.booleans(), st.sampled_from(["little", "mindspore"]), st.data())
def test_packing_round_trips_in_the_fewest_bytes(bits, signed, order, data):
    scheme = Scheme(bits, signed=signed)
    codes = np.array(data.draw(st.lists(st.integers(scheme.qmin, scheme.qmax), max_size=20)), scheme.dtype)
    stream = bitstream.pack(codes, bits, order)
    assert 0 <= stream.size - Fraction(codes.size * bits, 8) < 1
    np.testing.assert_array_equal(bitstream.unpack(stream, bits, codes.size, scheme.dtype, order), codes)


def test_our_bit_order_puts_the_first_code_in_the_low_bits():
    assert bitstream.pack(np.int8([1, -2, 3]), 4).tolist() == [0xE1, 0x03]
