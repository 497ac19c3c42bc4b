"""From a trained network to its simulation. Batch norm folds into the rescale and the bias; codes stay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from qjax.batching.sequences import batches_for
from qjax.errors import QjaxError
from qjax.graph.graph import Node, claim_name
from qjax.graph.op import FloatOp
from qjax.pipeline import choose_ranges, finished, prepare
from qjax.ranges.task import Task
from qjax.readings.model import Model, constant_values
from qjax.readings.simulated import SimulatedModel
from qjax.recipe import Recipe
from qjax.recipe.checks import check_biases
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.params import decode, encode, fake_quantize, values_of
from qjax.schemes.rounding import is_nearest
from qjax.targets.free_axes import with_example_sizes
from qjax.transform.quantizers import Quantizers
from qjax.transform.sites import Site, find_sites


def hand_over(
    model: Model, recipe: Recipe, sites: list[Site], quantizers: Quantizers, calibration: Any, seed: int
) -> SimulatedModel:
    """`sites` are those that were trained. Whatever else has a range is calibrated."""
    folded = prepare(model, recipe, seed)
    if find_sites(folded) != sites:
        raise QjaxError(
            "This model has other layers than the one that Training was given. Trace the same function."
        )
    plain = prepare(model, recipe.replace(fold_batch_norm=False), seed)
    layers = {site.node: site.w for site in sites if site.w and site.w.is_weight}
    weights = _weights(plain, layers)
    trained = {
        node: jax.jit(quantizers.params, static_argnums=0)(own, weights[node]) for node, own in layers.items()
    }
    factors = {node: _factors(weights[node], weight) for node, weight in _weights(folded, layers).items()}
    if all(_can_fold(trained[node].scheme, factor) for node, factor in factors.items()):
        overrides = {
            node: {"weights": trained[node].scheme.replace(granularity="channel")}
            for node, factor in factors.items()
            if trained[node].scale.ndim == 0 and np.ptp(factor)
        }
        task = prepare(model, recipe.overridden(overrides), seed) if overrides else folded
    else:
        task, factors = plain, {node: np.ones_like(factor) for node, factor in factors.items()}

    ranges, stored, names = {}, dict(task.model.params), _weight_names(task)
    for node, params in trained.items():
        ranges[names[node]] = _scaled(params, factors[node], task.schemes[names[node]])
        if (
            names[node] in stored
        ):  # a tied or a derived weight is never folded, and so gives its codes as it is
            stored[names[node]] = decode(params, encode(params, weights[node])) * factors[node].reshape(
                _last(weights[node])
            )
            if not is_nearest((own := ranges[names[node]]).scheme.rounding):  # the last bit would decide
                nearest = QuantParams(own.scheme.replace(rounding="half_even"), own.scale, own.zero_point)
                stored[names[node]] = values_of(own, encode(nearest, stored[names[node]]))
    reads = (own for site in sites for own in (site.x, site.w) if own and not own.is_weight)
    learned = {
        own.name: jax.jit(quantizers.params, static_argnums=0)(own)
        for own in reads
        if own.name in task.schemes and not _is_read_in_part(task, own.name)
    }
    data = None if calibration is None else batches_for(task.model, calibration, "calibration data")
    task = task.replace(model=Model(task.model.graph, stored), calibration=data)
    as_trained = task.replace(model=_as_trained(task, ranges | learned))
    found = (
        dict(choose_ranges(_without_weight_search(recipe), as_trained))
        if {*task.activations} - {*learned}
        else {}
    )
    sim = task.simulate({name: own for name, own in found.items() if name in task.schemes} | ranges | learned)
    check_biases(sim, recipe.bias_bits)
    sim = finished(sim, task.model, seed)
    return sim if data is None else with_example_sizes(sim, data.example.inputs)


def _weight_names(task: Task) -> dict[str, str]:
    return {node.name: node.inputs[1] for node in task.model.graph.live_nodes if node.inputs[1:]}


def _weights(task: Task, layers: Mapping[str, Any]) -> dict[str, Array]:
    names, constants = _weight_names(task), constant_values(task.model)
    return {node: constants[names[node]] for node in layers}


def _last(weight: Array) -> tuple[int, ...]:
    return (*(1,) * (weight.ndim - 1), -1)


def _factors(weight: Array, folded: Array) -> np.ndarray:
    """What folding has multiplied each output channel by."""
    before, after = (np.asarray(x, np.float64).reshape(-1, x.shape[-1]) for x in (weight, folded))
    power = np.square(before).sum(axis=0)
    return np.divide((before * after).sum(axis=0), power, out=np.ones_like(power), where=power > 0).astype(
        "f"
    )


def _can_fold(scheme: Scheme, factors: np.ndarray) -> bool:
    """A negative factor mirrors a channel's codes, so the grid must be its own mirror image."""
    levels = np.asarray(
        scheme.format.decode(jax.numpy.arange(scheme.qmin, scheme.qmax + 1))
    ) - scaling.centre(scheme)
    mirrors = not scheme.symmetric or np.array_equal(levels, -levels[::-1])
    return bool(
        (factors == 1).all() or (scaling.has_free_scales(scheme) and (mirrors or (factors >= 0).all()))
    )


def _scaled(params: QuantParams, factors: np.ndarray, scheme: Scheme) -> QuantParams:
    factors = factors if scheme.granularity != "tensor" else factors[0]
    scale, zero_point = np.asarray(params.scale), np.asarray(params.zero_point)
    mirrored = zero_point if scheme.symmetric else scheme.qmin + scheme.qmax - zero_point
    return QuantParams(
        scheme,
        np.maximum(scale * np.abs(factors), scaling.MIN_SCALE),
        np.where(factors < 0, mirrored, zero_point),
    )


def _is_read_in_part(task: Task, owner: str) -> bool:
    """A range that was found on a slice says nothing of the rest, unless products read all of it so."""
    shared = (task.plan.graph.producers[name] for name, own in task.plan.shared.items() if own == owner)
    return task.schemes[owner].bits >= 8 and any(node.op.kind in ("slice", "gather") for node in shared)


def _without_weight_search(recipe: Recipe) -> Recipe:
    searches = getattr(recipe.ranges, "weights", False)
    return recipe.replace(ranges=recipe.ranges.replace(weights=False)) if searches else recipe  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class _Rounding(FloatOp):
    """Only ever in the model that is calibrated on."""

    pointwise = True
    params: Any

    def apply(self, x: Array) -> Array:
        return fake_quantize(self.params(), x)


def _as_trained(task: Task, ranges: Mapping[str, QuantParams]) -> Model:
    """The float model, rounded where it was in training. That moves its other tensors a long way."""
    graph, taken, nodes = task.model.graph, task.model.graph.names(), []
    for node in graph.nodes:
        if node.output not in ranges:
            nodes.append(node)
            continue
        exact = claim_name(f"{node.output}:exact", taken)
        rounding = _Rounding(lambda name=node.output: ranges[name])
        nodes += [node.replace(output=exact), Node(exact, rounding, (exact,), node.output)]
    return Model(graph.replace(nodes), task.model.params)
