"""The validated config of an experiment. docs/configs.md describes each key."""

import copy
import importlib
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt

from qjax.data.source import Source, described, is_name
from qjax.errors import QjaxError, blaming, unknown, warn
from qjax.experiment.config_file import find_config, parse_override, read_tree, set_key
from qjax.formats import EXPORT_TARGETS
from qjax.limits import MAX_ROWS
from qjax.metrics.definitions import NAMES as METRICS
from qjax.options import Options
from qjax.passes.pinning import parse_shape
from qjax.recipe import Recipe
from qjax.recipe.recipe import OutputKinds
from qjax.zoo import inputs as zoo_inputs
from qjax.zoo.training import ZooTraining

_SOURCE_PATHS = ("path", "labels", "classes", "folder", "tokenizer")

Seed = Annotated[StrictInt, Field(ge=0, lt=2**32)]
Shape = Annotated[
    tuple[StrictInt | None, ...], BeforeValidator(lambda x: parse_shape(x) if isinstance(x, str) else x)
]
AnySource = Annotated[Source, PlainValidator(described)]


class Zoo(Options):
    zoo: Annotated[str, AfterValidator(lambda name: zoo_inputs(name) and name)]
    train: ZooTraining = ZooTraining()
    seed: Seed = 0


class Python(Options):
    """`module:function`. The module is looked for in `folder`, and then wherever Python looks."""

    python: str
    folder: str = "."

    def function(self) -> Callable[..., Any]:
        module, name = self._module(), self.python.rpartition(":")[2]
        if not callable(function := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise unknown(f"function in {module.__name__}:", name, known)
        return function

    def files(self) -> list[Path]:
        """The module's file, and those of the user's other modules that have been imported from beside it."""
        own = Path(getattr(self._module(), "__file__", None) or self.folder)
        others = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        near = [Path(file) for file in loaded if isinstance(file, str) and file.startswith(str(own.parent))]
        theirs = {file for file in near if not any(map(file.is_relative_to, others))}
        return sorted(file for file in {own, *theirs} if file.is_file())

    def _module(self) -> Any:
        module, _, function = self.python.rpartition(":")
        if not all(part.isidentifier() for part in (*module.split("."), function)):
            raise QjaxError(f'Write python as "module:function", as in "models:build", not {self.python!r}.')
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
        try:
            return importlib.import_module(module.removesuffix(".py"))
        except (ImportError, SyntaxError) as error:
            raise QjaxError(f"Cannot import {module!r} from {self.folder}: {error}.") from error


class Data(Options):
    calibration: AnySource | None = None
    train: AnySource | None = None
    evaluation: AnySource


def _model(choice: Any) -> Any:
    if isinstance(choice, Mapping) and "python" in choice:
        return Python(**choice)
    if isinstance(choice, Mapping):
        return Zoo(**choice)
    if not isinstance(choice, str):
        raise QjaxError('Give a file, "hf:NAME", {zoo: NAME} or {python: "module:function"}.')
    return choice


def _metric(choice: Any) -> Any:
    if isinstance(choice, Mapping):
        return Python(**choice)
    if choice is not None and choice not in METRICS:
        raise unknown("metric", choice, METRICS)
    return choice


def _seeds(seeds: Any) -> Any:
    seeds = [seeds] if isinstance(seeds, int) else seeds
    if not isinstance(seeds, list | tuple):
        raise QjaxError(f"Give a list of whole numbers, as in seeds=[0,1], not {seeds!r:.60}.")
    if len(set(map(repr, seeds))) < len(seeds):
        raise QjaxError("Each seed may be given once.")
    return seeds


class Entry(NamedTuple):
    """A recipe to run. `sweep` names the config's entry if this is a point of its grid."""

    name: str
    recipe: Recipe
    export: str | None = None  # a key of `EXPORT_TARGETS`
    sweep: str | None = None


class Config(Options):
    """`environment` is what a run adds to its resolved config. It is ignored, so that the file runs again."""

    model: Annotated[str | Zoo | Python, PlainValidator(_model)]
    as_float: bool = False
    signature: str | None = None
    shapes: dict[str, Shape] = {}  # noqa: RUF012
    constants: dict[str, Any] = {}  # noqa: RUF012
    state: dict[str, str] = {}  # noqa: RUF012
    output_kinds: OutputKinds = {}  # noqa: RUF012
    data: Data
    metric: Annotated[str | Python | None, PlainValidator(_metric)] = None
    seeds: Annotated[tuple[Seed, ...], BeforeValidator(_seeds), Field(min_length=1)] = (0,)
    recipes: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    environment: Any = None

    @property
    def user_code(self) -> list[Python]:
        return [choice for choice in (self.model, self.metric) if isinstance(choice, Python)]

    def entries(self) -> list[Entry]:
        """Every recipe, with sweeps spelled out."""
        grids = {}
        for name, fields in self.recipes.items():
            with blaming(f"Recipe {name!r}"):
                grids[name] = _grid(fields or {})
        rows = len(self.seeds) * sum(math.prod(map(len, grid.values())) for grid in grids.values())
        if rows > MAX_ROWS:
            raise QjaxError(f"The config has {rows:,} rows, and the limit is {MAX_ROWS:,}. Split the sweep.")
        for code in self.user_code:  # it may define passes and methods that recipes name
            code.function()
        entries: dict[str, Entry] = {}
        for name, grid in grids.items():
            for values in itertools.product(*grid.values()):
                entry = _entry(name, self.recipes[name] or {}, dict(zip(grid, values, strict=True)))
                if entries.setdefault(entry.name, entry) is not entry:
                    raise QjaxError(f"There are two recipes called {entry.name!r}. Remove one.")
        return list(entries.values())


class Experiment(NamedTuple):
    """A config, and the same as plain data with its overrides applied and its paths absolute."""

    name: str
    config: Config
    tree: dict[str, Any]
    entries: list[Entry]

    def rows(self, shard: tuple[int, int] = (0, 1)) -> list[tuple[Entry, int]]:
        """The recipe and seed of each row in shard i of n."""
        return list(itertools.product(self.entries, self.config.seeds))[shard[0] :: shard[1]]


def load_experiment(source: str | Path, overrides: Sequence[str] = ()) -> Experiment:
    """Reads and checks a config. It opens no model and no data."""
    file = find_config(source)
    tree = read_tree(file)
    _spell_out_sources(tree)
    overridden = [_override(tree, *parse_override(text)) for text in overrides]
    with blaming(file):
        _anchor_paths(tree, file.absolute().parent, overridden)
        config = Config(**tree)
        return Experiment(file.stem, config, tree, config.entries())


def _sources(tree: dict[str, Any]) -> dict[str, Any]:
    return tree["data"] if isinstance(tree.get("data"), dict) else {}


def _spell_out_sources(tree: dict[str, Any]) -> None:
    sources = _sources(tree)
    sources |= {use: {"path": source} for use, source in sources.items() if isinstance(source, str)}


def _override(tree: dict[str, Any], key: str, value: Any) -> tuple[str, ...]:
    if key.startswith("data.") and key.count(".") == 1 and isinstance(value, str):
        key += ".path"  # another file keeps the config's preprocessing
    recipes = list(tree["recipes"]) if isinstance(tree.get("recipes"), dict) else []
    parts = set_key(tree, key, value)
    if parts[0] == "recipes" and len(parts) == 2 and value is None:
        if parts[1] not in recipes:
            raise unknown("recipe to drop:", parts[1], recipes)
        del tree["recipes"][parts[1]]
    elif parts[0] == "recipes" and len(parts) > 2 and parts[1] not in recipes:  # it may be a misspelling
        warn(f"The config has no recipe {parts[1]!r}, so the override {key} adds one.")
    _spell_out_sources(tree)
    return parts


def _anchor_paths(tree: dict[str, Any], folder: Path, overridden: list[tuple[str, ...]]) -> None:
    """Makes paths absolute: the file's from its folder, and the overrides' from the working directory."""

    def anchored(path: str, *key: str) -> str:
        start = Path.cwd() if any(key[: len(given)] == given for given in overridden) else folder
        on_hub = key[-1] in ("model", "tokenizer") and path.startswith("hf:")
        expanded = os.path.expanduser(os.path.expandvars(path.removeprefix("hf:" * on_hub)))
        if key[-1] == "path":
            return expanded if is_name(expanded, start) else str(start / expanded)
        absolute = os.path.abspath(start / expanded)
        return absolute if not on_hub else f"hf:{absolute}" if os.path.isdir(absolute) else path

    if isinstance(model := tree.get("model"), str):
        tree["model"] = anchored(model, "model")
    for key in ("model", "metric"):
        if isinstance(code := tree.get(key), dict) and isinstance(code.get("python"), str):
            given = "folder" if "folder" in code else "python"
            code["folder"] = anchored(str(code.get("folder", ".")), key, given)
    for use, source in _sources(tree).items():
        for option in _SOURCE_PATHS if isinstance(source, dict) else ():
            if isinstance(path := source.get(option), str) and path:
                source[option] = anchored(path, "data", use, option)


def _grid(fields: Mapping[str, Any]) -> dict[str, list[Any]]:
    grid = {} if fields.get("sweep") is None else fields["sweep"]
    if not isinstance(grid, dict) or not all(isinstance(values, list) and values for values in grid.values()):
        raise QjaxError("A sweep gives a list of values for each field, as in {weights: [int4, int8]}.")
    return grid


def _entry(name: str, given: Mapping[str, Any], point: Mapping[str, Any]) -> Entry:
    labels = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in point.items()
    )
    full_name = f"{name}[{', '.join(labels)}]" if point else name
    with blaming(f"Recipe {full_name!r}"):
        fields = copy.deepcopy(dict(given))
        for key, value in point.items():
            set_key(fields, key, copy.deepcopy(value))
        for key in fields:
            if key not in (known := (*Recipe.model_fields, "preset", "export", "sweep")):
                raise unknown("key", key, known)
        preset, export, _ = (fields.pop(key, None) for key in ("preset", "export", "sweep"))
        if export is not None and export not in list(EXPORT_TARGETS):
            raise unknown("export format", export, EXPORT_TARGETS)
        if export is not None:
            fields.setdefault("target", EXPORT_TARGETS[export])
        recipe = Recipe(**fields) if preset is None else Recipe.preset(str(preset), **fields)
    return Entry(full_name, recipe, export, name if point else None)
