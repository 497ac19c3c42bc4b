"""Lets `python -m qjax.cli` stand in for the `qjax` command."""

from qjax.cli import main

main()
