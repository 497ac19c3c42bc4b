"""Time rivals in turn, so that a change in the machine's load falls on all of them alike."""

import time
from collections.abc import Callable, Mapping

import jax
import numpy as np


def time_in_turn(rivals: Mapping[str, Callable[[], object]], rounds: int = 15) -> dict[str, np.ndarray]:
    """Seconds that each rival took in each round. A first, untimed round absorbs compilation."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return {name: np.array(times[1:]) for name, times in seconds.items()}


def median_with_spread(samples: np.ndarray, unit: str) -> str:
    """The median and, in brackets, the quartiles: `2.10 ms (2.05 to 2.20)`."""
    low, median, high = np.percentile(samples, [25, 50, 75])
    return f"{median:.2f}{unit} ({low:.2f} to {high:.2f})"
