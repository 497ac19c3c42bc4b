import numpy as np
import pytest

import qjax
from qjax.batching import sequences
from qjax.metrics import definitions, evaluation
from qjax.ranges import statistics
from tests.experiment.tiny import classifier, examples

MODEL, DATA = classifier(), examples()
X, LABELS = DATA["x"], DATA["label"]
LOGITS = X @ np.asarray(MODEL.params["w"])


def compare(recipes, **options):
    return qjax.compare(MODEL, recipes, **{"calibration": DATA, "evaluation": DATA} | options)


def test_a_row_agrees_with_numpy():
    report = compare({"w4": {"weights": "int4"}})
    (row,), outputs = report.rows, np.asarray(report.integer["w4"](X))
    assert row["integer"] == row["simulated"] == (outputs.argmax(-1) == LABELS).mean()
    assert row["agreement"] == (outputs.argmax(-1) == LOGITS.argmax(-1)).mean() < 1
    sqnr = 10 * np.log10(np.square(LOGITS).sum() / np.square(outputs - LOGITS).sum())
    assert row["sqnr"] == pytest.approx(sqnr, abs=1e-3)
    assert row["ci_low"] < row["integer"] - row["float"] < row["ci_high"]
    assert (row["mismatches"], row["examples"], row["bops"]) == (0, 150, 6 * 8 * 4 * 8)


def test_a_row_has_the_costs_of_its_real_file(tmp_path):
    report = compare({"safetensors": {}, "tflite": {"target": "litert", "activations": "int16"}})
    for row in report.rows:
        qjax.save(report.integer[row["recipe"]], file := tmp_path / f"model.{row['recipe']}")
        assert (row["file_bytes"], row["file_format"]) == (file.stat().st_size, row["recipe"])
        assert (row["activation_bytes"], row["macs"]) == (16 + 16, 6 * 8)
    line = next(line for line in report.plot("file_bytes").axes[0].lines if line.get_marker() == "o")
    assert line.get_xdata().tolist() == [report.rows[0]["file_bytes"]]
    with pytest.raises(qjax.QjaxError, match="Did you mean 'macs'"):
        report.plot("mac")


def test_mismatches_are_counted():
    report = compare({"w4": {"weights": "int4"}, "w8": {}})
    sim, other = report.simulated["w4"], report.integer["w8"]
    row = evaluation.Evaluation(MODEL, report.data, None).measure(sim, other, "")
    assert row["mismatches"] == np.count_nonzero(sim(X) != other(X)) > 0


def test_recipes_share_the_float_pass_and_the_statistics(monkeypatch):
    calls, compute, stream = [], sequences.compute, statistics._stream
    monkeypatch.setattr(sequences, "compute", lambda *a: calls.append(type(a[0])) or compute(*a))
    monkeypatch.setattr(statistics, "_stream", lambda *a: calls.append("stream") or stream(*a))
    report = compare({"a": {}, "b": {"ranges": "minmax"}}, seeds=[0, 1])
    assert (calls.count(qjax.Model), calls.count("stream")) == (2, 1)  # the data is two batches
    assert report.frame["spread"].tolist() == [0, 0, 0, 0]
    monkeypatch.setattr(evaluation, "KEPT_BYTES", 0)
    assert compare({"a": {}}).rows[0]["sqnr"] == report.rows[0]["sqnr"]


def test_unlabelled_one_shot_data_and_codes_at_the_edges():
    batches = iter([X[:128], X[128:]])
    (row,) = compare({"a": {"preserve_type": False}}, calibration=batches, evaluation=batches).rows
    assert (row["metric"], row["float"], row["mismatches"]) == ("agreement", 1, 0)
    assert row["integer"] > 0.95


def test_own_metrics_get_an_interval(monkeypatch):
    def each(outputs, labels):
        return outputs.argmax(-1) == labels

    recipes = {"w4": {"weights": "int4"}}
    expected = compare(recipes).rows[0]
    whole = compare(recipes, metric=lambda *arrays: each(*arrays).mean()).rows[0]
    assert whole["integer"] == expected["integer"]
    assert whole["ci_low"] == pytest.approx(expected["ci_low"], abs=0.03)
    monkeypatch.setattr(definitions, "HELD_BYTES", 0)
    assert compare(recipes, metric=each).rows[0]["ci_low"] == expected["ci_low"]


def test_weights_alone_need_no_calibration_data():
    (row,) = compare({"a": {"activations": None}}, calibration=None).rows
    assert row["error"] is None


def test_recipes_are_checked_first_and_a_later_failure_spares_the_rest():
    def broken(task):
        raise RuntimeError("no ranges today")

    with pytest.raises(qjax.QjaxError, match=r"Recipe 'b'.*nowhere"):
        compare({"a": {"ranges": broken}, "b": {"overrides": {"nowhere": {"weights": None}}}})
    with pytest.raises(qjax.QjaxError, match="needs calibration data"):
        compare({"a": {}}, calibration=None)
    with pytest.warns(qjax.QjaxWarning, match="a failed"):
        report = compare({"a": {"ranges": broken}, "b": {}})
    assert [row["error"] for row in report.rows] == ["RuntimeError: no ranges today", None]
