"""Lets a caller look at the ranges while they are learned, wherever the trainer is called from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from qjax.readings.encoding import ParamsByTensor
from qjax.readings.simulated import SimulatedModel
from qjax.schemes.params import make_valid
from qjax.training.variables import Offsets, moved

# Takes the number of steps done in this training run, and the ranges after them.
Watcher = Callable[[int, ParamsByTensor], None]

_SNAPSHOTS = 50

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher` at the start, the end and about fifty steps of every training run in this block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def show(start: SimulatedModel, offsets: Offsets, done: int, steps: int) -> None:
    """The trainer's side. It costs nothing unless someone is watching."""
    watcher = _watcher.get()
    if watcher is not None and (done % -(-steps // _SNAPSHOTS) == 0 or done == steps):
        watcher(done, _ranges(start, offsets))


@jax.jit
def _ranges(start: SimulatedModel, offsets: Offsets) -> ParamsByTensor:
    return {name: make_valid(own) for name, own in moved(start, offsets).params["ranges"].items()}
