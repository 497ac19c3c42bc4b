"""Every case from MindSpore Lite's converter. Where it has a defect, the corrected result is asserted."""

import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.pooling import MaxPool
from qjax.ops.softmax import Softmax
from qjax.pipeline import prepare
from qjax.ranges.kl import best_cut
from qjax.schemes.bitstream import pack, unpack
from tests.reference.vectors import MINDSPORE, array, each

FILTERS = Recipe.preset("mindspore").weights


def scheme_of(case):
    if "bits" in case:
        return FILTERS.replace(bits=case["bits"], signed=False, narrow=case["narrow_range"])
    return FILTERS.replace(signed=case["qmin"] < 0, limits=(case["qmin"], case["qmax"]))


def one_layer(op, shape, weight):
    builder = Builder()
    return builder.build(
        builder.add(op, builder.input("x", shape), builder.constant("w", weight), name="layer")
    )


@each(MINDSPORE["params_by_bits"] + MINDSPORE["params_by_limits"])
def test_params(case):
    if case["min"] > case["max"]:
        with pytest.raises(QjaxError, match="minimum"):
            scheme_of(case).params(case["min"], case["max"])
        return
    params = scheme_of(case).params(case["min"], case["max"])
    if "quirks" in case:
        assert params.scale > 0 and params.fake_quantize(0.0) == 0
    else:
        assert (params.scale, params.zero_point) == (np.float32(case["scale"]), case["zero_point"])


@each(MINDSPORE["quantize_by_bits"] + MINDSPORE["quantize_by_limits"])
def test_quantize(case):
    params = qjax.QuantParams(scheme_of(case), case["scale"], case["zero_point"])
    values = np.float32(case["values"]).astype(np.float64)
    codes = params.quantize(values)
    # qjax stores the scale in float32. Only where that moves a value across a tie may a code differ.
    shifted = values / case["scale"] + case["zero_point"]
    at_tie = (np.abs(shifted % 1 - 0.5) < 1e-6) & (float(params.scale) != case["scale"])
    stored = values / float(params.scale) + case["zero_point"]
    nearest = np.clip(np.trunc(stored + np.copysign(0.5, stored)), params.scheme.qmin, params.scheme.qmax)
    np.testing.assert_array_equal(codes, np.where(at_tie, nearest, case["q"]))


@pytest.mark.long
@each(MINDSPORE["filters"])
def test_filters(case):
    def to_ours(x):
        return x if case["depthwise"] else np.moveaxis(x, 0, -1)

    weight = to_ours(array(case))
    op = Dense() if weight.ndim == 2 else Conv(groups=weight.shape[-1] if case["depthwise"] else 1)
    if case["depthwise"]:
        weight = np.moveaxis(weight, 0, 2)
    shape = (1, len(weight)) if weight.ndim == 2 else (1, 2, 2, weight.shape[2] * op.groups)
    scheme = scheme_of(case).replace(**{} if case["per_channel"] else {"granularity": "tensor"})
    recipe = Recipe.preset("mindspore", weights=scheme, activations=None)
    integer = qjax.lower(qjax.quantize(one_layer(op, shape, weight), recipe))
    params = integer.qparams["w"]
    np.testing.assert_array_equal(params.scale.reshape(-1), np.float32(case["scales"]))
    assert params.zero_point.reshape(-1).tolist() == case["zero_points"]
    assert (
        integer.weights["w"].ravel().tolist()
        == to_ours(np.reshape(case["q"], case["shape"])).ravel().tolist()
    )


@each(MINDSPORE["bit_packing"])
def test_bit_packing(case):
    stream = pack(np.uint8(case["codes"]), case["bits"], "mindspore")
    assert stream.tolist() == case["bytes"]
    assert unpack(stream, case["bits"], len(case["codes"]), np.uint8, "mindspore").tolist() == case["codes"]


@each(MINDSPORE["skip_policy"])
def test_selection_policy(case):
    size, expected = case["weight_shape"], case["quantized"]
    if case["op"] == "DepthwiseConv2D":
        # Upstream tests axis 0 even where the channels are last (M1). Both layouts have 64, and pass.
        model, expected = one_layer(Conv(groups=64), (1, 3, 3, 64), np.ones((3, 3, 1, 64))), True
    elif len(size) == 4:
        op = Conv(input_dilation=(2, 2) if case["op"] == "DeConv2D" else None)
        model = one_layer(op, (1, 3, 3, size[3]), np.ones((*size[1:], size[0])))
    else:
        model = one_layer(Add() if case["op"] == "Add" else Dense(), (1, size[0]), np.ones(size))
    select = {key: case[key] for key in ("min_weight_size", "channel_threshold")}
    plan = prepare(model, Recipe.preset("mindspore-weights", select=select)).plan
    assert ("w" in plan.schemes) == expected
    assert plan.float_ops["layer"].startswith("skipped") != expected


