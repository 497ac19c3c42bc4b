"""Quantized files become integer models that equal LiteRT's reference kernels."""

import numpy as np
import pytest

import qjax
from tests.formats.tflite.files import File, assert_all_equal, constant, litert, tensor

rng = np.random.default_rng(0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["pretrainedResnet_quant", "kws_ref_model", "vww_96_int8", "ad01_int8"])
def test_mlperf_tiny_equals_litert(name, shared_data):
    path = shared_data / "mlperf-tiny" / f"{name}.tflite"
    model = qjax.load(path)
    codes = rng.integers(-128, 128, (16, *model.graph.inputs[0].shape[1:]), np.int8)
    assert model.float_ops == ()
    assert_all_equal(model.outputs, model.run_codes(codes), litert(path, codes))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_activations_get_the_runtime_s_own_tables(dtype, tmp_path):
    limits = np.iinfo(dtype)
    span, middle = int(limits.max) + 1 - limits.min, 128 * (dtype == "uint8")
    file = File(x := tensor((1, span), dtype, 11 / span, middle))
    file("LOGISTIC", x, out=tensor((), dtype, *((2**-15, 0) if dtype == "int16" else (2**-8, limits.min))))
    file("TANH", x, out=tensor((), dtype, 2 / span, middle))
    path, codes = file.save(tmp_path / "m.tflite"), np.arange(limits.min, limits.max + 1).astype(dtype)[None]
    model = qjax.load(path)
    assert_all_equal(model.outputs, model.run_codes(codes), litert(path, codes))


def test_operators_that_move_codes_keep_them(tmp_path):
    def codes(shape=(), **fields):
        return tensor(shape, "int8", 0.1, -3, **fields)

    file = File(x := codes((1, 2, 2, 4)))
    stacked = file("PACK", x, codes((1, 2, 2, 4), data=range(16)), out=codes(), valuesCount=2, axis=1)
    file("UNPACK", stacked, out=[codes(), codes()], num=2, axis=1)
    file("DEPTH_TO_SPACE", x, out=codes(), blockSize=2)
    file("RESHAPE", x, [1, 16], out=tensor((), "int8", 0.3, 7))
    path, given = file.save(tmp_path / "m.tflite"), rng.integers(-128, 128, x.shape, np.int8)
    model = qjax.load(path)
    assert model.float_ops == ()
    assert_all_equal(model.outputs, model.run_codes(given), litert(path, given))


def test_a_kernel_that_is_only_approximated_is_named(tmp_path):
    file = File(x := tensor((1, 64), "int8", 0.05))
    file("SQUARED_DIFFERENCE", x, tensor((), "int8", 0.05, data=9), out=tensor((), "int8", 0.2, -128))
    path, codes = file.save(tmp_path / "m.tflite"), rng.integers(-128, 128, x.shape, np.int8)
    with pytest.warns(qjax.QjaxWarning, match=r"square \(SQUARED_DIFFERENCE\)"):
        model = qjax.load(path)
    assert "square" in model.float_ops
    assert np.abs(np.int32(model.run_codes(codes)) - litert(path, codes)[0]).max() <= 1


@pytest.mark.parametrize("code", ["CONV_2D", "FULLY_CONNECTED"])
def test_biases_at_the_ends_of_int32_give_litert_s_codes(code, tmp_path):
    """Two channels are dead, and in a third the sum wraps around with a visible effect."""
    file, scales = File(x := tensor((16, 1, 1, 6), "int8", 0.02, 5)), np.float32([0.004, 5e-15, 1e-12, 5e-8])
    shape = (4, 1, 1, 6) if code == "CONV_2D" else (4, 6)
    weight = tensor(shape, "int8", scales, data=rng.integers(-127, 128, 24))
    bias = tensor((4,), "int32", scales * x.scale, data=[900, -(2**31), 2**31 - 1, -(2**31)])
    options = {"strideH": 1, "strideW": 1} if code == "CONV_2D" else {}
    file(code, x, weight, bias, out=tensor((), "int8", 0.05, 3), **options)
    path, codes = file.save(tmp_path / "m.tflite"), rng.integers(-128, 128, x.shape, np.int8)
    model = qjax.load(path)
    assert_all_equal(model.outputs, model.run_codes(codes), theirs := litert(path, codes))
    qjax.save(model, tmp_path / "again.tflite")
    assert_all_equal(model.outputs, litert(tmp_path / "again.tflite", codes)[0], theirs)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (("int8", -1.0), "invalid scale"),
        (("int8", 1.0, 300), "invalid scale"),
        (("int16", 1.0, 5), "symmetric"),
    ],
)
def test_bad_quantization_is_refused_by_tensor(output, message, tmp_path):
    file = File(x := tensor((1, 4), "int8", 0.05))
    y = file("RESHAPE", x, constant([4]), out=tensor((), *output))
    with pytest.raises(qjax.QjaxError, match=f"'{y.name}'.*{message}"):
        qjax.load(file.save(tmp_path / "m.tflite"))
