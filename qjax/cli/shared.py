"""What the subcommands share: the choice of device, and messages on the terminal."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import platformdirs
from rich.console import Console
from rich.text import Text
from typer import Option

from qjax.errors import QjaxError

Device = Annotated[str | None, Option(help="cpu or gpu. By default JAX chooses.")]
Signature = Annotated[str | None, Option(help="Which one to read of a .tflite file that has several.")]

# Markup is off so that users' names, such as "[bold]", stay text.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_COLOURS = {"error": "bold red", "warning": "bold yellow"}


def say(message: str, level: str) -> None:
    """Prints an "error" or a "warning" to the standard error stream."""
    stderr.print(Text.assemble((f"{level}: ", _COLOURS[level]), message))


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


def start_jax(device: str | None = None, cluster: tuple[str, int, int] | None = None) -> None:
    """Chooses the device and turns on JAX's compilation cache. Call it before importing the library.

    `cluster` is the coordinator's address, this process's index and the number of processes.
    """
    if device is not None and device.lower() == "tpu":
        raise QjaxError(
            "qjax does not run on a TPU: its exact arithmetic needs IEEE float64, which a TPU lacks. "
            "Give --device cpu or --device gpu."
        )
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("qjax") / "xla"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    if device is not None:
        os.environ["JAX_PLATFORMS"] = {"gpu": "cuda"}.get(device, device)
    import jax

    if cluster is not None:
        address, index, count = cluster
        if not address.rpartition(":")[0] or not address.rpartition(":")[2].isdecimal():
            raise QjaxError(f"--coordinator takes HOST:PORT, such as node0:1234, but got {address!r}.")
        jax.distributed.initialize(address, count, index, cluster_detection_method="deactivate")
    if device is not None:
        try:
            jax.devices(device)
        except (RuntimeError, AssertionError) as error:
            raise QjaxError(
                f"JAX finds no {device!r} device. Give cpu or gpu; a GPU needs the extra 'cuda'."
            ) from error
