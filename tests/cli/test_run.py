import csv
import errno
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qjax
from qjax.experiment import fingerprint
from qjax.experiment.compare import Comparison
from qjax.experiment.config import load_experiment
from qjax.experiment.store import Store
from qjax.verification.verify import Verification
from tests.experiment.tiny import classifier, examples, rows, run, untimed, write_experiment

RECIPES = {"a": {}, "b": {"weights": "int4"}}


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """The recipes that were really run. The page is slow to draw, and has tests of its own."""
    names, original = [], Comparison.run
    monkeypatch.setattr(Comparison, "run", lambda self, *a: names.append(a[0]) or original(self, *a))
    monkeypatch.setattr(qjax.Report, "write_html", lambda self, path: path.write_text("page"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    return names


def test_help_does_not_import_jax():
    check = "import sys, qjax.cli; sys.exit(bool({'jax', 'pandas', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_files_hold_the_results_and_names_stay_text(tmp_path, capsys):
    names, out = ["../x", "=1+1", "[/bold]"], tmp_path / "out"
    assert run(write_experiment(tmp_path, dict.fromkeys(names)), "--out", out) == 0
    assert [row["recipe"] for row in qjax.Report.read(out).rows] == names
    assert "[/bold]" in capsys.readouterr().out
    with (out / "results.csv").open(encoding="utf-8-sig") as file:
        assert [row["recipe"] for row in csv.DictReader(file)] == ["../x", "'=1+1", "[/bold]"]
    for row in rows(out):
        assert (out / row["model"]).resolve().parent == out / "models"
        assert qjax.evaluate(qjax.load(out / row["model"]), examples()) == row["integer"]
    assert run(out / "resolved.yaml", "--out", tmp_path / "again") == 0
    assert untimed(tmp_path / "again") == untimed(out)


@pytest.mark.long
def test_only_stale_rows_are_run_again(tmp_path, computed, monkeypatch):
    config, out = write_experiment(tmp_path, RECIPES), tmp_path / "out"

    def rerun(*changes):
        computed.clear()
        assert run(config, *changes, "--out", out) == 0
        return computed

    assert rerun("--shard", "1/2") == ["b"]
    assert rerun("--shard", "0/2") == ["a"]
    assert [row["recipe"] for row in rows(out)] == ["a", "b"]
    assert rerun() == []
    assert rerun("recipes.b.ranges=minmax") == ["b"]
    (out / "models/a-seed0.safetensors").write_bytes(b"damaged")
    assert "a" in rerun()
    qjax.save(classifier(seed=5), tmp_path / "float.safetensors")
    assert rerun() == ["a", "b"]
    np.savez(tmp_path / "other.npz", **examples(seed=7))
    (tmp_path / "other.npz").replace(tmp_path / "data.npz")
    assert rerun() == ["a", "b"]
    monkeypatch.setattr(fingerprint, "of_code", lambda: "another version")
    assert rerun() == ["a", "b"]


def test_a_rerun_repairs_each_damaged_file(tmp_path, computed, monkeypatch):
    monkeypatch.setattr(qjax.Report, "write_html", lambda self, path: path.write_text(f"{[*self.simulated]}"))
    config, out = write_experiment(tmp_path, {"a": {}}), tmp_path / "out"
    assert run(config, "--out", out) == 0
    whole = {file: file.read_bytes() for file in out.iterdir() if file.is_file()}
    assert whole[out / "report.html"] == b"['a']"
    for file, content in whole.items():
        file.write_bytes(content[:3])
        assert run(config, "--out", out) == 0
        assert {file: file.read_bytes() for file in whole} == whole
    assert computed == ["a"]
    (stored,) = (out / ".state/rows").iterdir()
    stored.write_text(stored.read_text().replace('"examples": 150', '"examples": 151'))
    for page in out.rglob("report.html"):
        page.write_text("")
    assert run(config, "--out", out) == 0
    assert (rows(out)[0]["examples"], (out / "report.html").read_text()) == (150, "['a']")


def test_a_failing_point_is_recorded_and_bad_input_stops_all(tmp_path, capsys, computed):
    bad, out = {"nowhere": {"weights": None}}, tmp_path / "out"
    config = write_experiment(tmp_path, {"g": {"sweep": {"overrides": [bad, {}]}}})
    assert run(config, "--dry-run", "--out", out) == 0
    assert run(config, "recipes.z.overrides.nowhere.weights=null", "--out", out) == 2
    assert run(config, f"data.evaluation={tmp_path}/none.npz", "--out", out) == 2
    assert "none.npz does not exist" in capsys.readouterr().err
    assert not computed and not out.exists()
    assert run(config, "--out", out) == 1
    failed, fine = rows(out)
    assert "nowhere" in failed["error"] and fine["mismatches"] == 0


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "full"), 2)])
def test_ctrl_c_and_a_full_disk_lose_no_row(tmp_path, monkeypatch, computed, stop, status):
    config, out, replace = write_experiment(tmp_path, RECIPES), tmp_path / "out", Path.replace

    def failing(self, target):
        if "b" in computed:
            raise stop
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        assert run(config, "--out", out) == status
    assert [row["recipe"] for row in rows(out)] == ["a"]
    assert run(config, "--out", out) == 0
    assert computed == ["a", "b", "b"]


