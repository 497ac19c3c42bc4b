"""GPTQ: rounding with error feedback."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import PositiveFloat, PositiveInt

from qjax.analysis.im2col import from_matrices, group_count, in_groups, input_rows
from qjax.errors import QjaxError
from qjax.graph.graph import Node
from qjax.kernels.dot import matmul
from qjax.methods.blocks import changeable, layers
from qjax.methods.method import Method
from qjax.methods.snapshots import Snapshots
from qjax.methods.walk import BlockWalk
from qjax.programs import program
from qjax.ranges.search import best_for_weight
from qjax.ranges.task import Task
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import decode, fake_quantize, format_of, grid_of, rescaled, with_values

# More positions than this add little to a Hessian, and early layers have millions.
_MAX_ROWS = 2**16
# Errors reach the terms beyond a block of this many in one matrix product.
_BLOCK = 64
_SCALE_FACTORS = np.geomspace(1.25, 0.4, 15, dtype=np.float32)
_SHRINK = 0.5


class _Sums(NamedTuple):
    """Over a layer's positions, by group. x is the quantized input less `origin`, and d is its error."""

    count: Any
    hessian: Any  # xᵀx [groups, terms, terms]
    cross: list[Any]  # xᵀd · W [groups, terms, outputs], for each weight that reads x
    inputs: Any  # x [groups, 1, terms]
    drift: Any  # d, likewise
    origin: Any


class GPTQ(Method):
    """Rounds a layer's weights one input at a time, and lets those not yet rounded make up for the error.

    It minimizes `|float x · W - x · Q|²`, where x comes from the layers that are already quantized. Inputs
    with the most energy go first. A bias is never rounded, so it takes all of the mean error.

    It follows Frantar et al. 2022 (arXiv 2210.17323), for dense layers and every kind of convolution.

    Attributes:
        samples: The most calibration examples to use.
        damping: What is added to the Hessian's diagonal, as a share of its mean. It is raised if that is too
            little.
        refit: First moves the weights to the least-squares fit of the float output from the quantized input.
            It does not apply to a model that rounds inputs by token to under 8 bits, where the fit would
            answer the noise by shrinking every layer.
        search_scales: Lets each weight scale move to where the error, weighted by the Hessian, is least.
    """

    name = "gptq"

    samples: PositiveInt = 512
    damping: PositiveFloat = 0.01
    refit: bool = True
    search_scales: bool = True

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        walk, graph = BlockWalk(sim, task, self.samples), sim.graph
        # Codes that suit a head would not suit the embedding that shares them.
        quantized = [n for n in layers(graph) if n.inputs[1] in walk.qparams and graph.uses(n.inputs[1]) == 1]
        quantized, snapshots = changeable(graph, quantized, self.name), Snapshots(walk, task.streams)
        # In a loop these reach the layer's own input, with an error that rounding them here will replace.
        pending = {layer.inputs[1] for layer in quantized}
        for siblings in walk.siblings(quantized, "GPTQ"):
            snapshots.save_if_due()
            self._round_layers(walk, siblings, pending, task.seed)
            pending -= {layer.inputs[1] for layer in siblings}
        return walk.result()

    def _round_layers(self, walk: BlockWalk, siblings: list[Node], pending: set[str], seed: int) -> None:
        weights = [walk.reference[layer.inputs[1]] for layer in siblings]
        sums, plan = _measure(walk, siblings[0], weights, pending, seed), walk.plan
        refit = self.refit and all(scheme.bits >= 8 for scheme in plan.dynamic.values())
        for layer, weight, cross in zip(siblings, weights, sums.cross, strict=True):
            _, name, *bias = layer.inputs
            params, own = walk.qparams[name], sums._replace(cross=[cross])
            fixed = layer.name in plan.accumulator_limits or name in plan.pinned or params.scheme.scale_rule
            options = self.damping, refit, self.search_scales and not fixed, bool(bias)
            grid, codes, shift, is_finite = _solve(params, weight, own, *options)
            if not is_finite:
                raise QjaxError(
                    f"The inputs of {layer.name!r} overflow float32 in GPTQ. Check the calibration data."
                )
            walk.set_codes(layer, with_values(params, grid.scale, grid.zero_point), codes)
            if bias:
                walk.set(layer, bias[0], np.asarray(walk.reference[bias[0]]) + np.asarray(shift))


