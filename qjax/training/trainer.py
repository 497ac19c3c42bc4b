"""Learns ranges and weights through the simulation, and lets a caller watch the ranges move."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from qjax import sharding
from qjax.batching.batches import Batches
from qjax.batching.rows import sharded
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.weights import frozen_by
from qjax.options import Options
from qjax.programs import program
from qjax.progress import track
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.model import Model, is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.readings.simulated import SimulatedModel, simulate, unrounded
from qjax.schemes.params import make_valid
from qjax.training.augment import shifted
from qjax.training.checkpoint import Checkpoints
from qjax.training.descent import Descent, Point
from qjax.training.divergence import Guard
from qjax.training.losses import Objective, check_classes, distance_from_codes, objective, shape_by_example
from qjax.training.rules import carrying
from qjax.training.schedules import value_at
from qjax.training.settings import OPTIMIZERS, Learning, Train
from qjax.training.statistics import estimated, normalized
from qjax.training.variables import Offsets, by_kind, initial_offsets, measured_from_zero, moved


class _Found(NamedTuple):
    """What a step saw: the extremes of the tensors that have moving averages, and whether all was finite."""

    bounds: Tensors
    sound: Any


def train(
    start: SimulatedModel, teacher: Model, data: Batches, settings: Learning, seed: int
) -> SimulatedModel:
    """Learns the ranges, and with `Train` settings the weights too, through the exact simulation."""
    trains_weights, steps = isinstance(settings, Train), settings.steps
    if not isinstance(settings, Train):
        options = {name: getattr(settings, name) for name in Learning.model_fields}
        settings = Train(**options, learning_rate=0, weight_ranges="learned")
    is_finer = check_settings(start.plan, settings)
    start, goal = carrying(start, settings), objective(teacher, data, settings)
    output_shape = shape_by_example(teacher, goal.tensors[0])
    if "momentum" in settings.model_fields_set and settings.activation_ranges != "average":
        warnings.warn(
            "momentum has no effect without activation_ranges='average'.", QjaxWarning, stacklevel=3
        )

    # A user's function may read a value that has changed since the last run.
    own, shared = partial(jax.jit, donate_argnums=(0, 1)), lambda _: partial(_step, settings, goal)
    descent = _descent(start, settings, goal, own if _holds_code(settings) else shared)
    checkpoints = Checkpoints()
    offsets = initial_offsets(start, start.rules(), weights=trains_weights)
    done, point = checkpoints.restore(descent.start(offsets))
    point, (exact, teacher) = sharding.replicate((point, (start, teacher)))
    # Integer forms are made for one width, so steps at a greater one go through the float simulation.
    finer = SimulatedModel(exact.plan.replace(exact=False), exact.params)
    guard = Guard(partial(_loss, settings, goal), descent, point, exact)

    _show(start, point.variables, done, steps)
    indices = track(range(done, steps), "Training" if trains_weights else "Learning ranges", steps - done)
    for index, batch in zip(indices, data.shuffled(settings.batch_size, seed, done), strict=False):
        if settings.loss == "labels":
            check_classes(batch.labels, output_shape)
        sim = finer if is_finer[index] else exact
        inputs, labels = sharded(start.graph, batch.inputs), sharding.split(batch.labels)
        arguments = sim, teacher, inputs, labels, index, np.uint32(seed)
        point = descent.run(point, [arguments])
        guard.after(index, arguments, point, is_last=index + 1 == steps)
        checkpoints.save_if_due(index + 1, Point(point.variables, point.state))
        _show(start, point.variables, index + 1, steps)
    trained = _moved(start, sharding.gather(point.variables))
    if not settings.batch_norm_batches:
        return trained
    batches = islice(data.shuffled(settings.batch_size, seed), settings.batch_norm_batches)
    return estimated(trained, settings, list(batches))


def _descent(start: SimulatedModel, settings: Train, goal: Objective, compiler: Any = jax.jit) -> Descent:
    def settle(point: Point) -> Point:
        bounds = optax.incremental_update(
            point.found.bounds, point.variables["bounds"], 1 - settings.momentum
        )
        return sharding.keep_replicated(point._replace(variables=point.variables | {"bounds": bounds}))

    return Descent(partial(_loss, settings, goal), _optimizer(start, settings), settle, compiler)


def _holds_code(setting: Any) -> bool:
    if isinstance(setting, Options):
        is_ours = type(setting).__module__.startswith("qjax.")
        return not is_ours or any(_holds_code(value) for _, value in setting)
    return callable(setting) or not isinstance(setting, Hashable)


@program(static=("settings", "goal"), donated=("variables", "state"), shared=True)
def _step(settings: Train, goal: Objective, variables: Offsets, state: Any, sim: Any, *rest: Any) -> Point:
    return _descent(sim, settings, goal).step(variables, state, sim, *rest)


_moved = program(moved)


def check_settings(plan: Plan, settings: Train) -> np.ndarray:
    """Refuses what cannot be honoured. Returns for each step whether the schedule widens any quantizer."""
    frozen_by(plan.graph, settings.freeze)
    if settings.batch_norm_batches:
        normalized(plan.graph, settings)
    if settings.keep_codes and settings.weight_ranges == "derived":
        raise QjaxError(
            "Ranges that are derived anew cannot keep codes. Set keep_codes=False, or learn them."
        )
    if settings.widths is None:
        return np.zeros(settings.steps, bool)
    narrowest = min(
        (scheme.bits for scheme in (*plan.schemes.values(), *plan.token_schemes.values())), default=16
    )
    bits = np.asarray(jax.vmap(partial(value_at, settings.widths))(jnp.arange(settings.steps + 1)))
    if not bits[-1] <= narrowest:
        raise QjaxError(
            f"After {settings.steps} steps, the schedule of widths is still at {bits[-1]:g} bits, and the "
            f"integer model would have {narrowest}. Train for longer, or let the schedule end sooner."
        )
    return bits > narrowest


def _loss(
    settings: Train,
    goal: Objective,
    offsets: Offsets,
    start: SimulatedModel,
    teacher: Model,
    inputs: Tensors,
    labels: Any,
    index: int,
    seed: Array,
    thorough: bool = False,
) -> tuple[Array, _Found]:
    plan, graph, tensors = start.plan, start.graph, goal.tensors
    shifting_key, rounding_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
    if settings.augment and settings.loss == "distill" and graph.inputs[0].batch_axis == 0:
        inputs = shifted(inputs, shifting_key)
    wanted, sim, rules = compute(teacher, inputs, tensors), moved(start, offsets), start.rules(index)
    if settings.widths is not None and not plan.exact:
        rules = rules._replace(bits=value_at(settings.widths, index))

    averaged = [name for name in plan.schemes if plan.grid(name) in offsets["bounds"]]
    # A quantizer turns NaN into a code. Only a node that computes in float can hand it one.
    floats = (node.output for node in graph.live_nodes if node.name not in plan.integer_nodes)
    hidden = [name for name in floats if name in plan.schemes]
    checked = list(graph.activations) if thorough else hidden
    watched = [*averaged, *checked]
    forward = partial(simulate, sim, key=rounding_key, rules=rules, watched=watched)
    results = over_batch(graph, forward, inputs, (*tensors, *map(unrounded, watched)))
    seen = dict(zip(watched, results[len(tensors) :], strict=True))

    value = goal.loss(results[: len(tensors)], wanted, labels)
    if settings.dampening:  # it rises along a cosine, so that weights are free to move at first
        share = 1 - jnp.cos(jnp.pi * index / settings.steps)
        value += settings.dampening * share / 2 * distance_from_codes(sim)

    bounds: Tensors = {}
    for name in averaged:  # a tensor that is fed back shares its range with the first value
        lo, hi = plan.schemes[name].observe(seen[name])
        low, high = bounds.get(plan.grid(name), (lo, hi))
        bounds[plan.grid(name)] = jnp.stack([jnp.minimum(lo, low), jnp.maximum(hi, high)])
    if not thorough:
        flags = [jnp.isfinite(value), *(~jnp.isnan(seen[name]).any() for name in hidden)]
        return value, _Found(bounds, jnp.stack(flags).all())
    # In float, minus infinity is what a mask is made of.
    sound = OrderedDict(
        (f"the tensor {name!r}", (jnp.isfinite(x) if plan.scheme(name) else x < jnp.inf).all())
        for name in checked
        if is_float(x := seen[name])
    )
    return value, _Found(bounds, sound | {"the loss": jnp.isfinite(value)})


def _optimizer(sim: SimulatedModel, settings: Train) -> optax.GradientTransformation:
    if (weight_rate := settings.learning_rate) is None:
        bits = min((scheme.bits for scheme in sim.plan.schemes.values()), default=8)
        weight_rate = 1e-2 * 2 ** (-0.75 * np.clip(bits - 2, 0, 4))
    rates = {"weights": weight_rate, "scales": settings.scale_rate, "zero_points": settings.zero_point_rate}
    make = OPTIMIZERS[settings.optimizer] if isinstance(settings.optimizer, str) else settings.optimizer
    schedules = {kind: optax.cosine_decay_schedule(float(x), settings.steps) for kind, x in rates.items()}
    optimizer = by_kind(
        lambda rate: make(rate) if rate else optax.set_to_zero(), schedules | {"bounds": None}
    )
    if settings.optimizer in ("adam", "sgd"):
        return optimizer
    return measured_from_zero(optimizer, sim, hide_others=settings.optimizer == "adamw")


# Takes the number of steps done in this training run, and the ranges after them.
Watcher = Callable[[int, ParamsByTensor], None]

_SNAPSHOTS = 50

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher` at the start, the end and about fifty steps of every training run in this block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _show(start: SimulatedModel, offsets: Offsets, done: int, steps: int) -> None:
    """It costs nothing unless someone is watching."""
    watcher = _watcher.get()
    if watcher is not None and (done % -(-steps // _SNAPSHOTS) == 0 or done == steps):
        watcher(done, _ranges(start, offsets))


@program
def _ranges(start: SimulatedModel, offsets: Offsets) -> ParamsByTensor:
    return {name: make_valid(own) for name, own in moved(start, offsets).params["ranges"].items()}
