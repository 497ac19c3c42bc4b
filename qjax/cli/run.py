"""`qjax run`, the experiment that a config describes, and `qjax report`, which merges runs."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qjax.cli.shared import Device, say, start_jax, stderr, stdout
from qjax.errors import QjaxError


def run(
    config: Annotated[str, Argument(help="A YAML file, or a bundled config such as digits.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY.PATH=VALUE]...", help="Changes to the config.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The results folder. By default runs/NAME.")
    ] = None,
    device: Device = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the config and list its rows.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Run part I of N, counted from 0.")] = "0/1",
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Work with other hosts: where process 0 listens.")
    ] = None,
    process: Annotated[
        str | None, Option(metavar="I/N", help="With --coordinator: which process this is, from 0.")
    ] = None,
) -> None:
    """Compare the recipes of a config. Running it again resumes."""
    part = _part("--shard", shard)
    if (coordinator is None) != (process is None):
        raise QjaxError("--coordinator and --process go together.")
    start_jax(device, (coordinator, *_part("--process", process)) if coordinator and process else None)
    from qjax.experiment.config import load_experiment

    experiment = load_experiment(config, overrides or ())
    if dry_run:
        rows = experiment.rows(part)
        for entry, seed in rows:
            stdout.print(
                f"{entry.name}  seed={seed}  {entry.recipe.to_config()}  {entry.fitting or ''}".rstrip()
            )
        stdout.print(f"{len(rows)} row{'s' * (len(rows) != 1)}")
        return

    from qjax.experiment.runner import run_experiment
    from qjax.progress import show_progress

    out = Path("runs", experiment.name) if out is None else out
    try:
        with show_progress(stderr):
            report = run_experiment(experiment, out, part, _announce)
    except KeyboardInterrupt:
        stderr.print(f"Interrupted. Finished rows are in {out}; run it again to resume.")
        raise typer.Exit(130) from None
    for message in report.warnings:
        say(message, "warning")
    if report.rows:
        stdout.print(f"\n{report!r}\n")
        _conclude(report.rows, experiment.config.notes, out)
    elif not experiment.rows(part):
        say(f"Shard {shard} has nothing to do: the config has too few rows.", "warning")
    failed = [row for row in report.rows if row["error"]]
    for row in failed:
        say(f"{row['recipe']} (seed {row['seed']}) failed: {row['error']}", "error")
    inexact = [row for row in report.rows if row.get("export_mismatches")]
    for row in inexact:
        say(f"{out / row['export']} differs from the integer model in {row['export_runtime']}.", "error")
    if failed or inexact:
        raise typer.Exit(1)


def report(
    runs: Annotated[list[Path], Argument(help="Folders that `qjax run` wrote, or their results.json.")],
    out: Annotated[Path, Option("--out", "-o", help="The folder to write.")] = Path("report"),
) -> None:
    """Merge the results of runs into one results.json, results.csv and report.html."""
    from qjax.experiment.report import write_merged

    stdout.print(repr(write_merged(runs, out)))
    stdout.print(f"Wrote {out / 'report.html'}")


def _part(option: str, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise QjaxError(f"{option} takes I/N with I from 0 to N - 1, such as 0/4, but got {text!r}.")
    return int(found[1]), int(found[2])


def _conclude(rows: list[dict[str, Any]], notes: str | None, out: Path) -> None:
    if notes:
        stdout.print(f"{notes.strip()}\n")
    for row in rows:
        if row.get("export_mismatches") == 0:
            stdout.print(
                f"{out / row['export']}, read back and run by {row['export_runtime']}, "
                f"has no mismatch with the integer model on {row['examples']:,} examples."
            )
    stdout.print(f"Results are in {out}. For the plots, open {out / 'report.html'}")


def _announce(row: dict[str, Any], reused: bool) -> None:
    if row.get("error"):
        outcome = "failed"
    elif reused:
        outcome = "already done"
    else:
        outcome = f"{row['metric']} {row['integer']:.4g} in {row['seconds']:.1f} s"
    stderr.print(f"{row['recipe']} (seed {row['seed']}): {outcome}")
