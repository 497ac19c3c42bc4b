"""A local copy of a hub model brings its tokenizer and its preprocessing to the commands."""

import json

import numpy as np
import pytest
from PIL import Image

import qjax
from qjax.cli import main
from qjax.lab.config import Config
from qjax.lab.subject import open_subject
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
    assert len(open_subject(config).data["evaluation"]) == 2
    assert quantize(tmp_path, text, "--activations", "float", "--weights", "int12").qparams


def test_image_files_are_normalized_as_the_model_expects(tmp_path):
    twin = Twin()
    twin.vit("Model")
    twin.load(tmp_path, "ViTModel")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 4, "width": 6}}))
    (images := tmp_path / "images").mkdir()
    Image.fromarray(np.linspace(0, 255, 72).astype(np.uint8).reshape(4, 6, 3)).save(images / "0.png")
    integer = quantize(tmp_path, images, "--ranges", "minmax")
    np.testing.assert_allclose(integer.qparams["x"].range, (-1, 1), atol=0.01)