def _measure(walk: BlockWalk, layer: Node, weights: list[Array], pending: set[str], seed: int) -> _Sums:
    shape, groups = weights[0].shape, group_count(layer)
    terms, zeros = math.prod(shape[:-1]), partial(np.zeros, dtype=np.float32)
    cross = [zeros((groups, terms, weight.shape[-1] // groups)) for weight in weights]
    sums = _Sums(zeros(()), zeros((groups, terms, terms)), cross, *zeros((3, groups, 1, terms)))
    size = 0
    for index, (*pair, share) in enumerate(walk.inputs(layer, pending)):
        limit = max(round(max(_MAX_ROWS, 8 * terms) * share), 1)
        exact, x = (input_rows(layer, shape, side, limit, seed + index) for side in pair)
        if len(layer.inputs) > 2 and not index:  # sums about a point near the mean survive centring
            with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is refused by name
                sums = sums._replace(origin=x.mean(axis=1, keepdims=True))
        # Parts of other lengths are cut and padded to the first one's, and so compile nothing.
        for start in range(0, x.shape[1], size := size or x.shape[1]):
            count = min(size, x.shape[1] - start)
            rows = (side[:, start : start + count] for side in (exact, x))
            padded = (
                np.pad(own, ((0, 0), (0, size - count), (0, 0))) if count < size else own for own in rows
            )
            sums = jax.block_until_ready(_added(sums, *padded, count, weights))
    return sums


@program
def _added(sums: _Sums, exact: Array, x: Array, count: Array, weights: list[Array]) -> _Sums:
    drift, matrices = exact - x, [in_groups(weight, len(x)) for weight in weights]
    x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 1) < count, x - sums.origin, 0)
    if 2 * sum(matrix.shape[-1] for matrix in matrices) < x.shape[-1]:
        cross = [matmul(x.mT, matmul(drift, matrix)) for matrix in matrices]
    else:
        both = matmul(x.mT, drift)
        cross = [matmul(both, matrix) for matrix in matrices]
    totals = x.sum(axis=1, keepdims=True), drift.sum(axis=1, keepdims=True), jnp.zeros_like(sums.origin)
    return jax.tree.map(jnp.add, sums, _Sums(jnp.float32(count), matmul(x.mT, x), cross, *totals))


@program(static=("refit", "search", "centred"), shared=True)
def _solve(
    params: QuantParams, weight: Array, sums: _Sums, damping: float, refit: bool, search: bool, centred: bool
) -> tuple[QuantParams, Array, Array, Array]:
    """The parameters, the codes, the mean error that is left for a bias, and whether the sums were finite."""
    matrices = partial(in_groups, groups=len(sums.hessian))
    hessian, cross, mean = sums.hessian / sums.count, sums.cross[0] / sums.count, sums.inputs / sums.count
    errors = matmul(sums.drift / sums.count, matrices(weight))
    if centred:
        hessian, cross = hessian - mean.mT * mean, cross - mean.mT * errors
    order = jnp.argsort(jnp.diagonal(hessian, axis1=1, axis2=2), axis=1)

    def sort(x: Array, order: Array = order) -> Array:
        return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(x, order)

    def unsort(x: Array) -> Array:
        return from_matrices(sort(x, jnp.argsort(order, axis=1)), weight.shape)

    factor = jax.vmap(_cholesky, (0, None, None))(sort(sort(hessian).mT), sums.count, damping)
    wanted = sort(matrices(weight))
    if refit:
        wanted += jax.scipy.linalg.cho_solve((factor, True), sort(cross))
    if search:
        cost = jnp.broadcast_to(jnp.diagonal(factor, axis1=1, axis2=2)[..., None] ** 2, wanted.shape)
        params = _best_scales(params, unsort(wanted), unsort(cost))
    grid = (sort(matrices(part)) for part in grid_of(params, weight.shape))
    codes = unsort(jax.vmap(partial(_round_in_turn, params))(wanted, factor, *grid))
    shift = errors + matmul(mean + sums.origin, matrices(weight - decode(params, codes)))
    return params, codes, shift.reshape(-1), jnp.isfinite(hessian).all() & jnp.isfinite(cross).all()


def _cholesky(hessian: Array, count: Array, damping: float) -> Array:
    """L with `L Lᵀ` the damped Hessian."""
    energy, diagonal = jnp.maximum(jnp.diagonal(hessian), 0), jnp.eye(len(hessian), dtype=bool)
    # Correlations measured on few positions are partly chance, so they are trusted less.
    shrunk = energy * (1 + _SHRINK * len(energy) / count)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.linalg.cholesky(jnp.where(diagonal, (shrunk + state[1])[None], hessian)), state[1] * 10

    def failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[0]).all() & jnp.isfinite(state[1])

    added = damping * jnp.where(energy.mean() * damping > scaling.MIN_SCALE, energy.mean(), 1)
    start = jnp.full_like(hessian, jnp.nan), jnp.maximum(added, scaling.MIN_SCALE)
    return lax.while_loop(failed, attempt, start)[0]


