"""What the three readings of a graph share: how they are called."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.devices import check_devices
from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Input
from qjax.graph.shapes import Specs
from qjax.graph.size import measured_tensors
from qjax.readings.summary import summary_html

Tensors = dict[str, Array]


class Reading:
    """A graph and a pytree of arrays. Subclasses are pytrees and define `forward`."""

    @property
    def graph(self) -> Graph:
        raise NotImplementedError

    def forward(self, inputs: Tensors) -> Tensors:
        """Every activation by name, as real values, from inputs that have been checked."""
        raise NotImplementedError

    @property
    def constant_specs(self) -> Specs:
        """The shape and dtype of each stored tensor, as the float forms would take it."""
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the input tensors."""
        return self.graph.input_names

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the output tensors."""
        return self.graph.outputs

    @property
    def nodes(self) -> tuple[str, ...]:
        """The names of the nodes that depend on the inputs, in the order that they run."""
        return tuple(node.name for node in self.graph.live_nodes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The output, or a tuple of several. Inputs go by position or by name."""
        check_devices(self, args, kwargs)
        return unwrap(compute(self, bind(self.graph, args, kwargs), self.outputs))

    def capture(self, /, *args: Any, **kwargs: Any) -> Tensors:
        """Every input and computed tensor by name, as real values."""
        check_devices(self, args, kwargs)
        names = tuple(self.graph.activations)
        return dict(zip(names, compute(self, bind(self.graph, args, kwargs), names), strict=True))

    def declare(self, output_kinds: Mapping[str, str] | str) -> Self:
        """The same model, with outputs stated to hold "logits", "probabilities" or "indices"."""
        return self._with_graph(self.graph.declare(output_kinds))

    def _with_graph(self, graph: Graph) -> Self:
        children, static = self.tree_flatten()  # type: ignore[attr-defined]
        static = graph if static is self.graph else static.replace(graph=graph)
        return self.tree_unflatten(static, children)  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        return summary_html(self)


@partial(jax.jit, static_argnames="names")
def compute(reading: Reading, inputs: Tensors, names: tuple[str, ...]) -> tuple[Array, ...]:
    """Some tensors of any reading, as real values. What they do not depend on is not run."""
    return over_batch(reading.graph, reading.forward, inputs, names)


