"""A traced function's inputs: their names, their free axes, and their types in the graph."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.export import is_symbolic_dim
from jax.tree_util import keystr

from qjax.errors import QjaxError
from qjax.graph.graph import Node, unique_name
from qjax.graph.op import ForwardingOp
from qjax.graph.size import Size
from qjax.importers.jaxpr import dimensions
from qjax.importers.jaxpr.dimensions import Dim
from qjax.ops.discrete import Cast
from qjax.ops.movement import Identity
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model

Specs = dict[str, jax.ShapeDtypeStruct]

# Passes see shapes on example sizes. Primes are unlikely to be mistaken for a constant of the model.
_EXAMPLE_SIZES = (67, 37, 131, 19, 257, 11, 521, 7, 1031, 5, 3)
_EXAMPLE_BATCHES = (2, *_EXAMPLE_SIZES)


def named_examples(fn: Callable[..., Any], examples: Sequence[Any]) -> Specs:
    """The examples' leaves, named after the function's parameters or, in a dict, by key."""
    specs: Specs = {}
    for name, example in zip(_parameter_names(fn, len(examples)), examples, strict=True):
        for path, leaf in jax.tree.leaves_with_path(example):
            if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
                raise QjaxError(
                    f"The example for {name!r} holds a {type(leaf).__name__}, but inputs must be arrays. "
                    "Bind settings with functools.partial or a lambda."
                )
            key = keystr(path, simple=True, separator="_")
            full = (
                name
                if not path
                else f"{name}_{key}"
                if isinstance(path[0], jax.tree_util.SequenceKey)
                else key
            )
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            specs[unique_name(full, specs)] = jax.ShapeDtypeStruct(leaf.shape, dtype)
    if not specs:
        raise QjaxError("trace needs an example of each input: qjax.trace(fn, params, x).")
    return specs


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    parameters = list(inspect.signature(fn).parameters.values())
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]
    unnamed = count - len(named)
    return [*named, *(["x"] if unnamed == 1 else (f"x{index}" for index in range(unnamed)))][:count]


def with_free_batch(specs: Specs) -> Specs:
    """The inputs with a symbolic batch size."""
    symbols = [dim for spec in specs.values() for dim in spec.shape if is_symbolic_dim(dim)]
    name = unique_name("batch", {variable for dim in symbols for variable in dimensions.variables_of(dim)})
    return with_batch(specs, *jax.export.symbolic_shape(name, scope=symbols[0].scope if symbols else None))


def with_batch(specs: Specs, size: Dim) -> Specs:
    """The inputs with another batch size. An input has a batch if it is as long as the first one."""
    batch = next((spec.shape[0] for spec in specs.values() if spec.shape), 0)
    if is_symbolic_dim(batch):
        return specs
    return {
        name: jax.ShapeDtypeStruct((size, *spec.shape[1:]), spec.dtype)
        if spec.shape[:1] == (batch,)
        else spec
        for name, spec in specs.items()
    }


def free_axes(specs: Specs) -> tuple[dict[str, Size], dict[str, int]]:
    """For each dimension variable, how to measure it on the inputs, and its value in the example."""
    sizes, examples = {}, {}
    for name, spec in specs.items():
        for axis, dim in enumerate(spec.shape):
            match = re.fullmatch(r"(?:(\d+)\*)?([^\W\d]\w*)", str(dim))
            if match and match[2] not in sizes:
                factor, size = int(match[1] or 1), Size.of(name, axis)
                sizes[match[2]] = size if factor == 1 else size // factor
                examples[match[2]] = _example_size(
                    dim // factor, _EXAMPLE_SIZES if axis else _EXAMPLE_BATCHES, factor
                )
    for name, spec in specs.items():
        if any(dimensions.variables_of(dim) - set(sizes) for dim in spec.shape):
            raise QjaxError(
                f"Write each free axis of {name!r} {spec.shape} as a variable or a multiple of one."
            )
    return sizes, examples


def _example_size(variable: Dim, candidates: Sequence[int], factor: int) -> int:
    """A size within the bounds that the user's constraints put on a variable."""
    wanted = candidates[0] if factor == 1 else 7
    for size in (wanted, *candidates, *range(1, 4097)):
        too_small = jax.core.max_dim(variable, size + 1) == variable
        too_large = jax.core.min_dim(variable, size - 1) == variable
        if not too_small and not too_large:
            return size
    raise QjaxError(f"The constraints on the dimension {variable} must allow a size of at most 4096.")


def pixels_as_floats(model: Model) -> Model:
    """Makes a float input of each uint8 input that is only moved around and then cast to float."""
    graph = model.graph
    inputs = []
    casts: set[str] = set()
    for spec in graph.inputs:
        found = _casts_to_float(model, spec.name) if spec.dtype == "uint8" else None
        inputs.append(dataclasses.replace(spec, dtype="float32") if found else spec)
        casts.update(node.output for node in found or ())
    nodes = (node.replace(op=Identity()) if node.output in casts else node for node in graph.nodes)
    return rebuild(Model(graph.replace(inputs=tuple(inputs)), model.params), nodes)


def _casts_to_float(model: Model, tensor: str) -> list[Node] | None:
    """The casts in which all uses of a tensor end, or None if it has another use."""
    if tensor in model.outputs:
        return None
    casts = []
    for node in model.graph.consumers(tensor):
        if tensor not in node.inputs:
            continue
        moves = isinstance(node.op, ForwardingOp) and tensor not in node.inputs[1:]
        found = (
            [node] if node.op == Cast("float32") else _casts_to_float(model, node.output) if moves else None
        )
        if found is None:
            return None
        casts += found
    return casts
