"""The one formula for a signal-to-noise ratio."""

from typing import Any

import numpy as np


def decibels(signal: Any, noise: Any) -> float:
    """The SQNR, `10 log10(signal / noise)`: infinite without noise. Each bit is worth about 6 dB."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(signal) / noise)) if noise else np.inf
