"""The `qjax` command. Each subcommand parses, calls the library and prints.

A subcommand imports the library inside its function, so that `qjax --help` does not wait for JAX.
"""

from qjax.cli.app import main

__all__ = ["main"]
