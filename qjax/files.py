"""Checks on the files that a user names, and writing that cannot leave half a file behind."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qjax.errors import QjaxError

_LFS_POINTER = b"version https://git-lfs"


def as_path(path: object, what: str) -> Path:
    """What a user gave as a path, with `~` expanded. `what` names the file in errors: "model"."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise QjaxError(f"Give the path of the {what}, not {path!r:.60}.")
    return Path(os.path.expanduser(text))


def format_suffix(path: str | os.PathLike[str]) -> str:
    """The suffix that says a model file's format. QONNX's may come before .onnx, which its tools expect."""
    return ".qonnx" if Path(path).name.lower().endswith(".qonnx.onnx") else Path(path).suffix.lower()


def checked_file(path: str | os.PathLike[str], what: str) -> Path:
    """`path`, once it is known to be a readable file with content. `what` names it in errors: "model"."""
    file = as_path(path, what)
    try:
        if file.is_dir():
            raise QjaxError(f"The {what} {file} is a folder. Name a file.")
        if file.exists() and not file.is_file():  # Looking at the start of a pipe would use it up.
            raise QjaxError(f"The {what} {file} is a pipe or a device. Save it to a file first.")
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except FileNotFoundError:
        where = "" if file.is_absolute() else f" (the working directory is {Path.cwd()})"
        unset = [name for name in re.findall(r"\$\{?(\w+)", str(file)) if name not in os.environ]
        advice = f"The environment variable {unset[0]} is not set." if unset else "Check the path."
        raise QjaxError(f"The {what} {file} does not exist{where}. {advice}") from None
    except OSError as error:
        raise QjaxError(f"Cannot read the {what} {file}: {error.strerror}.") from error
    if not start:
        raise QjaxError(f"The {what} {file} is empty. Copy or download it again.")
    if start == _LFS_POINTER:
        raise QjaxError(
            f"The {what} {file} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository."
        )
    return file


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the block succeeds, and is removed if it fails.

    Missing parent folders are made. The temporary path has the same suffix, since many writers choose a
    format by it.
    """
    target = as_path(path, "file to write")
    temporary = target.parent / f".partial-{secrets.token_hex(6)}{target.suffix}"
    try:
        if target.is_dir():
            raise QjaxError(f"Cannot write {target}: it is a folder. Name a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise QjaxError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_write(path) as file:
        file.write_text(text, encoding="utf-8", errors="replace")
