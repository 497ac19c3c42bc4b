"""Saves a training loop's state now and then, so that a killed run goes on from there."""

import hashlib
import itertools
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qjax import sharding
from qjax.errors import QjaxWarning

# The least time between saves. It grows where saving is slow, so that it takes a small share of the run.
INTERVAL_SECONDS = 10.0
WORK_PER_SAVE = 20
_DIGEST = "sha256"

_folders: ContextVar[Iterator[Path | None] | None] = ContextVar("checkpoints", default=None)


@contextmanager
def checkpointing(folder: Path | None) -> Iterator[None]:
    """Gives each training loop in this block a subfolder, in turn.

    The folder must stand for all that the training depends on. Processes other than the first pass None.
    """
    token = _folders.set(folder and folder.absolute() / str(index) for index in itertools.count())
    try:
        yield
    finally:
        _folders.reset(token)


def next_folder() -> Path | None:
    """That of the next loop, if there is one."""
    folders = _folders.get()
    return None if folders is None else next(folders)


def next_save(started: float) -> float:
    """When a save is due again, after one that began at this time."""
    return time.monotonic() + max(INTERVAL_SECONDS, WORK_PER_SAVE * (time.monotonic() - started))


class Checkpoints:
    """Those of one loop. Outside `checkpointing` it does nothing."""

    def __init__(self) -> None:
        self._active, self._folder = _folders.get() is not None, next_folder()
        self._due = time.monotonic() + INTERVAL_SECONDS

    def restore(self, state: Any) -> tuple[int, Any]:
        """The number of steps done and the state after them; 0 and `state` if nothing sound was saved."""
        if not self._active:
            return 0, state
        leaves, structure = jax.tree.flatten(state)
        done, arrays = 0, _numbered(leaves)
        for step, folder in self._saved()[-1:]:
            try:
                saved = _checkpointer().restore(folder, _sealed(step, arrays))
                found = {key: saved[key] for key in arrays}
                if not np.array_equal(saved[_DIGEST], _sealed(step, found)[_DIGEST]):
                    raise ValueError("the checkpoint has changed")
                done, arrays = step, found
            except Exception:  # orbax has no one type for a damaged checkpoint
                shutil.rmtree(folder, ignore_errors=True)
        done, arrays = sharding.from_first_process((np.int32(done), arrays))
        return int(done), jax.tree.unflatten(
            structure, jax.device_put([arrays[str(i)] for i in range(len(leaves))])
        )

    def save_if_due(self, done: int, state: Any) -> None:
        """`state` must be whole on this process."""
        if time.monotonic() >= self._due:
            self.save(done, state)

    def save(self, done: int, state: Any) -> None:
        if not isinstance(self._folder, Path):
            return
        older, arrays, checkpointer = self._saved(), _numbered(jax.tree.leaves(state)), _checkpointer()
        started = time.monotonic()
        try:
            checkpointer.save(self._folder / str(done), _sealed(done, arrays), force=True)
        except (OSError, ValueError) as error:
            warnings.warn(f"Training goes on without checkpoints: {error!s:.200}", QjaxWarning, stacklevel=2)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
            return
        for _, folder in older:
            shutil.rmtree(folder, ignore_errors=True)
        self._due = next_save(started)

    def _saved(self) -> list[tuple[int, Path]]:
        """orbax gives a folder its name only once it is complete."""
        folders = self._folder.glob("*") if isinstance(self._folder, Path) else ()
        return sorted((int(folder.name), folder) for folder in folders if folder.name.isdecimal())


def _numbered(leaves: list[Any]) -> dict[str, np.ndarray]:
    """Keys by position, since tensor names may hold any character."""
    return {str(index): leaf for index, leaf in enumerate(sharding.gather(leaves))}


def _sealed(done: int, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With a digest, since orbax checks its own records but not the arrays' bytes."""
    digest = hashlib.sha256(str(done).encode())
    for array in arrays.values():
        digest.update(np.asarray(array).tobytes())
    return arrays | {_DIGEST: np.frombuffer(digest.digest(), np.uint8)}


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and short runs never get here

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
