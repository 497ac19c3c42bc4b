"""The table of subcommands, and how their errors reach the user."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Option

from qjax import __version__
from qjax.cli import inspect, kernels, quantize, run, vectors, verify
from qjax.cli.shared import say, warnings_shown_once
from qjax.errors import QjaxError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _command in (
    run.run,
    quantize.quantize,
    inspect.inspect,
    run.report,
    verify.verify,
    vectors.vectors,
    kernels.kernels,
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"qjax {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Quantize neural networks: simulation, integer model and exported file agree bit for bit."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 if a check or a recipe failed, 2 on bad input and 130 on Ctrl-C."""
    try:
        with warnings_shown_once():
            app(args=arguments, prog_name="qjax")
    except (QjaxError, OSError) as error:
        say(str(error), "error")
        sys.exit(2)
