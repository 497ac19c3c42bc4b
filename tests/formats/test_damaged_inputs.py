"""Damage that a reader's library lets through: each would be a wrong result, a raw error or a huge table."""

import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy.io import wavfile

import qjax
from qjax.experiment.config import load_experiment
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.tokenizer import read_tokenizer
from qjax.training.checkpoint import Checkpoints, checkpointing
from tests.decoders import write_llama
from tests.formats.gguf.checkpoints import write_tokenizer
from tests.formats.onnx.test_reader import normal, proto_of
from tests.formats.onnx.test_recurrent import BOTH, layer


def test_a_checkpoint_whose_values_have_changed_is_not_resumed(tmp_path):
    state = [np.random.default_rng(0).integers(0, 256, 2000, np.uint8)]  # which no codec compresses

    def resumed():
        with checkpointing(tmp_path):
            return Checkpoints().restore([np.zeros_like(state[0])])[0]

    with checkpointing(tmp_path):
        Checkpoints().save(5, state)
    assert resumed() == 5
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes().replace(state[0][:8].tobytes(), bytes(8)))
    assert resumed() == 0


@pytest.mark.parametrize(
    ("after", "skipped", "value", "message"),
    [
        (b"data", 4, 2**32 - 8, "fewer samples"),
        (b"data", 4, 400, "more samples"),
        (b"fmt ", 12, 4000, "rates"),
    ],
)
def test_a_recording_whose_header_does_not_fit(tmp_path, after, skipped, value, message):
    wavfile.write(file := tmp_path / "a.wav", 8000, np.full(200, 0.5, np.float32))
    content = file.read_bytes()
    at = content.index(after) + skipped
    file.write_bytes(content[:at] + value.to_bytes(4, "little") + content[at + 4 :])
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.data.load(file, audio={"sample_rate": 8000, "frame": 50})


def test_coco_fields_as_text(tmp_path):
    Image.new("RGB", (4, 2)).save(tmp_path / "a.png")

    def labels(**changes):
        content = {
            "images": [{"id": 1, "file_name": "a.png", "height": "2", "width": "4"}],
            "categories": [{"id": 1, "name": " Cat "}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 0, 2, 1], **changes}],
        }
        (file := tmp_path / "coco.json").write_text(json.dumps(content))
        return qjax.data.load(tmp_path, labels=file, classes=["cat"]).take([0])["label"].ravel().tolist()

    assert labels(iscrowd="0") == [0.25, 0, 0.75, 0.5, 0, 0]
    for changes, message in (({"iscrowd": "no"}, "iscrowd is 0 or 1"), ({"bbox": "1021"}, "is no list")):
        with pytest.raises(qjax.QjaxError, match=message):
            labels(**changes)


def test_the_index_says_which_shard_holds_a_weight(tmp_path):
    for shard, value in (("a", 1), ("b", 2)):
        weights = dict.fromkeys("xy", np.float32([value]))
        safetensors.numpy.save_file(weights, tmp_path / f"{shard}.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text("{}")
    assert [Checkpoint(tmp_path).take(name, 1).item() for name in "xy"] == [1, 2]


def test_sizes_in_a_checkpoint_are_refused_before_they_are_allocated(tmp_path):
    with pytest.raises(qjax.QjaxError, match="cannot turn heads of size"):
        qjax.load(write_llama(tmp_path, head_dim=2**20))
    file = write_tokenizer(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"!": 3', f'"!": {2**24 + 1}'))
    with pytest.raises(qjax.QjaxError, match="above the limit"):
        read_tokenizer(Checkpoint(tmp_path))


LSTM, WEIGHTS = layer("LSTM", f"{BOTH}, clip = 0.8", "x, w, r", "3,2")
PACKED = """(float[2,32] x) => (float[] y) {
    y = com.microsoft.MatMulNBits <K = 32, N = 3, bits = 4, block_size = 16> (x, w, s) }"""
BLOCKS = {"w": np.ones((3, 2, 8), np.uint8), "s": normal(6)}


@pytest.mark.parametrize(
    ("text", "weights", "message"),
    [
        (LSTM.replace("x, w, r", "x, , r"), WEIGHTS, "lacks its input W"),
        (LSTM.replace("0.8", "0.0"), WEIGHTS, "clip is 0.0"),
        (LSTM, WEIGHTS | {"r": WEIGHTS["r"][:1]}, "do not fit its direction"),
        (PACKED.replace("bits = 4", "bits = 0"), BLOCKS, "packing 0 bits"),
        (PACKED.replace("N = 3", "N = 2"), BLOCKS, "do not fit its K, N"),
    ],
    ids=["input", "clip", "side", "bits", "columns"],
)
def test_an_onnx_node_that_contradicts_itself(tmp_path, text, weights, message):
    (file := tmp_path / "m.onnx").write_bytes(proto_of(text, 17, **weights).SerializeToString())
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.load(file)


@pytest.mark.parametrize(
    "cell", [{"metric": 1}, {"warnings": "no"}, {"bops": 2**70}, {"curve": {"step": []}}]
)
def test_a_results_file_with_a_cell_of_another_type(tmp_path, cell):
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "rows": [{"recipe": "a", **cell}]}))
    with pytest.raises(qjax.QjaxError, match=f"the column {next(iter(cell))} holds"):
        qjax.Report.read(tmp_path)


def test_a_no_break_space_in_a_config_is_named(tmp_path):
    (file := tmp_path / "c.yaml").write_bytes(
        "data:\n  train:\N{NO-BREAK SPACE}a\n  evaluation: b\n".encode()
    )
    with pytest.raises(qjax.QjaxError, match="no-break spaces"):
        load_experiment(file)
