"""Scales that are themselves quantized, against `gguf` and against NumPy twins."""

import tracemalloc
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import qjax
from qjax import QjaxError, QuantParams, Scheme
from qjax.schemes import bitstream, ggml
from qjax.schemes.params import decode, encode, fake_quantize, grid_of, make_valid, rescaled, values_of
from qjax.schemes.tokens import round_tokens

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


@pytest.mark.long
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


def rounded_to(dtype, x):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(np.float32)


def nvfp4(w):
    """NVIDIA's recipe, for one tensor `[16 * groups, channels]`."""
    groups = w.reshape(-1, 16, w.shape[1])
    wanted = np.abs(groups).max(axis=1, keepdims=True) / np.float32(6)
    outer = wanted.max() / np.float32(448)
    scale = np.maximum(rounded_to(ml_dtypes.float8_e4m3fn, wanted / outer), 2**-9) * outer
    return (rounded_to(ml_dtypes.float4_e2m1fn, groups / scale) * scale).reshape(w.shape)


def microscaled(dtype, w):
    groups = w.reshape(-1, 32, w.shape[1])
    largest = np.maximum(np.abs(groups).max(axis=1, keepdims=True), 1e-20)
    scale = np.ldexp(np.float32(1), np.frexp(largest)[1] - ml_dtypes.finfo(dtype).maxexp)
    return (rounded_to(dtype, groups / scale) * scale).reshape(w.shape)


def fp8_blocks(w):
    def block(x):
        scale = np.abs(x).max() / np.float32(448)
        return rounded_to(ml_dtypes.float8_e4m3fn, x / scale) * scale

    rows, columns = (range(0, size, 128) for size in w.shape)
    return np.block([[block(w[i : i + 128, j : j + 128]) for j in columns] for i in rows])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("nvfp4", nvfp4),
        ("mxfp6", partial(microscaled, ml_dtypes.float6_e2m3fn)),
        ("mxfp6-e3m2", partial(microscaled, ml_dtypes.float6_e3m2fn)),
        ("mxfp8", partial(microscaled, ml_dtypes.float8_e4m3fn)),
        ("mxfp8-e5m2", partial(microscaled, ml_dtypes.float8_e5m2)),
        ("fp8-e4m3/block128", fp8_blocks),
    ],
)
def test_small_floats_equal_their_twins_and_no_token_sees_another(name, twin):
    scheme, w = Scheme.parse(name), W[:, 6:].T.reshape(-1)[: 160 * 19].reshape(160, 19).repeat(7, axis=1)
    assert scheme.name == name

    @jax.jit
    def both(w):
        return fake_quantize(fitted(name, w), w), round_tokens(scheme, w.T[::60])

    weight, tokens = both(w)
    np.testing.assert_array_equal(weight, twin(w))
    np.testing.assert_array_equal(tokens, [twin(token[:, None])[:, 0] for token in w.T[::60]])


def test_files_hold_each_scheme_at_its_true_size_and_give_back_its_bits(tmp_path):
    bits = {"q8_0": 8.5, "q4_0": 4.5, "q4_1": 5, "iq4_nl": 4.5, "q4_k": 4.5, "mxfp6": 6.25}
    bits |= {"nvfp4": 4.5 + 32 / W.size, "fp8-e4m3/block128x8": 8 + 4 * 2 * 32 / W.size}
    x = W.T[-2:]
    model = qjax.trace(lambda ws, x: [x @ w for w in ws], [W + i for i in range(len(bits))], x)
    overrides = {node.name: {"weights": name} for node, name in zip(model.graph.nodes, bits, strict=True)}
    recipe = qjax.Recipe(activations=None, overrides=overrides)
    integer = qjax.lower(qjax.quantize(model, recipe))
    assert integer.nbytes == round(sum(bits.values()) * W.size / 8)

    qjax.save(integer, file := tmp_path / "m.safetensors")
    with safetensors.safe_open(file, "numpy") as opened:
        tensors = safetensors.numpy.load_file(file)
        assert file.read_bytes() == safetensors.numpy.save(tensors, opened.metadata())
    assert sum(x.nbytes for x in tensors.values()) == integer.nbytes
    loaded = qjax.load(file)
    assert loaded.plan == integer.plan
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(integer), strict=True):
        assert ours.dtype == theirs.dtype and np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
    name = next(name for name, scheme in integer.plan.schemes.items() if scheme.name == "nvfp4")
    scales = tensors[f"scales/{name}"].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_same_bits(scales * tensors[f"outer_scales/{name}"], integer.scales[name])

    integer.scales[name] = np.asarray(integer.scales[name]) + np.float32(1e-3)
    with pytest.raises(QjaxError, match=f"{name}.*nvfp4 cannot hold these scales"):
        qjax.save(integer, file)


