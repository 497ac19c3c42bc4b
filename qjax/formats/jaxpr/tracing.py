"""`trace`: from a JAX function to a `Model`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import SequenceKey, keystr

from qjax.errors import QjaxError
from qjax.formats.jaxpr import dimensions
from qjax.formats.jaxpr.calls import body_and_constants
from qjax.formats.jaxpr.inputs import Specs, free_axes, named_examples, pixels_as_floats, with_free_batch
from qjax.formats.jaxpr.names import name_nodes
from qjax.formats.jaxpr.walk import Walker
from qjax.formats.jaxpr.weights import split_stacked_weights, weight_positions
from qjax.formats.jaxpr.writer import Writer
from qjax.graph.graph import Origin
from qjax.graph.model import Model
from qjax.ops.movement import Identity
from qjax.passes.recognise import recognise
from qjax.passes.tidy import tidy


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
        rebuilt = tree.unflatten([traced.get(position, leaf) for position, leaf in enumerate(leaves)])
        return fn(rebuilt, *jax.tree.structure(examples).unflatten(inputs))

    def make_jaxpr(specs: Specs) -> tuple[Specs, Any, Any]:
        return specs, *jax.make_jaxpr(flat, return_shape=True)(list(weights.values()), list(specs.values()))

    try:
        specs, jaxpr, result = make_jaxpr(with_free_batch(fixed))
    except Exception:  # the function needs to know its batch size, or fails on the examples anyway
        try:
            specs, jaxpr, result = make_jaxpr(fixed)
        except Exception as error:
            shapes = ", ".join(f"{name} {spec.dtype}{list(spec.shape)}" for name, spec in fixed.items())
            raise QjaxError(
                f"fn(params, *inputs) fails under jax.jit on {shapes}. {type(error).__name__}: {error}"
            ) from error

    model = _convert(jaxpr, weights, specs, result)
    for rewrite in (pixels_as_floats, split_stacked_weights, recognise, tidy, name_nodes):
        model = rewrite(model)
    return model


def _convert(jaxpr: Any, weights: dict[str, Any], specs: Specs, result: Any) -> Model:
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