def test_a_folder_in_use_by_another_experiment_is_refused(tmp_path, capsys):
    config, out = write_experiment(tmp_path, RECIPES), tmp_path / "out"
    with Store(out).running("other"):
        assert run(config, "--out", out) == 2
    assert "Another experiment" in capsys.readouterr().err


def test_python_models_and_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    code = "from tests.experiment.tiny import classifier\ndef count(outputs, labels): return len(labels)\n"
    (tmp_path / "own_parts.py").write_text(code)
    own = {"model": {"python": "own_parts:classifier"}, "metric": {"python": "own_parts:count"}}
    assert run(write_experiment(tmp_path, {"a": {}}, **own), "--out", tmp_path) == 0
    assert (rows(tmp_path)[0]["metric"], rows(tmp_path)[0]["integer"]) == ("count", 150)


@pytest.mark.long
@pytest.mark.parametrize("export", ["onnx", "tflite"])
def test_an_export_is_saved_and_verified(tmp_path, export):
    assert run(write_experiment(tmp_path, {"a": {"export": export}}), "--out", tmp_path) == 0
    (row,) = rows(tmp_path)
    assert (row["export"], row["export_mismatches"]) == (f"models/a-seed0.{export}", 0)


@pytest.mark.parametrize(
    ("absent", "target", "expected"),
    [
        ((), None, "onnx"),
        ((), "litert", "tflite"),
        (("onnx",), None, "tflite"),
        ((), "generic", "safetensors"),
    ],
)
def test_the_automatic_export_is_one_that_is_installed(tmp_path, monkeypatch, absent, target, expected):
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    config = write_experiment(tmp_path, {"a": {"export": "auto"} | ({"target": target} if target else {})})
    assert load_experiment(config).entries[0].export == expected


def test_without_a_runtime_our_own_file_is_read_back(tmp_path, capsys, monkeypatch):
    for module in ("onnx", "ai_edge_litert"):
        monkeypatch.setitem(sys.modules, module, None)
    config = write_experiment(tmp_path, {"a": {"export": "auto"}}, notes="Read me.")
    assert run(config, "--out", tmp_path / "out") == 0
    *_, notes, _, export, last = capsys.readouterr().out.splitlines()
    assert notes == "Read me." and "a-seed0.safetensors, read back" in export and last.endswith("report.html")
    other = qjax.lower(qjax.quantize(classifier(seed=5), qjax.Recipe(), examples()))
    monkeypatch.setattr("qjax.experiment.runner.load", lambda file: other)
    assert run(config, "--out", tmp_path / "other") == 1


def test_an_export_with_mismatches_keeps_its_row_and_exits_with_1(tmp_path, capsys, computed, monkeypatch):
    monkeypatch.setattr(
        "qjax.experiment.runner.verify", lambda *_: Verification("a runtime", 3, 9, 1.0, "y", ())
    )
    config = write_experiment(tmp_path, {"a": {"export": "onnx"}})
    assert [run(config, "--out", tmp_path) for _ in range(2)] == [1, 1]
    assert "a-seed0.onnx differs" in capsys.readouterr().err
    assert (computed, rows(tmp_path)[0]["export_mismatches"]) == (["a"], 3)
