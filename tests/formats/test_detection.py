"""A detector's post-processing, against LiteRT and ONNX Runtime. Coarse scores make many of them equal."""

import numpy as np
import onnxruntime
import pytest
from flatbuffers import flexbuffers

import qjax
from tests.formats.onnx.test_reader import load
from tests.formats.tflite.files import File, constant, litert, tensor

rng = np.random.default_rng(0)
BOXES = 12
pytestmark = pytest.mark.filterwarnings("ignore:This model has the arithmetic")


def normal(*shape):
    return np.float32(rng.normal(size=shape))


@pytest.mark.parametrize("kind", [{}, {"use_regular_nms": True, "detections_per_class": 3}])
def test_a_quantized_ssd_keeps_its_operator(kind, tmp_path):
    file = File(
        x := tensor((1, BOXES, 5), "uint8", 0.05, 128), y := tensor((1, BOXES, 4), "uint8", 0.25, 128)
    )
    anchors = tensor((BOXES, 4), "uint8", 0.005, 3, data=rng.integers(60, 120, (BOXES, 4)))
    options = {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 3, **kind}
    options |= {"nms_iou_threshold": 0.3, "nms_score_threshold": 0.5}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs, custom = [tensor() for _ in range(4)], bytes(flexbuffers.Dumps(options))
    file("TFLite_Detection_PostProcess", x, y, anchors, out=outputs, custom=custom)
    integer = qjax.load(source := file.save(tmp_path / "m.tflite"))
    data = {x.name: 2 * normal(8, BOXES, 5), y.name: normal(8, BOXES, 4) / 2}
    assert 0 < integer(data)[3].min() < 8
    for path in (source, tmp_path / "again.tflite", tmp_path / "again.onnx"):
        if path != source:
            qjax.save(integer, path)
        report = qjax.verify(path, data, integer)
        assert report.mismatches == 0 and report.largest_difference < 1e-6
    assert b"TFLite_Detection_PostProcess" in (tmp_path / "again.tflite").read_bytes()


def test_litert_suppresses_at_the_threshold_itself(tmp_path):
    def saved(sigma):
        file = File(boxes := tensor((5, 4)), scores := tensor((5,)))
        settings = (constant(value, "float32") for value in (0.5, 0.25, sigma))
        outputs = [tensor((), "int32"), tensor(), tensor((), "int32")]
        file("NON_MAX_SUPPRESSION_V5", boxes, scores, 6, *settings, out=outputs)
        return file.save(tmp_path / "m.tflite")

    boxes = np.float32([[0, 0, 1, 1], [0, 0, 1, 2], [3, 3, 2, 2], [2, 2, 3, 2.9], [5, 5, 6, 6]])
    given = boxes, np.float32([0.5, 0.7, 0.9, 0.6, 0.25])
    for ours, theirs in zip(qjax.load(path := saved(0))(*given), litert(path, *given), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert theirs == 2
    with pytest.raises(qjax.QjaxError, match="soft suppression"):
        qjax.load(saved(0.5))


def detector(path, tail, outputs):
    text = f"""(float[1,{BOXES},3] x) => ({outputs}) {{
        h = MatMul(x, w)
        boxes, logits = Split <axis = 2> (h, parts)
        scores = Transpose <perm = [0, 2, 1]> (logits)
        rows = NonMaxSuppression <center_point_box = 1> (boxes, scores, count, overlap, least)
        {tail} }}"""
    settings = {"count": np.int64([4]), "overlap": np.float32([0.05]), "least": np.float32([1.5])}
    return load(path, text, 17, w=normal(3, 6), parts=np.int64([4, 2]), columns=np.int64([0, 2]), **settings)


def test_onnx_rows_are_padded_and_stay_in_float(tmp_path):
    tail = (
        "places = Gather <axis = 1> (rows, columns) chosen = GatherND(boxes, places) y = Add(chosen, chosen)"
    )
    with pytest.warns(qjax.QjaxWarning, match="a row for each box"):
        model = detector(path := tmp_path / "m.onnx", tail, "float[n,4] y, int64[n,3] rows")
    x = np.rint(normal(6, BOXES, 3))
    for ours, theirs, blank in zip(
        model(x[:1]), onnxruntime.InferenceSession(path).run(None, {"x": x[:1]}), (0, -1), strict=True
    ):
        np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=1e-5)
        assert 0 < len(theirs) < len(ours) and (ours[len(theirs) :] == blank).all()

    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target="litert", ranges="minmax"), x))
    assert "matmul" not in integer.float_ops and "y" not in integer.qparams
    qjax.save(integer, path := tmp_path / "int8.tflite")
    report = qjax.verify(path, x, integer)
    assert report.mismatches == report.rounded == 0


@pytest.mark.parametrize(
    ("tail", "message"),
    [("y = Shape(rows)", "an output holds it"), ("y = ReduceMax <axes = [0]> (rows)", "each of them alone")],
)
def test_onnx_rows_that_padding_would_change_are_refused(tail, message, tmp_path, recwarn):
    with pytest.raises(qjax.QjaxError, match=message):
        detector(tmp_path / "m.onnx", tail, "int64[] y")
