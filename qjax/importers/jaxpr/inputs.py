"""A traced function's inputs: their names, their free axes, and their types in the graph."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.export import is_symbolic_dim
from jax.tree_util import keystr

from qjax.errors import QjaxError
from qjax.graph import jax_dims
from qjax.graph.graph import BATCH, Constraint, Node, unique_name
from qjax.graph.jax_dims import JaxDim
from qjax.graph.op import ForwardingOp
from qjax.graph.shapes import Specs
from qjax.graph.size import Size, smallest
from qjax.ops.discrete import Cast
from qjax.ops.movement import Identity
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model

BatchAxes = dict[str, int | None]  # by input name

# Each way to place the batch costs a trace.
_MAX_CHOICES = 16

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


def batch_choices(specs: Specs, axis: int = 0) -> Iterator[BatchAxes]:
    """Where the batch may be in each input, the likeliest first. In the first array it is on `axis`.

    An axis that the user called "batch" settles it. Another input's batch is as long as the first's.
    """
    named = {name: [str(dim) for dim in spec.shape] for name, spec in specs.items()}
    if any(BATCH in dims for dims in named.values()):
        yield {name: dims.index(BATCH) if BATCH in dims else None for name, dims in named.items()}
        return
    first = next((name for name, spec in specs.items() if spec.shape), None)
    if first is None or specs[first].ndim <= axis:
        return

    def options(name: str) -> list[int | None]:
        equal = [index for index, dim in enumerate(specs[name].shape) if dim == specs[first].shape[axis]]
        if name == first or (equal[:1] and is_symbolic_dim(specs[first].shape[axis])):
            return [axis if name == first else equal[0]]
        if equal[:1] == [0] or (axis and axis in equal):
            return [*sorted(equal, key=lambda index: index != axis), None]
        return [None, *equal]

    for axes in itertools.islice(itertools.product(*map(options, specs)), _MAX_CHOICES):
        yield dict(zip(specs, axes, strict=True))


def batch_size(specs: Specs, axes: BatchAxes) -> JaxDim:
    return next((specs[name].shape[axis] for name, axis in axes.items() if axis is not None), None)


def with_free_batch(specs: Specs, axes: BatchAxes) -> Specs:
    """The inputs with a symbolic batch size."""
    if is_symbolic_dim(batch_size(specs, axes)):
        return specs
    return with_batch(specs, axes, *jax.export.symbolic_shape(BATCH, scope=_scope(specs)))


def with_batch(specs: Specs, axes: BatchAxes, size: JaxDim) -> Specs:
    return {
        name: jax.ShapeDtypeStruct(
            [size if a == axes[name] else dim for a, dim in enumerate(x.shape)], x.dtype
        )
        for name, x in specs.items()
    }


def with_values(specs: Specs, values: Mapping[str, int]) -> Specs:
    """The inputs with a number for each variable."""
    return {
        name: jax.ShapeDtypeStruct([jax_dims.evaluate(dim, values) for dim in spec.shape], spec.dtype)
        for name, spec in specs.items()
    }


def _scope(specs: Specs) -> Any:
    dims: Iterator[Any] = (dim for spec in specs.values() for dim in spec.shape)
    return next((dim.scope for dim in dims if is_symbolic_dim(dim)), None)


class FreeAxes(NamedTuple):
    """For each dimension variable, how to measure it on the inputs, and its value in the example."""

    sizes: dict[str, Size]
    examples: dict[str, int]
    constraints: tuple[Constraint, ...]


def free_axes(specs: Specs, axes: BatchAxes) -> FreeAxes:
    sizes, examples, constraints = {}, {}, []
    dims = [(name, axis, dim) for name, spec in specs.items() for axis, dim in enumerate(spec.shape)]
    for name, axis, dim in dims:
        match = re.fullmatch(r"(?:(\d+)\*)?([^\W\d]\w*)", str(dim))
        if match and match[2] not in sizes:
            factor, candidates = (
                int(match[1] or 1),
                _EXAMPLE_BATCHES if axis == axes[name] else _EXAMPLE_SIZES,
            )
            sizes[match[2]] = Size.of(name, axis) // factor
            examples[match[2]] = _example_size(dim // factor, candidates, factor)
    for name, axis, dim in (row for row in dims if is_symbolic_dim(row[2])):
        if jax_dims.variables_of(dim) - set(sizes):
            shape = specs[name].shape
            raise QjaxError(f"Write each free axis of {name!r} {shape} as a variable or a multiple of one.")
        if (excess := Size.of(name, axis) - jax_dims.evaluate(dim, sizes)) != 0:
            constraints.append(Constraint(f"axis {axis} of {name!r} is {dim}", smallest(excess, -excess)))
    stated = jax_dims.slacks(scope, sizes) if (scope := _scope(specs)) else {}
    constraints += [Constraint(text, slack) for text, slack in stated.items() if isinstance(slack, Size)]
    return FreeAxes(sizes, _allowed(specs, examples, constraints), tuple(constraints))


def _allowed(specs: Specs, examples: dict[str, int], constraints: Sequence[Constraint]) -> dict[str, int]:
    """The example, made larger where that is needed to meet the constraints."""
    steps = itertools.product(
        *(range(value, value + round(4096 ** (1 / len(examples)))) for value in examples.values())
    )
    for values in (dict(zip(examples, step, strict=True)) for step in steps):
        if all(constraint.slack.evaluate(with_values(specs, values)) >= 0 for constraint in constraints):
            return values
    raise QjaxError(f"No small sizes were found that meet {[constraint.text for constraint in constraints]}.")


def _example_size(variable: JaxDim, candidates: Sequence[int], factor: int) -> int:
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
