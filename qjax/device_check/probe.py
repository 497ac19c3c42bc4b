"""`Probe`: a primitive with a known answer, and the plain arithmetic that such answers are made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qjax.schemes import QuantParams, Scheme


class Probe(NamedTuple):
    """`function(*arguments)` must be `answer`, which no device has had a part in."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    answer: np.ndarray
    tolerance: int = 0
    place: Callable[..., tuple[Any, ...]] = lambda *arguments: arguments  # lays them out on the device


ROUNDED: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "half_even": np.rint,
    "half_away": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
    "half_up": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "toward_zero": np.trunc,
}


def host_params(scheme: Scheme, scale: Any, zero_point: int = 0) -> QuantParams:
    """Parameters whose arrays are NumPy's."""
    scale = np.asarray(scale, np.float32)
    return QuantParams.tree_unflatten(scheme, (scale, np.full_like(scale, zero_point)))


def random_codes(scheme: Scheme, *shape: int) -> np.ndarray:
    """Both ends of the grid are among them."""
    codes = np.random.default_rng(shape).integers(scheme.qmin, scheme.qmax + 1, shape).astype(scheme.dtype)
    codes.flat[:2] = scheme.qmin, scheme.qmax
    return codes


def known_codes(params: QuantParams, steps: np.ndarray) -> np.ndarray:
    """The codes that lie so many whole steps from the zero point, saturated."""
    return np.clip(steps + np.asarray(params.zero_point), params.scheme.qmin, params.scheme.qmax)


def known_steps(params: QuantParams, codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.int64) - np.asarray(params.zero_point).astype(np.int64)
