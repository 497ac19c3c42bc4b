"""One streaming pass over the calibration data, whose statistics every calibrated pass shares.

The state has a fixed size. A histogram's bins are the top 16 bits of a float32, so they need no range in
advance, are under 1% wide at every magnitude, and give the same counts in any order of batches.
What depends on a sequence's padding is left out.
"""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax import sharding
from qjax.batching.masked_tokens import Paddings, find_paddings, with_real_places
from qjax.batching.rows import Arrays, Batch, count_rows, sharded, take_rows
from qjax.errors import QjaxError
from qjax.programs import program
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors, compute
from qjax.readings.stepwise import activations, hollow

BINS = 2**16
# Counts move to the host before an int32 could overflow.
_FLUSH_AT = 2**30

# Each tensor to observe, and whether per channel.
Observed = tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Statistics:
    """A tensor's extremes (per channel, if its scheme is) and its histogram, if one was asked for."""

    lo: np.ndarray
    hi: np.ndarray
    counts: np.ndarray | None

    @property
    def zeros(self) -> float:
        assert self.counts is not None
        return float(self.counts[0] + self.counts[BINS // 2])

    def bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The left edge, right edge and count of each occupied bin, ascending. Zeros are left out."""
        assert self.counts is not None
        index = np.flatnonzero(self.counts).astype(np.uint32)
        index = index[index % (BINS // 2) != 0]
        near, far = (((index + step) << 16).view(np.float32).astype(np.float64) for step in (0, 1))
        left, right = (
            np.clip(edge(near, far), self.lo.min(), self.hi.max()) for edge in (np.minimum, np.maximum)
        )
        order = np.argsort(near)
        return left[order], right[order], self.counts[index][order]


class _State(NamedTuple):
    lo: Tensors
    hi: Tensors
    counts: Tensors

    def of(self, name: str) -> tuple[Array, Array, Array | None]:
        return self.lo[name], self.hi[name], self.counts.get(name)


def collect(task: Task, *, histograms: bool) -> dict[str, Statistics]:
    """The statistics of `task.activations`. Recipes with the same float model reuse them."""
    observed = tuple((name, task.schemes[name].granularity == "channel") for name in task.activations)
    return _cached(task, observed, histograms)


def channel_extremes(task: Task, tensors: tuple[str, ...]) -> dict[str, Statistics]:
    """The extremes of each channel of any activations, quantized or not."""
    return _cached(task, tuple((name, True) for name in tensors), histograms=False)


def _cached(task: Task, observed: Observed, histograms: bool) -> dict[str, Statistics]:
    if not observed:
        return {}
    digest = hashlib.sha1(usedforsecurity=False)
    for _, weight in sorted(task.model.stored.items()):
        digest.update(np.ascontiguousarray(weight).data)
    key, cache = (task.model.graph, digest.digest(), observed), task.data.cache
    if (key, True) not in cache and (key, histograms) not in cache:
        cache[key, histograms] = _stream(task, observed, histograms)
    return cache.get((key, True)) or cache[key, False]


def _stream(task: Task, observed: Observed, histograms: bool) -> dict[str, Statistics]:
    start = sharding.replicate(_start(task.model, task.data.example, observed, histograms))
    model = task.model if task.streams else sharding.replicate(task.model)
    state, pending, largest = start, 0, {}
    totals = {name: np.zeros(BINS) for name in start.counts}

    def update(state: _State, arrays: Arrays) -> tuple[_State, Array]:
        inputs = sharded(model.graph, arrays)
        paddings = sharding.split(find_paddings(model, inputs))
        if paddings is None and task.streams:
            return _update_in_turn(model, state, inputs, observed)
        return _update(model, state, inputs, paddings, observed)

    for index, batch in enumerate(track(task.data, "Calibrating", task.data.count)):
        state, finite = update(state, batch.inputs)
        if not np.asarray(finite).all():
            name = observed[int(np.argmin(finite))][0]
            raise QjaxError(f"Tensor {name!r} became NaN or infinite on calibration batch {index}.")
        if not histograms:
            continue
        shapes = tuple(array.shape for array in batch.inputs.values())
        if shapes not in largest:
            largest[shapes] = max(spec.size for spec in _specs(task.model, batch, observed))
        pending += largest[shapes]
        if (rows := count_rows(model.graph, batch.inputs)) > batch.size:
            # A short batch is filled with its first row. That share is measured, wherever the batch axis is.
            copies = take_rows(model.graph, batch.inputs, np.zeros(rows, int))
            for name, counts in update(start, copies)[0].counts.items():
                totals[name] -= np.asarray(counts, np.float64) * (rows - batch.size) / rows
        if pending > _FLUSH_AT:
            totals = {name: total + np.asarray(state.counts[name]) for name, total in totals.items()}
            state, pending = state._replace(counts=start.counts), 0
    lo, hi, counts = jax.device_get(state)
    # A tensor that was empty in every batch has kept its infinite start.
    lo, hi = ({name: np.where(np.isinf(x), 0, x) for name, x in side.items()} for side in (lo, hi))
    totals = {name: np.maximum(total + counts[name], 0) for name, total in totals.items()}
    return {name: Statistics(lo[name], hi[name], totals.get(name)) for name, _ in observed}


def _specs(model: Model, batch: Batch, observed: Observed) -> tuple[jax.ShapeDtypeStruct, ...]:
    return compute.eval_shape(hollow(model), batch.inputs, tuple(name for name, _ in observed))


def _start(model: Model, example: Batch, observed: Observed, histograms: bool) -> _State:
    shapes: dict[str, tuple[int, ...]] = {name: () for name, _ in observed}
    if any(per_channel for _, per_channel in observed):
        specs = zip(observed, _specs(model, example, observed), strict=True)
        shapes |= {name: spec.shape[-1:] for (name, per_channel), spec in specs if per_channel}
    lo, hi = (
        {name: np.full(shape, bound, np.float32) for name, shape in shapes.items()}
        for bound in (np.inf, -np.inf)
    )
    counts = {name: np.zeros(BINS, np.int32) for name in shapes if histograms}
    return _State(*jax.device_put((lo, hi, counts)))


@program(static="observed")
def _update(
    model: Model, state: _State, inputs: Tensors, paddings: Paddings | None, observed: Observed
) -> tuple[_State, Array]:
    names = tuple(name for name, _ in observed)
    if paddings is None:
        tensors = [(x, jnp.ones(x.shape, bool)) for x in compute(model, inputs, names)]
    else:
        tensors = with_real_places(model, inputs, paddings, names)
    seen = {
        name: _seen(state.of(name), x, real, per_channel)
        for (name, per_channel), (x, real) in zip(observed, tensors, strict=True)
    }
    return sharding.keep_replicated(_joined(seen, observed))


def _update_in_turn(model: Model, state: _State, inputs: Tensors, observed: Observed) -> tuple[_State, Array]:
    per_channel = dict(observed)
    tensors = activations(model, inputs, list(per_channel))
    return _joined(
        {name: _seen(state.of(name), x, np.True_, per_channel[name]) for name, x in tensors}, observed
    )


@partial(jax.jit, inline=True, static_argnames="per_channel")
def _seen(before: tuple[Array, Array, Array | None], x: Array, real: Array, per_channel: bool) -> Any:
    """The extremes and counts with those of `x` where it is `real`, and whether it is finite there."""
    (lo, hi, counts), real = before, jnp.broadcast_to(real, x.shape)
    x = jnp.where(real, x, 0)  # which every range holds
    axes = tuple(range(x.ndim - per_channel))
    lo, hi = jnp.minimum(lo, x.min(axes, initial=np.inf)), jnp.maximum(hi, x.max(axes, initial=-np.inf))
    # XLA's vectorized minimum may drop a NaN; a sum never does.
    finite = (lo > -np.inf).all() & (hi < np.inf).all() & ~jnp.isnan(jnp.abs(x).sum())
    return lo, hi, None if counts is None else add_to_histogram(counts, x, real.astype(jnp.int32)), finite


def _joined(seen: dict[str, Any], observed: Observed) -> tuple[_State, Array]:
    parts = ({name: own[i] for name, own in seen.items() if own[i] is not None} for i in range(3))
    return _State(*parts), jnp.stack([seen[name][3] for name, _ in observed])


def add_to_histogram(counts: Array, x: Array, weights: Array) -> Array:
    bins = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.int32).reshape(-1)
    return counts.at[bins].add(weights.reshape(-1), mode="promise_in_bounds", wrap_negative_indices=False)
