import json

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import qjax
from qjax.batching.batches import Batches
from qjax.experiment.config import load_experiment
from qjax.experiment.sources import open_sources
from qjax.graph.deferred import Deferred
from qjax.importers.builder import Builder
from qjax.metrics.counted import real_places, total
from qjax.ops.movement import Embedding
from tests.formats.test_hub_transformers import IDS, Twin

TABLE = np.random.default_rng(0).normal(size=(5, 5)).astype(np.float32)
# Token 0 is masked: none, on the right, on the left.
ROWS = np.array([[1, 2, 3, 4], [2, 4, 0, 0], [0, 3, 3, 1]])
DATA = {"input_ids": ROWS, "attention_mask": np.sign(ROWS)}


def bigram(table):
    net = Builder()
    ids, _ = (net.input(name, (None, None), "int32") for name in DATA)
    return net.build(net.add(Embedding(), net.constant("table", table), ids, name="logits"))


def test_perplexity_is_over_real_tokens_that_follow_real_ones():
    pairs = [1, 2, 3, 2, 3, 3], [2, 3, 4, 4, 3, 1]
    expected = np.exp(-special.log_softmax(TABLE, axis=-1)[pairs].mean())
    assert qjax.evaluate(bigram(TABLE), DATA, "perplexity") == pytest.approx(expected)
    with pytest.raises(qjax.QjaxError, match="for language models"):
        qjax.evaluate(bigram(TABLE[:, :2]), DATA, "perplexity")


def test_agreement_and_sqnr_ignore_masked_tokens():
    changed = TABLE * np.float32([[-9], [1], [1], [1], [-1]])
    model, reference = bigram(changed), bigram(TABLE)
    assert qjax.evaluate(model, DATA, "agreement", reference=reference) == pytest.approx(7 / 9)
    signal, noise = (np.square(x[ROWS[ROWS > 0]]).sum() for x in (TABLE, changed - TABLE))
    assert qjax.evaluate(model, DATA, "sqnr", reference=reference) == pytest.approx(
        10 * np.log10(signal / noise)
    )


def test_kl_is_from_float_and_ignores_masked_tokens():
    changed = TABLE * np.float32([[-9], [1], [2], [1], [-1]])
    shares = (special.softmax(x[ROWS[ROWS > 0]], axis=-1) for x in (TABLE, changed))
    expected = special.rel_entr(*shares).sum(-1).mean()
    assert qjax.evaluate(bigram(changed), DATA, "kl", reference=bigram(TABLE)) == pytest.approx(
        expected, 1e-5
    )
    with pytest.raises(qjax.QjaxError, match="reference="):
        qjax.evaluate(bigram(changed), DATA, "kl")

    tables = [bigram(special.softmax(x, axis=-1)) for x in (changed, TABLE)]
    with pytest.raises(qjax.QjaxError, match="probabilities or logits"):
        qjax.evaluate(tables[0], DATA, "kl", reference=tables[1])
    found = qjax.evaluate(tables[0].declare("probabilities"), DATA, "kl", reference=tables[1])
    assert found == pytest.approx(expected, 1e-5)


def test_deferred_weights_are_not_kept_by_evaluate():
    deferred = Deferred(TABLE.shape, lambda columns: jnp.asarray(TABLE[:, columns]))
    model = qjax.Model(bigram(TABLE).graph, {"table": deferred})
    assert qjax.evaluate(model, DATA, "perplexity") == qjax.evaluate(bigram(TABLE), DATA, "perplexity")
    assert qjax.evaluate(bigram(TABLE), DATA, "kl", reference=model) == 0
    assert deferred._kept is None


def test_diagnosis_sums_leave_masked_tokens_out():
    (batch,) = Batches(bigram(TABLE).graph, DATA)
    assert [total(np.ones(shape), real_places(batch)) for shape in ((3, 4, 2), (3, 4))] == [18, 12]


@pytest.mark.parametrize("metric", ["perplexity", "kl"])
def test_a_comparison_of_language_models_needs_no_labels(metric):
    recipes = {"coarse": {"weights": "int4", "activations": "int4", "ranges": "minmax"}}
    (row,) = qjax.compare(bigram(TABLE), recipes, calibration=DATA, evaluation=DATA, metric=metric).rows
    assert (row["metric"], row["mismatches"]) == (metric, 0)
    assert row["ci_low"] < row["integer"] - row["float"] < row["ci_high"]


def test_long_windows_come_in_small_batches():
    windows = dict.fromkeys(DATA, np.ones((9, 512), np.int32))
    assert Batches(bigram(TABLE).graph, windows).batch_size == 2


def test_a_config_reads_text_with_its_hub_models_tokenizer_and_labels(tmp_path):
    twin = Twin()
    twin.gpt2(IDS)
    twin.load(tmp_path, "GPT2LMHeadModel", n_positions=6, label2id={"no": 0, "yes": 1})
    (tmp_path / "other").mkdir()
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\ngood")
    (tmp_path / "other/vocab.txt").write_text("good\n[UNK]\n[CLS]\n[SEP]")
    (tmp_path / "a.csv").write_text("text,label\ngood,yes")
    data = {"evaluation": "a.csv", "calibration": {"path": "a.csv", "tokenizer": "other"}}
    (tmp_path / "c.yaml").write_text(json.dumps({"model": "hf:.", "data": data, "recipes": {"a": {}}}))
    opened = open_sources(load_experiment(tmp_path / "c.yaml").config).data
    own, other = (opened[use].take([0]) for use in data)
    assert own["input_ids"].tolist() == [[1, 3, 2, 0, 0, 0]]
    assert other["input_ids"].tolist() == [[2, 0, 3, 0, 0, 0]]
    assert own["label"] == other["label"] == 1
