"""The validated config of an experiment. docs/configs.md describes each key."""

import copy
import itertools
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt

from qjax.data.source import Source, described
from qjax.errors import QjaxError, QjaxWarning, unknown
from qjax.experiment.compare import blaming
from qjax.experiment.config_file import find_config, parse_override, read_tree, set_key
from qjax.experiment.user_code import Python
from qjax.formats import EXPORT_TARGETS
from qjax.limits import MAX_ROWS
from qjax.metrics.definitions import NAMES as METRICS
from qjax.options import Options
from qjax.recipe import Recipe
from qjax.recipe.recipe import OutputKinds
from qjax.zoo import inputs as zoo_inputs
from qjax.zoo.training import ZooTraining

_SOURCE_PATHS = ("path", "labels", "classes", "folder")

Seed = Annotated[StrictInt, Field(ge=0, lt=2**32)]
AnySource = Annotated[Source, PlainValidator(described)]


class Zoo(Options):
    zoo: Annotated[str, AfterValidator(lambda name: zoo_inputs(name) and name)]
    train: ZooTraining = ZooTraining()
    seed: Seed = 0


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
            with blaming(name):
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
    try:
        _anchor_paths(tree, file.absolute().parent, overridden)
        config = Config(**tree)
        return Experiment(file.stem, config, tree, config.entries())
    except QjaxError as error:
        raise QjaxError(f"{file}: {error}") from None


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
        message = f"The config has no recipe {parts[1]!r}, so the override {key} adds one."
        warnings.warn(message, QjaxWarning, stacklevel=2)
    _spell_out_sources(tree)
    return parts


def _anchor_paths(tree: dict[str, Any], folder: Path, overridden: list[tuple[str, ...]]) -> None:
    """Makes paths absolute: the file's from its folder, and the overrides' from the working directory."""

    def base(*key: str) -> Path:
        return Path.cwd() if any(key[: len(given)] == given for given in overridden) else folder

    def absolute(path: str, start: Path) -> str:
        return os.path.abspath(start / os.path.expanduser(os.path.expandvars(path)))

    def path_or_hub_name(name: str, start: Path) -> str:
        path = absolute(name.removeprefix("hf:"), start)
        return path if not name.startswith("hf:") else f"hf:{path}" if os.path.isdir(path) else name

    if isinstance(model := tree.get("model"), str):
        tree["model"] = path_or_hub_name(model, base("model"))
    for key in ("model", "metric"):
        if isinstance(code := tree.get(key), dict) and isinstance(code.get("python"), str):
            code["folder"] = absolute(
                str(code.get("folder", ".")), base(key, "folder" if "folder" in code else "python")
            )
    for use, source in _sources(tree).items():
        if isinstance(source, dict) and isinstance(tokenizer := source.get("tokenizer"), str) and tokenizer:
            source["tokenizer"] = path_or_hub_name(tokenizer, base("data", use, "tokenizer"))
        for option in _SOURCE_PATHS if isinstance(source, dict) else ():
            if isinstance(path := source.get(option), str) and path:
                start, path = base("data", use, option), os.path.expandvars(path)
                source[option] = (
                    Source(path=path).resolve(start).path if option == "path" else absolute(path, start)
                )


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
    with blaming(full_name):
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
