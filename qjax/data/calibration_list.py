"""Arm NN's calibration list: rows of `pass id, input binding id, path`, each path a text file of numbers."""

import csv
import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qjax.data.dataset import Examples, Inputs, Reader, Shape, csv_delimiter, read_text, stack
from qjax.errors import QjaxError

_ROW = "pass id, input binding id, path"


class _Row(NamedTuple):
    line: int
    pass_id: int
    binding: int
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
            tensors = {name: _read_tensor(path, row, name, inputs[name]) for name, row in rows.items()}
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


def _rows(path: Path) -> Iterator[_Row]:
    text = read_text(path, "calibration list")
    table = csv.reader(io.StringIO(text), delimiter=csv_delimiter(text), skipinitialspace=True)
    try:
        for cells in table:
            fields = [cell.strip() for cell in cells]
            if not any(fields):
                continue
            where = f"{path}, line {table.line_num}"
            if len(fields) < 3 or any(fields[3:]):  # Spreadsheets add empty cells to a row.
                raise QjaxError(
                    f"{where}: expected 3 fields separated by {table.dialect.delimiter!r} ({_ROW}), "
                    f"found {len(fields)} in {','.join(fields)[:80]!r}."
                )
            for what, field in zip(("pass id", "input binding id"), fields, strict=False):
                if not field.isdecimal():
                    raise QjaxError(
                        f"{where}: the {what} must be a whole number from 0, not {field[:40]!r}. "
                        f"Every row is `{_ROW}`, and there is no header."
                    )
            if not fields[2]:
                raise QjaxError(f"{where}: the path of the tensor file is missing.")
            yield _Row(table.line_num, int(fields[0]), int(fields[1]), fields[2])
    except csv.Error as error:
        raise QjaxError(f"{path}, line {table.line_num}: {error}.") from error


def _passes(path: Path, names: list[str]) -> dict[int, dict[str, _Row]]:
    """The row of each input, by pass id."""
    passes: dict[int, dict[str, _Row]] = {}
    for row in _rows(path):
        if row.binding >= len(names):
            known = ", ".join(f"{binding} is {name!r}" for binding, name in enumerate(names))
            raise QjaxError(f"{path}, line {row.line}: no input has the binding id {row.binding}; {known}.")
        first = passes.setdefault(row.pass_id, {}).setdefault(names[row.binding], row)
        if first is not row:
            raise QjaxError(
                f"{path}, line {row.line}: pass {row.pass_id} already has input {row.binding}, on line "
                f"{first.line}. Give each example a pass id of its own."
            )
    if not passes:
        raise QjaxError(f"The calibration list {path} has no rows. Each is `{_ROW}`.")
    for pass_id, rows in passes.items():
        for binding, name in enumerate(names):
            if name not in rows:
                line = next(iter(rows.values())).line
                raise QjaxError(
                    f"{path}, line {line}: pass {pass_id} has no row for input {binding} ({name!r})."
                )
    return passes


def _read_tensor(path: Path, row: _Row, name: str, shape: Shape) -> np.ndarray:
    where = f"{path}, line {row.line}"
    written = os.path.expanduser(row.path)
    file = next((Path(place) for place in (written, path.parent / written) if os.path.exists(place)), None)
    if file is None:
        raise QjaxError(
            f"{where}: the tensor file {row.path} does not exist in the working directory or by the list."
        )
    try:
        with np.errstate(over="ignore"):
            values = np.array(read_text(file, "tensor file").split(), np.float32)
    except QjaxError as error:
        raise QjaxError(f"{where}: {error}") from error
    except ValueError as error:
        raise QjaxError(
            f"{where}: {file} must hold decimal numbers separated by spaces ({str(error)[:80]})."
        ) from error
    if not np.isfinite(values).all():
        raise QjaxError(f"{where}: {file} holds NaN or infinity, or a number too large for float32.")

    sizes = list(shape) or [1]
    if sizes[0] is None and None in sizes[1:]:
        sizes[0] = 1
    if sizes.count(None) > 1:
        raise QjaxError(
            f"{where}: input {name!r} of shape {tuple(shape)} has several free axes, and a tensor file does "
            "not say how long each is. Use a .npz file."
        )
    fixed = math.prod(size for size in sizes if size is not None)
    is_free = None in sizes
    if not values.size or (values.size % fixed if is_free else values.size != fixed):
        raise QjaxError(
            f"{where}: {file} holds {values.size} numbers, but input {name!r} of shape {tuple(shape)} needs "
            f"{fixed}{' or a multiple of it' if is_free else ''}."
        )
    return values.reshape([-1 if size is None else size for size in sizes])
