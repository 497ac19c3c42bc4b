"""A local copy of a hub model brings its tokenizer and its preprocessing to the commands."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

import qjax
from qjax.cli import main
from qjax.experiment.config import Config
from qjax.experiment.sources import open_sources
from qjax.training import checkpoint
from tests.formats.gguf.checkpoints import write_checkpoint
from tests.formats.test_hub import write_repository
from tests.formats.test_hub_transformers import IDS, WINDOW, Twin


def exit_code(*words):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, words)))
    return stopped.value.code or 0


def quantize(folder, data, *flags):
    out = folder / "out.safetensors"
    assert not exit_code("quantize", folder, "--calibration", data, "-o", out, *flags)
    return qjax.load(out)


@pytest.fixture
def llama(tmp_path):
    """Each character of `text.txt` is one token."""
    (tmp_path / "text.txt").write_text("ABCDEFGHJKMN" * 3000)
    return write_checkpoint(tmp_path, max_position_embeddings=4096, pad_token_id=-1)


@pytest.mark.long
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


@pytest.mark.long
def test_image_files_are_normalized_as_the_model_expects(tmp_path):
    twin = Twin()
    twin.vit("Model")
    twin.load(tmp_path, "ViTModel")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 4, "width": 6}}))
    (images := tmp_path / "images").mkdir()
    Image.fromarray(np.linspace(0, 255, 72).astype(np.uint8).reshape(4, 6, 3)).save(images / "0.png")
    integer = quantize(tmp_path, images, "--ranges", "minmax")
    np.testing.assert_allclose(integer.qparams["x"].range, (-1, 1), atol=0.01)


def test_length_and_limit_choose_examples_from_all_over_the_text(llama, monkeypatch, capsys):
    def calibrated_on(model, text, *flags):
        seen = []

        def stop(_, __, data):
            seen.append(data.take(range(len(data)))["input_ids"])
            raise qjax.QjaxError("Enough.")

        monkeypatch.setattr(qjax, "quantize", stop)
        exit_code("quantize", model, "--calibration", llama / text, "-o", llama / "m.gguf", *flags)
        return seen[0]

    assert calibrated_on(llama, "text.txt").shape == (64, 512)
    qjax.save(qjax.load(llama), own := llama / "own.safetensors")
    assert calibrated_on(own, "text.txt", "--tokenizer", llama).shape == (64, 512)
    (llama / "rows.csv").write_text("text\n" + f"{'A' * 600}\n" * 70)
    with warnings.catch_warnings(action="ignore"):
        assert calibrated_on(llama, "rows.csv").shape == (64, 512)
    (llama / "short.txt").write_text("AABBCCDDEEFFGG")
    ids = calibrated_on(llama, "short.txt", "--length", 2, "--limit", 4)
    assert (ids - ids[0, 0]).tolist() == [[0, 0], [2, 2], [4, 4], [6, 6]]
    assert exit_code("quantize", llama, "--limit", 4, "-o", llama / "m.gguf") == 2
    calibrated_on(llama, "short.txt", "--length", 2, "--limit", 65, "--preset", "gguf-q4_0")
    assert "gptq reads only 64 examples" in capsys.readouterr().err


@pytest.mark.long
def test_the_work_is_kept_beside_the_output_until_that_is_written(llama, monkeypatch):
    real, folders = qjax.quantize, []

    def interrupted_once(model, recipe, _):
        folders.append(folder := checkpoint.next_folder())
        if len(folders) == 1:
            folder.mkdir(parents=True)
            raise qjax.QjaxError("Interrupted.")
        assert folder == folders[0] and folder.exists()
        return real(model, recipe.replace(methods=()))

    monkeypatch.setattr(qjax, "quantize", interrupted_once)
    flags = "--preset", "gguf-q4_0", "--calibration", llama / "text.txt", "-o", llama / "m.gguf"
    for code in (2, 0):
        assert exit_code("quantize", llama, *flags) == code
        assert (llama / ".m.gguf.partial").exists() == (not (llama / "m.gguf").exists()) == bool(code)


def test_a_preset_for_weights_alone_warns_without_text_and_still_writes(llama, capsys):
    flags = "--preset", "gguf-q4_0", "--set", "overrides={lm_head: {weights: null}}"
    assert not exit_code("quantize", llama, *flags, "-o", llama / "m.gguf")
    said = capsys.readouterr()
    assert "Without --calibration, gguf-q4_0 rounds" in said.err and "1 weights stay in float" in said.out
    assert not exit_code("verify", llama / "m.gguf")


@pytest.mark.long
def test_weights_alone_need_no_calibration_data(llama):
    assert not exit_code("quantize", llama, "--weights", "q8_0", "--ranges", "minmax", "-o", llama / "m.gguf")