def unwrap(outputs: tuple[Array, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs


def over_batch(
    graph: Graph, forward: Callable[[Tensors], Tensors], inputs: Tensors, names: Sequence[str]
) -> tuple[Array, ...]:
    """Runs `forward`. A graph written for a fixed batch size is mapped over multiples of it."""

    def select(inputs: Tensors) -> tuple[Array, ...]:
        tensors = forward(inputs)
        return tuple(tensors[name] for name in names)

    try:
        return _mapped(graph, select, inputs, names)
    except (TypeError, ValueError) as error:
        usual = all(inputs[spec.name].shape == spec.example for spec in graph.inputs)
        if usual or isinstance(error, QjaxError):
            raise
        shapes = ", ".join(f"{name} {inputs[name].shape}" for name in graph.input_names)
        raise QjaxError(
            f"The sizes of the inputs do not fit the model or each other: {shapes}. {error}"
        ) from error


def _mapped(
    graph: Graph, select: Callable[[Tensors], tuple[Array, ...]], inputs: Tensors, names: Sequence[str]
) -> tuple[Array, ...]:
    stacked = {
        spec.name: _in_parts(inputs[spec.name], spec.batch_axis, spec.batch)
        for spec in graph.inputs
        if isinstance(spec.batch, int) and spec.batch_axis is not None
        if inputs[spec.name].shape[spec.batch_axis] != spec.batch
    }
    if not stacked:
        return select(inputs)
    results = jax.vmap(lambda part: select(inputs | part))(stacked)
    shared = {spec.name for spec in graph.inputs if spec.batch_axis is None}
    return tuple(
        result[0] if name in shared else _joined(result, graph.batch_axis(name) or 0)
        for name, result in zip(names, results, strict=True)
    )


def _in_parts(x: Array, axis: int, size: int) -> Array:
    """`x` cut along an axis into parts of this size, which go along a new first axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def _joined(parts: Array, axis: int) -> Array:
    moved = jnp.moveaxis(parts, 0, axis)
    return moved.reshape(*moved.shape[:axis], -1, *moved.shape[axis + 2 :])


def bind(
    graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any], dtypes: Mapping[str, Any] | None = None
) -> Tensors:
    """Matches a call's arguments to the graph's inputs, checking their shapes and casting them."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        kwargs = {**args[0], **kwargs}
        args = ()
    names = graph.input_names
    for name in kwargs:
        if name not in names:
            raise unknown("input", name, names)
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    if missing := [name for name, _ in graph.state if name not in given]:
        raise QjaxError(
            f"The model also takes its state, {missing}. Start it with initial_state(), and then pass the "
            "outputs of the call before; or run a whole sequence with stream()."
        )
    if len(given) != len(names) or len(args) + len(kwargs) != len(names):
        raise QjaxError(
            f"The model takes the inputs {list(names)}, each once, but got {len(args) + len(kwargs)}."
        )
    for spec in graph.inputs:
        value = given[spec.name]
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        if not isinstance(value, Array):
            given[spec.name] = value = (
                jnp.asarray(value) if traced else real_array(value, f"Input {spec.name!r}")
            )
        check_shape(spec, value.shape)
        if not traced:
            check_whole(spec, value)
    inputs = {
        spec.name: jnp.asarray(given[spec.name], (dtypes or {}).get(spec.name, spec.dtype))
        for spec in graph.inputs
    }
    check_constraints(graph, inputs)
    return _with_equal_batches(graph, inputs) if graph.constraints else inputs


def _with_equal_batches(graph: Graph, inputs: Tensors) -> Tensors:
    """Repeats a single row, where the constraints have allowed one to serve all examples."""
    axes = {
        x.name: x.batch_axis for x in graph.inputs if x.batch_axis is not None and graph.fixed_batch is None
    }
    sizes = {name: inputs[name].shape[axis] for name, axis in axes.items()}
    batch = next((size for size in sizes.values() if size != 1), 1)
    return inputs | {name: inputs[name].repeat(batch, axes[name]) for name in axes if sizes[name] != batch}


def check_constraints(graph: Graph, inputs: Mapping[str, Any], where: str = "") -> None:
    """Raises unless the shapes of the inputs are such as the graph was made for."""
    for constraint in graph.constraints:
        if constraint.slack.evaluate(inputs) < 0:
            names = dict.fromkeys(measured_tensors(constraint.slack))
            shapes = " and ".join(f"{name!r} has the shape {inputs[name].shape}" for name in names)
            raise QjaxError(f"The model only holds where {constraint.text}, but {shapes}{where}.")


def real_array(value: Any, what: str) -> np.ndarray:
    """Whatever NumPy reads as one array of real numbers. `what` leads the error."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise QjaxError(f"{what} must be an array with rows of one shape: {error}") from None
    if array.dtype.kind in "OSUcmM":
        raise QjaxError(f"{what} must be an array of real numbers, not {value!r:.60}.")
    return array


def check_whole(spec: Input, value: Any) -> None:
    """Raises if the cast to an integer input would cut fractions off, or wrap around."""
    if np.dtype(spec.dtype).kind not in "iu":
        return
    array, limits = np.asarray(value), np.iinfo(spec.dtype)
    if array.dtype.kind == "f" and (array != np.rint(array)).any():
        raise QjaxError(f"Input {spec.name!r} takes whole numbers ({spec.dtype}), but got fractions.")
    if array.size and not limits.min <= array.min().item() <= array.max().item() <= limits.max:
        raise QjaxError(
            f"Input {spec.name!r} takes {spec.dtype}, from {limits.min} to {limits.max}, but got "
            f"{array.min()} to {array.max()}."
        )


def check_shape(spec: Input, shape: tuple[int, ...], where: str = "", any_batch: bool = False) -> None:
    """Raises unless the graph can run on an input of this shape."""
    fits = len(shape) == len(spec.shape) and all(
        wanted in (None, size) or (axis == spec.batch_axis and (any_batch or size % (wanted or 1) == 0))
        for axis, (wanted, size) in enumerate(zip(spec.shape, shape, strict=True))
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in spec.shape)
        raise QjaxError(f"Input {spec.name!r} must have the shape ({wanted}), but has {shape}{where}.")
