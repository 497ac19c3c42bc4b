"""NumPy files as data sets. Nothing is ever unpickled."""

import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from qjax.batching.forms import attempt
from qjax.batching.rows import row_shapes
from qjax.data.dataset import LABEL, SINGLE_INPUT, Examples, Inputs, Reader, check_one_input, read_text
from qjax.data.preprocess import Preprocess, prepare_array
from qjax.errors import QjaxError, blaming, unknown
from qjax.files import checked_file
from qjax.graph.graph import Graph
from qjax.graph.state import frames_of
from qjax.limits import check_tensor

_LABEL_NAMES = (LABEL, "labels", "y")
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, tokenize.TokenError)
_ARCHIVE_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class ArrayReader(Reader):
    """Arrays, in memory or mapped, whose first axis counts the examples."""

    def __init__(self, arrays: Mapping[str, np.ndarray], origin: object) -> None:
        for name, values in arrays.items():
            if values.dtype.kind not in "biuf":
                raise QjaxError(f"{name!r} in {origin} has dtype {values.dtype}. Store real numbers.")
            if values.ndim == 0:
                raise QjaxError(
                    f"{name!r} in {origin} is one number. Its first axis must count the examples."
                )
            check_tensor(f"An example of {name!r} in {origin}", values.shape[1:])
            check_tensor(f"The first axis of {name!r} in {origin}", values.shape[:1])
        if len({len(values) for values in arrays.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(values)}" for name, values in arrays.items())
            raise QjaxError(
                f"The arrays of {origin} differ in their number of examples: {lengths}. "
                "The first axis of each must count them."
            )
        self._arrays = dict(arrays)
        labels = self._arrays.get(LABEL)
        if labels is not None and labels.shape[1:] == (1,) and labels.dtype.kind in "iu":
            self._arrays[LABEL] = labels[:, 0]  # Keras stores class indices as a column.

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def read(self, rows: np.ndarray) -> Examples:
        return {
            name: np.asarray(values[rows], values.dtype.newbyteorder("="))
            for name, values in self._arrays.items()
        }


class PreparedReader(Reader):
    """Another reader's arrays after `Preprocess`."""

    def __init__(self, reader: Reader, steps: Preprocess, inputs: Inputs | None, origin: object) -> None:
        self._reader, self._origin = reader, origin
        first = reader.read(np.array([0]))
        names = [name for name in first if name != LABEL]
        shapes = dict(inputs or {})
        if len(names) == len(shapes) == 1:
            shapes[names[0]] = next(iter(shapes.values()))
        if steps.input is not None and steps.input not in (*names, *shapes):
            raise unknown("input to preprocess", steps.input, dict.fromkeys((*names, *shapes)))
        if len(names) > 1 and steps.input is None and steps != Preprocess():
            raise QjaxError(
                f"{origin} has several inputs ({', '.join(names)}). Name one in preprocess, under `input`."
            )
        chosen = names[0] if len(names) == 1 else steps.input
        self._plans = {name: (steps if name == chosen else Preprocess(), shapes.get(name)) for name in names}
        self._prepare(first)  # Steps that do not suit the data fail now, not in the middle of a run.

    def __len__(self) -> int:
        return len(self._reader)

    def read(self, rows: np.ndarray) -> Examples:
        return self._prepare(self._reader.read(rows))

    def _prepare(self, batch: Examples) -> Examples:
        with blaming(f"Cannot preprocess {self._origin}"):
            return batch | {name: prepare_array(batch[name], *plan) for name, plan in self._plans.items()}


def read_npy(path: Path, inputs: Inputs | None, labels: str | None) -> ArrayReader:
    """One memory-mapped input, with the labels of a separate file, if any."""
    check_one_input(inputs, f"The array in {path}")
    return _with_labels({SINGLE_INPUT: map_npy(path, "data file")}, path, labels)


def read_npz(
    path: Path,
    inputs: Inputs | None,
    labels: str | None,
    names: Mapping[str, str] | None,
    graph: Graph | None = None,
) -> ArrayReader:
    """The inputs and labels of an archive. `names` maps a batch's keys to the arrays that hold them."""
    file = checked_file(path, "data file")
    with _reading(file, ".npz"), file.open("rb") as raw, zipfile.ZipFile(raw) as archive:
        stored = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if graph and dict(graph.state).keys().isdisjoint(names or stored):  # it holds sequences
            inputs = row_shapes(graph := frames_of(graph))
        names = names or _choose_arrays(stored, inputs, file)
        for name in names.values():
            if name not in stored:
                raise unknown(f"array in {file}:", name, stored)
        if set(names) == {LABEL}:
            raise QjaxError(f"`arrays` names only the labels of {file}. Name the input too, as x.")
        arrays = {key: _read_member(raw, archive, f"{name}.npy") for key, name in names.items()}
    return _with_labels(_by_rows(arrays, graph), file, labels)


def _by_rows(arrays: Examples, graph: Graph | None) -> Examples:
    """One number serves every example, and arrays that only fit as a call of the model are read as one."""
    if graph and attempt(graph, arrays, stored=True) is None and (rows := attempt(graph, arrays)):
        return {name: np.broadcast_to(x, (len(rows), *x.shape[1:])) for name, x in rows.arrays.items()}
    count = next((len(x) for name, x in arrays.items() if x.ndim and name != LABEL), None)
    numbers = (name for name, x in arrays.items() if count and not x.ndim and name != LABEL)
    return arrays | {name: np.broadcast_to(arrays[name], (count or 0,)) for name in numbers}


def _choose_arrays(stored: list[str], inputs: Inputs | None, file: Path) -> dict[str, str]:
    wanted = list(inputs or ())
    label = next((name for name in _LABEL_NAMES if name in stored and name not in wanted), None)
    others = [name for name in stored if name != label]
    if wanted and set(wanted) <= set(others):
        chosen = {name: name for name in wanted}
    elif len(wanted) <= 1 and len(others) == 1:
        chosen = {SINGLE_INPUT: others[0]}
    elif len(wanted) == 1 and SINGLE_INPUT in others:
        chosen = {SINGLE_INPUT: SINGLE_INPUT}
    elif not wanted and others:
        chosen = {name: name for name in others}
    else:
        needed = f"the model needs {', '.join(wanted)}" if wanted else "no input is among them"
        raise QjaxError(
            f"{file} holds the arrays [{', '.join(stored)}], but {needed}. Name the arrays after the inputs "
            "(a single one may be x) and the labels y, or say which is which with the option `arrays`."
        )
    return chosen if label is None else chosen | {LABEL: label}


def _read_member(raw: BinaryIO, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Maps an array that `np.savez` stored as it is. A compressed one can only be read whole."""
    member = archive.getinfo(name)
    with archive.open(member) as stream:
        # Opening a member leaves the archive's own file at its first byte, as the magic confirms.
        source = raw if member.compress_type == zipfile.ZIP_STORED else stream
        start, is_first_version = source.tell(), npy.read_magic(source) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(source)
        size, stored = math.prod(shape) * dtype.itemsize, member.file_size - (source.tell() - start)
        if source is raw and not dtype.hasobject and 0 < size == stored:
            return np.memmap(raw.name, dtype, "r", raw.tell(), shape, "F" if fortran_order else "C")
        check_tensor(f"Only an array that is not compressed may be so large: {name} in {raw.name}", shape)
        if size > stored and not dtype.hasobject:
            raise ValueError(f"{name} has {stored:,} bytes, and its shape needs {size:,}")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def map_npy(path: str | Path, what: str) -> np.ndarray:
    file = checked_file(path, what)
    with _reading(file, ".npy"):
        return npy.open_memmap(file, mode="r")


def _with_labels(arrays: dict[str, np.ndarray], path: Path, labels: str | None) -> ArrayReader:
    if labels is None:
        return ArrayReader(arrays, path)
    if labels.lower().endswith(".npy"):
        return ArrayReader(arrays | {LABEL: map_npy(labels, "labels file")}, f"{path} and {labels}")
    indices = []
    for number, line in enumerate(read_text(labels, "labels file").split("\n"), start=1):
        if text := line.strip():
            if not text.isdecimal():
                raise QjaxError(f"{labels}, line {number}: expected one class index, found {text[:40]!r}.")
            indices.append(int(text))
    return ArrayReader(arrays | {LABEL: np.array(indices)}, f"{path} and {labels}")


@contextmanager
def _reading(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except QjaxError:
        raise
    except MemoryError as error:
        raise QjaxError(f"{file} does not fit in memory. Save it uncompressed, with np.savez.") from error
    except _DAMAGE + _ARCHIVE_DAMAGE as error:
        if "Object arrays" in str(error) or "Python objects" in str(error):
            raise QjaxError(
                f"{file} holds pickled Python objects, which qjax never loads. Save arrays of numbers."
            ) from error
        raise QjaxError(
            f"{file} is truncated, damaged or not a {kind} file ({error}). Copy or save it again."
        ) from error
