"""Runs the tutorial and the guides as a reader would: as written, each in an empty folder.

    VENV/bin/python -I tests/manual.py [PAGE ...]

It uses the qjax that this interpreter has installed, and the `qjax` command beside it. Nothing else of the
checkout is imported.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
GUIDES = [DOCS / "tutorial.md", *sorted((DOCS / "guides").glob("*.md"))]
BLOCK = re.compile(r"^ *```(.*?)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
NAMED_FILE = re.compile(r"# (\S+\.yaml)\n")


def run_in_bash(script):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["bash", "-euc", script], env=os.environ | {"PATH": path}, check=True)


def run_page(text, name, namespace, python=exec, shell=run_in_bash, config=None):
    """Runs the blocks in order, in the working folder. One that starts with `# NAME.yaml` is saved there."""
    blocks = list(BLOCK.finditer(text))
    assert 2 * len(blocks) == text.count("```"), "A block is not closed."
    for block in blocks:
        language, code = block.groups()
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(2))  # for tracebacks
            python(compile(lines_above + code, name, "exec"), namespace)
        elif language == "sh":
            shell(code)
        elif language == "yaml":
            if named := NAMED_FILE.match(code):
                Path(named[1]).write_text(code)
            if config:
                config(code)
        else:
            assert language in ("text", "cpp"), "Mark each block as python, sh, yaml, cpp or text."


def main(pages):
    if len(pages) > 1:  # A fresh process for each, so that none leans on another's imports.
        for page in pages:
            subprocess.run([sys.executable, "-I", __file__, page], check=True)
        return
    (page,) = pages
    sys.stdout.reconfigure(line_buffering=True)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run_page(page.read_text(encoding="utf-8"), page, {"__name__": "example"})
    print(f"{page.name}: ok in {time.monotonic() - start:.0f} s, with {sys.modules['qjax'].__path__[0]}")


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]] or GUIDES)
