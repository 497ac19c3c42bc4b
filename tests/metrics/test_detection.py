"""Average precision over boxes, from a COCO file to a row."""

import json

import numpy as np
import pytest
from PIL import Image

import qjax
from qjax.metrics.detections import Decoding
from qjax.metrics.precision import Detections, average_precision, match
from tests.experiment.tiny import rows, run

A, B, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
FINAL = {"boxes": "out[0:4]", "scores": "out[4]", "classes": "out[5]", "order": "yxyx", "divisor": 1}


def matched(found, truths, classes=None, crowd=None):
    detections = Detections(np.reshape(found, (-1, 4)) * 1.0, np.zeros(len(found)), -np.arange(len(found)))
    zeros = [0] * len(truths)
    return match(
        detections, np.array(truths, float), np.array(classes or zeros), np.array(crowd or zeros, bool)
    )


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (matched([A, FAR, B], [A, B]), (51 + 50 * 2 / 3) / 101),
        (matched([A, A, B], [A, B]), (51 + 50 * 2 / 3) / 101),  # an object is found once
        (matched([FAR, A, B], [A, B]), 2 / 3),  # the better precision at a higher recall counts
        (matched([[0, 0, 10, 7.2]], [A]), 0.5),  # right at the overlaps from 0.5 to 0.7
        (matched([A, B], [A, B], classes=[0, 1]), 0.5),
        (matched([FAR, FAR, A], [A, [40, 40, 99, 99]], crowd=[0, 1]), 1),
        (matched([], [A]), 0),
    ],
)
def test_cases_worked_by_hand(image, expected):
    assert average_precision([image]) == pytest.approx(expected)


def test_raw_outputs_are_decoded_against_their_anchors(tmp_path):
    np.save(tmp_path / "anchors.npy", [[0.5, 0.5, 0.2, 0.4]] * 3)
    options = {"boxes": "t", "scores": "s[1:]", "activation": "softmax", "order": "yxhw", "nms": 0.5}
    ssd = Decoding(**options, divisor=(10, 10, 5, 5), anchors=str(tmp_path / "anchors.npy"), sizes="exp")
    offsets = np.array([[5, 0, 0, 5 * np.log(2)]] * 3)
    found = ssd.decode({"t": offsets, "s": np.log([[0.3, 0.6, 0.1], [0.2, 0.7, 0.1], [0.1, 0.1, 0.8]])}, 0.2)
    np.testing.assert_allclose(found.boxes, [[0.3, 0.5, 0.7, 0.9]] * 2)
    assert (found.classes.tolist(), found.scores.round(3).tolist()) == ([1, 0], [0.8, 0.7])
    grids = ssd.replace(anchors=[[1, 2, 2], [1, 1, 1]]).anchor_boxes
    assert grids.tolist() == [[x, 0.5, 1, 1] for x in (0.25, 0.25, 0.75, 0.75, 0.5)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": "outs[0:4]"}, "Did you mean 'out'"),
        ({"boxes": "out"}, "name the columns"),
        ({"scores": "out[5]"}, "If they are logits"),
        ({"scores": "out[6]"}, "names no column"),
    ],
)
def test_a_wrong_decoding_is_refused(changes, message):
    with pytest.raises(qjax.QjaxError, match=message):
        Decoding(**FINAL | changes).decode({"out": np.array([[0, 0, 1, 1, 0.9, 7]])}, 0.05)


def test_a_config_scores_labelled_boxes_or_else_the_float_models(tmp_path, capsys):
    # Whatever the image, it finds a dog in the right half, and then a cat in the top left quarter.
    found = np.array([[0, 0.5, 1, 1, 0.9, 1], [0, 0, 0.5, 0.5, 0.8, 0]], np.float32)
    model = qjax.trace(
        lambda _, x: {"out": x[:, :2, :1, 0] + found[None]}, {}, np.zeros((2, 4, 4, 3), np.float32)
    )
    qjax.save(model, tmp_path / "model.safetensors")
    (tmp_path / "photos/any").mkdir(parents=True)
    Image.new("RGB", (16, 8)).save(tmp_path / "photos/any/a.png")  # the crop keeps x from 4 to 12
    boxes = [(17, [8, 0, 8, 8]), (3, [4, 4, 4, 4]), (17, [0, 0, 3, 3])]  # cut, elsewhere, and cut off
    coco = {
        "images": [{"id": 9, "file_name": "a.png", "width": 16, "height": 8}],
        "categories": [{"id": 17, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [{"image_id": 9, "category_id": number, "bbox": box} for number, box in boxes],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    photos = {"path": "photos", "preprocess": {"resize": 4}}
    config = {"model": "model.safetensors", "data": {"evaluation": photos}, "metric": {"box-ap": FINAL}}
    file = tmp_path / "detector.yaml"
    file.write_text("# Ask Ada for it.\n" + json.dumps(config | {"recipes": {"a": {"activations": None}}}))
    labels = f"data.evaluation.labels={tmp_path / 'coco.json'}"

    def result(*overrides):
        assert run(file, *overrides, "--out", tmp_path / "out") == 0
        (row,) = rows(tmp_path / "out")
        return row["metric"], row["integer"], row["agreement"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(qjax.Report, "write_html", lambda _, path: path.write_text("slow"))
        assert result() == ("box-ap-vs-float", 1, None)
        assert result(labels, "data.evaluation.classes=[cat, dog]") == ("box-ap", 0.5, None)
    for override, message in ((labels, "Give `classes`"), ("model=absent.onnx", "# Ask Ada for it.")):
        assert run(file, override, "--out", tmp_path / "out") == 2
        assert message in capsys.readouterr().err
    # Either would lose boxes unnoticed.
    for images, message in (
        ([coco["images"][0] | {"id": "9"}], "the id 9,"),
        (coco["images"] * 2, "same id"),
    ):
        (tmp_path / "coco.json").write_text(json.dumps(coco | {"images": images}))
        with pytest.raises(qjax.QjaxError, match=message):
            qjax.data.load(tmp_path / "photos", labels=tmp_path / "coco.json", classes=["cat", "dog"])
