"""Finds the sizes at which a function does something other than the graph that was traced from it.

JAX answers `x.shape[0] == 1` with False for a symbolic size, and a trace at a fixed size says nothing of
others. So the function is traced at some sizes, and run where those traces are not all alike.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from qjax.graph.shapes import Specs
from qjax.importers.jaxpr.calls import equations
from qjax.readings.model import Model
from qjax.readings.reading import compute

Function = Callable[[list[Any]], Any]  # the user's, of a list of inputs

# JAX leaves these out where they would do nothing, as they often would on an axis of length 1.
_MOVING = {"broadcast_in_dim", "reshape", "squeeze", "jit", "convert_element_type"}


def outline(function: Function, specs: Specs) -> tuple[Any, ...] | None:
    """What a function does on inputs of these shapes, apart from their sizes. None if it cannot take them."""
    try:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(list(specs.values()))
    except Exception:  # the user's code, which need not work at other sizes
        return None
    steps = (
        (
            step.primitive.name,
            step.params.get("axes"),
            *(str(x.val) for x in step.invars if isinstance(x, Literal)),
        )
        for step in equations(jaxpr)
        if step.primitive.name not in _MOVING
    )
    return *steps, *(result.ndim for result in jax.tree.leaves(results))


def differs(function: Function, model: Model, specs: Specs) -> bool:
    """Whether the two give other results on random inputs of these shapes."""
    random = np.random.default_rng(0)
    inputs = {name: (2 * random.random(spec.shape)).astype(spec.dtype) for name, spec in specs.items()}
    traced = jax.jit(function).trace(list(inputs.values()))
    expected = jax.tree.leaves(traced.lower().compile()(list(inputs.values())))
    try:
        found = compute(
            model, {x.name: inputs[x.name].astype(x.dtype) for x in model.graph.inputs}, model.outputs
        )
    except (TypeError, ValueError):
        return True
    # A graph computes in float32, whatever the function does.
    tolerance = 0.1 if any(dtype.itemsize < 4 for dtype in _float_types(traced.jaxpr)) else 1e-3
    return len(found) != len(expected) or not all(map(_close, found, expected, [tolerance] * len(found)))


def differing(function: Function, model: Model, trials: Sequence[Specs]) -> list[int]:
    """The positions of the trials on which a model with free sizes is wrong."""
    outlines = [outline(function, specs) for specs in trials]
    if len(set(outlines) - {None}) < 2:
        return []
    return [
        i for i, specs in enumerate(trials) if outlines[i] is not None and differs(function, model, specs)
    ]


def _float_types(jaxpr: Any) -> Iterator[Any]:
    types = (getattr(x.aval, "dtype", bool) for step in equations(jaxpr) for x in step.outvars)
    return (dtype for dtype in types if jax.dtypes.issubdtype(dtype, np.floating))


def _close(found: Any, expected: Any, tolerance: float) -> bool:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    reach = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return found.shape == expected.shape and np.allclose(
        found, expected, 0, tolerance * reach, equal_nan=True
    )
