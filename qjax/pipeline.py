"""`quantize`: float rewrites, ranges, weight rounding and correction, training."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import jax

from qjax import sharding
from qjax.analysis.derivatives import frozen_weights
from qjax.batching.batches import Batches
from qjax.batching.sequences import batches_for
from qjax.devices import check_devices
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.deferred import loaded
from qjax.health import examine
from qjax.health.cautions import cautions
from qjax.passes.fills import tame_fills
from qjax.passes.fold import fold_batch_norm
from qjax.passes.fuse import fuse_activations
from qjax.passes.rules import with_rules, without_rules
from qjax.passes.stacked_products import stacked_products_to_convolutions
from qjax.passes.tables import embeddings_to_lookups
from qjax.passes.tidy import embed_indices
from qjax.ranges.known import pinned_ranges
from qjax.ranges.ruled import ruled_ranges
from qjax.ranges.task import Ranges, Task
from qjax.readings.lowering import check_finite
from qjax.readings.model import Model
from qjax.readings.reading import Reading
from qjax.readings.simulated import SimulatedModel, unquantized
from qjax.readings.stepwise import hollow
from qjax.recipe import Recipe
from qjax.recipe.checks import check_biases, leftover_weights
from qjax.recipe.settings import accumulator_limits, matching, node_settings, settled_schemes
from qjax.recipe.state import place_with_state
from qjax.recipe.tables import weighted_embeddings
from qjax.targets import get_target
from qjax.targets.free_axes import with_example_sizes
from qjax.training.losses import objective
from qjax.training.trainer import check_settings
from qjax.training.trainer import train as run_training


def quantize(
    model: Model, recipe: Recipe | None = None, calibration: Any = None, train: Any = None, seed: int = 0
) -> SimulatedModel:
    """Quantizes a float model by a recipe.

    The work has a fixed order: float rewrites, ranges, weight rounding and correction, and training. Given
    data, it ends by comparing the result with the float model, and warns if an output is ruined.

    Args:
        model: The float model, from `trace` or `load`.
        recipe: What to do. The default gives weights and activations 8 bits.
        calibration: Data for ranges and methods: an array `[examples, ...]`, a dict of such arrays by input
            name with any labels under "label", an iterable of such batches, or a `Dataset`. The passes
            "static" and "propagate" need none.
        train: Data for `recipe.train`, in the same forms. Each of the two stands in for the other if that is
            missing.
        seed: Fixes every random choice.

    Returns:
        The simulation, which `lower` turns into an integer model.
    """
    recipe = Recipe() if recipe is None else recipe
    sharding.check_outside_mesh(getattr(model, "stored", ()))
    task = prepare(model, recipe, seed)
    if recipe.train is None and all(x is not None for x in (train, calibration)) and train is not calibration:
        warnings.warn(
            "The training data is not used, since the recipe does not train. Give it Recipe(train=True).",
            QjaxWarning,
            stacklevel=2,
        )
    training = None if train is None else batches_for(model, train, "training data")
    shared = calibration is None or calibration is train  # two readers would split one iterator between them
    data = training if shared else batches_for(model, calibration, "calibration data")
    task, training = task.replace(calibration=data), training or data
    if recipe.train is not None:
        if training is None:
            raise QjaxError("Quantization-aware training needs data. Pass train= or calibration=.")
        objective(task.model, training, recipe.train)  # refuses unfit labels before the long work
    if data is not None and _rereads_calibration(recipe, training is data):
        data.keep()

    if any(method.allocates for method in recipe.methods):
        recipe = _allocated(task, recipe)
        task = prepare(model, recipe, seed).replace(calibration=data)
    if recipe.train is not None:
        check_settings(task.plan, recipe.train)
    ruled, task = task.model, _rewritten(task, recipe)
    sim = task.simulate(choose_ranges(recipe, task))
    check_biases(sim, recipe.bias_bits)
    for method in recipe.methods:
        sim = method.refine(sim, task)
    refined = with_rules(unquantized(sim), ruled)
    sim = SimulatedModel(
        sim.plan.replace(graph=refined.graph, train=None), sim.stored | {"weights": refined.stored}
    )
    task = _with_model(task, with_rules(task.model, ruled))
    if recipe.train is not None and training is not None:
        sim = run_training(sim, task.model, training, recipe.train, seed)
    sim = finished(sim, task.model, seed)
    found = [leftover_weights(recipe, task.model, task.plan), *cautions(sim, sim.stored["ranges"])]
    for message in filter(None, (*found, ruin(sim, model, recipe, data) if data else None)):
        warnings.warn(message, QjaxWarning, stacklevel=2)
    return sim if data is None else with_example_sizes(sim, data.example.inputs)


def ruin(sim: SimulatedModel, model: Model, recipe: Recipe, data: Batches, seen: bool = True) -> str | None:
    """A warning, if `sim` no longer does on this data what `model` does."""
    trainers = (recipe.train, *recipe.methods)
    if any(getattr(trainer, "loss", "distill") != "distill" for trainer in trainers):
        sim = SimulatedModel(sim.plan, sim.stored)  # it has learned a task of its own, with its own weights
    try:
        return examine(sim, recipe, partial(prepare, model), data, seen)
    except Exception as error:  # such as too little memory, which must not cost the user a finished model
        return f"The model could not be checked against float. {type(error).__name__}: {error}"


def allocate(model: Model, recipe: Recipe, calibration: Any = None, seed: int = 0) -> Recipe:
    """Runs a recipe's mixed-precision method alone, so that its choice can be read and kept.

    Args:
        model: The float model.
        recipe: A recipe with "mixed_precision" or "learned_widths" among its methods. Any other comes back as
            it is.
        calibration: The data that the method measures on, as `quantize` takes it.
        seed: Fixes every random choice.

    Returns:
        The recipe with that method replaced by the overrides that it chose.
    """
    if not any(method.allocates for method in recipe.methods):
        return recipe
    data = None if calibration is None else batches_for(model, calibration, "calibration data")
    return _allocated(prepare(model, recipe, seed).replace(calibration=data), recipe)


def _allocated(task: Task, recipe: Recipe) -> Recipe:
    method, *others = (method for method in recipe.methods if method.allocates)
    if others:
        raise QjaxError("A recipe takes one mixed-precision method: remove all but one from methods.")
    task.data.keep()
    chosen = method.allocate(_rewritten(task, recipe), settled_schemes(recipe, task.model))
    return recipe.overridden(chosen).replace(methods=[m for m in recipe.methods if m is not method])


def prepare(model: Model, recipe: Recipe, seed: int = 0) -> Task:
    """Folds, fuses and places quantizers. It needs no data, and raises what can be known without any."""
    if not isinstance(model, Model):
        again = " To quantize a file again, load it with as_float=True." * isinstance(model, Reading)
        raise QjaxError(
            f"quantize takes a float Model from qjax.trace or qjax.load, not {type(model).__name__}.{again}"
        )
    if not isinstance(recipe, Recipe):
        raise QjaxError(f"quantize takes a qjax.Recipe as its second argument, not {type(recipe).__name__}.")
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise QjaxError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
    check_devices(hollow(model))
    model = Model(model.graph, {name: sharding.automatic(x) for name, x in model.stored.items()})
    target, prepared = get_target(recipe.target), folded(model, recipe)
    for method in recipe.methods:
        extended = method.restructure(without_rules(prepared), node_settings(recipe, prepared)[0], target)
        prepared = with_rules(extended, prepared)
    nodes, inputs = node_settings(recipe, prepared)
    if target.weights_only:
        nodes = target.weights_only.settle(prepared, nodes, settled_schemes(recipe, prepared))
    prepared, plan = place_with_state(prepared, nodes, inputs, target, recipe.state)
    quantized = {name: bounds for name, bounds in recipe.input_ranges.items() if name in plan.schemes}
    if twice := quantized.keys() & recipe.tensor_ranges.keys():
        raise QjaxError(f"{sorted(twice)} has a range in both input_ranges and tensor_ranges. Keep one.")
    pins = recipe.input_ranges | pinned_ranges(plan, quantized | recipe.tensor_ranges)
    exact = recipe.simulation == "exact"
    plan = plan.replace(exact=exact, pinned=frozenset(pins), preserve_type=recipe.preserve_type)
    plan = plan.replace(accumulator_limits=accumulator_limits(recipe, prepared, plan))
    return Task(prepared, plan, model, seed=seed, pins=pins)


def folded(model: Model, recipe: Recipe) -> Model:
    """The same function in the nodes that the recipe quantizes."""
    model = tame_fills(model.declare(recipe.output_kinds))
    check_finite(model.stored, "Weight")
    model = stacked_products_to_convolutions(model) if recipe.weights else model
    model = fold_batch_norm(model) if recipe.fold_batch_norm else model
    model = fuse_activations(model) if recipe.fuse_activations else model
    for method in recipe.methods:
        if not isinstance(extended := method.extend(plain := without_rules(model)), Model):
            raise QjaxError(f"{type(method).__name__}.extend must return a Model, not {extended!r:.60}.")
        model = model if extended is plain else with_rules(extended, model)
    model = embeddings_to_lookups(model, weighted_embeddings(recipe, model))
    for rewrite in (*get_target(recipe.target).rewrites, embed_indices):
        model = rewrite(model)
    check_finite(model.stored, "After folding (is a variance negative?), weight")
    return model


def _rewritten(task: Task, recipe: Recipe) -> Task:
    """The task that range passes and methods get, which has none of the user's derivative rules."""
    task = _with_model(task, without_rules(task.model))
    for method in recipe.methods:
        task = _with_model(task, method.rewrite(task))
        if only := task.plan.target.weights_only:
            only.check(task.model)
    return task


