"""Calibration by Kullback-Leibler divergence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.programs import program
from qjax.progress import track
from qjax.ranges.calibrated import Clipping
from qjax.ranges.statistics import Statistics, collect
from qjax.ranges.task import Ranges, Task
from qjax.readings.model import Model
from qjax.readings.reading import Tensors, compute
from qjax.schemes import Scheme
from qjax.schemes.rounding import divide

BINS = 2048
_FIRST_CUT = 128
_EMPTY_BIN = 1e-7


class KL(Clipping):
    """The bound on |x| at which the quantized distribution diverges least from the float one.

    It follows Migacz 2017, "8-bit Inference with TensorRT".

    Attributes:
        two_pass: Counts the bins of |x| exactly, in a second pass over the data, as MindSpore Lite does.
            Otherwise they are interpolated from the histogram that all calibrated passes share.
    """

    name = "kl"

    two_pass: bool = False

    @property
    def rereads_data(self) -> bool:
        return self.two_pass

    def __call__(self, task: Task) -> Ranges:
        if not self.two_pass:
            return super().__call__(task)
        statistics = collect(task, histograms=False)
        ranges = {name: (seen.lo, seen.hi) for name, seen in statistics.items()}
        widths = {
            name: _bin_width(statistics[name])
            for name in self.clipped(task)
            if _bin_width(statistics[name]) >= np.finfo(np.float32).tiny
        }
        for name, counts in _count_magnitudes(task, widths).items():
            seen = statistics[name]
            bound = _threshold(task.schemes[name], seen, counts)
            ranges[name] = np.clip(seen.lo, -bound, bound), np.clip(seen.hi, -bound, bound)
        return ranges

    def bounds(self, scheme: Scheme, seen: Statistics) -> tuple[float, float]:
        left, right, counts = seen.bins()
        # How many values lie below a point, if they are spread evenly within each bin.
        points = np.stack([left, right], axis=1).reshape(-1)
        totals = np.stack([np.cumsum(counts) - counts, np.cumsum(counts)], axis=1).reshape(-1)
        edges = np.arange(BINS) * float(_bin_width(seen))
        within = np.interp(edges, points, totals) - np.interp(-edges, points, totals)
        bound = _threshold(scheme, seen, np.diff(within, append=counts.sum()))
        return -bound, bound


def _bin_width(seen: Statistics) -> np.float32:
    return np.float32(max(-seen.lo.min(), seen.hi.max())) / np.float32(BINS)


def _threshold(scheme: Scheme, seen: Statistics, counts: np.ndarray) -> float:
    one_sided = not scheme.symmetric and (seen.lo.min() >= 0 or seen.hi.max() <= 0)
    levels = 2 ** (scheme.bits - (not one_sided))
    if levels >= BINS:  # as fine as the histogram, so there is nothing to gain
        return np.inf
    return float(np.float32(best_cut(counts, levels) + 0.5) * _bin_width(seen))


def _count_magnitudes(task: Task, widths: dict[str, np.float32]) -> dict[str, np.ndarray]:
    """The histogram of |x| over all the data, for each tensor in bins of its width."""
    totals = {name: np.zeros(BINS) for name in widths}
    for batch in track(task.data, "Counting", task.data.count) if widths else ():
        shares = [(batch.inputs, 1.0)]
        if (rows := len(next(iter(batch.inputs.values())))) > batch.size:  # padding repeats the first row
            copies = {name: np.repeat(array[:1], rows, axis=0) for name, array in batch.inputs.items()}
            shares.append((copies, (batch.size - rows) / rows))
        for inputs, share in shares:
            for name, counts in jax.device_get(_count_batch(task.model, inputs, widths)).items():
                totals[name] += counts * share
    return totals


@program
def _count_batch(model: Model, inputs: Tensors, widths: Tensors) -> Tensors:
    def histogram(x: Array, width: Array) -> Array:
        bins = jnp.minimum(divide(jnp.abs(x), width), BINS - 1).astype(jnp.int32)
        return jnp.zeros(BINS, jnp.int32).at[bins].add((x != 0).astype(jnp.int32))

    tensors = compute(model, inputs, tuple(widths))
    return {name: histogram(x.reshape(-1), widths[name]) for name, x in zip(widths, tensors, strict=True)}


def best_cut(counts: np.ndarray, levels: int) -> int:
    """How many of the equal bins of |x| to keep, for a grid with `levels` codes on that side.

    P is the kept bins, with the rest added to the last. Q is the kept bins alone, merged into `levels` equal
    spans and spread out evenly again. This is MindSpore Lite's form, in which no bin counts as empty.

    Q is constant within a span, so `sum(P * log(Q))` takes two terms a span: one for the bin in which it
    starts, which it shares with the span before, and one for its other bins. Arrays are `[cut, span]`.
    """
    counts = np.append(np.maximum(counts, 0), 0)
    cuts = np.arange(max(levels, _FIRST_CUT), len(counts) - 1)
    first, remainder = np.divmod(cuts[:, None] * np.arange(levels + 1), levels)
    share = remainder / levels  # of a span's first bin, the part that belongs to the span before
    below = np.cumsum(counts) - counts
    # The floor is added after the differences are taken, in which it would be lost.
    mass = np.diff(below[first]) + np.diff(share * counts[first])
    density = np.maximum(mass, 0) * levels / cuts[:, None] + _EMPTY_BIN
    shared = density + share[:, :-1] * (np.roll(density, 1, axis=1) - density)
    p = counts + _EMPTY_BIN
    starts = p[first[:, :-1]]
    others = np.diff(below[first]) + np.diff(first) * _EMPTY_BIN - starts
    total, kept = p[:-1].sum(), below[cuts] + cuts * _EMPTY_BIN
    p_log_q = (starts * np.log(shared) + others * np.log(density)).sum(axis=1)
    p_log_q += (total - kept) * np.log(density[:, -1])
    last = p[cuts - 1] + np.maximum(total - kept, 0)
    p_log_p = np.cumsum(p * np.log(p))[cuts - 2] + last * np.log(last)
    return int(cuts[np.argmin((p_log_p - p_log_q) / total + np.log(kept / total))])
