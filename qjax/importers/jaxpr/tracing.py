"""`trace`: from a JAX function to a `Model`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import SequenceKey, keystr

from qjax.errors import QjaxError
from qjax.graph.graph import Origin
from qjax.importers.canonical import canonicalize
from qjax.importers.jaxpr import dimensions
from qjax.importers.jaxpr.calls import body_and_constants
from qjax.importers.jaxpr.inputs import (
    Specs,
    free_axes,
    named_examples,
    pixels_as_floats,
    with_batch,
    with_free_batch,
)
from qjax.importers.jaxpr.names import name_nodes
from qjax.importers.jaxpr.training_mode import warn_of_training_mode
from qjax.importers.jaxpr.walk import Walker
from qjax.importers.jaxpr.weights import split_stacked_weights, weight_positions
from qjax.importers.jaxpr.writer import Writer
from qjax.ops.movement import Identity
from qjax.readings.model import Model

Weights = dict[str, Any]
Flat = Callable[[list[Any], list[Any]], Any]  # the user's function, of a list of weights and a list of inputs


def trace(fn: Callable[..., Any], params: Any, *examples: Any) -> Model:
    """The float model of `fn(params, *inputs)`, for inputs like the examples and any batch size.

    Args:
        fn: any function that JAX can trace. It returns an array, or a tuple, list or dict of arrays.
        params: any pytree; its float arrays become the weights, named by path. None if `fn` closes over them.
        examples: for each input an array or a dict of arrays, with the batch first. Only shapes and dtypes
            are read. A `jax.ShapeDtypeStruct` with symbolic dimensions leaves other axes free as well.
    """
    if not callable(fn):
        raise QjaxError(f"trace takes a function of (params, *inputs) first, but got a {type(fn).__name__}.")
    fixed = named_examples(fn, examples)
    leaves, tree = jax.tree.flatten(params)
    positions = weight_positions(params)
    weights = {name: leaves[position] for name, position in positions.items()}

    def flat(arrays: list[Any], inputs: list[Any]) -> Any:
        traced = dict(zip(positions.values(), arrays, strict=True))
        rebuilt = jax.tree.unflatten(
            tree, [traced.get(position, leaf) for position, leaf in enumerate(leaves)]
        )
        return fn(rebuilt, *jax.tree.unflatten(jax.tree.structure(examples), inputs))

    try:
        specs = with_free_batch(fixed)
        jaxpr, result = _make_jaxpr(flat, weights, specs)
        model = _convert(weights, specs, jaxpr, result)
    except Exception:  # the function needs to know its batch size, or fails on the examples anyway
        specs, jaxpr, result = _with_fixed_batch(flat, weights, fixed)
        model = _convert(weights, specs, jaxpr, result)
    warn_of_training_mode(jaxpr, model)
    return name_nodes(canonicalize(split_stacked_weights(pixels_as_floats(model))))


def _make_jaxpr(flat: Flat, weights: Weights, specs: Specs) -> tuple[Any, Any]:
    return jax.make_jaxpr(flat, return_shape=True)(list(weights.values()), list(specs.values()))


def _with_fixed_batch(flat: Flat, weights: Weights, specs: Specs) -> tuple[Specs, Any, Any]:
    """A graph runs on multiples of its batch size, so it is made for one example if that is equivalent."""
    try:
        traced = _make_jaxpr(flat, weights, specs)
    except Exception as error:
        shapes = ", ".join(f"{name} {spec.dtype}{list(spec.shape)}" for name, spec in specs.items())
        raise QjaxError(
            f"fn(params, *inputs) fails under jax.jit on {shapes}. {type(error).__name__}: {error}"
        ) from error
    single = with_batch(specs, 1)
    if single != specs and _treats_examples_apart(flat, weights, specs, single):
        return single, *_make_jaxpr(flat, weights, single)
    return specs, *traced


def _treats_examples_apart(flat: Flat, weights: Weights, specs: Specs, single: Specs) -> bool:
    """Whether, on random inputs, a batch gives the same as its examples do one by one."""
    random, run = np.random.default_rng(0), partial(jax.jit(flat), list(weights.values()))
    try:
        batch = [(2 * random.random(spec.shape)).astype(spec.dtype) for spec in specs.values()]
        batched = [specs[name] != single[name] for name in specs]
        rows = [
            jax.tree.leaves(
                run([x[row : row + 1] if split else x for x, split in zip(batch, batched, strict=True)])
            )
            for row in range(len(batch[batched.index(True)]))
        ]
        apart = [np.concatenate(column) for column in zip(*rows, strict=True)]
    except Exception:  # such as a batch size written into a reshape
        return False
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=0, atol=1e-4 * float(np.abs(a * 1.0).max()))
        for a, b in zip(apart, jax.tree.leaves(run(batch)), strict=True)
    )


def _convert(weights: Weights, specs: Specs, jaxpr: Any, result: Any) -> Model:
    variables, example_sizes = free_axes(specs)
    writer = Writer(variables)
    for name, spec in specs.items():
        writer.input(
            name, spec.shape, spec.dtype, [dimensions.evaluate(dim, example_sizes) for dim in spec.shape]
        )
    stored = [writer.constant(array, name) for name, array in weights.items()]
    writer.builder.origins.extend(map(Origin, stored, weights))
    walker = Walker(writer)
    results = walker.expanded(walker.walk(jaxpr, [*stored, *specs]), body_and_constants(jaxpr)[0].outvars)
    if all(map(writer.is_constant, results)):
        raise QjaxError(
            "The function returns no array that depends on its inputs. It is called as fn(params, *inputs)."
        )
    pairs = zip(results, _output_names(result), strict=True)
    return writer.builder.build(
        *(writer.builder.add(Identity(), tensor, name=name) for tensor, name in pairs)
    )


def _output_names(result: Any) -> list[str]:
    """Keys and field names where the result has them; else "output", or "output_0", "output_1", ..."""
    names = []
    for path, _ in jax.tree.leaves_with_path(result):
        key = keystr(path, simple=True, separator="_")
        names.append("output" if not path else f"output_{key}" if isinstance(path[0], SequenceKey) else key)
    return names
