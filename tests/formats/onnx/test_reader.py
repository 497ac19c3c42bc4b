import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import qjax
from qjax.errors import QjaxError
from qjax.importers.onnx.convert import OPERATORS, convert

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def proto_of(text, opset=13, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    for name, value in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return proto


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def load(path, text, opset=13, **weights):
    onnx.save(proto_of(text, opset, **weights), path)
    return qjax.load(path)


def assert_matches_runtime(model, path, *inputs):
    expected = onnxruntime.InferenceSession(path).run(None, dict(zip(model.inputs, inputs, strict=True)))
    results = model(*inputs)
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)


def kinds(model):
    return [node.op.kind for node in model.graph.nodes]


CNN = """(float[1,3,6,6] image) => (float[1,4] logits) {
    ["/stem/Conv"] features = Conv <pads = [1,1,1,1]> (image, w, b)
    active = Relu(features)
    pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (active)
    flat = Reshape(pooled, shape)
    ["head[0]"] logits = Gemm <transB = 1> (flat, v)
}"""
CNN_WEIGHTS = {"w": normal(5, 3, 3, 3), "b": normal(5), "v": normal(4, 45), "shape": [1, 45]}


def test_a_cnn_keeps_its_names_and_runs_channels_last_at_any_batch_size(path):
    model = load(path, CNN, **CNN_WEIGHTS)
    assert [node.name for node in model.graph.nodes][1:] == [
        "/stem/Conv",
        "relu",
        "maxpool",
        "reshape",
        "head_0_",
    ]
    assert kinds(model).count("transpose") == 1
    assert model.graph.inputs[0].shape == (None, 3, 6, 6)
    assert {"w", "b"} < set(model.params)
    x = normal(3, 3, 6, 6)
    assert model.capture(x)["features"].shape == (3, 6, 6, 5)
    session = onnxruntime.InferenceSession(path)
    expected = np.concatenate([session.run(None, {"image": row[None]})[0] for row in x])
    np.testing.assert_allclose(model(x), expected, rtol=1e-4, atol=1e-4)


def test_a_batch_that_is_declared_free_but_baked_in(path):
    model = load(path, CNN.replace("float[1,", "float[N,"), **CNN_WEIGHTS)
    assert model(normal(3, 3, 6, 6)).shape == (3, 4)


def test_shape_arithmetic_follows_the_image_size(path):
    text = """(float[N,2,H,W] x) => (float[N,2,A,B] up, float[N,2,H,W] back, float[N,C] mean) {
        y = Conv <strides = [2,2]> (x, w)
        size = Shape(y)
        leading = Slice(size, zero, two)
        spatial = Slice(size, two, end)
        real = Cast <to = 1> (spatial)
        scaled = Mul(real, factor)
        floored = Floor(scaled)
        whole = Cast <to = 7> (floored)
        target = Concat <axis = 0> (leading, whole)
        up = Resize <mode = "linear"> (y, , , target)
        original = Shape(x)
        back = Resize(y, , , original)
        total = ReduceSum(y, axes)
        area = ReduceProd(spatial)
        count = Cast <to = 1> (area)
        ratio = Div(total, count)
        mean = Flatten(ratio)
    }"""
    constants = {"zero": [0], "two": [2], "end": [2**63 - 1], "axes": [2, 3], "factor": np.float32(1.5)}
    model = load(path, text, w=normal(2, 2, 1, 1), **constants)
    for shape in [(1, 2, 9, 14), (3, 2, 5, 3)]:
        assert_matches_runtime(model, path, normal(*shape))


def test_attention_with_a_free_length_and_a_tied_embedding(path):
    text = """(int64[N,L] ids, int64[N,L] mask) => (float[N,L,9] logits) {
        size = Shape(ids)
        length = Gather(size, one)
        positions = Range(zero, length, one)
        words = Gather(table, ids)
        places = Gather(place_table, positions)
        sum = Add(words, places)
        x = LayerNormalization(sum, gamma)
        split = Concat <axis = 0> (size, heads)
        parts = Reshape(x, split)
        scores = Einsum <equation = "bqhd,bkhd->bhqk"> (parts, parts)
        kept = Cast <to = 9> (mask)
        wide = Unsqueeze(kept, middle)
        square = Shape(scores)
        open = Equal(square, minus)
        wanted = Where(open, one, square)
        full = Expand(wide, wanted)
        causal = Trilu <upper = 0> (full)
        masked = Where(causal, scores, low)
        weights = Softmax(masked)
        values = Transpose <perm = [0,2,1,3]> (parts)
        mixed = MatMul(weights, values)
        turned = Transpose <perm = [0,2,1,3]> (mixed)
        joined = Reshape(turned, merge)
        head = Transpose(table)
        logits = MatMul(joined, head)
    }"""
    constants = {"zero": 0, "one": 1, "minus": -1, "heads": [2, 3], "middle": [1, 2], "merge": [0, 0, -1]}
    weights = {
        "table": normal(9, 6),
        "place_table": normal(40, 6),
        "gamma": normal(6),
        "low": np.float32(-1e9),
    }
    model = load(path, text, 17, **constants, **weights)
    assert sum(value.size == 54 for value in model.params.values()) == 1
    for shape in [(1, 7), (3, 4)]:
        mask = np.ones(shape, np.int64)
        mask[0, 2] = 0
        assert_matches_runtime(model, path, rng.integers(9, size=shape), mask)


