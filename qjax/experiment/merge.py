"""Joins the results of several runs. Each row gains `run`, the folder that it came from."""

import os
from collections.abc import Sequence
from pathlib import Path

from qjax.errors import QjaxError
from qjax.experiment.report import Report


def merge(runs: Sequence[Path]) -> Report:
    """One report from folders or results files. A run counts once, even if an earlier merge also has it."""
    paths = [run.expanduser().resolve() for run in runs]
    reports = {path.parent if path.name == "results.json" else path: Report.read(path) for path in paths}
    root = os.path.commonpath([path.parent for path in reports])
    named = {path.relative_to(root).as_posix(): report for path, report in reports.items()}
    direct = {name for name, report in named.items() if not _is_merged(report)}
    return Report(
        row | {"run": row.get("run") or name}
        for name, report in named.items()
        for row in report.rows
        if row.get("run") not in direct
    )


def write_merged(runs: Sequence[Path], out: Path) -> Report:
    """Writes the merged results and their page. It never replaces the results of a run."""
    report, out = merge(runs), out.expanduser()
    if (out / "results.json").exists() and not _is_merged(Report.read(out)):
        raise QjaxError(f"{out} holds the results of a run, which would be lost. Give another --out.")
    report.write_results(out)
    report.write_html(out / "report.html")
    return report


def _is_merged(report: Report) -> bool:
    return all("run" in row for row in report.rows)