def _best_scales(params: QuantParams, weight: Array, cost: Array) -> QuantParams:
    def errors(factor: Array) -> Array:
        return cost * jnp.square(fake_quantize(rescaled(params, factor), weight) - weight)

    return rescaled(params, best_for_weight(params.scheme, jnp.append(1.0, _SCALE_FACTORS), errors))


def _round_in_turn(
    params: QuantParams, weights: Array, factor: Array, scale: Array, zero_point: Array
) -> Array:
    """The codes of `weights [terms, outputs]`, from the last term to the first.

    `q[k] = nearest(w[k] + Σ_{j > k} L[j, k] / L[k, k] · (w[j] - q[j]))`. This is GPTQ's update in the form
    of Chee et al. 2023 (arXiv 2307.13304), which needs no inverse.
    """
    (terms, outputs), number = weights.shape, format_of(params)
    blocks = -(-terms // _BLOCK)
    size = -(-terms // blocks)
    spare = blocks * size - terms

    def in_blocks(x: Array) -> Array:
        return jnp.pad(x, ((spare, 0), (0, 0)), "edge").reshape(blocks, size, -1)

    def round_term(errors: Array, term: tuple[Array, ...]) -> tuple[Array, Array]:
        index, near, wanted, weight, scale, zero_point = term
        value = (wanted + matmul(near, errors)) / scale + zero_point
        codes = number.encode(value, jnp.float32(0), "half_even", None).astype(params.scheme.dtype)
        return errors.at[index].set(weight - (number.decode(codes) - zero_point) * scale), codes

    def round_block(errors: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
        start, feedback, weights, *grid = block
        near = lax.dynamic_slice_in_dim(feedback, start, size, axis=1)
        own = jnp.arange(size), near, weights + matmul(feedback, errors), weights, *grid
        found, codes = lax.scan(round_term, jnp.zeros_like(weights), own, reverse=True)
        return lax.dynamic_update_slice_in_dim(errors, found, start, axis=0), codes

    # The terms that pad the first block come last, so that their errors reach nothing.
    feedback = jnp.pad((factor / jnp.diagonal(factor)[None]).T, ((0, 0), (spare, 0)))
    parts = size * jnp.arange(blocks), *map(in_blocks, (feedback, weights, scale, zero_point))
    codes = lax.scan(round_block, jnp.zeros((blocks * size, outputs), weights.dtype), parts, reverse=True)[1]
    return codes.reshape(-1, outputs)[spare:]
