"""Recordings as frames, and scores over them with a model's state carried along."""

import jax
import numpy as np
import pytest
from scipy.io import wavfile
from sklearn.metrics import f1_score, roc_auc_score

import qjax

AUDIO = {"sample_rate": 1000, "frame": 4, "context": 2}


def test_frames_have_their_context_and_their_labels(tmp_path):
    wavfile.write(tmp_path / "a.wav", 1000, np.arange(1, 11, dtype=np.int16))
    (tmp_path / "a.labels.txt").write_text("0.003\t0.009\tspeech\n\\\t100.0\t400.0\n")
    batch = qjax.data.load(tmp_path, audio=AUDIO, preprocess={"scale": 2**15}).take([0])
    assert batch["x"].tolist() == [[[0, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 8], [7, 8, 9, 10, 0, 0]]]
    assert batch["label"].tolist() == [[0, 1, 0]]
    stateless = qjax.trace(lambda _, x: x.sum(-1), {}, np.zeros((2, 1, 6), np.float32))
    frames = qjax.data.load(tmp_path, audio=AUDIO, inputs=stateless)
    assert (frames.take([2, 1])["x"] * 2**15).tolist() == batch["x"][0, [2, 1], None].tolist()


def test_other_rates_channels_and_types_are_converted(tmp_path):
    tone = np.sin(np.arange(600) * 2 * np.pi / 60) / 2
    wavfile.write(tmp_path / "a.wav", 3000, np.uint8(np.stack([tone, 0 * tone], 1) * 128 + 128.5))
    with pytest.warns(qjax.QjaxWarning, match="2 channel.* at 3,000 Hz"):
        x = qjax.data.load(tmp_path, audio=AUDIO | {"context": 0}).take([0])["x"]
    np.testing.assert_allclose(x.ravel()[10:-10], tone[::3][10:-10] / 2, atol=0.005)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"audio": None}, "give the option `audio`"),
        ({}, {"inputs": {"x": (None, 8)}}, "make 6 samples"),
        ({"b.wav": slice(60)}, {}, "Cannot decode the recording .*b.wav"),
        ({"b.flac": b"fLaC" * 9}, {}, "Cannot decode the recording .*b.flac"),
        ({"b.wav": slice(None), "b.labels.txt": b""}, {}, "a.labels.txt is missing"),
        ({"a.labels.txt": b"0 32"}, {}, "line 1: expected a start and an end in seconds"),
        ({"a.labels.txt": b"16 32"}, {}, "line 1: expected a start and an end in seconds"),
    ],
)
def test_bad_recordings_are_refused(tmp_path, files, options, message):
    wavfile.write(tmp_path / "a.wav", 1000, np.zeros(40, np.int16))
    for name, content in files.items():
        is_copy = isinstance(content, slice)
        (tmp_path / name).write_bytes((tmp_path / "a.wav").read_bytes()[content] if is_copy else content)
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.data.load(tmp_path, **{"audio": AUDIO} | options)


def test_recordings_of_any_lengths_keep_their_own_state(tmp_path):
    def cell(_, x, h):
        return {"score": (after := h / 2 + x[:, -1:]), "after": after}

    zeros = np.zeros((2, 6), np.float32)
    model = qjax.trace(cell, {}, zeros, zeros[:, :1]).with_state({"h": "after"}).declare({"score": "logits"})
    random, scores, labels = np.random.default_rng(0), [], []
    for frames in (5, 30, 12):
        samples, h = random.integers(-4, 5, 4 * frames).astype(np.float32), 0
        wavfile.write(tmp_path / f"{frames}.wav", 1000, samples)
        (tmp_path / f"{frames}.labels.txt").write_text("0.008 0.032")
        scores += [h := h / 2 + x for x in samples[3::4]]
        labels += [2 <= frame < 8 for frame in range(frames)]
    data = qjax.data.load(tmp_path, audio=AUDIO, inputs=model)
    assert qjax.evaluate(model, data, "roc-auc") == pytest.approx(roc_auc_score(labels, scores))
    (row,) = qjax.compare(model, {"a": {}}, calibration=data, evaluation=data, metric="f1").rows
    assert row["float"] == pytest.approx(f1_score(labels, np.array(scores) > 0))
    assert (row["examples"], row["mismatches"]) == (47, 0)


def test_without_labels_a_lone_probability_is_scored_by_agreement():
    x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
    model = qjax.trace(lambda _, x: jax.nn.sigmoid(x), {}, x)
    with pytest.warns(qjax.QjaxWarning, match="'agreement', not 'f1'"):
        (row,) = qjax.compare(model, {"a": {}}, calibration=x, evaluation=x, metric="f1").rows
    assert (row["metric"], row["integer"]) == ("agreement", 1)
