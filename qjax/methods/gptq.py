"""GPTQ (Frantar et al. 2022, arXiv 2210.17323), for dense layers and every kind of convolution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from qjax.analysis.im2col import as_matrices, from_matrices, input_rows
from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.methods.blocks import BlockWalk, changeable, layers
from qjax.methods.method import Method
from qjax.ranges.search import best_for_weight
from qjax.ranges.task import Task
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import fake_quantize, make_valid

# More positions than this add little to a Hessian, and early layers have millions.
_MAX_ROWS = 2**16
# Errors reach the terms beyond a block of this many in one matrix product.
_BLOCK = 128
_SCALE_FACTORS = np.geomspace(1.25, 0.4, 15, dtype=np.float32)
_SHRINK = 0.5


class _Moments(NamedTuple):
    """Means over a layer's positions, by group. x is the quantized input and e = (float x - x) · W."""

    count: int  # type: ignore[assignment]
    hessian: np.ndarray  # xᵀx [groups, terms, terms]
    cross: np.ndarray  # xᵀe [groups, terms, outputs]
    inputs: np.ndarray  # x [groups, 1, terms]
    errors: np.ndarray  # e [groups, 1, outputs]


class GPTQ(Method):
    """Rounds a layer's weights one input at a time, and lets those not yet rounded make up for the error.

    It minimizes `|float x · W - x · Q|²`, where x comes from the layers that are already quantized. Inputs
    with the most energy go first. A bias is never rounded, so it takes all of the mean error.

    Attributes:
        samples: the most calibration examples to use.
        damping: added to the Hessian's diagonal, as a share of its mean. It is raised if that is too little.
        refit: first moves the weights to the least-squares fit of the float output from the quantized input.
        search_scales: lets each weight scale move to where the error, weighted by the Hessian, is least.
    """

    name = "gptq"

    samples: PositiveInt = 512
    damping: PositiveFloat = 0.01
    refit: bool = True
    search_scales: bool = True

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        walk = BlockWalk(sim, task, self.samples)
        quantized = [layer for layer in layers(sim.graph) if layer.inputs[1] in walk.qparams]
        quantized = changeable(sim.graph, quantized, self.name)
        # In a loop these reach the layer's own input, with an error that rounding them here will replace.
        pending = {layer.inputs[1] for layer in quantized}
        for layer in walk.layers(quantized, "GPTQ"):
            with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is refused by name
                self._round_layer(walk, layer, pending, task.seed)
            pending.remove(layer.inputs[1])
        return walk.result()

    def _round_layer(self, walk: BlockWalk, layer: Node, pending: set[str], seed: int) -> None:
        _, name, *bias = layer.inputs
        shape, params = walk.constants[name].shape, walk.qparams[name]
        original = as_matrices(layer, np.asarray(walk.reference[name]))
        seen = _measure(walk, layer, original, pending, seed)

        order = np.argsort(np.diagonal(seen.hessian, axis1=1, axis2=2), axis=1)[..., None]
        factor = _cholesky(layer, seen, order[..., 0], self.damping)

        def sort(matrices: np.ndarray) -> np.ndarray:
            return np.take_along_axis(matrices, order, axis=1)

        def unsort(matrices: np.ndarray) -> np.ndarray:
            return from_matrices(np.take_along_axis(matrices, np.argsort(order, axis=1), axis=1), shape)

        weights = sort(original)
        if self.refit:
            for weight, lower, cross in zip(weights, factor, sort(seen.cross), strict=True):
                weight += scipy.linalg.cho_solve((lower, True), cross, check_finite=False)
        fixed = (
            layer.name in walk.plan.accumulator_limits or name in walk.plan.pinned or params.scheme.scale_rule
        )
        if self.search_scales and not fixed:
            cost = np.broadcast_to(np.diagonal(factor, axis1=1, axis2=2)[..., None] ** 2, weights.shape)
            params = _best_scales(params, unsort(weights), unsort(cost))
        scale, zero_point = (
            sort(as_matrices(layer, np.broadcast_to(scaling.spread(params.scheme, part, shape), shape)))
            for part in jax.device_get((params.scale, params.zero_point))
        )
        scheme = params.scheme
        levels = np.asarray(scheme.format.decode(np.arange(scheme.qmin, scheme.qmax + 1)))  # type: ignore[arg-type]
        codes = unsort(_round_in_turn(weights, factor, scale, zero_point, levels)) + scheme.qmin
        walk.set_codes(layer, params, codes.astype(scheme.dtype))
        if bias:
            change = original - as_matrices(layer, np.asarray(walk.constants[name]))
            shift = (seen.errors + seen.inputs @ change).reshape(-1)
            walk.set(layer, bias[0], np.asarray(walk.reference[bias[0]]) + shift)


