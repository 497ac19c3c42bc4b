"""Calibration by Kullback-Leibler divergence (Migacz 2017, "8-bit Inference with TensorRT")."""

import numpy as np

from qjax.ranges.calibrated import Clipping
from qjax.ranges.statistics import Statistics
from qjax.schemes import Scheme

BINS = 2048
_FIRST_CUT = 128
_EMPTY_BIN = 1e-7


class KL(Clipping):
    """The bound on |x| at which the quantized distribution diverges least from the float one."""

    name = "kl"

    def bounds(self, scheme: Scheme, seen: Statistics) -> tuple[float, float]:
        left, right, counts = seen.bins()
        largest = max(-left[0], right[-1])
        one_sided = not scheme.symmetric and (left[0] >= 0 or right[-1] <= 0)
        levels = 2 ** (scheme.bits - (not one_sided))
        if levels >= BINS:  # as fine as the histogram, so there is nothing to gain
            return -largest, largest
        near, far = (edge(np.abs(left), np.abs(right)) for edge in (np.minimum, np.maximum))
        edges = np.linspace(0, largest, BINS + 1)[:-1, None]
        below = np.clip((edges - near) / np.maximum(far - near, largest * 1e-9), 0, 1) @ counts
        threshold = (best_cut(np.diff(below, append=counts.sum()), levels) + 0.5) * largest / BINS
        return -threshold, threshold


def best_cut(counts: np.ndarray, levels: int) -> int:
    """How many of the equal bins of |x| to keep, for a grid with `levels` codes on that side.

    P is the kept bins, with the rest added to the last. Q is the kept bins alone, merged into `levels` equal
    spans and spread out evenly again. This is MindSpore Lite's form, in which no bin counts as empty.
    """
    counts = np.maximum(counts, 0) + _EMPTY_BIN
    edges = np.arange(len(counts) + 1)
    beyond = np.append(np.cumsum(counts[::-1])[::-1], 0)  # summed from the tail, where counts are smallest
    cuts = range(max(levels, _FIRST_CUT), len(counts))
    divergences = []
    for cut in cuts:
        p = np.append(counts[: cut - 1], beyond[cut - 1])
        spans = np.linspace(0, cut, levels + 1)
        q = -np.diff(np.interp(edges[: cut + 1], spans, np.interp(spans, edges, beyond)))
        p, q = p / p.sum(), np.maximum(q, _EMPTY_BIN) / q.sum()
        divergences.append(p @ np.log(p / q))
    return cuts[int(np.argmin(divergences))]
