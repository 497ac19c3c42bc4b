"""Arm NN's calibration list: rows of `pass id, input binding id, path`, each path a text file of numbers."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qjax.data.dataset import Examples, Inputs, Reader, Shape, csv_delimiter, csv_rows, read_text, stack
from qjax.errors import QjaxError, blaming

_ROW = "pass id, input binding id, path"


class _Row(NamedTuple):
    line: int
    path: str


class CalibrationListReader(Reader):
    """The passes of a list in ascending order. All are read at once, so that a bad one is found early."""

    def __init__(self, path: Path, inputs: Inputs | None) -> None:
        if not inputs:
            raise QjaxError(
                f"{path} is read as an Arm NN calibration list, whose tensor files hold no shapes. "
                "Pass the model's input names and shapes as `inputs`."
            )
        self._examples: dict[str, list[np.ndarray]] = {name: [] for name in inputs}
        self._origins: list[str] = []
        for pass_id, rows in sorted(_passes(path, list(inputs)).items()):
            tensors = {}
            for name, row in rows.items():
                with blaming(f"{path}, line {row.line}"):
                    tensors[name] = _read_tensor(row.path, path.parent, name, inputs[name])
            counts = {len(tensor) for tensor in tensors.values()}
            if len(counts) > 1:
                found = ", ".join(f"{len(tensors[name])} on line {row.line}" for name, row in rows.items())
                raise QjaxError(f"{path}: the inputs of pass {pass_id} differ in batch size: {found}.")
            for name, tensor in tensors.items():
                self._examples[name].extend(tensor)
            self._origins += [f"pass {pass_id} of {path}"] * counts.pop()

    def __len__(self) -> int:
        return len(self._origins)

    def read(self, rows: np.ndarray) -> Examples:
        origins = [self._origins[row] for row in rows]
        return {
            name: stack([examples[row] for row in rows], origins, "Pad them to one length.")
            for name, examples in self._examples.items()
        }

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        for row in rows:  # One at a time, since their shapes may differ.
            yield from super().content(np.array([row]))


def _fields(cells: list[str], delimiter: str) -> tuple[int, int, str]:
    fields = [cell.strip() for cell in cells]
    if len(fields) < 3 or any(fields[3:]):  # Spreadsheets add empty cells to a row.
        raise QjaxError(
            f"expected 3 fields separated by {delimiter!r} ({_ROW}), "
            f"found {len(fields)} in {','.join(fields)[:80]!r}."
        )
    for what, field in zip(("pass id", "input binding id"), fields, strict=False):
        if not field.isdecimal():
            raise QjaxError(
                f"the {what} must be a whole number from 0, not {field[:40]!r}. "
                f"Every row is `{_ROW}`, and there is no header."
            )
    if not fields[2]:
        raise QjaxError("the path of the tensor file is missing.")
    return int(fields[0]), int(fields[1]), fields[2]


def _passes(path: Path, names: list[str]) -> dict[int, dict[str, _Row]]:
    """The row of each input, by pass id."""
    text = read_text(path, "calibration list")
    delimiter = csv_delimiter(text)
    passes: dict[int, dict[str, _Row]] = {}
    for line, cells in csv_rows(path, text, delimiter=delimiter, skipinitialspace=True).items():
        with blaming(f"{path}, line {line}"):
            pass_id, binding, file = _fields(cells, delimiter)
            if binding >= len(names):
                known = ", ".join(f"{place} is {name!r}" for place, name in enumerate(names))
                raise QjaxError(f"no input has the binding id {binding}; {known}.")
            first = passes.setdefault(pass_id, {}).setdefault(names[binding], _Row(line, file))
            if first.line != line:
                raise QjaxError(
                    f"pass {pass_id} already has input {binding}, on line {first.line}. "
                    "Give each example a pass id of its own."
                )
    if not passes:
        raise QjaxError(f"The calibration list {path} has no rows. Each is `{_ROW}`.")
    for pass_id, rows in passes.items():
        for binding, name in enumerate(names):
            if name not in rows:
                where = f"{path}, line {min(rows.values()).line}"
                raise QjaxError(f"{where}: pass {pass_id} has no row for input {binding} ({name!r}).")
    return passes


def _read_tensor(written: str, folder: Path, name: str, shape: Shape) -> np.ndarray:
    path = os.path.expanduser(written)
    file = next((Path(place) for place in (path, folder / path) if os.path.exists(place)), None)
    if file is None:
        raise QjaxError(f"the tensor file {written} does not exist in the working directory or by the list.")
    words = read_text(file, "tensor file").split()
    try:
        with np.errstate(over="ignore"):
            values = np.array(words, np.float32)
    except ValueError as error:
        raise QjaxError(f"{file} must hold decimal numbers separated by spaces ({error!s:.80}).") from error
    if not np.isfinite(values).all():
        raise QjaxError(f"{file} holds NaN or infinity, or a number too large for float32.")

    sizes = list(shape) or [1]
    if sizes[0] is None and None in sizes[1:]:
        sizes[0] = 1
    if sizes.count(None) > 1:
        raise QjaxError(
            f"input {name!r} of shape {tuple(shape)} has several free axes, and a tensor file does "
            "not say how long each is. Use a .npz file."
        )
    fixed = math.prod(size for size in sizes if size is not None)
    is_free = None in sizes
    if not values.size or (values.size % fixed if is_free else values.size != fixed):
        raise QjaxError(
            f"{file} holds {values.size} numbers, but input {name!r} of shape {tuple(shape)} needs "
            f"{fixed}{' or a multiple of it' if is_free else ''}."
        )
    return values.reshape([-1 if size is None else size for size in sizes])
