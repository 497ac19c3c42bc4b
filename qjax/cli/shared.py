"""What the subcommands share: the choice of device, and messages on the terminal."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import platformdirs
import typer
from rich.console import Console
from rich.text import Text

from qjax.errors import QjaxError

Device = Annotated[str | None, typer.Option(help="cpu, gpu or tpu. By default JAX chooses.")]

# Markup is off so that users' names, such as "[bold]", stay text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

_COLOURS = {"error": "bold red", "warning": "bold yellow"}


def say(message: str, level: str) -> None:
    """Prints an "error" or a "warning" to the standard error stream."""
    stderr.print(Text.assemble((f"{level}: ", _COLOURS[level]), message), soft_wrap=True)


@contextmanager
def warnings_shown_once() -> Iterator[None]:
    """Prints each distinct warning once, without Python's file name and line."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            say(str(message), "warning")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def start_jax(device: str | None = None) -> None:
    """Chooses the device and turns on JAX's compilation cache. Call it before importing the library."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("qjax") / "xla"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    if device is None:
        return
    os.environ["JAX_PLATFORMS"] = {"gpu": "cuda"}.get(device, device)
    import jax

    try:
        jax.devices(device)
    except (RuntimeError, AssertionError) as error:
        raise QjaxError(
            f"JAX finds no {device!r} device. --device takes cpu, gpu or tpu; a GPU needs the extra 'cuda'."
        ) from error
