"""The validated config of an experiment. docs/configs.md describes each key."""

import copy
import importlib
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PlainValidator, StrictInt

from qjax.data.source import Source, described, is_name
from qjax.errors import QjaxError, blaming, unknown, warn
from qjax.experiment.config_file import find_config, header_of, parse_override, read_tree, set_key
from qjax.formats import EXPORT_TARGETS
from qjax.limits import MAX_ROWS
from qjax.metrics.definitions import BOX_AP, box_decoding
from qjax.metrics.definitions import NAMES as METRICS
from qjax.options import Options
from qjax.passes.pinning import parse_shape
from qjax.recipe import Recipe
from qjax.recipe.recipe import OutputKinds
from qjax.targets import RUNTIMES
from qjax.zoo import inputs as zoo_inputs
from qjax.zoo.networks import NETWORKS
from qjax.zoo.training import Fitting, ZooTraining

OWN_FORMAT = "safetensors"
_SOURCE_PATHS = ("path", "labels", "classes", "folder", "tokenizer")
# The options of a recipe's `train` that are about quantizers. The others are about the fine-tuning loop.
_QUANTIZER_OPTIONS = (
    *("estimator", "scale_rate", "zero_point_rate", "weight_ranges", "activation_ranges", "momentum"),
    *("widths", "input_gradients", "weight_gradients", "freeze"),
)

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


class Functions(Options):
    """A network to train from scratch, as three `module:function`."""

    init: str
    train: str
    predict: str
    folder: str = "."

    @property
    def code(self) -> list[Python]:
        return [Python(python=name, folder=self.folder) for name in (self.init, self.train, self.predict)]


class Scratch(Fitting):
    holdout: NonNegativeInt | None = None


class Data(Options):
    calibration: AnySource | None = None
    train: AnySource | None = None
    validation: AnySource | None = None
    evaluation: AnySource


def _model(choice: Any) -> Any:
    if isinstance(choice, Mapping) and "python" in choice:
        return Python(**choice)
    if isinstance(choice, Mapping) and {"init", "predict"} & choice.keys():
        return Functions(**choice)
    if isinstance(choice, Mapping):
        return Zoo(**choice)
    if not isinstance(choice, str):
        raise QjaxError('Give a file, "hf:NAME", {zoo: NAME}, {python: ...} or {init, train, predict}.')
    return choice


def _metric(choice: Any) -> Any:
    if isinstance(choice, Mapping) and choice.keys() & {"python", "folder"}:
        return Python(**choice)
    if isinstance(choice, Mapping) or choice == BOX_AP:
        box_decoding(choice)
    elif choice is not None and choice not in METRICS:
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
    export: str | None = None  # a key of `EXPORT_TARGETS`, or `OWN_FORMAT`
    sweep: str | None = None
    fitting: Fitting | None = None  # from scratch


class Config(Options):
    """`environment` is what a run adds to its resolved config. It is ignored, so that the file runs again."""

    model: Annotated[str | Zoo | Python | Functions, PlainValidator(_model)]
    as_float: bool = False
    signature: str | None = None
    shapes: dict[str, Shape] = {}  # noqa: RUF012
    constants: dict[str, Any] = {}  # noqa: RUF012
    state: dict[str, str] = {}  # noqa: RUF012
    output_kinds: OutputKinds = {}  # noqa: RUF012
    data: Data
    from_scratch: Annotated[
        Scratch | None, BeforeValidator(lambda on: ({} if on else None) if isinstance(on, bool) else on)
    ] = None
    metric: Annotated[str | Python | dict[str, Any] | None, PlainValidator(_metric)] = None
    seeds: Annotated[tuple[Seed, ...], BeforeValidator(_seeds), Field(min_length=1)] = (0,)
    recipes: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    precision: Literal["float32", "tensorfloat32", "bfloat16"] | None = None
    notes: str | None = None
    environment: Any = None

    @property
    def user_code(self) -> list[Python]:
        functions = self.model.code if isinstance(self.model, Functions) else []
        return [choice for choice in (self.model, *functions, self.metric) if isinstance(choice, Python)]

    def fitting(self) -> Fitting:
        """How the float run from scratch is trained, and every row that does not amend it."""
        defaults = NETWORKS[self.model.zoo].fitting if isinstance(self.model, Zoo) else Fitting()
        given = self.from_scratch.changed_fields() if self.from_scratch else {}
        return defaults.replace(**{key: value for key, value in given.items() if key != "holdout"})

    def _check_scratch(self) -> None:
        if self.from_scratch is None:
            if isinstance(self.model, Functions) or self.data.validation:
                what = "data.validation" if self.data.validation else "A model of init, train and predict"
                raise QjaxError(f"{what} is for training from random weights. Add from_scratch: {{}}.")
        elif not isinstance(self.model, Zoo | Functions):
            raise QjaxError(
                "from_scratch needs an initializer and a training mode, which this model does not have. Give "
                "{zoo: NAME} or the functions {init, train, predict}; or fine-tune it with a recipe's train."
            )
        elif isinstance(self.model, Zoo) and self.model.model_fields_set - {"zoo"}:
            raise QjaxError("With from_scratch, that and seeds take the place of model.train and model.seed.")

    def entries(self) -> list[Entry]:
        """Every recipe, with sweeps spelled out."""
        self._check_scratch()
        grids, fitting = {}, self.from_scratch and self.fitting()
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
                entry = _entry(name, self.recipes[name] or {}, dict(zip(grid, values, strict=True)), fitting)
                if entries.setdefault(entry.name, entry) is not entry:
                    raise QjaxError(f"There are two recipes called {entry.name!r}. Remove one.")
        return list(entries.values())