@pytest.mark.parametrize(
    ("opset", "node", "weights"),
    [
        (8, "Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)", {}),
        (9, 'Upsample <mode = "linear"> (x, s)', {"s": np.float32([1, 1, 2, 3])}),
        (10, "Resize(x, s)", {"s": np.float32([1, 1, 0.6, 0.5])}),
        (13, "Resize(x, , s)", {"s": np.float32([1, 2, 3, 1])}),
        (9, "Slice <starts = [1], ends = [-1], axes = [2]> (x)", {}),
        (9, "Pad <pads = [0,0,1,-2,0,1,-1,2], value = 2.0> (x)", {}),
        (9, "Clip <min = 0.0> (x)", {}),
        (11, "Softmax(x)", {}),
        (11, "LogSoftmax <axis = 2> (x)", {}),
        (11, "ReduceSum <axes = [1, -1]> (x)", {}),
        (
            11,
            "ConvTranspose <group = 2, strides = [2,3], pads = [0,1,2,0]> (x, w)",
            {"w": normal(4, 3, 3, 2)},
        ),
        (11, 'ConvTranspose <auto_pad = "SAME_LOWER", strides = [2,2]> (x, w)', {"w": normal(4, 3, 3, 5)}),
        (13, "Div(x, d)", {"d": normal(4, 1, 1)}),
        (13, "Tile(x, r)", {"r": [2, 1, 1, 3]}),
    ],
)
def test_older_opsets_and_rarer_forms(path, opset, node, weights):
    model = load(path, f"(float[N,4,H,W] x) => (float[A,B,C,D] y) {{ y = {node} }}", opset, **weights)
    assert_matches_runtime(model, path, normal(3, 4, 5, 7))


def test_outputs_that_are_inputs_constants_or_each_other(path):
    text = """(float[N,3] x, float[3] w) => (float[N,3] same, float[3] fixed, float[N,3] y, float[N,3] z) {
        same = Identity(x)
        fixed = Neg(w)
        y = Add(x, w)
        z = Dropout(y)
    }"""
    model = load(path, text, w=normal(3))
    assert (model.inputs, model.outputs) == (("x",), ("same", "fixed", "y", "z"))
    assert_matches_runtime(model, path, normal(2, 3))


def test_unsupported_operators_are_listed_at_once(path):
    text = """(float[2] x) => (float[2] y) {
        [first] a = Det(x)
        [second] b = Det(a)
        y = vendor.Relu(b)
        c = If <then_branch = t () => (float[2] d) { [inner] d = Det(x) }> (x)
    }"""
    with pytest.raises(
        QjaxError, match=r"(?s)model.onnx.*Det: 'first', 'second', 'inner'.*vendor.Relu: .*'y'"
    ):
        load(path, text)


@pytest.mark.parametrize(
    ("opset", "node", "message"),
    [
        (7, "Relu(x)", "opset 7"),
        (13, "Relu <novel = 1> (x)", "'layer' .Relu., the attribute 'novel'"),
        (13, "Reshape(x, x)", "a shape that depends on the data"),
        (13, "Add(x, nowhere)", "nothing makes the tensor 'nowhere'"),
        (13, "Softmax <axis = 4> (x)", "'layer' .Softmax. is not valid: axis 4"),
    ],
)
def test_what_cannot_be_imported_is_named(path, opset, node, message):
    with pytest.raises(QjaxError, match=message):
        load(path, f"(float[2] x) => (float[2] y) {{ [layer] y = {node} }}", opset)


