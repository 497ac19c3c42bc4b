"""Probes of what makes codes and reads them: scales, rounding, saturation, narrowing and packing."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from qjax.device_check.probe import ROUNDED, Probe, host_params, known_codes, known_steps, random_codes
from qjax.ranges.statistics import add_to_histogram
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.packed import Packed, unpacked
from qjax.schemes.params import decode, encode
from qjax.schemes.rounding import divide
from qjax.targets.onnxruntime.float32 import fused_multiply_add, wide

# Half of a whole number times this is a float32, so there are true ties. Its reciprocal is none.
_SCALE = np.float32(0.375)
# Each storage type, with a zero point.
_STORED = {"uint8": 101, "int8-asym": -3, "uint16": 30001, "int16": 0}


def probes() -> Iterator[Probe]:
    for name, zero_point in _STORED.items():
        params = host_params(Scheme.parse(name), _SCALE, zero_point)
        yield _quantize(params)
        codes = random_codes(params.scheme, 64, 32)
        values = known_steps(params, codes).astype(np.float32) * _SCALE
        yield Probe(f"dequantizing {params.scheme.dtype}", decode, (params, codes), values)
    for rounding in (name for name in ROUNDED if name != "half_even"):
        yield _quantize(host_params(Scheme.parse(f"int8/{rounding}"), _SCALE))
    yield _quantize(
        host_params(Scheme(symmetric=False, rounding="half_away", zero_point_first=True), _SCALE, -3)
    )
    yield _codebook()
    for scheme in map(Scheme.parse, ("int7", "uint4")):  # 7 bits have a field of each width
        codes = random_codes(scheme, 63, 5)
        yield Probe(f"packing {scheme.name}", partial(_repacked, bits=scheme.bits), (codes,), codes)
    yield from _floats()


def _quantize(params: QuantParams) -> Probe:
    """Ties, their neighbours on both sides, values beyond the grid, infinities and NaN."""
    scheme = params.scheme
    ties = (known_steps(params, random_codes(scheme, 512)) + 0.5).astype(np.float32) * _SCALE
    x = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), ties * 1.7])
    x[-6:] = 0, 3e9, -3e9, np.inf, -np.inf, np.nan
    finite = np.nan_to_num(x, posinf=1e10, neginf=-1e10)
    if scheme.zero_point_first:
        zero_point = np.asarray(params.zero_point)
        steps = ROUNDED[str(scheme.rounding)](finite.astype(np.float64) / _SCALE + zero_point) - zero_point
    else:
        steps = ROUNDED[str(scheme.rounding)]((finite / _SCALE).astype(np.float64))
    answer = known_codes(params, steps).reshape(64, 32)
    return Probe(f"quantizing to {scheme.name}", encode, (params, x.reshape(64, 32)), answer)


def _codebook() -> Probe:
    params, x = host_params(Scheme.parse("mxfp4/tensor"), 1), np.arange(-64, 64, dtype=np.float32) / 8
    answer = np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return Probe("rounding to a codebook", lambda p, x: decode(p, encode(p, x)), (params, x), answer)


def _repacked(codes: Array, bits: int) -> Array:
    return unpacked(lax.optimization_barrier(Packed.of(codes, bits)))


def _floats() -> Iterator[Probe]:
    a, b, c = np.random.default_rng(0).lognormal(0, 3, (3, 256)).astype(np.float32)
    step = (a.astype(np.float64) + b) / 255
    answers = {
        "uint8": (step, ROUNDED["half_away"](a / step)),
        "int8/pow2": (2 ** np.ceil(np.log2(np.maximum(a, b).astype(np.float64) / 127)), 0 * a),
        "mxfp4": (2 ** np.floor(np.log2(np.maximum(a, b).astype(np.float64) / 4)), 0 * a),
    }
    for name, answer in answers.items():
        fit = partial(scaling.fit, Scheme.parse(name))
        yield Probe(f"deriving {name} scales in float64", fit, (-a, b), np.array(answer, np.float32))

    fused, none = (a.astype(np.float64) * b - c).astype(np.float32), np.zeros(len(a))
    yield Probe("the float32 multiply-add", partial(_error, fused_multiply_add), (fused, a, b, -c), none)
    yield Probe("the float32 quotient", partial(_error, divide), (a / b, a, b), none)

    x = np.concatenate([a, -b])
    counts = np.bincount(x.view(np.uint32) >> 16, minlength=2**16)
    ones, empty = np.ones(len(x), np.int32), np.zeros(2**16, np.int32)
    yield Probe("counting a histogram", add_to_histogram, (empty, x, ones), counts)


def _error(function: Callable[..., Array], expected: Array, *operands: Array) -> Array:
    """Taken in float64, where a rounding that was left out shows."""
    with jax.enable_x64(True):
        return (wide(function(*operands)) - wide(expected)).astype(jnp.float32)
