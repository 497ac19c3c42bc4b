"""Scales that are themselves quantized, against `gguf` and against NumPy twins."""

import jax
import numpy as np
import pytest

from qjax import Scheme
from qjax.schemes import ggml
from qjax.schemes.params import decode, encode, fake_quantize, grid_of, make_valid, rescaled, values_of

GGML = ["q8_0", "q4_0", "q4_1", "iq4_nl", "q4_k"]
RNG = np.random.default_rng(0)
# The columns reach from float16's least subnormal scales to large ones.
W = (RNG.standard_t(4, size=(512, 12)) * np.geomspace(1e-8, 30, 12)).astype(np.float32)
W[:32, 5], W[:256, 6], W[32:64, 7], W[64:96, 8] = 0, 0, np.abs(W[32:64, 7]), -np.abs(W[64:96, 8])


def fitted(name, w=W):
    scheme = Scheme.parse(name)
    return scheme.params(*scheme.observe(w))


def assert_same_bits(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(np.asarray(a).view(np.uint32), np.asarray(b).view(np.uint32))


@jax.jit
def searched(params, factor):
    """What a method does with a scheme, as one program."""
    moved = rescaled(params, factor)
    codes = encode(moved, W)
    return {
        "valid": (make_valid(params), make_valid(moved)),
        "moved": moved,
        "codes": codes,
        "values": decode(moved, codes),
        "fake": fake_quantize(moved, W),
        "again": encode(moved, values_of(moved, codes)),
        "grid": grid_of(moved, W.shape),
    }


@pytest.mark.parametrize("name", [*GGML, "nvfp4", "uint4/block64x5"])
def test_searched_scales_are_valid_and_reach_ggml_unchanged(name):
    params = fitted(name)
    factor = np.random.default_rng(1).uniform(0.7, 1.1, params.scale.shape).astype(np.float32)
    found = jax.device_get(searched(params, factor))
    assert_same_bits(found["valid"], (params, found["moved"]))
    assert_same_bits(found["fake"], found["values"])
    np.testing.assert_array_equal(found["again"], found["codes"])
    scheme, (scale, zero_point) = params.scheme, found["grid"]
    levels = np.float32(scheme.levels or range(scheme.qmin, scheme.qmax + 1))
    nearest = levels[np.abs((W / scale + zero_point)[..., None] - levels).argmin(axis=-1)]
    np.testing.assert_allclose(nearest - zero_point, found["values"] / scale, atol=1e-4)
    if name not in GGML:
        assert ggml.type_name(scheme) is None
        return
    gguf = pytest.importorskip("gguf")
    assert Scheme.parse(ggml.type_name(scheme)).name == name
    blocks = ggml.blocks_of(found["moved"], found["codes"])
    assert_same_bits(
        gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()]).T, found["values"]
    )
    some = jax.tree.map(lambda x: x[:, 3:7], found["moved"])
    np.testing.assert_array_equal(ggml.blocks_of(some, found["codes"][:, 3:7]), blocks[3:7])


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1"])
def test_scales_are_those_that_ggml_chooses(name):
    gguf = pytest.importorskip("gguf")
    w, kind = W[:, 9:], gguf.GGMLQuantizationType[name.upper()]
    params = fitted(name)
    ours = ggml.blocks_of(params, params.quantize(W))[9:]
    pair = [x.reshape(3, 16, -1) for x in (ours, gguf.quants.quantize(w.T.copy(), kind))]
    np.testing.assert_array_equal(*(x[..., : 4 if name == "q4_1" else 2] for x in pair))
    assert (pair[0] != pair[1]).mean() < 0.03  # ggml rounds codes by the scale that it had before float16
