"""What only a real GPU can show. Its results are compared with the CPU's and with the runtimes'."""

import jax
import numpy as np
import pytest

import qjax
from qjax import devices
from tests.gpu.checks import decibels, identical, network

pytestmark = [pytest.mark.long, pytest.mark.skipif(not devices.accelerators(), reason="needs a GPU")]

FILES = {"onnxruntime": "model.onnx", "litert": "model.tflite"}


def inputs(model):
    return np.random.default_rng(0).uniform(0, 255, (32, *model.graph.inputs[0].example[1:])).astype("f")


def assert_as_on_the_cpu(integer, x):
    """Every tensor, since a saturated output could hide a fault."""
    tensors = integer.capture(x)
    assert len(np.unique(tensors[integer.outputs[0]])) > 1
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        assert identical(jax.device_put(integer, cpu).capture(x), tensors)
    assert identical(integer(x), tensors[integer.outputs[0]])


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("mlperf-tiny/pretrainedResnet.tflite", "generic"),
        ("mlperf-tiny/pretrainedResnet.tflite", "onnxruntime"),
        ("mlperf-tiny/pretrainedResnet.tflite", "litert"),
        ("mlperf-tiny/kws_ref_model_float32.tflite", "litert"),
        ("onnx/squeezenet_cifar10.onnx", "onnxruntime"),
    ],
)
def test_a_network_quantized_on_the_gpu_gives_the_same_bits_everywhere(shared_data, tmp_path, file, target):
    model = qjax.load(shared_data / file)
    x = inputs(model)
    sim = qjax.quantize(model, qjax.Recipe(target=target, ranges="minmax"), x)
    integer = qjax.lower(sim)
    assert identical(sim(x), integer(x))
    assert_as_on_the_cpu(integer, x)
    if target in FILES:
        qjax.save(integer, path := tmp_path / FILES[target])
        assert qjax.verify(path, x, integer).mismatches == 0


@pytest.mark.parametrize("name", ["pretrainedResnet_quant", "kws_ref_model", "vww_96_int8", "ad01_int8"])
def test_an_official_int8_file_gives_litert_s_bits(shared_data, name):
    assert qjax.verify(shared_data / "mlperf-tiny" / f"{name}.tflite").mismatches == 0


@pytest.mark.parametrize("precision", ["tensorfloat32", "BF16_BF16_F32"])
def test_a_chosen_precision_changes_gradients_a_little_and_values_not_at_all(precision):
    model, x = network("convolutional")
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax"), x)
    gradient = jax.grad(lambda x: sim(x).sum())
    values, gradients = sim(x), gradient(x)
    with jax.default_matmul_precision(precision):
        assert identical(sim(x), values)
        assert decibels(gradient(x), gradients) > 30