class Experiment(NamedTuple):
    """A config, and the same as plain data with its overrides applied and its paths absolute."""

    name: str
    config: Config
    tree: dict[str, Any]
    entries: list[Entry]
    header: str = ""  # the comment that the file starts with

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
        return Experiment(file.stem, config, tree, config.entries(), header_of(file))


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
        if isinstance(code := tree.get(key), dict) and code.keys() & {"python", "init"}:
            given = next(name for name in ("folder", "python", "init") if name in code)
            code["folder"] = anchored(str(code.get("folder", ".")), key, given)
    boxes = tree["metric"].get(BOX_AP) if isinstance(tree.get("metric"), dict) else None
    if isinstance(boxes, dict) and isinstance(boxes.get("anchors"), str):
        boxes["anchors"] = anchored(boxes["anchors"], "metric", BOX_AP, "anchors")
    for use, source in _sources(tree).items():
        for option in _SOURCE_PATHS if isinstance(source, dict) else ():
            if isinstance(path := source.get(option), str) and path:
                source[option] = anchored(path, "data", use, option)


def _grid(fields: Mapping[str, Any]) -> dict[str, list[Any]]:
    grid = {} if fields.get("sweep") is None else fields["sweep"]
    if not isinstance(grid, dict) or not all(isinstance(values, list) and values for values in grid.values()):
        raise QjaxError("A sweep gives a list of values for each field, as in {weights: [int4, int8]}.")
    return grid


def _entry(name: str, given: Mapping[str, Any], point: Mapping[str, Any], fitting: Fitting | None) -> Entry:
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
            if key not in (known := (*Recipe.model_fields, "preset", "export", "sweep", "from_scratch")):
                raise unknown("key", key, known)
        preset, export, _ = (fields.pop(key, None) for key in ("preset", "export", "sweep"))
        amended = fields.pop("from_scratch", None)
        if export is not None and export not in (formats := [*EXPORT_TARGETS, "auto"]):
            raise unknown("export format", export, formats)
        if export == "auto":
            export = _installed_format(fields.get("target"))
        if export in EXPORT_TARGETS:
            fields.setdefault("target", EXPORT_TARGETS[export])
        recipe = Recipe(**fields) if preset is None else Recipe.preset(str(preset), **fields)
        return Entry(full_name, recipe, export, name if point else None, _fitting(fitting, amended, recipe))


def _installed_format(target: Any) -> str:
    """The first that can be verified here, of those for the target if the recipe names one."""
    for name in ("onnx", "tflite"):
        if target in (None, EXPORT_TARGETS[name]):
            with suppress(QjaxError):
                RUNTIMES[f".{name}"].check_installed()
                return name
    return OWN_FORMAT


def _fitting(fitting: Fitting | None, amended: Any, recipe: Recipe) -> Fitting | None:
    if amended is not None and (fitting is None or not isinstance(amended, dict)):
        raise QjaxError("Its from_scratch must be a mapping, and amends one at the top of the config.")
    for key in recipe.train.changed_fields() if fitting and recipe.train else ():
        if key not in _QUANTIZER_OPTIONS:
            raise QjaxError(
                f"train.{key} is for fine-tuning. From scratch, from_scratch sets the loop, and train takes "
                f"{', '.join(_QUANTIZER_OPTIONS)}."
            )
    return fitting and fitting.replace(**amended or {})
