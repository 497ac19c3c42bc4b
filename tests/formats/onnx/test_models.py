"""Models from five exporters. QJAX_ALL_ONNX_CASES=1 adds the quantization of the two large ones."""

import os

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw

import qjax

# The input's shape without the batch, and the transposes that remain.
MODELS = {
    "mnist-8": ((1, 28, 28), 0),
    "squeezenet_cifar10": ((32, 32, 3), 0),
    "super_resolution": ((1, 224, 224), 1),  # the pixel shuffle
    "FastestDet": ((3, 352, 352), 2),
    "ch_PP-OCRv3_det_infer": ((3, 64, 160), 1),
}
QUANTIZED = list(MODELS)[: None if os.environ.get("QJAX_ALL_ONNX_CASES") else 2]


def images(count, shape):
    """Noise, with writing on it where there is room, so that the text detector has something to find."""
    x = np.random.default_rng(0).random((count, *shape), np.float32)
    if shape[0] != 3:
        return x
    page = Image.new("L", shape[:0:-1], 255)
    ImageDraw.Draw(page).text((8, 16), "Quantize me", fill=0, font_size=22)
    return 0.1 * x + np.asarray(page, np.float32) / 255


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(shared_data, name):
    path, (shape, transposes) = shared_data / "onnx" / f"{name}.onnx", MODELS[name]
    model, session, x = qjax.load(path), onnxruntime.InferenceSession(path), images(3, shape)
    expected = np.concatenate([session.run(None, {model.inputs[0]: row[None]})[0] for row in x])
    assert np.abs(model(x) - expected).max() <= 1e-4 * np.abs(expected).max()
    assert model.graph.inputs[0].shape[0] is None
    assert sum(node.op.kind == "transpose" for node in model.graph.nodes) == transposes


@pytest.mark.long
@pytest.mark.parametrize("name", QUANTIZED)
def test_lowers_with_no_float_op_and_no_mismatch(shared_data, name):
    x = images(2, MODELS[name][0])
    sim = qjax.quantize(qjax.load(shared_data / "onnx" / f"{name}.onnx"), qjax.Recipe(ranges="minmax"), x)
    integer = qjax.lower(sim)
    assert not integer.float_ops
    np.testing.assert_array_equal(integer(x), sim(x))