def _measure(walk: BlockWalk, layer: Node, weights: np.ndarray, pending: set[str], seed: int) -> _Moments:
    shape, (groups, terms, outputs) = walk.constants[layer.inputs[1]].shape, weights.shape
    hessian, cross = np.zeros((groups, terms, terms), np.float32), np.zeros_like(weights)
    input_sum, drift_sum = np.zeros((2, groups, 1, terms), np.float32)
    count, origin, centred = 0, np.zeros_like(input_sum), len(layer.inputs) > 2
    for index, (*pair, share) in enumerate(walk.inputs(layer, pending)):
        limit = max(round(max(_MAX_ROWS, 8 * terms) * share), 1)
        exact, x = (input_rows(layer, shape, side, limit, seed + index) for side in pair)
        drift = exact - x
        if centred and not count:  # sums about a point near the mean survive centring in float32
            origin = x.mean(axis=1, keepdims=True)
        x = x - origin
        count += x.shape[1]
        input_sum += x.sum(axis=1, keepdims=True)
        drift_sum += drift.sum(axis=1, keepdims=True)
        hessian += x.mT @ x
        cross += x.mT @ (drift @ weights) if outputs < terms else (x.mT @ drift) @ weights
    mean, errors = input_sum / count, drift_sum / count @ weights
    hessian /= count
    cross /= count
    if centred:
        hessian -= mean.mT * mean
        cross -= mean.mT * errors
    return _Moments(count, hessian, cross, mean + origin, errors)


def _cholesky(layer: Node, seen: _Moments, order: np.ndarray, damping: float) -> np.ndarray:
    """L with `L Lᵀ` the damped Hessian, its terms in `order`."""
    if not np.isfinite(seen.hessian).all() or not np.isfinite(seen.cross).all():
        raise QjaxError(
            f"The inputs of {layer.name!r} overflow float32 in GPTQ. Check the calibration data's scale."
        )
    factors = []
    for unsorted, terms in zip(seen.hessian, order, strict=True):
        hessian = unsorted[terms][:, terms]
        energy = np.maximum(np.diagonal(hessian), 0)
        # Correlations measured on few positions are partly chance, so they are trusted less.
        shrunk = energy * (1 + _SHRINK * len(terms) / seen.count)
        added = damping * (float(energy.mean()) if energy.mean() > scaling.MIN_SCALE / damping else 1.0)
        while True:
            np.fill_diagonal(hessian, shrunk + added)
            try:
                factors.append(scipy.linalg.cholesky(hessian, lower=True, check_finite=False))
                break
            except np.linalg.LinAlgError:
                added *= 10
    return np.stack(factors)


@jax.jit
def _best_scales(params: QuantParams, weight: Array, cost: Array) -> QuantParams:
    def scaled(factor: Array) -> QuantParams:
        return make_valid(QuantParams(params.scheme, params.scale * factor, params.zero_point))

    def errors(factor: Array) -> Array:
        return cost * jnp.square(fake_quantize(scaled(factor), weight) - weight)

    return scaled(best_for_weight(params.scheme, jnp.append(1.0, _SCALE_FACTORS), errors))


def _round_in_turn(
    weights: np.ndarray, factor: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Each weight's index into `levels`, from the last term to the first.

    `q[k] = nearest(w[k] + Σ_{j > k} L[j, k] / L[k, k] · (w[j] - q[j]))`. This is GPTQ's update in the form
    of Chee et al. 2023 (arXiv 2307.13304), which needs no inverse.
    """
    feedback = (factor / np.diagonal(factor, axis1=1, axis2=2)[:, None]).mT
    boundaries = (levels[1:] + levels[:-1]) / 2
    errors, indices = np.zeros_like(weights), np.zeros(weights.shape, np.int32)
    for stop in range(weights.shape[1], 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        wanted = weights[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        near = np.ascontiguousarray(feedback[:, start:stop, start:stop])
        for k in reversed(range(start, stop)):
            value = wanted[:, k - start] + (near[:, k - start, None] @ errors[:, start:stop])[:, 0]
            indices[:, k] = np.searchsorted(boundaries, value / scale[:, k] + zero_point[:, k])
            errors[:, k] = weights[:, k] - (levels[indices[:, k]] - zero_point[:, k]) * scale[:, k]
    return indices
