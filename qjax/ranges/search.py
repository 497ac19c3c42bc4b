"""The search for the best scale. Passes and methods differ in their candidates and in their error."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from qjax.schemes import QuantParams, Scheme, scaling


def best_range(scheme: Scheme, lows: Any, highs: Any, errors: Callable[[QuantParams], Any]) -> Any:
    """The best `(lo, hi)` along the first axis. `errors` takes the parameters of all candidates at once."""
    tried = tuple(np.broadcast_arrays(lows, highs))
    return _least(np, tried, np.asarray(errors(scheme.params(*tried))))


def best_for_weight(layout: Scheme, tried: Any, errors: Callable[[Any], Array]) -> Any:
    """The best of any pytree of candidates, under `jit`. `errors` takes one to the error of each weight."""
    return _least(jax.numpy, tried, lax.map(lambda own: scaling.total_by_scale(layout, errors(own)), tried))


def _least(xp: Any, tried: Any, errors: Any) -> Any:
    """Each scale chooses on its own, by `errors [candidates, *the scale's shape]`. Ties go to the first."""
    best = xp.argmin(errors, axis=0, keepdims=True)
    return jax.tree.map(lambda x: x[best[0]] if x.ndim == 1 else xp.take_along_axis(x, best, 0)[0], tried)
