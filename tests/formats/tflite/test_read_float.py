"""Quantized files load as float models that compute the same, but for the rounding."""

import numpy as np
import pytest

import qjax
from tests.formats.tflite.files import File, constant, litert, tensor

rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_clips_that_were_folded_into_ranges_stay(dtype, tmp_path):
    limits = np.iinfo(dtype)

    def codes(lo, hi):
        lo, hi = (-hi, hi) if dtype == "int16" else (lo, hi)
        scale = (hi - lo) / (int(limits.max) - limits.min)
        return tensor((1, 4), dtype, scale, 0 if dtype == "int16" else limits.min - round(lo / scale))

    file, steps, offsets = (
        File(real := tensor((1, 4))),
        rng.integers(-99, 99, (4, 4)),
        rng.integers(-99, 99, 4),
    )
    x, shift = file("QUANTIZE", real, out=codes(-4, 4)), 128 * (dtype == "uint8")
    weight = tensor((4, 4), "uint8" if shift else "int8", 0.02, shift, data=steps + shift)
    bias = tensor((4,), "int64" if dtype == "int16" else "int32", 0.02 * x.scale, data=offsets)
    hidden = file("FULLY_CONNECTED", x, weight, bias, out=codes(0, 6))
    sine = file("SIN", file("DEQUANTIZE", x))
    y = file("QUANTIZE", sine, out=codes(-0.5, 0.7))
    path = file.save(tmp_path / "m.tflite", [file("DEQUANTIZE", hidden), file("DEQUANTIZE", y)])

    model, given = qjax.load(path, as_float=True), np.float32(rng.uniform(-3.9, 3.9, (32, 4)))
    assert isinstance(model, qjax.Model) and model.outputs == qjax.load(path).outputs
    wanted = given @ (0.02 * steps.T) + offsets * bias.scale
    np.testing.assert_allclose(model(given)[0], wanted.clip(-6 * (dtype == "int16"), 6), atol=3e-4)
    for ours, theirs in zip(model(given), litert(path, given), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.1)


def test_a_softmax_that_has_no_integer_form_loads_as_float(tmp_path):
    file = File(x := tensor((1, 4), "int8", 0.1))
    file(
        "SOFTMAX",
        file("RESHAPE", x, constant([1, 4]), out=x.replace(name="same")),
        out=tensor((), "int8", 2**-8, -128),
        beta=2.0,
    )
    with pytest.raises(qjax.QjaxError, match="as_float=True"):
        qjax.load(path := file.save(tmp_path / "m.tflite"))
    powers = np.exp(2 * (given := np.float32([[9, 0, 1, 2]])))
    np.testing.assert_allclose(qjax.load(path, as_float=True)(given), powers / powers.sum(), rtol=1e-5)


@pytest.mark.long
def test_resnet_8_is_quantized_again(shared_data, tmp_path):
    source = shared_data / "mlperf-tiny" / "pretrainedResnet_quant.tflite"
    images = np.load(shared_data / "cifar10" / "calibration.npz")["x"][:32].astype(np.float32)
    model, (theirs,) = qjax.load(source, as_float=True), litert(source, np.int8(images - 128))
    assert np.abs(model(images) - (np.float32(theirs) + 128) / 256).mean() < 0.01
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target="litert", ranges="minmax"), images))
    qjax.save(integer, path := tmp_path / "again.tflite")
    assert integer.float_ops == () and qjax.verify(path, images, integer).mismatches == 0
