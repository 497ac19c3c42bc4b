"""`trace`: from a JAX function to a `Model`."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import jax
from jax.export import is_symbolic_dim
from jax.tree_util import SequenceKey, keystr

from qjax.errors import QjaxError
from qjax.graph import jax_dims
from qjax.graph.graph import BATCH, Constraint, Input, Origin
from qjax.graph.loops import Scan
from qjax.graph.shapes import Specs, batch_axes
from qjax.graph.size import Size, largest, leaves, smallest
from qjax.importers.canonical import canonicalize
from qjax.importers.jaxpr.calls import body_and_constants
from qjax.importers.jaxpr.inputs import (
    BatchAxes,
    batch_choices,
    batch_size,
    free_axes,
    named_examples,
    pixels_as_floats,
    with_batch,
    with_free_batch,
    with_values,
)
from qjax.importers.jaxpr.names import name_nodes
from qjax.importers.jaxpr.sizes_matter import differing, differs, outline
from qjax.importers.jaxpr.training_mode import warn_of_training_mode
from qjax.importers.jaxpr.walk import Walker
from qjax.importers.jaxpr.weights import split_stacked_weights, weight_positions
from qjax.importers.jaxpr.writer import Writer
from qjax.ops.movement import Identity
from qjax.passes.free_batch import find_batch, keeps_examples_apart
from qjax.passes.tidy import prune
from qjax.readings.model import Model, infer_shapes

Weights = dict[str, Any]
Flat = Callable[[list[Any], list[Any]], Any]  # the user's function, of a list of weights and a list of inputs

# A function that treats batches above some size otherwise shows that at this many times the example's.
_LARGE = 1024
# A batch size that passes the usual tests of divisibility.
_ROUND = 48


def trace(fn: Callable[..., Any], params: Any, *examples: Any) -> Model:
    """Turns a JAX function into a float model, for inputs like the examples and any batch size.

    Args:
        fn: A function `fn(params, *inputs)` that JAX can trace. It returns an array, or a tuple, list or dict
            of arrays.
        params: Any pytree. Its float arrays become the weights, named by their paths. Give None if `fn`
            closes over them.
        *examples: For each input an array `[batch, ...]` or a dict of arrays, of which only shapes and types
            are read. The batch is the first axis of the first array. A `jax.ShapeDtypeStruct` with symbolic
            dimensions leaves other axes free as well, and one that is called "batch" is the batch wherever it
            stands.

    Returns:
        The float model, whose inputs are named after the function's parameters.
    """
    if not callable(fn):
        raise QjaxError(f"trace takes a function of (params, *inputs) first, but got a {type(fn).__name__}.")
    fixed = named_examples(fn, examples)
    flat_params, tree = jax.tree.flatten(params)
    positions = weight_positions(params)
    weights = {name: flat_params[position] for name, position in positions.items()}

    def flat(arrays: list[Any], inputs: list[Any]) -> Any:
        traced = dict(zip(positions.values(), arrays, strict=True))
        rebuilt = jax.tree.unflatten(
            tree, [traced.get(position, leaf) for position, leaf in enumerate(flat_params)]
        )
        return fn(rebuilt, *jax.tree.unflatten(jax.tree.structure(examples), inputs))

    tracer = _Tracer(flat, weights)
    free = tracer.with_free_batch(fixed)
    traced = free and (tracer.with_separate_sizes(free, fixed) or tracer.where_it_holds(free, fixed))
    traced = traced or tracer.with_fixed_batch(fixed, free and free.axes)
    warn_of_training_mode(traced.jaxpr, traced.model)
    return name_nodes(_with_shared_rows(canonicalize(split_stacked_weights(pixels_as_floats(traced.model)))))


def _with_shared_rows(model: Model) -> Model:
    """Where examples stay apart, an input may have one row for all of them, as it may in the function."""
    graph = model.graph
    batches = {Size.of(spec.name, spec.batch_axis) for spec in graph.inputs if spec.batch_axis is not None}

    def loosened(constraint: Constraint) -> Constraint:
        sizes = set(leaves(constraint.slack))
        slack = reduce(largest, (1 - size for size in sorted(sizes, key=str)), constraint.slack)
        return Constraint(constraint.text, slack) if len(sizes) == 2 and sizes <= batches else constraint

    if len(batches) < 2 or not keeps_examples_apart(model):
        return model
    return Model(graph.replace(constraints=tuple(map(loosened, graph.constraints))), model.params)


class _Traced(NamedTuple):
    """A function's graph before any pass."""

    model: Model
    jaxpr: Any
    specs: Specs
    axes: BatchAxes

    def only_where(self, text: str, slack: Size) -> "_Traced":
        graph = self.model.graph
        graph = graph.replace(constraints=(*graph.constraints, Constraint(text, slack)))
        return self._replace(model=Model(graph, self.model.params))


