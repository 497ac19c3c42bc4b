"""The manual's examples run, and its links lead somewhere.

A page's blocks run in order, in one folder and one namespace. Both start with what `tests/reader.py` brings.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer
import yaml

from qjax.cli.app import app, main
from qjax.experiment.config import load_experiment
from tests.loose import loose
from tests.reader import bring

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(.*?)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# Commands that hold one of these are checked, but not run.
NOT_RUN = {
    "make ": "installs packages",
    "pytest ": "is this suite",
    "python experiments/": "needs outside models and data",
    "--device gpu": "needs a GPU",
    "--coordinator": "needs several hosts",
}
# Commands that hold one of these run with a further override, because each recipe takes long to compile.
SHORTENED = {
    "run digits": "recipes={w4a8: {weights: int4}}",
    "run my.yaml": "recipes.w4a4-learned=null",
}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def brought(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return folder, bring(folder)


def run_command(line):
    words = shlex.split(line, comments=True)
    if any(part in line for part in NOT_RUN):
        check_command(words)
    elif words:
        assert words[0] == "qjax", f"Add to NOT_RUN, with the reason: {line}"
        with pytest.raises(SystemExit) as stop:
            main(words[1:] + [override for part, override in SHORTENED.items() if part in line])
        assert stop.value.code == 0, line


def check_command(words):
    """Its subcommand, make target, script or folder exists, and takes these flags."""
    while "=" in words[0]:  # an environment variable
        words = words[1:]
    program, subject, *arguments = words
    if program == "qjax":
        typer.main.get_command(app).commands[subject].make_context(subject, arguments)
    elif program == "make":
        assert f"\n{subject}:" in (ROOT / "Makefile").read_text()
    else:
        assert (ROOT / subject).exists()
        for flag in (word for word in arguments if word.startswith("--")):
            assert f'"{flag}"' in (ROOT / subject).read_text()


def load_config(text):
    """A block that starts with `# NAME.yaml` is saved for later commands. Any other is a part of a config."""
    if named := re.match(r"# (\S+\.yaml)\n", text):
        file = Path(named[1])
    else:
        rest = {"model": "model.onnx", "data": {"evaluation": "test.npz"}, "recipes": {"default": {}}}
        file = Path("part.yaml")
        text += "".join(yaml.dump({key: rest[key]}) for key in rest.keys() - yaml.safe_load(text).keys())
    file.write_text(text)
    for _, source in load_experiment(file).config.data:
        assert source is None or source.open().take([0])


@pytest.mark.long
@every_page
def test_examples_run(page, brought, tmp_path, monkeypatch):
    folder, variables = brought
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "reader"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    text = page.read_text()
    # A page that imports qjax itself is whole, and must not lean on the reader's variables.
    namespace = {"__name__": "example"} | ({} if "\nimport qjax" in text else variables)
    blocks = list(BLOCK.finditer(text))
    assert 2 * len(blocks) == text.count("```")
    for block in blocks:
        language, code = block.groups()
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(2))  # for tracebacks
            # The examples are a user's code, under JAX's default settings.
            loose(exec)(compile(lines_above + code, page, "exec"), namespace)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
        elif language == "yaml":
            load_config(code)
        else:
            assert language == "text", "Mark each block as python, sh, yaml or text."


@every_page
def test_commands_and_recipes_in_the_prose_are_valid(page):
    text = BLOCK.sub("", page.read_text())
    for line in re.findall(r"`((?:\w+=\w+ )?(?:qjax run|make|python) [^`]+)`", text):
        check_command(shlex.split(line))
    for name in re.findall(r"qjax run ([\w-]+)`", text):
        load_experiment(name)
    for recipe in re.findall(r"`(\{(?:preset|weights): [^`]+)`", text):
        load_experiment("digits", [f"recipes={{shown: {recipe}}}"])


@every_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"`[^`\n]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
