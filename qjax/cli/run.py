"""`qjax run`: the experiment that a config describes."""

from pathlib import Path
from typing import Annotated

import typer

from qjax.cli.shared import Device, start_jax


def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or the name of a bundled config.")],
    out: Annotated[Path | None, typer.Option(help="The folder for the results.")] = None,
    device: Device = None,
) -> None:
    """Compare the recipes of a config."""
    start_jax(device)
