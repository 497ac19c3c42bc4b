"""Settings that change as training goes on."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.schemes.estimators import Estimator

# A number; `{step: value}`, with straight lines between and the ends held; or a function of the step.
Schedule = float | dict[int, float] | Callable[..., Any]


def value_at(schedule: Schedule, step: Array | int) -> Any:
    if isinstance(schedule, Mapping):
        steps, values = np.array(sorted(schedule.items()), np.float32).T
        return jnp.interp(jnp.asarray(step, jnp.float32), steps, values)
    return jnp.asarray(schedule(step), jnp.float32) if callable(schedule) else schedule


def estimator_at(estimator: Callable[..., Array], step: Array | int) -> Estimator:
    """An estimator that has a parameter called `step` is told the step."""
    return partial(estimator, step=step) if "step" in inspect.signature(estimator).parameters else estimator
