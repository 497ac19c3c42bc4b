"""`compare`: several recipes on one model, sharing the float pass and the calibration statistics."""

import itertools
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import jax

from qjax.batching.batches import Batches
from qjax.batching.sequences import batches_for
from qjax.data.dataset import labelled_for
from qjax.errors import QjaxError, QjaxWarning, blaming, warn
from qjax.experiment.costs import file_cost, running_costs
from qjax.experiment.report import Report, Row, failures
from qjax.graph.graph import Graph
from qjax.health import is_ruin
from qjax.metrics.definitions import Metric, reads_classes, tally
from qjax.metrics.evaluation import Evaluation
from qjax.pipeline import prepare, quantize, ruin
from qjax.progress import track
from qjax.ranges.calibrated import Clipping, MinMax
from qjax.ranges.learned import Learned
from qjax.readings.cost import operation_terms
from qjax.readings.integer import IntegerModel
from qjax.readings.lowering import lower
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel
from qjax.recipe import Recipe
from qjax.schemes.views import is_whole
from qjax.training.losses import objective

# How much of the calibration and training data is read ahead, to find a bad value before the long work.
_CHECKED_BATCHES = 1000


def compare(
    model: Model,
    recipes: Mapping[str, Recipe | Mapping[str, Any]],
    *,
    calibration: Any = None,
    evaluation: Any = None,
    train: Any = None,
    metric: Metric | None = None,
    seeds: Sequence[int] = (0,),
) -> Report:
    """Quantizes, lowers and evaluates a float model with each recipe and seed.

    A recipe that fails once the work has begun gets a row with its `error`, and the others go on.

    Args:
        model: The float model.
        recipes: By name, each `Recipe` or its fields.
        calibration: The data for ranges and methods, as `quantize` takes it.
        evaluation: The data to measure on, in the same forms.
        train: The data for recipes that train.
        metric: As for `evaluate`. By default it is accuracy, or mse for real-valued labels. Without labels it
            is agreement with the float model, or sqnr if that is no classifier.
        seeds: Each recipe runs once with each of these.

    Returns:
        A report with a row for each recipe and seed, and with the models.
    """
    if not isinstance(recipes, Mapping) or not recipes:
        raise QjaxError("compare takes recipes by name, such as {'w8a8': qjax.Recipe()}.")
    seeds = list(seeds) if hasattr(seeds, "__iter__") else []
    are_whole = all(isinstance(seed, Integral) and 0 <= int(seed) < 2**32 for seed in seeds)
    if not (seeds and are_whole) or len(set(seeds)) < len(seeds):
        raise QjaxError("seeds must be a list of distinct whole numbers from 0, such as [0, 1, 2].")
    if isinstance(model, Model):
        splits = calibration, evaluation, train
        evaluation = labelled_for(evaluation, model, *splits, needed=reads_classes(metric))
        calibration, train = (labelled_for(data, model, *splits, needed=False) for data in splits[::2])
    comparison = Comparison(model, calibration, evaluation, train, metric)
    named = {}
    for name, recipe in recipes.items():
        with blaming(f"Recipe {str(name)!r}"):
            named[str(name)] = Recipe(**recipe) if isinstance(recipe, Mapping) else recipe
            comparison.check(named[str(name)])
    comparison.start()
    results = [comparison.run(name, named[name], int(seed)) for name in named for seed in seeds]
    if all(result.error for result in results):
        raise results[0].error  # type: ignore[misc]
    rows = [row | file_cost(integer, {}) if integer else row for row, _, integer, _ in results]
    report = Report(rows, model=model, data=comparison.sample)
    for row, sim, integer, _ in results:
        if sim and integer and row["recipe"] not in report.simulated:
            report.simulated[row["recipe"]], report.integer[row["recipe"]] = sim, integer
    for message in (*report.warnings, *failures(report.rows)):
        warnings.warn(message, QjaxWarning, stacklevel=2)
    return report


class Result(NamedTuple):
    """A row, with either its models or the error that stopped it."""

    row: Row
    simulated: SimulatedModel | None = None
    integer: IntegerModel | None = None
    error: Exception | None = None


