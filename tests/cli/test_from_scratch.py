"""`qjax run` from random weights, on a network of the user's own."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import qjax
from qjax.data.dataset import held_out
from qjax.experiment.config import load_experiment
from qjax.experiment.scratch import FromScratch
from qjax.experiment.sources import open_sources
from qjax.training import checkpoint
from qjax.zoo.training import Fit
from tests.experiment.tiny import examples, rows, run, untimed

NETWORK = """
import jax, numpy as np
from qjax import nn

def init(key):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))  # which compiles nothing
    first, last = ({"weight": rng.normal(0, 0.3, size).astype("f")} for size in ((6, 32), (32, 8)))
    return {"first": first, "norm": nn.init_batch_norm(32), "last": last}

def train(params, key, x):
    x, running = nn.batch_norm_train(params["norm"], nn.dense(params["first"], x), momentum=0.99)
    x = jax.numpy.where(jax.random.bernoulli(key, 0.9, x.shape), nn.relu(x) / 0.9, 0)
    return nn.dense(params["last"], x), {"norm": running}

def predict(params, x):
    return nn.dense(params["last"], nn.relu(nn.batch_norm(params["norm"], nn.dense(params["first"], x))))

def forgetful(params, key, x):
    return train(params, key, x)[0], None

def astray(params, key, x):
    return predict(params, x), {"norms": {"mean": params["norm"]["mean"]}}

def probabilities(params, x):
    return nn.softmax(predict(params, x))
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    (folder / "scratch_net.py").write_text(NETWORK)
    np.savez(folder / "train.npz", **examples(640 + 128))
    np.savez(folder / "test.npz", **examples(256, seed=2))
    tree = {
        "model": {name: f"scratch_net:{name}" for name in ("init", "train", "predict")},
        "data": {"train": "train.npz", "evaluation": "test.npz"},
        "from_scratch": {"epochs": 6, "batch_size": 64, "learning_rate": 0.03, "holdout": 128},
        "recipes": {"low": {"weights": "int3", "activations": "uint4", "ranges": "minmax"}},
    }
    (folder / "scratch.yaml").write_text(json.dumps(tree))
    return folder / "scratch.yaml"


@pytest.fixture(autouse=True)
def no_cache_of_its_own(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")


@pytest.fixture(scope="module")
def unbroken(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")
        assert run(config, "--out", config.parent / "out") == 0
    return config.parent / "out"


def test_a_row_learns_and_has_its_curve(unbroken):
    (row,) = rows(unbroken)
    test = examples(256, seed=2)
    scores = qjax.load(unbroken / row["model"])(test["x"])
    assert row["integer"] == np.mean(np.argmax(scores, -1) == test["label"]) > 0.45
    assert row["float"] > 0.55 and (row["mismatches"], row["float_ops"], row["warnings"]) == (0, [], [])
    assert (row["agreement"], row["sqnr"], row["validation_examples"]) == (None, None, 128)
    for curve in (row["curve"], row["float_curve"]):
        assert curve["step"] == list(range(6, 61, 6)) and curve["loss"][-1] < curve["loss"][0]
    page = (unbroken / "report.html").read_text()
    assert "over the steps of training" in page and "noisiest" not in page


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_bits(config, unbroken, tmp_path, monkeypatch):
    steps, step = [], Fit.step

    def counted(self, arguments):
        steps.append(int(arguments[0]))
        if len(steps) == 60 + 30:
            raise KeyboardInterrupt
        return step(self, arguments)

    monkeypatch.setattr(Fit, "step", counted)
    monkeypatch.setattr(checkpoint.Checkpoints, "save_if_due", lambda c, n, x: n == 20 and c.save(n, x))
    monkeypatch.setattr(qjax.Report, "write_html", lambda self, path: path.write_text("page"))
    assert (run(config, "--out", tmp_path), run(config, "--out", tmp_path)) == (130, 0)
    assert steps == [*range(60), *range(30), *range(20, 60)]
    assert untimed(tmp_path) == untimed(unbroken)
    file = rows(tmp_path)[0]["model"]
    assert (tmp_path / file).read_bytes() == (unbroken / file).read_bytes()


def comparison(config, *overrides):
    experiment = load_experiment(config, overrides)
    return FromScratch(open_sources(experiment.config), experiment), experiment


def test_statistics_are_those_of_the_final_weights(config):
    scratch, experiment = comparison(config)
    fit, other = (scratch._fit(experiment.config.fitting(), seed) for seed in (0, 1))
    assert not np.array_equal(fit.params["first"]["weight"], other.params["first"]["weight"])
    fit.run("")
    held, rest = held_out(qjax.data.load(config.parent / "train.npz"), 128)
    x = rest.take(range(640))["x"]
    assert not {*map(bytes, x)} & {*map(bytes, held.take(range(128))["x"])}
    params = jax.device_get(fit.params)
    hidden = x @ params["first"]["weight"]
    np.testing.assert_allclose(params["norm"]["mean"], hidden.mean(0), atol=1e-3)
    np.testing.assert_allclose(params["norm"]["variance"], hidden.var(0), rtol=0.05)


@pytest.mark.long
def test_a_diverging_row_names_its_step_and_tensor(config):
    scratch, experiment = comparison(config, "recipes.low.from_scratch.learning_rate=1e30")
    scratch.start()
    scratch.baselines[0] = (scratch._evaluation, 0.0, None)
    row = scratch.run("low", experiment.entries[0].recipe, 0).row
    assert (
        "at step 2" in row["error"]
        and "function's output" in row["error"]
        and row["from_scratch"]["epochs"] == 6
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=net.onnx", "needs an initializer"),
        ("model={zoo: digits-cnn, seed: 1}", "take the place"),
        ("from_scratch=null", "Add from_scratch"),
        ("from_scratch.epoch=3", "Did you mean 'epochs'"),
        ("from_scratch.holdout=768", "has only 768"),
        ("recipes.low.train.steps=5", "train.steps is for fine-tuning"),
        ("data.validation={folder}/test.npz", "is the evaluation data"),
        ("metric=agreement", "metric of the labels"),
        ("model.train=scratch_net:forgetful", "no new value"),
        ("model.train=scratch_net:astray", "Did you mean 'norm/mean'"),
        ("model.predict=scratch_net:probabilities", "must hold logits"),
    ],
)
def test_what_cannot_work_is_refused(config, override, message):
    with pytest.raises(qjax.QjaxError, match=message):
        comparison(config, "from_scratch.holdout=null", override.replace("{folder}", str(config.parent)))


@pytest.mark.long
def test_four_devices_train_like_one(config, unbroken, tmp_path):
    command = [sys.executable, "-m", "qjax.cli", "run", config, "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}, check=True)
    (ours,), (theirs,) = rows(tmp_path), rows(unbroken)
    np.testing.assert_allclose(ours["float_curve"]["loss"], theirs["float_curve"]["loss"], rtol=1e-3)
    assert ours["mismatches"] == 0 and abs(ours["integer"] - theirs["integer"]) < 0.08
