"""Saves how far a walk has come, so that a killed run goes on from there to the same bits."""

import time
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError, warn
from qjax.files import atomic_write
from qjax.methods.walk import BlockWalk, Examples
from qjax.schemes import QuantParams
from qjax.schemes.params import encode
from qjax.training import checkpoint


class Snapshots:
    """Restores a walk that was just set up. Unless `wanted`, or outside `checkpointing`, it does nothing.

    Each changed constant is written once, in a file of its own. The last file names those that count, and
    holds the examples at the walk's place.
    """

    def __init__(self, walk: BlockWalk, wanted: bool) -> None:
        self._walk, self._folder = walk, checkpoint.next_folder() if wanted else None
        self._saved: list[str] = []
        self._due = time.monotonic() + checkpoint.INTERVAL_SECONDS
        if self._folder and (self._folder / "walk.npz").exists():
            self._restore()

    def save_if_due(self) -> None:
        if self._folder is None or (started := time.monotonic()) < self._due:
            return
        walk = self._walk
        examples = {
            f"{index}/{side}/{name}": x
            for index, group in enumerate(walk.groups)
            for side in ("exact", "quantized")
            for name, x in getattr(group, side).items()
        }
        try:
            for name in sorted(walk.changed.difference(self._saved)):
                value, own = walk.constants[name], walk.qparams.get(name)
                grid = {"grid": (own.scale, own.zero_point)} if own else {}
                self._write(len(self._saved), {"value": encode(own, value) if own else value, **grid})
                self._saved.append(name)
            self._write(
                "walk", {"position": walk.position, "changed": np.array(self._saved, str), **examples}
            )
        except QjaxError as error:
            warn(f"The run goes on without checkpoints. {error}")
            self._folder = None
        self._due = checkpoint.next_save(started)

    def _write(self, name: Any, arrays: dict[str, Any]) -> None:
        assert self._folder
        with atomic_write(self._folder / f"{name}.npz") as temporary:
            np.savez(temporary, **arrays)

    def _read(self, name: Any) -> dict[str, np.ndarray]:
        assert self._folder
        with np.load(self._folder / f"{name}.npz") as file:
            return dict(file)

    def _restore(self) -> None:
        walk = self._walk
        before = dict(walk.constants.stored), dict(walk.qparams)
        readers = {name: node for node in walk.nodes for name in node.inputs}
        try:
            state = self._read("walk")
            for index, name in enumerate(saved := state.pop("changed").tolist()):
                if "grid" in (arrays := self._read(index)):
                    grid = jax.device_put([*arrays["grid"]])
                    params = QuantParams.tree_unflatten(walk.qparams[name].scheme, grid)
                    walk.set_codes(readers[name], params, arrays["value"])
                else:
                    walk.set(readers[name], name, arrays["value"])
        except Exception:  # a damaged archive has no one type, and only costs the work that it held
            walk.constants.stored, walk.qparams, walk.changed = *before, set()
            return
        self._saved, walk.position = saved, int(state.pop("position"))
        walk.groups = [Examples(group.size, {}, {}) for group in walk.groups]
        for key, x in state.items():
            group, side, name = key.split("/", 2)
            getattr(walk.groups[int(group)], side)[name] = x
