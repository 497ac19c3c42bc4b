"""What a `.tflite` file says beside its graph, as the entries of an `Interface`."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qjax.errors import QjaxError

Entries = tuple[tuple[str, str | bytes], ...]

# Our names for the parts of a file that have none. Every other entry is a named metadata buffer.
DESCRIPTION = "qjax.description"
SUBGRAPH_NAME = "qjax.subgraph_name"
UNNAMED_BUFFER = "qjax.metadata_buffer"
# The zip archive that follows the flatbuffer, with the labels and vocabularies that TFLITE_METADATA names.
ASSOCIATED_FILES = "qjax.associated_files"

# These describe a file's operators, tensors or bytes, and would be false of an export.
_OF_THE_OLD_BYTES = (
    "min_runtime_version",
    "CONVERSION_METADATA",
    "reduced_precision_support",
    "keep_stablehlo_constant",
    "buffer_location",
    "model_control_dependencies",
    "OfflineMemoryAllocation",
    "COMPRESSION_METADATA",
    "vela_version",
)
_EMPTY_ARCHIVE_BYTES = 22


def text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def read_entries(model: Any, main: Any, content: bytes, buffer: Callable[[int], bytes]) -> Entries:
    """`model` and `main` are the schema's objects for a file and for the subgraph that is read."""
    named = ((text(entry.name), entry.buffer) for entry in model.metadata or ())
    return (
        (DESCRIPTION, text(model.description)),
        (SUBGRAPH_NAME, text(main.name)),
        *((name, buffer(index)) for name, index in named if name not in _OF_THE_OLD_BYTES),
        *(
            (UNNAMED_BUFFER, buffer(i))
            for i in (() if model.metadataBuffer is None else model.metadataBuffer)
        ),
        *((ASSOCIATED_FILES, archive) for archive in _archive(content)),
    )


def _archive(content: bytes) -> Iterable[bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            starts = [member.header_offset for member in archive.infolist()]
            return [content[min(starts, default=-_EMPTY_ARCHIVE_BYTES - len(archive.comment)) :]]
    except zipfile.BadZipFile:
        return []


def buffers(entries: Entries) -> Iterator[tuple[str, bytes]]:
    """The entries that a file keeps in buffers."""
    for name, value in entries:
        if name not in (DESCRIPTION, SUBGRAPH_NAME, ASSOCIATED_FILES):
            yield name, value.encode() if isinstance(value, str) else value


def with_associated_files(content: bytes, entries: Entries) -> bytes:
    """The archive is packed anew, because its offsets count from the start of the whole file."""
    stored = dict(entries).get(ASSOCIATED_FILES)
    if not isinstance(stored, bytes):
        return content
    file = io.BytesIO(content)
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as old, zipfile.ZipFile(file, "a") as new:
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except (zipfile.BadZipFile, zlib.error) as error:
        raise QjaxError(
            f"the files attached to its source are damaged ({error}). Copy or download that model again."
        ) from error
    return file.getvalue()