class _Tracer:
    def __init__(self, flat: Flat, weights: Weights) -> None:
        self.flat, self.weights = flat, weights

    def function(self, inputs: list[Any]) -> Any:
        return self.flat(list(self.weights.values()), inputs)

    def at(self, specs: Specs, axes: BatchAxes) -> _Traced:
        try:
            jaxpr, result = jax.make_jaxpr(self.flat, return_shape=True)(
                list(self.weights.values()), list(specs.values())
            )
        except Exception as error:
            shapes = ", ".join(f"{name} {spec.dtype}{list(spec.shape)}" for name, spec in specs.items())
            raise QjaxError(
                f"fn(params, *inputs) fails under jax.jit on {shapes}. {type(error).__name__}: {error}"
            ) from error
        return _Traced(_convert(self.weights, specs, axes, jaxpr, result), jaxpr, specs, axes)

    def with_free_batch(self, fixed: Specs, axis: int = 0) -> _Traced | None:
        """None if the function needs to know its batch size, or fails on the examples anyway."""
        for axes in batch_choices(fixed, axis):
            # The errors are those of JAX's symbolic dimensions.
            with suppress(QjaxError, jax.errors.InconclusiveDimensionOperation):
                traced = self.at(with_free_batch(fixed, axes), axes)
                return (
                    self._time_major(traced, fixed)
                    if not axis and _recurs_over_batch(traced.model)
                    else traced
                )
        return None

    def _time_major(self, traced: _Traced, fixed: Specs) -> _Traced:
        """What was taken for the batch is time. It stays free, and the batch is the next axis, if any."""
        if not is_symbolic_dim(batch_size(fixed, traced.axes)):
            steps = jax.export.symbolic_shape("steps", scope=batch_size(traced.specs, traced.axes).scope)
            fixed = with_batch(fixed, traced.axes, *steps)
        return self.with_free_batch(fixed, 1) or self.at(fixed, dict.fromkeys(fixed))

    def with_separate_sizes(self, traced: _Traced, fixed: Specs) -> _Traced | None:
        """Inputs may be equally long by chance, as queries and keys are. Then their lengths stay apart."""
        others = [name for name, axis in traced.axes.items() if axis is not None][1:]
        if (
            not others
            or is_symbolic_dim(batch_size(fixed, traced.axes))
            or keeps_examples_apart(traced.model)
        ):
            return None
        batch = batch_size(traced.specs, traced.axes)
        for numbers in dict.fromkeys((tuple(range(1, len(others) + 1)), (1,) * len(others))):
            specs = dict(traced.specs)
            for name, number in zip(others, numbers, strict=True):
                size = jax.export.symbolic_shape(f"{BATCH}_{number}", scope=batch.scope)
                specs |= with_batch({name: specs[name]}, traced.axes, *size)
            with suppress(QjaxError, jax.errors.InconclusiveDimensionOperation):
                return self.where_it_holds(self.at(specs, traced.axes), fixed)
        return None

    def where_it_holds(self, traced: _Traced, fixed: Specs) -> _Traced | None:
        """Limited to the sizes at which the function does what it did on symbolic ones.

        None if it branches on the batch size in a way that rules a free batch out.
        """
        free, given = free_axes(traced.specs, traced.axes), batch_size(fixed, traced.axes)
        for variable, value in free.examples.items():
            is_ours = variable == BATCH and not is_symbolic_dim(given)
            usual = max(given, 2) if is_ours else value
            sizes = (1, usual, usual + 1, *[_ROUND] * is_ours)
            trials = {n: with_values(traced.specs, free.examples | {variable: n}) for n in sizes}
            trials = {
                n: x for n, x in trials.items() if all(c.slack.evaluate(x) >= 0 for c in free.constraints)
            }
            wrong = [list(trials)[i] for i in differing(self.function, traced.model, list(trials.values()))]
            if wrong == [1] and not (is_ours and given == 1):
                traced = traced.only_where(
                    f"{variable} > 1 (the function treats 1 otherwise)", free.sizes[variable] - 2
                )
            elif wrong and is_ours:
                return None
            elif wrong:
                raise QjaxError(
                    f"Where {variable} is {wrong[-1]}, the function does not do what it does for a symbolic "
                    "size. Give that axis a fixed size in the example."
                )
        return traced

    def with_fixed_batch(self, fixed: Specs, axes: BatchAxes | None) -> _Traced:
        """A graph runs on multiples of its batch size, so it is made for one example if that is the same."""
        axes = axes or next(batch_choices(fixed), dict.fromkeys(fixed))
        traced, size = self.at(fixed, axes), batch_size(fixed, axes)
        if not isinstance(size, int):
            return traced
        examples = free_axes(fixed, axes).examples
        given, double, large = (
            with_values(with_batch(fixed, axes, n * size), examples) for n in (1, 2, _LARGE)
        )
        usual, doubled = outline(self.function, given), outline(self.function, double)
        if doubled is None:  # the size is written into it, so a larger batch can only mean several calls
            return traced
        # A Python loop over the examples has a longer outline at each size, and would take long to trace.
        if usual != doubled or outline(self.function, large) in (usual, None):
            for unit in dict.fromkeys((1, size)):
                with suppress(QjaxError):
                    part = traced if unit == size else self.at(with_batch(fixed, axes, unit), axes)
                    trials = (double,) if unit == size else (given, double)
                    if not any(differs(self.function, find_batch(part.model), x) for x in trials):
                        return part
        name = next(name for name, axis in axes.items() if axis is not None)
        excess = Size.of(name, axes[name] or 0) - size
        text = f"the batch is {size} (the function depends on the batch size: trace it at the size you need)"
        return traced.only_where(text, smallest(excess, -excess))


