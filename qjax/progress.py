"""Progress bars for long loops. They are silent unless a caller, such as the CLI, asks for them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Item = TypeVar("Item")

_display: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress(console: Console | None = None) -> Iterator[None]:
    """Draws a bar for every loop that qjax runs inside this block."""
    with Progress(console=console or Console(stderr=True), transient=True) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields `items`, advancing a bar if one was asked for."""
    display = _display.get()
    if display is None:
        yield from items
        return
    bar = display.add_task(escape(description), total=total)
    try:
        for item in items:
            yield item
            display.advance(bar)
    finally:
        display.remove_task(bar)
