"""Class folders get the model's indices, whichever classes a split lacks."""

import numpy as np
import pytest
from PIL import Image

import qjax
from qjax.data.dataset import labelled_for
from qjax.experiment.config import Config
from qjax.experiment.sources import open_sources
from qjax.importers.builder import Builder
from qjax.importers.hub.labels import with_labels
from qjax.ops.pooling import Mean

SYNSETS = ["n01440764", "n01443537", "n01484850"]


def classifier(names=()):
    """Of three classes."""
    graph = Builder()
    model = graph.build(graph.add(Mean((1, 2)), graph.input("x", (None, 2, 2, 3))))
    return with_labels(model, dict(enumerate(names)))


def folder(root, names):
    for name in names:
        (root / name).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(root / name / "0.png")
    return root


def labels(data):
    batch = next(iter(data))
    return batch["label"].tolist() if "label" in batch else None


def evaluation_labels(root, calibration, evaluation, names=(), classes=None, **keys):
    root.mkdir(exist_ok=True)
    qjax.save(classifier(names), root / "model.safetensors")
    data = {
        "calibration": {"path": folder(root / "calibration", calibration), "classes": classes},
        "evaluation": folder(root / "evaluation", evaluation),
    }
    config = Config(model=str(root / "model.safetensors"), data=data, recipes={"a": {}}, **keys)
    return labels(open_sources(config).data["evaluation"])


@pytest.mark.parametrize(
    ("calibration", "evaluation", "options", "expected"),
    [
        ("abc", "bc", {}, [1, 2]),
        ("ab", "ac", {}, [0, 2]),
        ("abc", "c", {}, [2]),
        ("abcd", "abd", {}, [0, 1, 2]),
        ("xy", "abc", {}, [0, 1, 2]),
        ("a", "ab", {"classes": ["c", "b", "a"]}, [2, 1]),
        ("xy", "ac", {"names": "cab"}, [1, 0]),
        ("12", "12", {"names": "312"}, [1, 2]),
        ("12", "02", {"names": "cab"}, [0, 2]),
        ("xy", SYNSETS, {"names": ["tench", "goldfish", "shark"]}, [0, 1, 2]),
        ("bc", "bc", {"metric": "agreement"}, None),
    ],
)
def test_the_other_splits_and_the_model_give_the_classes(
    tmp_path, calibration, evaluation, options, expected
):
    assert evaluation_labels(tmp_path, calibration, evaluation, **options) == expected


@pytest.mark.parametrize(
    ("calibration", "evaluation", "names", "message"),
    [
        ("bc", "bc", (), "2 class folders and the model has 3"),
        ("abc", "bcd", (), "other class folders than another split, which has 'a'"),
        ("123", "12", (), "count from 1 to 3"),
        ("xy", ["cats", "dog", "eel"], ["dog", "cat", "eel"], "'cats'. Did you mean 'cat'"),
        ("xy", SYNSETS[1:], "abc", "2 class folders and the model has 3"),
        ("xy", "ab", "aba", "'a' .* more than once"),
    ],
)
def test_unclear_classes_are_refused(tmp_path, calibration, evaluation, names, message):
    with pytest.raises(qjax.QjaxError, match=f"data.evaluation: .*{message}.*`classes`"):
        evaluation_labels(tmp_path, calibration, evaluation, names)


def test_a_lone_folder_with_too_few_classes_gets_no_guessed_labels(tmp_path):
    model, images = classifier(), folder(tmp_path, "ac")
    with pytest.warns(qjax.QjaxWarning, match="no labels.*2 class folders"):
        data = qjax.data.load(images, inputs=model)
    assert labels(data) is None
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax"), np.ones((2, 2, 2, 3))))
    with pytest.raises(qjax.QjaxError, match="2 class folders and the model has 3"):
        labelled_for(qjax.data.load(images), integer)
    (images / "b").mkdir()
    assert labels(qjax.data.load(images, inputs=model)) == [0, 2]


def test_a_folder_for_each_class_under_other_names_is_sorted_with_a_warning(tmp_path):
    names = ["cat", "dog", "fish"]
    with pytest.warns(qjax.QjaxWarning, match="sorted order.*`classes`"):
        assert evaluation_labels(tmp_path / "all", "xy", ["cats", "dogs", "fish"], names) == [0, 1, 2]
    with pytest.raises(qjax.QjaxError, match="'cats'"):
        evaluation_labels(tmp_path / "fewer", "xy", ["cats", "dogs"], names)


def test_the_names_of_the_classes_travel_through_each_export(tmp_path):
    model, images = classifier("cab"), folder(tmp_path / "images", "abc")
    for target, name in (("litert", "a.tflite"), ("onnxruntime", "b.onnx"), ("onnxruntime", "c.onnx")):
        sim = qjax.quantize(model, qjax.Recipe(target=target, ranges="minmax"), np.ones((2, 2, 2, 3)))
        qjax.save(qjax.lower(sim), tmp_path / name)
        model = qjax.load(tmp_path / name, as_float=True)
        assert labels(qjax.data.load(images, inputs=model)) == [1, 2, 0]