def _with_model(task: Task, model: Model) -> Task:
    return task.replace(model=model, plan=task.plan.replace(graph=model.graph))


def _rereads_calibration(recipe: Recipe, trains_on_it: bool) -> bool:
    """Calibration alone streams. Anything more has to hold a one-shot iterator's batches."""
    overridden = any(override.ranges for override in recipe.overrides.values())
    trains = recipe.train is not None and trains_on_it
    return trains or overridden or bool(recipe.methods) or getattr(recipe.ranges, "rereads_data", False)


def _run_pass(range_pass: Callable[[Task], Ranges], task: Task) -> Ranges:
    if not isinstance(ranges := range_pass(task), Mapping):
        raise QjaxError(f"A range pass must return {{tensor: (lo, hi)}}, not {type(ranges).__name__}.")
    return ranges


def choose_ranges(recipe: Recipe, task: Task) -> Ranges:
    ruled = ruled_ranges(task)  # first, since it holds on to a stream
    graph, ranges = task.model.graph, dict(_run_pass(recipe.ranges, task))
    for pattern, override in recipe.overrides.items():
        if override.ranges is not None:
            names, found = matching(pattern, graph), _run_pass(override.ranges, task)
            nodes = [node for node in graph.live_nodes if node.name in names]
            tensors = {*names.intersection(graph.input_names), *(node.output for node in nodes)}
            tensors |= {name for node in nodes for name in node.inputs if graph.is_constant(name)}
            ranges = {name: r for name, r in ranges.items() if name not in tensors}
            ranges |= {name: r for name, r in found.items() if name in tensors}
    return {**ranges, **ruled}


def finished(sim: SimulatedModel, original: Model, seed: int) -> SimulatedModel:
    """Stores the ranges that are in force, and draws stochastic weights once."""
    qparams, weights = sim.qparams, dict(sim.stored["weights"])
    read_as = {weight: name for name, weight in frozen_weights(Model(sim.graph, weights)).items()}
    for index, (name, weight) in enumerate(sorted(weights.items())):
        if (own := qparams.get(read_as.get(name, name))) and own.scheme.rounding == "stochastic":
            weights[name] = own.fake_quantize(loaded(weight), jax.random.fold_in(jax.random.key(seed), index))
    if only := sim.plan.target.weights_only:
        weights = only.as_stored(sim.plan, weights)
    params = {"weights": weights, "ranges": {name: qparams[name] for name in sim.plan.schemes}}
    return SimulatedModel(sim.plan, params, original.stored)
