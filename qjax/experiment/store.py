"""A results folder, which several runs of one experiment may share and any of them may be killed in.

Each file is replaced whole. A row is stored after its models, and counts only while all are unchanged.
"""

import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qjax.errors import QjaxError
from qjax.experiment import fingerprint
from qjax.experiment.report import Row, jsonable, write_json
from qjax.files import atomic_write, write_text

_FILE_COLUMNS = ("model", "export")
_PAGE, _PAGE_HASH = "report.html", "report.hash"


class Store:
    """Rows by the hash of what they depend on. The system frees the locks of a process that dies."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, folder / ".state"
        self._finished: dict[str, Row] = {}
        try:
            self.state.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QjaxError(f"Cannot make the results folder {folder}: {error.strerror}.") from error

    def lock(self, name: str) -> FileLock:
        return FileLock(self.state / "locks" / f"{name}.lock")

    @contextmanager
    def running(self, experiment: str) -> Iterator[None]:
        """Refuses the folder while another experiment is writing to it."""
        own = self.lock(f"run-{experiment}-{secrets.token_hex(6)}")
        with self.lock("folder"):
            for file in self.state.glob("locks/run-*.lock"):
                try:
                    with FileLock(file, timeout=0):
                        pass
                    file.unlink(missing_ok=True)
                except Timeout:
                    if not file.name.startswith(f"run-{experiment}-"):
                        raise QjaxError(
                            f"Another experiment is running in {self.folder}. Wait, or give another --out."
                        ) from None
            own.acquire()
        try:
            yield
        finally:
            own.release()

    def model_file(self, recipe: str, seed: int, suffix: str) -> Path:
        """A name that is not plain lower case gets a hash, so that no two meet on any file system."""
        plain = re.sub(r"[^a-z0-9_-]+", "-", recipe.lower()).strip("-")[:80] or "recipe"
        if plain != recipe:
            plain += "-" + hashlib.sha256(recipe.encode(errors="replace")).hexdigest()[:8]
        return self.folder / "models" / f"{plain}-seed{seed}.{suffix}"

    def checkpoints(self, key: str) -> Path:
        return self.state / "checkpoints" / key

    def put(self, key: str, row: Row) -> None:
        write_json(self.state / "rows" / f"{key}.json", {"row": row, "hash": self._hash(row)})

    def get(self, key: str) -> Row | None:
        """The stored row, unless it or one of its files is missing or damaged."""
        if key in self._finished:
            return self._finished[key]
        try:
            stored = json.loads((self.state / "rows" / f"{key}.json").read_bytes())
            row = stored["row"]
            if stored["hash"] != self._hash(row):
                return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        if not row.get("error"):
            self._finished[key] = row
        return row

    def put_page(self, write: Callable[[Path], None]) -> None:
        """Writes the page of the present results, and keeps a copy of it."""
        write(self.state / _PAGE)
        write_text(self.state / _PAGE_HASH, self._page_hash())
        self.restore_page()

    def restore_page(self) -> bool:
        """Copies the kept page into the folder. If it is stale or damaged, the folder is left with none."""
        try:
            is_current = (self.state / _PAGE_HASH).read_text(errors="replace") == self._page_hash()
        except OSError:
            is_current = False
        if is_current:
            with atomic_write(self.folder / _PAGE) as file:
                shutil.copyfile(self.state / _PAGE, file)
        else:
            (self.folder / _PAGE).unlink(missing_ok=True)
        return is_current

    def _page_hash(self) -> str:
        return fingerprint.of_files([self.folder / "results.json", self.state / _PAGE])

    def _hash(self, row: Row) -> str:
        files = (self.folder / row[column] for column in _FILE_COLUMNS if row.get(column))
        return fingerprint.of_values(jsonable(row), fingerprint.of_files(files))
