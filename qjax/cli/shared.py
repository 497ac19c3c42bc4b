"""What the subcommands share: the choice of device, and messages on the terminal."""

import gc
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import platformdirs
from rich.console import Console
from rich.text import Text
from typer import Option

from qjax.errors import QjaxError, blaming

Device = Annotated[str | None, Option(help="cpu or gpu. By default JAX chooses.")]
Signature = Annotated[str | None, Option(help="Which one to read of a .tflite file that has several.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1x3x48x192", help="Pins an input's shape; ? leaves an axis free."),
]
Constants = Annotated[
    list[str] | None,
    Option("--constant", metavar="NAME=VALUE", help="Makes an input a constant: 16000, true or [1, 2]."),
]

# Markup is off so that users' names, such as "[bold]", stay text.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_COLOURS = {"error": "bold red", "warning": "bold yellow"}


def pins(shapes: list[str] | None, constants: list[str] | None = None) -> dict[str, Any]:
    """The options of `qjax.load` for --shape and --constant."""
    from qjax.passes.pinning import parse_shape

    return {
        "shapes": _named("--shape", shapes, parse_shape),
        "constants": _named("--constant", constants, _value),
    }


def _named(flag: str, texts: list[str] | None, parse: Callable[[str], Any]) -> dict[str, Any]:
    values = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name:
            raise QjaxError(f"{flag} takes an input's name first, as in {flag} NAME={value or '...'}.")
        if name in values:
            raise QjaxError(f"{flag} is given twice for {name!r}.")
        with blaming(f"{flag} {name}"):
            values[name] = parse(value)
    return values


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        raise QjaxError(f"Give a number, true, false or a list such as [1, 2], not {text!r}.") from None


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
    # Importing and tracing make millions of objects that stay, which the collector would go over often.
    gc.set_threshold(50_000)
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
