"""Finds the sizes at which a function does something other than the graph that was traced from it.

JAX answers `x.shape[0] == 1` with False for a symbolic size, and a trace at a fixed size says nothing of
others. So the function is traced at some sizes, and run where those traces are not all alike.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from qjax.graph.shapes import Specs
from qjax.importers.jaxpr.calls import body_and_constants, equations
from qjax.readings.model import Model
from qjax.readings.reading import compute

Function = Callable[[list[Any]], Any]  # the user's, of a list of inputs

# JAX leaves these out where they would do nothing, as they often would on an axis of length 1.
_MOVING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type"}
# Parameters that only repeat the sizes of an equation's arrays.
_SIZES = {"shape", "sizes", "slice_sizes", "length", "padding"}


def outline(function: Function, specs: Specs) -> tuple[Any, ...] | None:
    """What a function does on inputs of these shapes, apart from their sizes. None if it cannot take them."""
    try:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(list(specs.values()))
    except Exception:  # the user's code, which need not work at other sizes
        return None
    steps: list[Any] = []
    sources = _outlined(jaxpr, range(len(specs)), steps)
    return *steps, *sources, *(result.ndim for result in jax.tree.leaves(results))


def _outlined(jaxpr: Any, inputs: Iterable[Any], steps: list[Any]) -> list[Any]:
    """Adds each equation to `steps`, with its settings and what it reads. Returns the results' sources."""
    body, constants = body_and_constants(jaxpr)
    sources = dict(zip(body.invars, inputs, strict=True))
    sources |= zip(body.constvars, map(_fingerprint, constants), strict=False)

    def sources_of(variables: Sequence[Any]) -> list[Any]:
        return [str(x.val) if isinstance(x, Literal) else sources.get(x) for x in variables]

    for step in body.eqns:
        name, results = step.primitive.name, sources_of(step.invars)
        if name == "jit":
            results = _outlined(step.params["jaxpr"], results, steps)
        elif name not in _MOVING:
            steps.append((name, *_settings(step), *results))
            for inner in jaxprs_in_params(step.params):
                steps.extend(_outlined(inner, range(len(inner.invars)), steps))
            results = [(len(steps), index) for index in range(len(step.outvars))]
        sources |= zip(step.outvars, results, strict=False)
    return sources_of(body.outvars)


def _settings(step: Any) -> Iterator[str]:
    for key, value in step.params.items():
        if key == "limit_indices":
            whole = zip(value, step.invars[0].aval.shape, strict=True)
            value = tuple(None if limit == size else limit for limit, size in whole)
        if key not in _SIZES and all(isinstance(x, int | float | str) for x in jax.tree.leaves(value)):
            yield str(value)


def _fingerprint(constant: Any) -> str:
    """Tells apart the arrays that a function closes over, by a few of their entries."""
    if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.extended):
        return str(constant.dtype)
    values = np.asarray(constant).ravel()
    sample = values[:: values.size // 64 + 1].tolist()
    return str(sample if len(set(sample)) > 1 else sample[:1])  # a filled array may have the batch's size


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