def _recurs_over_batch(model: Model) -> bool:
    """Whether a loop carries something along the axis that was taken for the batch."""
    loops = [node.output for node in model.graph.nodes if isinstance(node.op, Scan) and node.inputs[1:]]
    shapes = infer_shapes(model) if loops else {}
    return any(batch_axes(model.graph, shapes[name]) for name in loops)


def _convert(weights: Weights, specs: Specs, axes: BatchAxes, jaxpr: Any, result: Any) -> Model:
    free = free_axes(specs, axes)
    writer, variables = Writer(free.sizes), {name: Size.named(name) for name in free.sizes}
    for (name, spec), example in zip(specs.items(), with_values(specs, free.examples).values(), strict=True):
        sizes = tuple(jax_dims.evaluate(dim, variables) for dim in spec.shape)
        writer.input(Input(name, sizes, example.shape, spec.dtype, axes[name]), spec.shape)
    stored = [writer.constant(array, name) for name, array in weights.items()]
    writer.builder.origins.extend(map(Origin, stored, weights))
    walker = Walker(writer)
    results = walker.expanded(walker.walk(jaxpr, [*stored, *specs]), body_and_constants(jaxpr)[0].outvars)
    if all(map(writer.is_constant, results)):
        raise QjaxError(
            "The function returns no array that depends on its inputs. It is called as fn(params, *inputs)."
        )
    pairs = zip(results, _output_names(result), strict=True)
    model = writer.builder.build(
        *(writer.builder.add(Identity(), tensor, name=name) for tensor, name in pairs)
    )
    return prune(Model(model.graph.replace(constraints=free.constraints), model.params))


def _output_names(result: Any) -> list[str]:
    """Keys and field names where the result has them; else "output", or "output_0", "output_1", ..."""
    names = []
    for path, _ in jax.tree.leaves_with_path(result):
        key = keystr(path, simple=True, separator="_")
        names.append("output" if not path else f"output_{key}" if isinstance(path[0], SequenceKey) else key)
    return names
