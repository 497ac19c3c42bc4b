"""Ranges from statistics of the float model on calibration data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from qjax.kernels.dot import matmul
from qjax.programs import program
from qjax.ranges.search import best_range
from qjax.ranges.statistics import Statistics, collect
from qjax.ranges.task import PASSES, RangePass, Ranges, Task
from qjax.ranges.weight_search import search_weight_ranges
from qjax.schemes import QuantParams, Scheme
from qjax.schemes.params import decode, encode, with_values
from qjax.training.losses import logits_of


class MinMax(RangePass):
    """The smallest and the largest value in all the data. Nothing is averaged."""

    name = "minmax"

    def __call__(self, task: Task) -> Ranges:
        return {name: (seen.lo, seen.hi) for name, seen in collect(task, histograms=False).items()}


class Clipping(RangePass):
    """A pass that gives up outliers for finer steps.

    Attributes:
        clip_edges: Whether inputs and outputs of 8 bits or more may be clipped too. By default they keep
            their full range: an image is bounded already, and the largest logit is the answer.
    """

    clip_edges: bool = False

    def bounds(self, scheme: Scheme, seen: Statistics) -> tuple[float, float]:
        raise NotImplementedError

    def statistics(self, task: Task) -> dict[str, Statistics]:
        return collect(task, histograms=True)

    def clipped(self, task: Task) -> list[str]:
        """The activations that may lose their outliers."""
        graph = task.model.graph
        ends = (*graph.input_names, *graph.outputs, *(logits_of(graph, name) for name in graph.outputs))
        edges = set() if self.clip_edges else set(map(task.plan.owner, ends))
        return [name for name in task.activations if name not in edges or task.schemes[name].bits < 8]

    def __call__(self, task: Task) -> Ranges:
        ranges, clipped = {}, set(self.clipped(task))
        for name, seen in self.statistics(task).items():
            scheme = task.schemes[name]
            whole = name not in clipped or seen.lo.min() == seen.hi.max() or not seen.bins()[2].size
            lo, hi = (-np.inf, np.inf) if whole else self.bounds(scheme, seen)
            ranges[name] = np.clip(seen.lo, lo, hi), np.clip(seen.hi, lo, hi)
        return ranges


class Percentile(Clipping):
    """Cuts each tail of an activation's values off at a percentile.

    Attributes:
        percentile: The share of the values, in per cent, that lies below the upper bound. As many lie above
            the lower one.
    """

    name = "percentile"

    percentile: float = Field(default=99.999, gt=50, le=100)

    def bounds(self, scheme: Scheme, seen: Statistics) -> tuple[float, float]:
        left, right, counts = seen.bins()
        outliers = (counts.sum() + seen.zeros) * (1 - self.percentile / 100)
        # A tensor that is nearly all zeros would lose everything else.
        outliers = min(outliers, counts.sum() / 4)
        below, above = (
            int(np.searchsorted(np.cumsum(side), outliers, "right")) for side in (counts, counts[::-1])
        )
        return min(left[below], 0.0), max(right[-1 - above], 0.0)


_FRACTIONS = np.geomspace(1, 1 / 64, 96)
_POINTS = 4096


class MSE(Clipping):
    """The range with the least squared quantization error, by search (Nagel et al. 2021, arXiv 2106.08295).

    With `weights=True` this is the default pass, whose name is "default".

    Attributes:
        weights: Whether to give weights of up to 8 bits the range with the least error in their layer's
            output. Otherwise they span their minimum and maximum.
    """

    name = "mse"

    weights: bool = False

    def __call__(self, task: Task) -> Ranges:
        return {**super().__call__(task), **(search_weight_ranges(task) if self.weights else {})}

    def bounds(self, scheme: Scheme, seen: Statistics) -> tuple[float, float]:
        left, right, counts = seen.bins()
        # A bin stands at a fixed, evenly scattered place within itself, so that no grid lines up with them.
        points = left + (right - left) * (np.arange(len(left)) * 0.6180339887 % 1)
        points[[0, -1]] = left[0], right[-1]
        kept = np.argsort(-np.abs(points))[:_POINTS]
        points, counts = (
            np.pad(x[kept], (0, _POINTS - len(kept))).astype(np.float32) for x in (points, counts)
        )
        errors = partial(_histogram_errors, points=points, counts=counts)
        best = partial(best_range, scheme.replace(granularity="tensor"), errors=errors)
        lowest, highest = min(left[0], 0.0), max(right[-1], 0.0)
        lo, hi = best(lowest * _FRACTIONS, highest * _FRACTIONS)
        if not scheme.symmetric and lowest < 0 < highest:
            lo, hi = best(lowest * _FRACTIONS, hi)
            lo, hi = best(lo, highest * _FRACTIONS)
        return lo, hi


@program(shared=True)
def _histogram_errors(candidates: QuantParams, points: Array, counts: Array) -> Array:
    def error(scale: Array, zero_point: Array) -> Array:
        params = with_values(candidates, scale, zero_point)
        errors = (decode(params, encode(params, points)) - points) / jnp.abs(points).max()
        return matmul(jnp.square(errors), counts)

    return jax.vmap(error)(candidates.scale, candidates.zero_point)


DEFAULT_PASS = MSE(weights=True)
PASSES["default"] = DEFAULT_PASS.replace