@each(MINDSPORE["kl"])
def test_kl(case):
    width = np.float32(case["abs_max"] / 2048)
    samples = np.repeat((np.arange(2048, dtype=np.float32) + 0.5) * width, case["counts"])
    samples[-1] = case["abs_max"]
    # Signs and zeros count for nothing. The batches can be read only once, and the last is short.
    rows = np.append(samples * (-1) ** np.arange(len(samples)), np.zeros(100 - len(samples) % 100))
    rows = rows.reshape(-1, 100)
    builder = Builder()
    model = builder.build(builder.input("x", (None, 100)))
    batches = (rows[start : start + 128] for start in range(0, len(rows), 128))
    params = qjax.quantize(model, Recipe.preset("mindspore"), batches).qparams["x"]
    cut = best_cut(np.float64(case["counts"]), 128)
    assert cut in case["near_best_bins"]
    assert (params.scale, params.zero_point) == (np.float32(cut + 0.5) * width / np.float32(127), 0)
    if cut == case["best_bin"]:
        assert params.scale == np.float32(case["scale_int8"])


def test_unsigned_activations_are_centred_and_use_every_code():
    params = Recipe.preset("mindspore", activations="uint8").activations.params(0, 6)
    assert (params.scale, params.zero_point) == (np.float32(12 / 255), 128)


@pytest.fixture(scope="module")
def cnn():
    builder, random = Builder(), np.random.default_rng(0)
    x = builder.input("x", (None, 4, 4, 2))
    for name, shape in (("narrow", (1, 1, 2, 8)), ("wide", (3, 3, 8, 32))):
        x = builder.add(Conv(), x, builder.constant(f"{name}.w", random.normal(size=shape) / 3), name=name)
        x = builder.add(Elementwise.of("clip", 0, np.inf), x)
    x = builder.add(MaxPool((2, 2), (2, 2)), x)
    x = builder.add(Dense(), x, builder.constant("dense.w", random.normal(size=(32, 8)) / 9))
    return builder.build(builder.add(Softmax(), x)), random.normal(size=(64, 4, 4, 2)).astype(np.float32)


@pytest.mark.long
def test_skipped_nodes_compute_in_float_and_the_rest_on_codes(cnn):
    model, x = cnn
    sim = qjax.quantize(
        model, Recipe.preset("mindspore", select={"channel_threshold": 8}, ranges="minmax"), x
    )
    integer = qjax.lower(sim)
    assert integer.plan.float_ops == {
        "narrow": "skipped: 8 channels do not exceed channel_threshold 8",
        "softmax": "skipped: softmax is not in select.kinds",
    }
    assert integer.weights["narrow.w"].dtype == np.float32 and "softmax" not in integer.qparams
    assert [integer.qparams[name].scale.shape for name in ("wide.w", "dense.w")] == [(32,), ()]
    np.testing.assert_array_equal(integer(x), sim(x))
    np.testing.assert_allclose(integer(x), model(x), atol=0.05)


def test_codes_at_the_edges_and_overrides_win_over_the_policy(cnn):
    recipe = Recipe(select={"skip": ["conv", "softmax"]}, overrides={"wide": {"weights": "int4"}})
    plan = prepare(cnn[0], recipe.replace(preserve_type=False)).plan
    assert set(plan.float_ops) == {"narrow", "softmax"} and plan.scheme("x") and plan.scheme("softmax")
    with pytest.raises(QjaxError, match="Did you mean 'conv'"):
        Recipe(select={"kinds": ["Conv2D"]})


def test_a_constant_factor_takes_the_width_of_the_weights():
    model = one_layer(Multiply(), (1, 4), np.arange(4.0))
    plan = prepare(model, Recipe.preset("mindspore-weights", weights="uint3")).plan
    assert plan.schemes == {"w": FILTERS.replace(bits=3, signed=False, narrow=False, granularity="tensor")}


@pytest.mark.parametrize("name", ["mindspore", "mindspore-weights", "armnn"])
def test_a_preset_survives_a_config(name):
    recipe = Recipe.preset(name, weights="int3")
    assert Recipe(**recipe.to_config()) == recipe


@pytest.mark.long
@pytest.mark.parametrize(("weights", "bit_order"), [("int3", "little"), ("uint3", "mindspore")])
def test_three_bits_take_three_eighths_and_reload(cnn, tmp_path, weights, bit_order):
    model, x = cnn
    full, small = (
        qjax.lower(qjax.quantize(model, Recipe.preset("mindspore-weights", weights=scheme)))
        for scheme in ("uint8", weights)
    )
    for name, integer in (("full", full), ("small", small)):
        qjax.save(integer, tmp_path / f"{name}.safetensors", bit_order=bit_order)

    def payload(name):
        content = (tmp_path / f"{name}.safetensors").read_bytes()
        return len(content) - int.from_bytes(content[:8], "little")

    assert payload("full") - payload("small") == (3 * 3 * 8 * 32 + 32 * 8) * 5 // 8
    assert len(np.unique(small.weights["wide.w"])) == 8 and not small.qparams["wide.w"].scheme.symmetric
    np.testing.assert_array_equal(qjax.load(tmp_path / "small.safetensors")(x), small(x))
