"""The real values of the integers in a runtime's file. In NumPy, since JAX would compile for each shape."""

from typing import Any

import numpy as np


def real_values(codes: Any, scale: Any, zero_point: Any = 0) -> Any:
    """`(codes - zero_point) * scale` as the runtimes compute it: the difference becomes a float32 first."""
    return (np.asarray(codes).astype(np.int64) - zero_point).astype(np.float32) * np.asarray(
        scale, np.float32
    )


def real_bias(steps: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The float32 value of a bias, whose steps may have more bits than a float32 holds."""
    return (steps.astype(np.float64) * unit).astype(np.float32)
