"""The manual's examples run, and its links lead somewhere.

A page's blocks run in order, in one folder and one namespace. The tutorial and the guides start with nothing,
and the other pages with what `tests/reader.py` brings.
"""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import typer
import yaml

from qjax.cli.app import app, main
from qjax.experiment.config import load_experiment
from tests.flax_nnx import import_nnx
from tests.loose import loose
from tests.manual import BLOCK, DOCS, GUIDES, NAMED_FILE, run_page
from tests.reader import bring

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# Commands that hold one of these are checked, but not run.
NOT_RUN = {
    "make ": "installs packages",
    "pytest ": "is this suite",
    "python experiments/": "needs outside models and data",
    "--device gpu": "needs a GPU",
    "--coordinator": "needs several hosts",
}
# The real language model takes a download and minutes, so here a tiny one stands in for it.
STAND_INS = {
    '"hf:HuggingFaceTB/SmolLM2-135M"': '"{folder}/my-llama"',
    'from_pretrained("HuggingFaceTB/SmolLM2-135M")': 'from_file("{folder}/my-llama/tokenizer.json")',
    "length=256": "length=16",
    "prompt, 16": "prompt, 2",
}
COMMANDS = typer.main.get_command(app).commands


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def brought(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return folder, bring(folder)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    # The examples are a user's code, under JAX's default settings.
    return partial(run_page, python=loose(exec), shell=run_commands, config=load_config)


def run_commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if any(part in line for part in NOT_RUN):
            check_command(words)
        elif words:
            assert words[0] == "qjax", f"Add to NOT_RUN, with the reason: {line}"
            with pytest.raises(SystemExit) as stop:
                main(words[1:])
            assert stop.value.code == 0, line


def check_command(words):
    """Its subcommand, make target, script or folder exists, and takes these flags."""
    while "=" in words[0]:  # an environment variable
        words = words[1:]
    program, subject, *arguments = (word for word in words if word != "-I")
    if program == "qjax":
        COMMANDS[subject].make_context(subject, arguments)
    elif program == "make":
        assert f"\n{subject}:" in (ROOT / "Makefile").read_text()
    else:
        assert (ROOT / subject).exists()
        for flag in (word for word in arguments if word.startswith("--")):
            assert f'"{flag}"' in (ROOT / subject).read_text()


def load_config(text):
    """A block that starts with `# NAME.yaml` has been saved. Any other is a part of a config."""
    if named := NAMED_FILE.match(text):
        file = Path(named[1])
    else:
        rest = {"model": "model.onnx", "data": {"evaluation": "test.npz"}, "recipes": {"default": {}}}
        file = Path("part.yaml")
        text += "".join(yaml.dump({key: rest[key]}) for key in rest.keys() - yaml.safe_load(text).keys())
        file.write_text(text)
    for _, source in load_experiment(file).config.data:
        assert source is None or source.open().take([0])


@pytest.mark.long
@for_each(GUIDES)
def test_a_guide_runs_in_an_empty_folder(page, brought, run):
    text = page.read_text()
    for real, tiny in STAND_INS.items():
        text = text.replace(real, tiny.format(folder=brought[0]))
    run(text, page, {"__name__": "example"})


@pytest.mark.long
@for_each([page for page in PAGES if page not in GUIDES and "```" in page.read_text()])
def test_examples_run(page, brought, run, tmp_path):
    folder, variables = brought
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    text = page.read_text()
    if "from flax import nnx" in text:
        import_nnx()
    # A page that imports qjax itself is whole, and must not lean on the reader's variables.
    run(text, page, {"__name__": "example"} | ({} if "\nimport qjax" in text else variables))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_cli_page_explains_each_flag_of_a_command_and_no_other(name):
    section = (DOCS / "cli.md").read_text().split(f"\n## qjax {name}\n")[1].split("\n## ")[0]
    options = [option for option in COMMANDS[name].params if option.param_type_name == "option"]
    flags = {flag for option in options for flag in option.opts + option.secondary_opts}
    assert set(re.findall(r"`(--?[a-z][a-z-]*)", BLOCK.sub("", section))) == flags


@for_each(PAGES)
def test_commands_and_recipes_in_the_prose_are_valid(page):
    text = BLOCK.sub("", page.read_text())
    for line in re.findall(r"`((?:\w+=\w+ )?(?:qjax run|make|python) [^`]+)`", text):
        check_command(shlex.split(line))
    for name in re.findall(r"qjax run ([\w-]+)`", text):
        load_experiment(name)
    for recipe in re.findall(r"`(\{(?:preset|weights): [^`]+)`", text):
        load_experiment("digits", [f"recipes={{shown: {recipe}}}"])


@for_each(PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"`[^`\n]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
