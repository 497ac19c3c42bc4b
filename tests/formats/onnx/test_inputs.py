"""Free axes, batch axes, pins and branches, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import qjax
from qjax.errors import QjaxError
from qjax.graph.size import shape_text
from tests.formats.onnx.test_reader import assert_matches_runtime, normal, proto_of


@pytest.fixture
def saved(tmp_path):
    def save(text, **weights):
        onnx.save(proto_of(text, 17, **weights), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def described(model):
    return [(shape_text(spec.sizes), spec.batch_axis) for spec in model.graph.inputs]


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[T,batch,4] a, float[batch,4] b", "y = Add(a, b)", [("(T, batch, 4)", 1), ("(batch, 4)", 0)]),
        ("float b, float[?,?] a", "y = Add(a, b)", [("()", None), ("(batch, a_1)", 0)]),
        ("float[N,T,T] a, float[T,T] b", "y = Add(a, b)", [("(N, T, T)", 0), ("(T, T)", None)]),
        ("float[?,?,?] a, float[?,?] b", "y = Add(a, b)", [("(batch, a_1, a_2)", 0), ("(b_0, b_1)", None)]),
        ("float[u,4] a, float[2,v,4] b", "y = Add(a, b)", [("(u, 4)", 0), ("(2, u, 4)", 1)]),
        ("float[1,4] a, float[2,1,4] b", "y = Add(a, b)", [("(batch, 4)", 0), ("(2, batch, 4)", 1)]),
        ("float[?,4] a, float[?,4] b", "y = Concat <axis = 0> (a, b)", [("(batch, 4)", 0)] * 2),
        ("float[?,?] a, float[?,3] b", "y = MatMul(a, b)", [("(batch, a_1)", 0), ("(b_0, 3)", None)]),
    ],
)
def test_variables_and_batch_axes(saved, inputs, body, expected):
    assert described(qjax.load(saved(f"({inputs}) => (float[] y) {{ {body} }}"))) == expected


def test_equal_names_are_no_constraint(saved):
    path = saved("(float[N,L] a, float[N,L] b) => (float[N,M] y) { y = Concat <axis = 1> (a, b) }")
    assert_matches_runtime(qjax.load(path), path, normal(2, 3), normal(2, 5))


# Like a voice detector: a scalar picks the network, and the state has its batch second.
DETECTOR = """(float[?,?] x, float[2,?,3] state, int64 sr) => (float[?,3] y, float[2,?,3] next) {
    fast = Equal(sr, rate)
    y = If(fast) <then_branch = a () => (float[] out) {
        length = Shape <start = 1> (x)
        short = Less(length, five)
        frame = If(short) <
            then_branch = b () => (float[] next) { next = ReduceMax <axes = [1]> (x) },
            else_branch = c () => (float[] next) { next = ReduceMin <axes = [1]> (x) }>
        h = Gather(state, zero)
        out = Add(frame, h)
    }, else_branch = d () => (float[] out) { out = Det(x) }>
    next = Mul(state, y)
}"""
NUMBERS = {"rate": 16000, "five": 5, "zero": 0}


@pytest.mark.parametrize("shape", [(None, 4), (1, 6), (3, 6)])
def test_pins_decide_nested_branches(saved, shape):
    path = saved(DETECTOR, **NUMBERS)
    model = qjax.load(path, shapes={"x": shape}, constants={"sr": 16000})
    assert model.graph.input_shapes == {"x": shape, "state": (2, shape[0], 3)}
    assert [model.graph.batch_axis(name) for name in (*model.inputs, *model.outputs)] == [0, 1, 0, 1]
    assert [port.name for port in model.graph.interface.inputs] == ["x", "state"]
    feeds = {"x": normal(3, shape[1]), "state": normal(2, 3, 3)}
    expected = onnxruntime.InferenceSession(path).run(None, feeds | {"sr": np.array(16000)})
    for ours, theirs in zip(model(feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the value of 'sr'.*Pass constants= to"),
        ({"constants": {"sr": 16000}}, "the shape of 'x', but.*Pass shapes= to"),
        ({"constants": {"sr": 8000}}, "Det"),
        ({"constants": {"rs": 1}}, "Unknown input 'rs'"),
        ({"constants": {"sr": 0.5}}, "whole numbers"),
        ({"constants": {"sr": [1, 2]}}, "'sr' has the shape"),
        ({"shapes": {"state": (3, 1, 3)}}, "'state' has the shape"),
        ({"shapes": {"x": (0, 4)}}, "'x' has the shape"),
        ({"shapes": [1, 4]}, "a dict by input name"),
    ],
)
def test_what_is_missing_or_wrong_is_named(saved, options, message):
    with pytest.raises(QjaxError, match=message):
        qjax.load(saved(DETECTOR, **NUMBERS), **options)


def test_a_size_that_no_example_has_is_asked_for(saved):
    path = saved("(float[1,n] x) => (float[1,2] y) { y = MatMul(x, w) }", w=normal(7, 2))
    with pytest.raises(QjaxError, match="shapes="):
        qjax.load(path)
    assert_matches_runtime(qjax.load(path, shapes={"x": (1, 7)}), path, normal(1, 7))
    assert qjax.load(path, shapes={"x": (4, 7)}).graph.input_shapes == {"x": (4, 7)}


@pytest.mark.filterwarnings("ignore:Codes may differ")
def test_a_quantized_file_takes_shapes_and_knows_its_batch(saved, tmp_path):
    text = """(float[N,T,3] x, float gain) => (float[T,N,3] y) {
        scaled = Mul(x, gain)
        codes = QuantizeLinear(scaled, scale)
        moved = Transpose <perm = [1,0,2]> (codes)
        y = DequantizeLinear(moved, scale)
    }"""
    path = saved(text, scale=np.float32(0.1))
    qjax.save(qjax.load(path), own := tmp_path / "integer.safetensors")
    for file in (path, own):
        model = qjax.load(file, shapes={"x": (None, 2, 3)})
        assert model.graph.input_shapes["x"] == (None, 2, 3) and model.graph.batch_axis("y") == 1
        assert_matches_runtime(model, path, normal(2, 2, 3), np.array(2, np.float32))
        with pytest.raises(QjaxError, match="as_float=True"):
            qjax.load(file, constants={"gain": 2})
        assert qjax.load(file, as_float=True, constants={"gain": 2}).inputs == ("x",)


def test_a_cache_is_written_at_computed_places(saved):
    path = saved(
        "(float[N,L,2] x, int64[N,S,2] at, float[N,S,2] new) => (float[] y) { y = ScatterND(x, at, new) }"
    )
    at = np.array([[[0, 1], [0, -1]], [[1, 0], [1, 2]]])
    assert_matches_runtime(qjax.load(path), path, normal(2, 5, 2), at, normal(2, 2, 2))
    path = saved(
        "(float[2,5,2] x, float[2,2,2] new) => (float[2,5,2] y) { y = ScatterND(x, at, new) }", at=at
    )
    assert_matches_runtime(qjax.load(path), path, normal(2, 5, 2), normal(2, 2, 2))
