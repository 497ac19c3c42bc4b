"""The forms for tensor cores, with the CPU in the GPU's place: their trials, their sums and their absence."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import devices, nn
from qjax.device_check import trials
from qjax.kernels import tensor_cores
from tests.gpu.checks import identical
from tests.gpu.programs import for_cuda
from tests.kernels.test_conv import LAYERS, Layer, int8_kernel, numpy_conv

# Each layer, and how many of cuDNN's convolutions it takes.
PARTS = {
    "at the bound": (Layer((1, 4, 5, 64), (4, 4, 64, 3)), 1),
    "beyond the bound": (Layer((2, 4, 3, 150), (3, 3, 150, 6)), 3),
    "too long": (Layer((1, 3, 3, 272), (3, 3, 272, 2)), 0),
    **{name: (LAYERS[name], 1) for name in ("stem", "pointwise", "1d")},
    **{name: (LAYERS[name], 0) for name in ("wide, strided, dilated", "grouped", "3d")},
}


@pytest.fixture(autouse=True)
def tried(monkeypatch):
    """The trials of a GPU that has passed the device check."""
    cpu = jax.devices()[0]
    monkeypatch.setattr(devices, "accelerators", lambda: (cpu,))
    monkeypatch.setattr(devices, "_faults", {cpu: []})
    monkeypatch.setattr(devices, "_trials", {})
    return devices._trials


def convolutions(exported):
    """XLA for a GPU compiles one only if it has int8 operands and its sums go straight to float32."""
    text = exported.mlir_module()
    sums = re.findall(r"(%\w+) = stablehlo.convolution.*xi8>, tensor<\w+xi8>\) -> tensor<\w+xi32>", text)
    assert len(sums) == text.count("stablehlo.convolution")
    return len(sums)


def run_for_cuda(layer, parts):
    x, w = layer.operands()
    exported = for_cuda(int8_kernel(layer), x, w, np.int8(0))
    assert convolutions(exported) == parts
    lowest = np.int8(-128)
    for a, b in [(x, w), (np.full_like(x, lowest), np.full_like(w, lowest)), (120 + x % 8, 120 + w % 8)]:
        expected = numpy_conv(a, b, pad_value=lowest, **layer.options)
        np.testing.assert_array_equal(exported.call(a, b, lowest), expected, strict=True)


@pytest.mark.long
@pytest.mark.parametrize("name", PARTS)
def test_the_program_for_cuda_equals_numpy(name):
    run_for_cuda(*PARTS[name])


def test_a_mapped_convolution_is_left_to_patches():
    layer = LAYERS["narrow"]
    x, w = layer.operands()
    exported = for_cuda(jax.vmap(int8_kernel(layer), (None, 0, None)), x, np.stack([w, ~w]), np.int8(3))
    expected = [numpy_conv(x, each, pad_value=3, **layer.options) for each in (w, ~w)]
    assert convolutions(exported) == 0
    np.testing.assert_array_equal(exported.call(x, np.stack([w, ~w]), np.int8(3)), expected)


def rounding(x, w, strides, size, right=tensor_cores.conv_through_float32):
    """A library that loses the last bit of the largest sums alone."""
    sums = right(x, w, strides, size)
    return jnp.where(abs(sums) > 2**23, sums & ~1, sums)


def refusing(*_):
    raise jax.errors.JaxRuntimeError("UNKNOWN: no engine\nmore")


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "message"), [(rounding, "wrong answers"), (refusing, r"\(UNKNOWN: no engine\)")]
)
def test_a_convolution_that_fails_gives_way_with_one_warning(monkeypatch, tried, fault, message):
    monkeypatch.setattr(tensor_cores, "conv_through_float32", fault)
    with pytest.warns(qjax.QjaxWarning, match=f"{message}.*slower") as caught:
        for name in ("at the bound", "beyond the bound", "at the bound"):
            run_for_cuda(PARTS[name][0], 0)
    assert (len(caught), len(tried)) == (1, 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fill", "activations", "parts"), [(0.2, "uint8", 1), (1, "uint8", 2), (1, "uint4", 2)]
)
def test_the_proved_width_decides_whether_a_long_sum_is_split(tmp_path, tried, fill, activations, parts):
    """With 4 bits the accumulator is narrow, but not the sum of the bytes, which lie near -128."""
    rng = np.random.default_rng(0)
    w = rng.uniform(0.95, 1, (3, 3, 128, 4)).astype("f") * (rng.random((3, 3, 128, 4)) < fill)
    x = np.stack([np.zeros((3, 3, 128), "f"), rng.random((3, 3, 128), "f") < 0.99])
    model = qjax.trace(lambda p, x: nn.conv({"weight": p["w"]}, x), {"w": w}, x)
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax", activations=activations), x))
    exported = for_cuda(lambda x: integer(x), x)
    assert convolutions(exported) == parts
    assert identical(exported.call(x), integer(x))

    qjax.save(integer, file := tmp_path / "model.safetensors")
    tried.clear()
    assert qjax.load(file) and not tried


def test_the_trial_of_a_bounded_layer_reaches_the_bound():
    probe = trials.convolution((1, 3, 3, 256), (3, 3, 256, 4), (1, 1), 256)
    assert np.abs(probe.arguments[1].astype(int)).sum((0, 1, 2)).max() <= 2**17
    assert np.abs(probe.answer).max() > 0.99 * 2**24


@pytest.mark.parametrize("suffix", [".safetensors", ".tflite"])
def test_outputs_and_files_do_not_depend_on_the_layout(monkeypatch, tmp_path, tried, suffix):
    def layouts(integer):
        return [w.format.layout.major_to_minor for w in integer.weights.values() if w.ndim == 2]

    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=shape).astype("f") for shape in ((1024, 512), (8, 1024)))
    model = qjax.trace(lambda p, x: x @ p["w"], {"w": w}, x)
    sim, file = (
        qjax.quantize(model, qjax.Recipe(ranges="minmax", target="litert"), x),
        tmp_path / f"m{suffix}",
    )
    with monkeypatch.context() as patch, pytest.warns(qjax.QjaxWarning, match="wrong answers.*by columns"):
        patch.setattr(tensor_cores, "by_columns", lambda w: w.T.reshape(w.shape))
        qjax.save(by_rows := qjax.lower(sim), file)
    assert layouts(by_rows) == [(0, 1)]

    tried.clear()
    content = file.read_bytes()
    for integer in (qjax.load(file), qjax.lower(sim)):
        assert layouts(integer) == [(1, 0)]
        assert identical(integer(x), by_rows(x))
    assert identical(integer.weights, by_rows.weights)
    assert identical(jax.jit(integer.__call__)(x), by_rows(x))
    assert identical(pickle.loads(pickle.dumps(integer))(x), by_rows(x))
    qjax.save(integer, file)
    assert file.read_bytes() == content
