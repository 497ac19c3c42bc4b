"""`qjax report`: one table and one page from the results of several runs."""

from pathlib import Path
from typing import Annotated

import typer

from qjax.cli.shared import stdout


def report(
    runs: Annotated[list[Path], typer.Argument(help="Folders that `qjax run` wrote, or their results.json.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")] = Path("report"),
) -> None:
    """Merge the results of runs into one results.json, results.csv and report.html."""
    from qjax.experiment.merge import write_merged

    stdout.print(repr(write_merged(runs, out)), soft_wrap=True)
    stdout.print(f"Wrote {out / 'report.html'}", soft_wrap=True)
