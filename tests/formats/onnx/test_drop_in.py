"""An export takes the feed of its source, and describes itself as that did."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import qjax
from qjax.graph.interface import Interface, Port
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense
from qjax.ops.movement import Gather
from qjax.targets.litert.file.interpreter import invoke, open_interpreter

SOURCE = """
<ir_version: 9, opset_import: ["": 19], doc_string: "Tags words.", domain: "org.example", model_version: 7,
 metadata_props: ["labels": "noun,verb", "author": "someone"]>
tagger (int64[rows, words] ids, float16[rows, words, 2] half, double[?, words, 2] wide,
        bool[rows, words] keep, uint8[rows, words, 2] bytes)
    => (int64[rows, words] tag, float16[rows, words, 2] scores, int64[rows, words] ids,
        double[rows, words, 2] y, float16[rows, words, 2] scores, int64[2] version,
        bool[rows, words] drop, float[2] offsets)
    <float[3, 2] table = {1, -2, 4, 3, -5, 6}, float[2, 2] w = {1, 0.5, -0.25, 1}, int64[2] version = {1, 2},
     float[2] offsets = {0.5, 1.5}>
{
    e = Gather (table, ids)
    h = Cast <to = 1> (half)
    d = Cast <to = 1> (wide)
    b = Cast <to = 1> (bytes)
    sum = Sum (e, h, d, b)
    logits = MatMul (sum, w)
    tag = ArgMax <axis = 2, keepdims = 0> (logits)
    scores = Cast <to = 10> (logits)
    y = Cast <to = 11> (sum)
    drop = Not (keep)
}
"""
rng = np.random.default_rng(0)
FEED = {
    "ids": rng.integers(0, 3, (8, 5)),
    "half": rng.normal(size=(8, 5, 2)).astype(np.float16),
    "wide": rng.normal(size=(8, 5, 2)),
    "keep": rng.random((8, 5)) < 0.5,
    "bytes": rng.integers(0, 4, (8, 5, 2), np.uint8),
}


def lowered(model, data):
    return qjax.lower(qjax.quantize(model, qjax.Recipe(target="onnxruntime", ranges="minmax"), data))


def described(path):
    model = onnx.load(path)
    fields = model.doc_string, model.domain, model.model_version, model.graph.name
    return *fields, *model.metadata_props, *model.graph.input, *model.graph.output


@pytest.mark.long
@pytest.mark.filterwarnings("error::qjax.errors.QjaxWarning")
def test_names_types_and_metadata_survive_our_own_file_and_a_second_import(tmp_path):
    source, export, again = (tmp_path / f"{name}.onnx" for name in ("source", "export", "again"))
    onnx.save(onnx.parser.parse_model(SOURCE), source)
    integer = lowered(qjax.load(source), FEED)
    qjax.save(integer, tmp_path / "own.safetensors")
    qjax.save(qjax.load(tmp_path / "own.safetensors"), export)
    onnx.checker.check_model(export, full_check=True)
    imported = qjax.load(export)
    qjax.save(imported, again)
    assert described(source) == described(export) == described(again)
    theirs = onnxruntime.InferenceSession(export).run(None, FEED)
    for our, reread, their in zip(integer(FEED), imported(FEED), theirs, strict=True):
        np.testing.assert_array_equal(our, reread, strict=True)
        np.testing.assert_array_equal(np.asarray(our, their.dtype), their)
    report = qjax.verify(export, FEED, integer)
    assert (report.mismatches, report.rounded) == (0, 0)
    assert qjax.load(export, as_float=True).graph.interface == integer.graph.interface


@pytest.mark.filterwarnings("ignore:The input 'x' is also an output")
def test_a_real_input_that_is_also_an_output_keeps_its_name_and_its_values(tmp_path):
    text = "g (float[n, 2] x) => (float[n, 2] y, float[n, 2] x) { y = Relu (x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}'), tmp_path / "a.onnx")
    x = rng.normal(size=(8, 2)).astype(np.float32)
    qjax.save(integer := lowered(qjax.load(tmp_path / "a.onnx"), x), path := tmp_path / "b.onnx")
    y, passed = onnxruntime.InferenceSession(path).run(["y", "x"], {"x": x})
    np.testing.assert_array_equal(y, integer(x)[0])
    np.testing.assert_array_equal(passed, x)
    assert qjax.verify(path, x, integer).mismatches == qjax.verify(path, x).mismatches == 0


def test_a_source_of_another_format_gives_its_names_and_types_but_not_its_metadata(tmp_path):
    builder = Builder()
    table, ids = builder.constant("table", rng.normal(size=(3, 2))), builder.input("x", (None, 5), "int32")
    rows = builder.add(Gather(), table, ids, output="rows")
    model = builder.build(builder.add(Dense(), rows, builder.constant("w", np.eye(2))))
    # The output is called as an inner tensor is.
    interface = Interface(
        "tflite", (Port("ids:0", "int64"),), (Port("rows", "float16"),), "s", (("a", b"\xff"),)
    )
    integer = lowered(qjax.Model(model.graph.replace(interface=interface), model.params), FEED["ids"])
    qjax.save(integer, path := tmp_path / "model.onnx")
    (result,) = onnxruntime.InferenceSession(path).run(["rows"], {"ids:0": FEED["ids"]})
    np.testing.assert_array_equal(result, np.asarray(integer(FEED["ids"]), np.float16), strict=True)
    assert not onnx.load(path).metadata_props


def test_an_edge_of_codes_keeps_its_type_beside_a_float_one(tmp_path):
    text = """g (int8[n, 2] x) => (float[n, 2] y)
        <float s = {0.1}, int8 z = {3}, float[2, 2] w = {1, 2, -1, 3}>
        { real = DequantizeLinear (x, s, z) y = MatMul (real, w) }"""
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}'), tmp_path / "a.onnx")
    x = rng.normal(size=(8, 2)).astype(np.float32)
    qjax.save(
        integer := lowered(qjax.load(tmp_path / "a.onnx", as_float=True), x), path := tmp_path / "b.onnx"
    )
    grid = json.loads(onnx.load(path).metadata_props[0].value)["x"]
    codes = np.clip(np.rint(x / np.float32(grid["scale"])) + grid["zero_point"], *grid["range"]).astype(
        np.int8
    )
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": codes})
    np.testing.assert_array_equal(y, integer(x), strict=True)
    assert qjax.verify(path, x, integer).mismatches == 0


def saved(folder, text, ir_version=9):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": 19]> {text}')
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"


def test_an_input_that_is_only_passed_on_keeps_its_64_bits(tmp_path):
    text = "g (int64[n] id) => (int64[n] same) { t = Identity (id) same = Identity (t) }"
    model, ids = qjax.load(saved(tmp_path, text)), np.array([1_700_000_000_000, -3])
    for target, name in (("onnxruntime", "export.onnx"), ("litert", "export.tflite")):
        integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target=target), np.arange(2)))
        qjax.save(integer, tmp_path / name)
        assert qjax.verify(tmp_path / name, model=integer).mismatches == 0
    session = onnxruntime.InferenceSession(tmp_path / "export.onnx")
    interpreter = open_interpreter((tmp_path / "export.tflite").read_bytes())
    np.testing.assert_array_equal([*session.run(None, {"id": ids}), *invoke(interpreter, [ids])], [ids, ids])


def test_an_output_may_be_the_shape_of_codes(tmp_path):
    text = """g (float[n, 2] x) => (float[n, 2] y, int64[2] s) <float[2, 2] w = {1, 2, 3, 4}>
        { y = MatMul (x, w) s = Shape (x) }"""
    x = rng.normal(size=(8, 2)).astype(np.float32)
    qjax.save(integer := lowered(qjax.load(saved(tmp_path, text)), x), path := tmp_path / "export.onnx")
    assert integer.run_codes(integer.qparams["x"].quantize(x))[1].tolist() == [8, 2]
    assert qjax.verify(path, x, integer).mismatches == 0


@pytest.mark.filterwarnings("error::qjax.errors.QjaxWarning")
def test_what_the_import_leaves_out_is_said(tmp_path):
    default = "g (float[2] x, float[1] t) => (float[2] y) <float[1] t = {2}> { y = Mul (x, t) }"
    with pytest.warns(qjax.QjaxWarning, match=r"\['t'\] have default values"):
        qjax.load(saved(tmp_path, default))
    assert qjax.load(saved(tmp_path, default, ir_version=3)).inputs == ("x",)
    with pytest.warns(qjax.QjaxWarning, match=r"\['h'\] are cast to float16 and back"):
        qjax.load(
            saved(tmp_path, "g (float[2] x) => (float[2] y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }")
        )
