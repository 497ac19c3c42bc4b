"""Files from ONNX Runtime's own quantizer, imported and compared with that runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

import qjax

NETWORK = """
<ir_version: 9, opset_import: ["": 19]>
network (float[batch, 3, 8, 8] x) => (float[batch, 5] y, float[batch, 5] logits) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first, first_bias)
    b = Relu (a)
    c = Conv <pads = [1, 1, 1, 1], group = 4> (b, depthwise)
    d = Add (b, c)
    e = Sigmoid (d)
    f = Mul (d, e)
    g = LeakyRelu <alpha = 0.1> (c)
    h = Concat <axis = 1> (f, g)
    i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (h)
    j = AveragePool <kernel_shape = [2, 2]> (i)
    k = GlobalAveragePool (j)
    l = Flatten (k)
    m = MatMul (l, hidden)
    n = Add (shift, m)
    logits = Gemm <transB = 1> (n, last, last_bias)
    y = Softmax (logits)
}
"""
WEIGHTS = {
    "first": (4, 3, 3, 3),
    "first_bias": (4,),
    "depthwise": (4, 1, 3, 3),
    "hidden": (8, 6),
    "shift": (6,),
    "last": (5, 6),
    "last_bias": (5,),
}
DATA = np.random.default_rng(1).normal(size=(512, 3, 8, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    model, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.normal(0, 0.4, shape).astype("f"), name)
        )
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    path = tmp_path_factory.mktemp("floats") / "float.onnx"
    onnx.save(model, path)
    return path


def quantized(floats, folder, **options):
    batches = iter([{"x": DATA[:64]}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(floats, folder / "quantized.onnx", reader, **options)
    return folder / "quantized.onnx"


@pytest.mark.filterwarnings("error::qjax.errors.QjaxWarning")
@pytest.mark.parametrize(
    ("form", "activations", "per_channel", "target"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8, True, "onnxruntime"),
        (QuantFormat.QDQ, QuantType.QInt8, False, "onnxruntime-int8"),
        (QuantFormat.QOperator, QuantType.QUInt8, True, "onnxruntime"),
    ],
)
def test_files_of_quantize_static_equal_the_runtime(floats, tmp_path, form, activations, per_channel, target):
    path = quantized(
        floats, tmp_path, quant_format=form, activation_type=activations, per_channel=per_channel
    )
    model = qjax.load(path)
    assert isinstance(model, qjax.IntegerModel) and model.plan.target.name == target
    assert (model.inputs, model.outputs, model.float_ops) == (("x",), ("y", "logits"), ())
    report = qjax.verify(path, DATA, model)
    assert (report.mismatches, report.compared) == (0, 5120)


def test_dynamic_quantization_is_refused(floats, tmp_path):
    quantize_dynamic(floats, tmp_path / "dynamic.onnx")
    with pytest.raises(qjax.QjaxError, match=r"(?s)dynamic\.onnx.*DynamicQuantizeLinear"):
        qjax.load(tmp_path / "dynamic.onnx")


def test_a_bad_scale_is_named(floats, tmp_path):
    model = onnx.load(path := quantized(floats, tmp_path))
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "x_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(0), "x_scale"))
    onnx.save(model, path)
    with pytest.raises(qjax.QjaxError, match=r"quantized\.onnx.*'x_scale' is not positive"):
        qjax.load(path)


def load_text(folder, constants, body):
    header = '<ir_version: 11, opset_import: ["": 23]> g (float[2, 2] x) => (float[2, 2] y)'
    text = f"{header} <{constants}> {{{body}}}"
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return qjax.load(folder / "model.onnx")


@pytest.mark.parametrize(
    ("scale", "quantize", "dequantize"),
    [("float16 s = {15360}", "", "<output_dtype = 1>"), ("float s = {1}", "<precision = 10>", "")],
)
def test_a_quantizer_that_divides_in_float16_is_not_called_exact(scale, quantize, dequantize, tmp_path):
    body = f"q = QuantizeLinear {quantize} (x, s) y = DequantizeLinear {dequantize} (q, s)"
    with pytest.warns(qjax.QjaxWarning, match="do not compute in float32"):
        load_text(tmp_path, scale, body)


@pytest.mark.parametrize(
    ("constants", "body", "message"),
    [
        (
            "float[2, 2] w = {1, 2, 3, 4}, float[1, 2] s = {1, 2}",
            "q = QuantizeLinear <axis = 0, block_size = 2> (w, s) "
            "c = DequantizeLinear <axis = 0, block_size = 2> (q, s)",
            "'w' in blocks",
        ),
        (
            "int32[2, 2] w = {1, 2, 3, 4}, float[2] s = {1, 2}",
            "c = DequantizeLinear <axis = 0> (w, s)",
            "another axis than the last of 'w'",
        ),
    ],
)
def test_scales_are_never_applied_along_the_wrong_axis(constants, body, message, tmp_path):
    with pytest.raises(qjax.QjaxError, match=message):
        load_text(tmp_path, constants, f"{body} y = Add (x, c)")