@pytest.mark.long
@pytest.mark.parametrize(("name", "in_integers"), [("q4_0", True), ("q4_k", False)])
def test_with_short_groups_and_quantized_activations_the_readings_agree(name, in_integers):
    w, x = W[:300, 7:10], W[:300, 9:].T
    model = qjax.trace(lambda p, x: x @ p[0] + p[1][None], (w, np.float32([1, -2, 3])), x)
    sim = qjax.quantize(model, qjax.Recipe(weights=name, ranges="minmax"), x)
    integer = qjax.lower(sim)
    assert bool(integer.float_ops) != in_integers
    np.testing.assert_array_equal(integer(x), sim(x))
    np.testing.assert_allclose(integer(x), model(x), atol=0.1 * np.abs(model(x)).max())


@pytest.mark.long
@pytest.mark.parametrize("name", ["q4_1", "iq4_nl"])
def test_gradients_are_those_of_lsq(name):
    params, w = rescaled(fitted(name), np.float32(0.7)), W
    by_params, by_w = jax.jit(jax.grad(lambda p, w: fake_quantize(make_valid(p), w).sum(), (0, 1)))(params, w)
    lo, hi, scale = (np.asarray(x).repeat(32, axis=0) for x in (*params.range, params.scale))
    inside = (lo <= w) & (w <= hi)
    np.testing.assert_array_equal(by_w, inside)
    by_scale = (np.asarray(decode(params, encode(params, w))) - w * inside) / scale
    np.testing.assert_allclose(by_params.scale, by_scale.reshape(16, 32, -1).sum(axis=1), atol=1e-3)


def test_what_cannot_be_held_is_refused():
    with pytest.raises(QjaxError, match="scales of q8_0 end at 65504"):
        Scheme.parse("Q8_0").params(-1e7, 1e7)
    with pytest.raises(QjaxError, match="Q4_K holds a matrix whose inputs are a multiple of 256"):
        ggml.blocks_of(fitted("q4_k"), np.zeros((288, 12), np.uint8))
    with pytest.raises(QjaxError, match="q8_0 cannot hold these scales"):
        ggml.blocks_of(QuantParams("q8_0", np.full((1, 1), 0.1)), np.zeros((32, 1), np.int8))
    for fields in ({"outer_format": "float32"}, {"mirrored": True}, {"offset": True, "signed": False}):
        with pytest.raises(QjaxError, match="needs a scale_format"):
            Scheme(4, group_size=32, **fields)


@pytest.mark.parametrize(("bits", "order"), [(4, "little"), (11, "mindspore")])
def test_packing_needs_little_beside_its_result(bits, order):
    codes = RNG.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 2**21 + 5, dtype=np.int16)
    tracemalloc.start()
    stream = bitstream.pack(codes, bits, order)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stream.nbytes + codes.nbytes
    planes = [(codes >> at & 1).astype(np.uint8) for at in range(bits)][:: -1 if order == "mindspore" else 1]
    np.testing.assert_array_equal(stream, np.packbits(np.stack(planes, axis=1), bitorder="little"))
    np.testing.assert_array_equal(bitstream.unpack(stream, bits, codes.size, codes.dtype, order), codes)
