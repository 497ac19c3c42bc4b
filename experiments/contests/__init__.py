"""What `benchmark.py` measures. Each module has functions that yield a `Contest` after running it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Ratio(NamedTuple):
    """One rival's figure over another's, with the bound that it should keep."""

    over: str
    under: str
    at_most: float | None = None
    at_least: float | None = None


class Contest(NamedTuple):
    """`samples` holds each rival's figure in each round."""

    work: str
    samples: Mapping[str, np.ndarray]
    ratios: Sequence[Ratio]
    unit: str = "s"
