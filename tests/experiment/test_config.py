import numpy as np
import pytest
import yaml

import qjax
from qjax import QjaxError, QjaxWarning
from qjax.experiment import config_file
from qjax.experiment.config import load_experiment
from qjax.experiment.config_file import _BUNDLED
from qjax.experiment.sources import open_sources
from qjax.files import checked_file

HEAD = "model: m.onnx\ndata:\n  calibration: c.npz\n  evaluation: {path: e.npz, limit: 5}\n"
CLEAN = HEAD + "recipes:\n  é.5: {ranges: learned}\n  8:\n"
GRID = {key: list(range(10)) for key in "abcdefghi"}
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(20))
MERGES = ", ".join(f"&m{n + 1} {{<<: [*m{n}, *m{n}]}}" for n in range(40))


def load(folder, text, *overrides, encoding="utf-8"):
    (folder / "c.yaml").write_bytes(text.encode(encoding))
    return load_experiment(folder / "c.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_alike(tmp_path, encoding):
    assert load(tmp_path, CLEAN.replace("\n", "\r\n"), encoding=encoding).tree == load(tmp_path, CLEAN).tree


def test_overrides_and_where_paths_start(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    changes = ["data.evaluation=mine.npz", "recipes.é.5.ranges.learned.steps=7", "recipes.8=null", "seeds=3"]
    _, config, _, (entry,), _ = load(tmp_path, CLEAN, *changes)
    assert (config.model, config.data.calibration.path) == (str(tmp_path / "m.onnx"), str(tmp_path / "c.npz"))
    assert (config.data.evaluation.path, config.data.evaluation.limit) == (str(tmp_path / "here/mine.npz"), 5)
    assert (entry.recipe.ranges.steps, config.seeds) == (7, (3,))


def test_every_path_of_a_source_starts_from_the_config_and_names_stay(tmp_path):
    data = "{path: 'fashion-mnist:test', folder: files, classes: c.txt, labels: /y.npy, tokenizer: 'hf:a/b'}"
    source = load(tmp_path, CLEAN.replace("c.npz", data)).config.data.calibration
    assert (source.path, source.labels, source.tokenizer) == ("fashion-mnist:test", "/y.npy", "hf:a/b")
    assert (source.folder, source.classes) == (str(tmp_path / "files"), str(tmp_path / "c.txt"))


def test_a_misspelled_recipe_in_an_override_is_named(tmp_path):
    with pytest.raises(QjaxError, match="Unknown recipe to drop: '88'"):
        load(tmp_path, CLEAN, "recipes.88=null")
    with pytest.warns(QjaxWarning, match="no recipe '88'"):
        assert len(load(tmp_path, CLEAN, "recipes.88.weights=int4").entries) == 3


def test_a_variable_that_is_not_set_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("MODELS", raising=False)
    with pytest.raises(QjaxError, match="MODELS is not set"):
        checked_file(load(tmp_path, CLEAN, "model=$MODELS/m.onnx").config.model, "model")


def test_aliases_are_expanded_and_interpolations_are_not(tmp_path):
    text = HEAD + "recipes: {a: &a {weights: int4}, b: {<<: *a}}\nenvironment: ['${model}', '${oc.env:PATH}']"
    experiment = load(tmp_path, text)
    assert experiment.tree["recipes"]["b"] == {"weights": "int4"}
    assert experiment.tree["environment"] == ["${model}", "${oc.env:PATH}"]


@pytest.mark.parametrize(
    ("written", "number"), [("0100", 100), ("08", 8), ("1_000", 1000), ("0x10", 16), ("1e3", 1000), ("+7", 7)]
)
def test_numbers_are_decimal_in_a_file_and_in_an_override(tmp_path, written, number):
    text = HEAD + f"recipes: {{a: {{train: {{steps: {written}}}}}, b: }}"
    entries = load(tmp_path, text, f"recipes.b.train.steps={written}").entries
    assert [entry.recipe.train.steps for entry in entries] == [number, number]


@pytest.mark.parametrize(("word", "value"), [("yes", True), ("On", True), ("no", False), ("OFF", False)])
def test_yes_and_no_are_still_booleans(tmp_path, word, value):
    (entry,) = load(tmp_path, HEAD + f"recipes: {{a: {{train: {{keep_codes: {word}}}}}}}").entries
    assert entry.recipe.train.keep_codes is value


def test_names_stay_as_typed_and_survive_the_resolved_config(tmp_path):
    names = ["4:8", "1e-3", "0.001", "0100", "08", "1_000", "1.10", "2024-01-02", "no", "0o17", "=", ".5"]
    data = f"data:\n  evaluation: {{path: 007, classes: [{', '.join(names)}], columns: {{label: 1.50}}}}\n"
    text = "model: 1e3\n" + data + "recipes:\n" + "".join(f"  {name}:\n" for name in names)
    changes = ["data.train=010", "data.train.classes=[off, 01]", "recipes.1e-3.train.learning_rate=1e-5"]
    _, config, tree, entries, _ = load(tmp_path, text, *changes)
    evaluation, train = config.data.evaluation, config.data.train
    assert [entry.name for entry in entries] == list(evaluation.classes) == names
    assert (config.model, evaluation.path) == (str(tmp_path / "1e3"), str(tmp_path / "007"))
    assert (evaluation.columns, train.path[-4:], train.classes) == ({"label": "1.50"}, "/010", ("off", "01"))
    tree["environment"] = names
    assert load(tmp_path, config_file.dump(tree)).tree == yaml.safe_load(config_file.dump(tree)) == tree


def test_shards_split_a_grid(tmp_path):
    sweep = "seeds: [0, 1]\nrecipes: {g: {sweep: {weights: [int4, int8], train.steps: [1, 2, 3]}}}"
    experiment = load(tmp_path, HEAD + sweep)
    assert experiment.entries[1].name == "g[weights=int4, train.steps=2]"
    assert experiment.entries[1].recipe.train.steps == 2
    parts = [(entry.name, seed) for index in range(5) for entry, seed in experiment.rows((index, 5))]
    assert len(parts) == len(set(parts)) == 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "seed: [1]", "Did you mean 'seeds'"),
        (CLEAN + "  a: {exprt: onnx}", "Recipe 'a'.*Did you mean 'export'"),
        (CLEAN + "  a: {weights: unit8}", "Did you mean 'uint8'"),
        (CLEAN.replace("limit", "limt"), "Did you mean 'limit'"),
        (CLEAN + "  8: {}", "line 8: duplicate key '8'"),
        (CLEAN + "  a: {train: {steps: 1:30}}", "valid integer.*1:30"),
        (CLEAN + "  [a]: {}", "line 8: expected a scalar"),
        (CLEAN + "\ta: {}", "line 8.*not tabs"),
        (CLEAN + "seeds: 0,1", "Give a list"),
        (CLEAN + "  a: {target: [litert]}", "Unknown target"),
        (CLEAN + "seeds: [1, 1]", "once"),
        (CLEAN + f"  a: {{sweep: {GRID}}}", "limit is 1,000"),
        ("- a", "must hold a mapping"),
        ("a: " + "[" * 33 + "]" * 33, "more than 32 levels"),
        ("a: " + "[" * 100_000, "nest"),
        (ALIASES, "more than 10,000 values"),
        (f"a: &a {'x' * 2**19}\nb: [*a, *a]", "more than 1,048,576 characters"),
        (f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "more than 32 levels"),
        ("a: &a [b, *a]", "32 levels of nesting, with any aliases expanded"),
        (CLEAN + f"  a: {{sweep: {{{'a.' * 500}a: [1]}}}}", "nests deeper than 32"),
        ("a: [" + "1," * 2**18 + "]", "more than 10,000 values"),
        (f"a: {{<<: [&m0 {{k: 1}}, {MERGES}]}}", "more than 10,000 values"),
        ("a: !!bool x", "tag"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_configs_name_the_cause(tmp_path, text, message):
    with pytest.raises(QjaxError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize("name", sorted(file.stem for file in _BUNDLED.glob("*.yaml")))
def test_bundled_configs_load_by_name(name):
    assert load_experiment(name).entries


def test_shapes_constants_and_state_reach_the_model(tmp_path):
    x = np.ones((2, 3), np.float32)
    model = qjax.trace(lambda _, x, h, gain: x * gain + h, {}, x, x, np.float32(1))
    (first, state, gain), (output,) = model.inputs, model.outputs
    qjax.save(model, tmp_path / "m.safetensors")
    np.savez(tmp_path / "e.npz", **{first: x, state: x})
    text = (
        "model: m.safetensors\ndata: {evaluation: e.npz}\nmetric: sqnr\nrecipes: {a: }\n"
        f"shapes: {{{first}: 1x3}}\nconstants: {{{gain}: 2}}\nstate: {{{state}: {output}}}\n"
    )
    graph = open_sources(load(tmp_path, text).config).model.graph
    assert graph.input_shapes == {first: (1, 3), state: (1, 3)} and graph.state == ((state, output),)
    with pytest.raises(QjaxError, match=r"shapes.*1x3x48x192"):
        load(tmp_path, text.replace("1x3", "wide"))
