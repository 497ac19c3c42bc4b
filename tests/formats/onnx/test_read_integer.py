"""Files from ONNX Runtime's own quantizer, imported and compared with that runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import onnxruntime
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


@pytest.mark.long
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
    # Their int8 weights need an option on some processors, and int8 activations need one on all.
    assert (min([report.mismatches, *report.with_options.values()]), report.compared) == (0, 5120)
    assert activations is QuantType.QUInt8 or list(report.with_options) == ["session.qdqisint8allowed=1"]


def decibels(ours, theirs):
    return 10 * np.log10(np.square(theirs).sum() / np.square(ours - theirs).sum())


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})


@pytest.mark.long
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_a_quantized_file_loads_as_float_with_the_relu_that_its_quantizer_dropped(floats, tmp_path, form):
    path = quantized(floats, tmp_path, quant_format=form, activation_type=QuantType.QUInt8)
    assert "Relu" not in {node.op_type for node in onnx.load(path).graph.node}
    model = qjax.load(path, as_float=True)
    assert isinstance(model, qjax.Model) and model.graph.nodes[-1].op.kind == "softmax"
    assert decibels(model(DATA[:64])[1], run(floats, DATA[:64])[1]) > 30


def test_dynamic_quantization_loads_as_float_only(floats, tmp_path):
    quantize_dynamic(floats, path := tmp_path / "dynamic.onnx", weight_type=QuantType.QUInt8)
    with pytest.raises(qjax.QjaxError, match=r"dynamic\.onnx.*DynamicQuantizeLinear.*as_float=True"):
        qjax.load(path)
    assert decibels(qjax.load(path, as_float=True)(DATA[:64])[1], run(floats, DATA[:64])[1]) > 30


def written(folder, text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "com.microsoft": 1]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.long
def test_a_file_with_only_quantized_weights_can_be_quantized(tmp_path):
    rng = np.random.default_rng(0)
    path = written(
        tmp_path,
        """(float[n, 4] x) => (float[n, 3] y) <float s = {0.01}> {
            w = DequantizeLinear (codes, s)
            h = MatMul (x, w)
            y = com.microsoft.MatMulNBits <K = 24, N = 3, bits = 4, block_size = 16>
                (h, packed, scales, zeros)
        }""",
        codes=rng.integers(-127, 128, (4, 24), np.int8),
        packed=rng.integers(0, 256, (3, 2, 8), np.uint8),
        scales=rng.uniform(0.1, 0.2, (3, 2)).astype(np.float32),
        zeros=rng.integers(0, 256, (3, 1), np.uint8),
    )
    x, model = DATA[:64, 0, 0, :4], qjax.load(path)
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target="onnxruntime", ranges="minmax"), x))
    assert decibels(integer(x), run(path, x)[0]) > 30 and not integer.float_ops


@pytest.mark.filterwarnings("error::qjax.errors.QjaxWarning")
@pytest.mark.parametrize("shape", ["n, 5, 8", "n, 8", "640, 5, 8"])
def test_a_float_bias_is_added_where_the_runtime_adds_it(tmp_path, shape):
    """That is in float after a batched MatMul over a free axis, and otherwise to the accumulator."""
    rng = np.random.default_rng(0)
    path = written(
        tmp_path,
        f"""(float[{shape}] x) => (float[{shape}] y)
        <float s = {{0.05}}, float sw = {{0.06}}, uint8 z = {{128}}, int8 zw = {{0}}> {{
            xq = QuantizeLinear (x, s, z) xd = DequantizeLinear (xq, s, z)
            w = DequantizeLinear (codes, sw, zw) product = MatMul (xd, w) sum = Add (product, bias)
            yq = QuantizeLinear (sum, s, z) y = DequantizeLinear (yq, s, z)
        }}""",
        codes=rng.integers(-20, 20, (8, 8), np.int8),
        bias=rng.normal(size=8).astype(np.float32),
    )
    x = rng.normal(size=(640, 5, 8) if "5" in shape else (640, 8)).astype(np.float32)
    np.testing.assert_array_equal(qjax.load(path)(x), run(path, x)[0])


def test_a_gemm_without_zero_points_is_not_called_exact(tmp_path):
    body = """q = QuantizeLinear (x, s) d = DequantizeLinear (q, s) w = DequantizeLinear (codes, s)
        [head] y = Gemm (d, w)"""
    with pytest.warns(qjax.QjaxWarning, match="Codes may differ.*head"):
        load_text(tmp_path, "float s = {0.1}, int8[2, 2] codes = {1, 2, 3, 4}", body)


@pytest.mark.parametrize("scale", [1e-15, 1e-7])
def test_a_bias_at_the_end_of_int32_is_imported(tmp_path, scale, recwarn):
    """The runtime's sum wraps. That shows, and is worth a warning, only if the channel is not dead."""
    path = written(
        tmp_path,
        """(float[n, 3, 8, 8] x) => (float[n, 2, 8, 8] y) <float s = {0.05}, uint8 z = {128}, int8 zw = {0}> {
            xq = QuantizeLinear (x, s, z)
            [stem] yq = QLinearConv (xq, s, z, w, sw, zw, s, z, bias)
            y = DequantizeLinear (yq, s, z)
        }""",
        w=np.random.default_rng(0).integers(-60, 60, (2, 3, 1, 1), np.int8),
        sw=np.float32([0.01, scale]),
        bias=np.int32([300, -(2**31)]),
    )
    same = qjax.load(path)(DATA[:8]) == run(path, DATA[:8])[0]
    warned = any("stem, where its 32-bit" in str(warning.message) for warning in recwarn)
    assert same[:, 0].all() and same[:, 1].all() == (not warned) == (scale == 1e-15)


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
