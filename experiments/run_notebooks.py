"""Executes the notebooks beside this file, and fails if a cell raises or prints a path of this machine.

python experiments/run_notebooks.py [--write] [NOTEBOOK ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. It runs in an empty folder, so that it leaves no file behind."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True).execute(cwd=scratch)
    texts = [
        text
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        for kind, text in {"text/plain": output.get("text", ""), **output.get("data", {})}.items()
        if kind.startswith("text/")
    ]
    for place in (f"{FOLDER.parent}/", f"{sys.prefix}/", f"{tempfile.gettempdir()}/"):
        if leaks := [text for text in texts if place in text]:
            sys.exit(f"{path.name} prints a path under {place}:\n{leaks[0]}")
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--write", action="store_true", help="store the new outputs in the notebooks")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        notebook = execute(path)
        if arguments.write:
            nbformat.write(notebook, path)
        print(f"{path.name}: ok", flush=True)


if __name__ == "__main__":
    main()
