"""The data set that users hold, and the reader behind it. A new kind of source is one `Reader`."""

import csv
import hashlib
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qjax.batching.rows import spread
from qjax.data.classes import KnownClasses
from qjax.errors import QjaxError
from qjax.files import checked_file
from qjax.readings.reading import Reading

Examples = dict[str, np.ndarray]
Shape = Sequence[int | None]
Inputs = Mapping[str, Shape]

SINGLE_INPUT = "x"
LABEL = "label"
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir"}


class Reader(ABC):
    """Random access to all the examples of one source."""

    class_folders: Sequence[str] = ()
    ragged = False  # whether its examples are sequences that may differ in length

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: np.ndarray) -> Examples:
        """The examples at `rows`, which is not empty, stacked along a new first axis."""

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        """Bytes that determine the examples at `rows`. Readers that are slow to decode give their files."""
        for start in range(0, len(rows), 64):
            for name, values in sorted(self.read(rows[start : start + 64]).items()):
                yield repr((name, values.dtype.str, values.shape)).encode()
                yield values.tobytes()

    def labelled_for(self, known: KnownClasses) -> "Reader":
        """A reader whose labels depend on more than its own files gives them again, knowing more."""
        return self


class Dataset:
    """Examples in a fixed order, read when they are asked for. `qjax.data.load` makes one.

    A batch is a dict of arrays `[examples, ...]`: the inputs by name, or the single input under "x", and any
    labels under "label". `len(dataset)` is the number of examples, iterating gives batches of 32, and
    `dataset[start:stop:step]` is a data set of those examples.
    """

    def __init__(self, reader: Reader, name: str, rows: np.ndarray | None = None) -> None:
        self._reader = reader
        self._name, self._ragged = name, reader.ragged
        self._rows = np.arange(len(reader)) if rows is None else rows
        if not len(self._rows):
            raise QjaxError(f"The data {name} holds no examples.")

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Dataset({self._name!r}, {len(self)} examples)"

    def __iter__(self) -> Iterator[Examples]:
        return self.batches()

    def __getitem__(self, part: slice) -> "Dataset":
        if not isinstance(part, slice):
            raise TypeError("A data set takes a slice. For single examples, use dataset.take([index]).")
        if not len(self._rows[part]):
            raise QjaxError(
                f"The data {self._name} has {len(self)} examples, and the offset or slice leaves none."
            )
        return Dataset(self._reader, self._name, self._rows[part])

    def take(self, indices: ArrayLike) -> Examples:
        """Reads some examples.

        Args:
            indices: Their places in the data set, `[examples]`.

        Returns:
            One batch, in the order of `indices`.
        """
        positions = np.atleast_1d(indices)
        if not positions.size:
            raise QjaxError(f"A batch of {self._name} needs at least one index.")
        return self._reader.read(self._rows[positions])

    def batches(self, size: int = 32) -> Iterator[Examples]:
        """Goes over all examples in order.

        Args:
            size: The number of examples in a batch. The last may have fewer.

        Returns:
            An iterator over the batches.
        """
        if not isinstance(size, int | np.integer) or size < 1:
            raise QjaxError(f"The batch size must be a whole number and at least 1, not {size!r}.")
        return (self._reader.read(self._rows[start : start + size]) for start in range(0, len(self), size))

    def fingerprint(self) -> str:
        """A hash of the examples as they are now. Moving or touching their files does not change it."""
        digest = hashlib.sha256()
        for piece in self._reader.content(self._rows):
            digest.update(piece)
        return digest.hexdigest()


def labelled_for(data: Any, model: Reading | None, *others: Any, needed: bool = True) -> Any:
    """`data`, with any class folders numbered as the model and the other splits have them.

    Where that is unclear it is refused or, if labels are not `needed`, it has none.
    """
    if not isinstance(data, Dataset):
        return data
    splits = [other._reader.class_folders for other in others if isinstance(other, Dataset)]
    folders = tuple(frozenset(names) for names in splits if len(names) > 1)
    known = KnownClasses(model, folders=folders, if_unclear="refuse" if needed else "ignore")
    return Dataset(data._reader.labelled_for(known), data._name, data._rows)


def held_out(data: Dataset, count: int) -> tuple[Dataset, Dataset | None]:
    """So many examples, always the same and from all over the data, and the rest if there is any."""
    # Unlike that of `default_rng`, this stream is the same in every version of NumPy.
    chosen, rest = np.split(np.random.RandomState(0).permutation(len(data)), [count])
    part = partial(Dataset, data._reader, data._name)
    return part(data._rows[np.sort(chosen)]), part(data._rows[np.sort(rest)]) if rest.size else None


def thinned(data: Dataset, count: int) -> Dataset:
    """At most so many examples, at even distances over all of the data."""
    return Dataset(data._reader, data._name, data._rows[spread(len(data), count)])


def entries_of(folder: Path) -> list[Path]:
    """What a user put in `folder`, without what operating systems leave there."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise QjaxError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    return [
        entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS
    ]


def find_files(folder: Path, suffixes: Container[str], ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Those below `folder`, in sorted path order."""
    real = folder.resolve()
    if real in ancestors:  # A link back to a folder that is being listed.
        return
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from find_files(entry, suffixes, (*ancestors, real))
        elif entry.suffix.lower() in suffixes:
            yield entry


def check_one_input(inputs: Inputs | None, what: str) -> None:
    if inputs is not None and len(inputs) > 1:
        raise QjaxError(
            f"{what} can feed one input, but the model has {', '.join(inputs)}. "
            "Use a .npz file with an array for each."
        )


def stack(examples: Sequence[np.ndarray], origins: Sequence[object], remedy: str) -> np.ndarray:
    """`np.stack`, with an error that says where two examples of different shapes came from."""
    for example, origin in zip(examples, origins, strict=True):
        if example.shape != examples[0].shape:
            raise QjaxError(
                f"{origins[0]} has shape {examples[0].shape} but {origin} has {example.shape}, "
                f"so they cannot share a batch. {remedy}"
            )
    return np.stack(examples)


def read_text(path: str | Path, what: str) -> str:
    """The text of a UTF-8 file, without a byte-order mark and with every line ending as a newline."""
    file = checked_file(path, what)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise QjaxError(f"The {what} {file} is not UTF-8 text. Save it as UTF-8.") from error


def csv_delimiter(text: str) -> str:
    """Judged by the first line alone and outside its quotes, since cells may hold any of them."""
    header = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0])
    most = max(",;\t", key=header.count)
    return "|" if "|" in header and most not in header else most


def csv_rows(path: Path, text: str, advice: str = "", **dialect: Any) -> dict[int, list[str]]:
    """The rows that are not blank, by line number."""
    reader = csv.reader(io.StringIO(text), **dialect)
    try:
        return {reader.line_num: row for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise QjaxError(f"{path}, line {reader.line_num}: {error}. {advice}".rstrip()) from None