def test_a_file_cut_anywhere_is_refused(path):
    data = proto_of("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2)).SerializeToString()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(QjaxError, match="truncated"):
            qjax.load(path)


def test_external_data(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        proto_of(CNN, **CNN_WEIGHTS), path, save_as_external_data=True, location="data", size_threshold=200
    )
    assert_matches_runtime(qjax.load(path), path, normal(1, 3, 6, 6))

    data, outside = path.with_name("data"), tmp_path / "data"
    outside.write_bytes(data.read_bytes())
    data.write_bytes(outside.read_bytes()[:-1])
    with pytest.raises(QjaxError, match="'data', which is truncated"):
        qjax.load(path)
    data.unlink()
    with pytest.raises(QjaxError, match="'data', which is missing"):
        qjax.load(path)
    data.symlink_to(outside)
    proto = onnx.load(path, load_external_data=False)
    for location in ("data", "../data", str(outside)):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(QjaxError, match=r"'w'.*outside the model's folder"):
            qjax.load(path)


def test_the_manual_lists_every_operator(request):
    manual = (request.config.rootpath / "docs" / "onnx-import.md").read_text()
    table = manual.split("## Operators")[1].split("\n## ")[0]
    listed = {
        name
        for row in table.splitlines()[4:]
        if row.startswith("|")
        for name in row.split("|")[2].replace(",", " ").split()
    }
    assert listed == {*OPERATORS, "If"}


def backwards(start, end):
    bounds = f"int64[1] a = {{{start}}}, int64[1] b = {{{end}}}, int64[1] c = {{2}}, int64[1] d = {{-1}}"
    return f"<{bounds}> {{ y = Slice (x, a, b, c, d) }}"


@pytest.mark.parametrize(
    "body",
    [
        '{ y = MaxPool <kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER"> (x) }',
        '{ y = AveragePool <kernel_shape = [2], dilations=[3], strides=[2], auto_pad = "SAME_LOWER"> (x) }',
        '<float[1,1,1] w = {2}> { y = Conv <strides = [5], auto_pad = "SAME_UPPER"> (x, w) }',
        '<float[3] s = {1, 1, 1.1}> { y = Resize <mode = "linear"> (x, "", s) }',
        backwards(3, 2**31 - 1),
    ],
)
def test_where_the_runtime_leaves_the_specification_the_import_follows_it_and_warns(path, body):
    with pytest.warns(qjax.QjaxWarning, match="ONNX Runtime departs from ONNX's specification"):
        model = load(path, f"(float[1,1,9] x) => (float[1,1,m] y) {body}", 19)
    assert_matches_runtime(model, path, normal(1, 1, 9))


def test_padding_on_which_they_disagree_by_the_size_is_refused(path):
    body = 'y = MaxPool <kernel_shape = [3], dilations = [2], strides = [2], auto_pad = "SAME_UPPER"> (x)'
    with pytest.raises(QjaxError, match=r"ignores the dilation.*explicit pads"):
        load(path, f"(float[1,1,n] x) => (float[1,1,m] y) {{ {body} }}", 19)


@pytest.mark.parametrize("length", ["5", "n"])
def test_a_backward_slice_from_before_the_start_takes_the_first_element(path, length):
    model = load(path, f"(float[1,1,{length}] x) => (float[1,1,m] y) {backwards(-9, -9999)}")
    assert_matches_runtime(model, path, normal(1, 1, 5))


@pytest.mark.parametrize(
    ("kind", "node"),
    [
        ("int64", "Div(a, b)"),
        ("int32", "Mod(a, b)"),
        ("int64", "Mod <fmod = 1> (a, b)"),
        ("float", "Mod <fmod = 1> (a, b)"),
    ],
)
def test_quotients_and_remainders_of_data_are_the_runtimes(path, kind, node):
    model = load(path, f"({kind}[n] a, {kind}[n] b) => ({kind}[n] y) {{ y = {node} }}")
    dtype = np.float32 if kind == "float" else kind
    a = np.array([16777217, 2000000001, -7.5, 7.25, -7, -6, -1e-9], dtype)
    b = np.array([3, -41, 3, -3, -3, 3, 5], dtype)
    np.testing.assert_array_equal(
        [model(a, b)], onnxruntime.InferenceSession(path).run(None, {"a": a, "b": b})
    )


@pytest.mark.parametrize("node", ["Div(negative, k)", "Div(length, minus)", "Mod <fmod = 1> (negative, k)"])
def test_sizes_are_divided_towards_zero(path, node):
    text = f"""(float[1,n] x) => (float[1,m] y) {{
        length = Shape <start = 1> (x)
        negative = Neg(length)
        start = {node}
        y = Slice(x, start, end, one)
    }}"""
    model = load(path, text, 17, k=[3], minus=[-3], end=[9999], one=[1])
    for length in (7, 8, 9):
        assert_matches_runtime(model, path, normal(1, length))


@pytest.mark.parametrize(
    ("node", "shape", "kind"),
    [
        ("LayerNormalization(x, gamma, beta)", (4,), "layer_norm"),
        ("LayerNormalization <axis = 1> (x, gamma)", (3, 4), "layer_norm"),
        ("RMSNormalization(x, gamma)", (4,), "rms_norm"),
    ],
)
def test_a_fused_norm_is_one_op_before_any_pass(path, node, shape, kind):
    text = f"(float[N,3,4] x) => (float[N,3,4] y) {{ y = {node} }}"
    model = load(path, text, 23, gamma=normal(*shape), beta=normal(*shape))
    assert set(kinds(convert(onnx.load(path)))) - {"reshape"} == {kind}
    assert_matches_runtime(model, path, normal(2, 3, 4))