class Comparison:
    """What the rows share. `check` each recipe, then `start`, then `run` any number of rows."""

    def __init__(
        self, model: Model, calibration: Any, evaluation: Any, train: Any, metric: Metric | None
    ) -> None:
        if not isinstance(model, Model):
            raise QjaxError(f"Recipes are compared on a float Model, not on {type(model).__name__}.")
        if evaluation is None:
            raise QjaxError("There is nothing to measure on. Pass evaluation data.")
        if metric is not None:
            tally(metric, model.graph)
        self.model, self.metric = model, metric
        wrapped: dict[int, Batches | None] = {id(None): None}  # one iterator may be given for two uses
        for what, data in {"evaluation": evaluation, "calibration": calibration, "training": train}.items():
            if id(data) not in wrapped:
                wrapped[id(data)] = batches_for(model, data, f"{what} data")
        self.calibration, self.train = wrapped[id(calibration)], wrapped[id(train)]
        self._evaluated = batches_for(model, wrapped[id(evaluation)], "evaluation data")
        self._kinds: dict[str, str] = {}
        self._used: dict[Batches, None] = {}

    @property
    def sample(self) -> Batches:
        """The data to diagnose on."""
        return self.calibration or self._evaluated

    def check(self, recipe: Recipe) -> None:
        """Raises what can be known of a recipe without running it."""
        task = prepare(self.model, recipe)
        self._declare(task.model.graph)
        calibration, training = self.calibration or self.train, self.train or self.calibration
        if calibration is None or training is None:
            weights_alone = not recipe.methods and all(map(task.model.graph.is_constant, task.plan.schemes))
            observes = isinstance(recipe.ranges, MinMax | Clipping) and not weights_alone
            if recipe.train or observes or isinstance(recipe.ranges, Learned):
                raise QjaxError("It needs calibration data. Give some, or use ranges='static'.")
            return
        self._used[calibration] = None
        if isinstance(recipe.ranges, Learned):
            objective(task.model, calibration, recipe.ranges)
        if recipe.train:
            objective(task.model, training, recipe.train)
            self._used[training] = None

    def _declare(self, graph: Graph) -> None:
        """All rows are scored alike, so what one recipe says of an output holds for all."""
        kinds = {name: kind for name in graph.outputs if (kind := graph.kind_of(name))}
        for name, kind in kinds.items():
            if self._kinds.setdefault(name, kind) != kind:
                raise QjaxError(f"It declares {name!r} as {kind}, and another recipe as {self._kinds[name]}.")

    def start(self) -> None:
        """Checks the data, and makes the float pass."""
        for data in self._used:
            data.keep()
            count = data.count and min(data.count, _CHECKED_BATCHES)
            for _ in track(itertools.islice(data, _CHECKED_BATCHES), f"Checking the {data.what}", count):
                pass
        self._evaluation = Evaluation(self.model.declare(self._kinds), self._evaluated, self.metric)
        self._float = self._evaluation.float_score()

    def run(self, name: str, recipe: Recipe, seed: int) -> Result:
        started = time.perf_counter()
        row: Row = {
            "recipe": name,
            "seed": seed,
            "metric": self._evaluation.name,
            "float": self._float,
            "float_bytes": sum(weight.nbytes for weight in jax.tree.leaves(self.model)),
            "settings": recipe.to_config(),
        }
        result = Result(row)
        with noting_warnings(row):
            try:
                sim = self.quantized(recipe, row)
                integer = lower(sim)
                row |= self._evaluation.measure(sim, integer, f"Evaluating {name}")
                row |= {"bytes": integer.nbytes, "bops": bit_operations(sim, self.model)}
                row |= running_costs(integer)
                row["float_ops"] = list(integer.float_ops)
                _warn_of_formats(integer)
                result = Result(row, sim, integer)
            except Exception as error:  # whatever stops one recipe must not lose the others
                row["error"], result = describe(error), Result(row, error=error)
        if result.simulated and result.integer:
            with noting_warnings(row):
                self.examine(result.simulated, result.integer, recipe, row)
        row["seconds"] = round(time.perf_counter() - started, 2)
        return result

    def quantized(self, recipe: Recipe, row: Row) -> SimulatedModel:
        train = self.train if recipe.train else None
        return quantize(self.model, recipe, self.calibration or self.train, train, row["seed"])

    def mismatches(self, ours: IntegerModel, theirs: IntegerModel) -> int:
        """How many output values differ on the evaluation data."""
        return self._evaluation.mismatches(ours, theirs)

    def examine(self, sim: SimulatedModel, integer: IntegerModel, recipe: Recipe, row: Row) -> None:
        """Warns of a ruined model. One that is ruined on its calibration data has been reported by now."""
        if not any(map(is_ruin, row["warnings"])) and (
            message := ruin(sim, self.model, recipe, self._evaluated, False)
        ):
            warn(message)


def bit_operations(sim: SimulatedModel, source: Model | None = None) -> int:
    """Multiplications × the bits of both factors, for one example. A float has 32 bits."""
    graph = sim.graph.replace(inputs=(source or sim).graph.inputs)  # budgets count on the source's example
    terms = operation_terms(Model(graph, sim.params["weights"]), sim.plan)
    return round(sum(term.rate for term in terms))


def _warn_of_formats(integer: IntegerModel) -> None:
    schemes = (*integer.plan.schemes.values(), *integer.plan.token_schemes.values())
    if names := sorted({scheme.name for scheme in schemes if not is_whole(scheme)}):
        warn(
            f"There is no integer reading of {', '.join(names)}: the integer column is the stored codes, "
            "multiplied in float."
        )


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, QjaxError) else f"{type(error).__name__}: {error}"


@contextmanager
def noting_warnings(row: Row) -> Iterator[None]:
    """Moves qjax's warnings into the row, and passes on any others."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", QjaxWarning)
        yield
    ours = [str(warning.message) for warning in caught if issubclass(warning.category, QjaxWarning)]
    row["warnings"] = list(dict.fromkeys([*row.get("warnings", ()), *ours]))
    for other in caught:
        if not issubclass(other.category, QjaxWarning):
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
