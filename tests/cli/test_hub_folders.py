"""A local copy of a hub model brings its tokenizer and its preprocessing to the commands."""

import json

import numpy as np
import pytest
from PIL import Image

import qjax
from qjax.cli import main
from qjax.experiment.config import Config
from qjax.experiment.sources import open_sources
from tests.formats.test_hub import write_repository
from tests.formats.test_hub_transformers import IDS, WINDOW, Twin


def quantize(folder, data, *flags):
    out = folder / "out.safetensors"
    with pytest.raises(SystemExit) as stopped:
        main(["quantize", str(folder), "--calibration", str(data), "-o", str(out), *flags])
    assert not stopped.value.code
    return qjax.load(out)


def test_text_needs_no_tokenizer_option(tmp_path):
    twin = Twin()
    twin.gpt2(IDS)
    twin.load(tmp_path, "GPT2LMHeadModel", n_positions=WINDOW)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\nfilm\n")
    text = tmp_path / "text.txt"
    text.write_text("good film " * WINDOW)
    config = Config(model=str(tmp_path), data={"evaluation": str(text)}, recipes={"default": {}})
    assert len(open_sources(config).data["evaluation"]) == 2
    assert quantize(tmp_path, text, "--activations", "float", "--weights", "int12").qparams


def test_a_table_takes_the_classes_of_another_split(tmp_path):
    twin = Twin("bert.")
    twin.bert("ForSequenceClassification")
    twin.load(tmp_path, "BertForSequenceClassification")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\n")
    (table := tmp_path / "a.csv").write_text("text,label\ngood,2\ngood,1")
    data = {"calibration": {"path": table, "classes": [1, 2, 3]}, "evaluation": table}
    subject = open_sources(Config(model=str(tmp_path), data=data, recipes={"default": {}}))
    assert subject.data["evaluation"].take([0, 1])["label"].tolist() == [1, 0]


def test_class_folders_follow_timms_label_names_also_once_the_model_is_saved(tmp_path):
    names = ["e", "sea lion", "c", "a", "b"]
    qjax.save(qjax.load(write_repository(tmp_path, label_names=names)), tmp_path / "own.safetensors")
    for name in ("A", "e", "sea_lion"):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "images" / name / "0.png")
    config = Config(model=str(tmp_path), data={"evaluation": tmp_path / "images"}, recipes={"default": {}})
    in_python = qjax.data.load(tmp_path / "images", inputs=qjax.load(tmp_path / "own.safetensors"))
    for data in (open_sources(config).data["evaluation"], in_python):
        assert data.take([0, 1, 2])["label"].tolist() == [3, 0, 1]


def test_image_files_are_normalized_as_the_model_expects(tmp_path):
    twin = Twin()
    twin.vit("Model")
    twin.load(tmp_path, "ViTModel")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 4, "width": 6}}))
    (images := tmp_path / "images").mkdir()
    Image.fromarray(np.linspace(0, 255, 72).astype(np.uint8).reshape(4, 6, 3)).save(images / "0.png")
    integer = quantize(tmp_path, images, "--ranges", "minmax")
    np.testing.assert_allclose(integer.qparams["x"].range, (-1, 1), atol=0.01)
