import json
import re
import subprocess
import sys

import pandas as pd
import pytest

import qjax
from qjax.cli import main
from qjax.display import Name, html_table
from qjax.experiment.report import Report
from qjax.experiment.tradeoff import pareto_front
from tests.diagnosis.test_diagnosis import X, network

HOSTILE = "<script>alert(1)</script> $^$ =1+1"


def row(recipe, integer, size, **others):
    shared = {"seed": 0, "metric": "accuracy", "float": 0.9, "float_bytes": 4000, "mismatches": 0}
    return shared | {"recipe": recipe, "simulated": integer, "integer": integer, "bytes": size, **others}


def front_of(report):
    (line,) = (line for line in report.plot().axes[0].lines if line.get_drawstyle() == "steps-post")
    return line.get_xydata()[:-1].tolist()


@pytest.mark.parametrize(("higher", "front"), [(True, "bd"), (False, "ac")])
def test_the_front_holds_what_nothing_beats(higher, front):
    points = pd.DataFrame({"bytes": [1, 1, 2, 3, 4], "score": [5, 6, 4, 7, 7]}, index=list("abcde"))
    assert "".join(pareto_front(points, higher).index) == front


def test_the_plot_averages_seeds_and_skips_failures():
    rows = [row("a", 0.5, 100), row("a", 1.0, 100, seed=1), row("b", 0.7, 200), row("c", 0.8, 300)]
    assert front_of(Report([*rows, row("d", None, None, error="no")])) == [[100, 0.75], [300, 0.8]]


def test_a_users_loss_is_seen_to_be_better_when_lower():
    rows = [row("a", 3.0, 100, sqnr=5, metric="cost"), row("b", 1.0, 200, sqnr=30, metric="cost")]
    assert front_of(Report(rows)) == [[100, 3.0], [200, 1.0]]


@pytest.mark.long
def test_the_page_is_one_file_in_which_names_stay_text(tmp_path):
    sim = qjax.quantize(network(), qjax.Recipe(ranges="minmax"), X)
    rows = [
        row(HOSTILE, 0.875, 100, sqnr=10, warnings=[HOSTILE], settings={HOSTILE: 1}),
        row("broken", None, None, error=HOSTILE),
    ]
    data = qjax.batching.batches.Batches(sim.graph, X)
    Report(rows, simulated={HOSTILE: sim}, data=data).write_html(tmp_path / "report.html", title=HOSTILE)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "broken failed: &lt;script&gt;" in page
    assert ">87.50%<" in page
    assert ">-2.50%<" in page
    assert "Tensors, on 40 examples" in page
    assert re.findall(r'(?:src|href)="([^,"]*)', page) == ["data:image/png;base64"] * 3


@pytest.mark.parametrize("rows", [[], [{"recipe": "broken", "error": "no"}]])
def test_a_page_with_nothing_to_plot_is_still_written(rows, tmp_path):
    Report(rows).write_html(tmp_path / "report.html")
    assert "<img" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(qjax.QjaxError, match="No recipe"):
        Report(rows).plot()


@pytest.mark.long
def test_plotting_leaves_pyplot_alone():
    script = f"""
import sys, matplotlib
before = list(dict.items(matplotlib.rcParams))  # any other way to read them imports pyplot
from qjax.experiment.report import Report
Report([{row("a", 0.5, 100)}]).plot()._repr_png_()
assert "matplotlib.pyplot" not in sys.modules and list(dict.items(matplotlib.rcParams)) == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_terminal_shows_the_pages_figures_and_no_control_character():
    rows = [row("[b]\x1b", 0.875, 1000, examples=8), row("broken", None, None, error="no")]
    assert [" ".join(line.split()) for line in repr(Report(rows)).splitlines()] == [
        "accuracy on 8 examples",
        "recipe float simulated integer mismatches bytes",
        "[b]\\x1b 90.00% 87.50% 87.50% 0 1,000",
        "broken (failed) 90.00% 0",
    ]


def test_schemes_and_recipes_show_their_fields():
    assert ">-7 to 7<" in qjax.Scheme.parse("int4/group32")._repr_html_()
    shown = qjax.Recipe(weights="int4", input_ranges={HOSTILE: (0, 1)})._repr_html_()
    assert "Scheme(int4)" in shown
    assert "<script" not in shown


def test_a_long_tensor_name_leaves_room_for_the_figures():
    shown = html_table("", ["tensor"], [[Name('"><b>' + "x" * 200)], [Name("short")]])
    assert f'title="&quot;&gt;&lt;b&gt;{"x" * 200}">&quot;&gt;&lt;b&gt;{"x" * 12}…{"x" * 18}<' in shown
    assert ">short</td>" in shown


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["report", *map(str, arguments)])
    return stopped.value.code


@pytest.mark.long
def test_runs_are_merged_once_each(tmp_path):
    first, second, out = tmp_path / "a/run", tmp_path / "b/run", tmp_path / "all"
    Report([row("w8", 0.9, 1000)]).write_results(first)
    Report([row("w8", 21.0, 500, metric="perplexity")]).write_results(second)
    assert command(first, second, first / "results.json", "--out", out) == 0
    assert command(first, second, out, "--out", out) == 0
    rows = json.loads((out / "results.json").read_text())["rows"]
    assert [(row["run"], row["integer"]) for row in rows] == [("a/run", 0.9), ("b/run", 21.0)]
    assert ">b/run<" in (out / "report.html").read_text(encoding="utf-8")
    assert len(Report.read(out).plot().axes) == 2


def test_merging_loses_no_run(tmp_path, capsys):
    Report([row("w8", 0.9, 1000)]).write_results(tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    assert command(tmp_path, "--out", tmp_path) == 2
    assert "would be lost" in capsys.readouterr().err
    assert command(tmp_path / "absent", "--out", tmp_path / "out") == 2
    assert "absent does not exist" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_bytes() == before
