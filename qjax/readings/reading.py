"""What the three readings of a graph share: how they are called."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.devices import check_devices
from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Input
from qjax.graph.shapes import Specs
from qjax.graph.size import measured_tensors
from qjax.graph.state import count_steps, frames_of, state_shapes, steps_axis
from qjax.programs import program
from qjax.readings.summary import summary_html

Tensors = dict[str, Array]


class NodeInfo(NamedTuple):
    """What `node` tells about one node of a model.

    Attributes:
        name: The name by which overrides and `insert` find it.
        kind: The kind of its op, such as "dense", "conv" or "add".
        inputs: The names of the tensors that it reads. A dense layer or a convolution reads its input, its
            weight and any bias, in that order.
        output: The name of the tensor that it makes, as in `capture`.
    """

    name: str
    kind: str
    inputs: tuple[str, ...]
    output: str


class Reading:
    """What `Model`, `SimulatedModel` and `IntegerModel` have in common.

    Each is a pytree of arrays with a static graph, so `jit`, `grad` and `vmap` take it as an argument.
    """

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

    def node(self, name: str) -> NodeInfo:
        """Looks up one node.

        Args:
            name: One of `nodes`.

        Returns:
            Its kind, and the names of the tensors that it reads and makes.
        """
        for node in self.graph.live_nodes:
            if node.name == name:
                return NodeInfo(name, node.op.kind, node.inputs, node.output)
        raise unknown("node", name, self.nodes)

    def batch_axis(self, name: str) -> int | None:
        """Says where an input or an output holds the examples.

        Args:
            name: One of `inputs` or `outputs`.

        Returns:
            The axis, or None if all the examples of a call share the tensor.
        """
        if name not in (edges := (*self.inputs, *self.outputs)):
            raise unknown("input or output", name, edges)
        return self.graph.batch_axis(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model.

        Args:
            *args: The inputs in the order of `inputs`, usually each `[batch, ...]`, or one dict of them by
                name.
            **kwargs: The inputs by name.

        Returns:
            The output, or a tuple of several in the order of `outputs`.
        """
        check_devices(self, args, kwargs)
        return unwrap(compute(self, bind(self.graph, args, kwargs), self.outputs))

    def capture(self, /, *args: Any, **kwargs: Any) -> Tensors:
        """Runs the model, and keeps everything that it computes.

        Args:
            *args: The inputs by position, as real values.
            **kwargs: The inputs by name.

        Returns:
            Every input and computed tensor by name, as real values.
        """
        check_devices(self, args, kwargs)
        names = tuple(self.graph.activations)
        return dict(zip(names, compute(self, bind(self.graph, args, kwargs), names), strict=True))

    def initial_state(self, batch_size: int | None = None) -> Tensors:
        """Makes the state with which a sequence starts.

        Args:
            batch_size: The number of sequences. By default one, or as many as the model is written for.

        Returns:
            Zeros for each state input, by name; for a model that takes codes, the codes of zero. A cache that
            grows starts empty.
        """
        if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
            raise QjaxError(f"initial_state takes the number of examples, not {batch_size!r:.60}.")
        return self._zeros(batch_size or self.graph.fixed_batch or 1, {})

    def stream(self, /, *args: Any, state: Any = None, return_state: bool = False, **kwargs: Any) -> Any:
        """Runs sequences one step at a time in one compiled loop, feeding the state back.

        Args:
            *args: The inputs of a call without the state, as `[batch, steps, ...]`. The axis of steps comes
                right after the batch axis, or first where there is none. An input without it is the same in
                every step.
            state: The state to start from, by input name. By default it is `initial_state`.
            return_state: Whether to return the last state too, from which another call can go on.
            **kwargs: The inputs by name.

        Returns:
            The outputs that are not state, or all if there are no others, each with an axis of steps as the
            inputs have. With `return_state`, the pair `(outputs, state)`.
        """
        check_devices(self, args, kwargs, state)
        graph, frames = self.graph, frames_of(self.graph)
        if not graph.state:
            raise QjaxError("The model has no state. Call it, or name its state with with_state().")
        if not isinstance(state, Mapping | None):
            if len(graph.state) > 1:
                raise QjaxError(f"state must be a dict of {list(dict(graph.state))}, as initial_state gives.")
            state = {graph.state[0][0]: state}
        args, kwargs = (
            ((), {**args[0], **kwargs}) if args and isinstance(args[0], Mapping) else (args, kwargs)
        )
        start = {name: kwargs.pop(name) for name, _ in graph.state if name in kwargs} | dict(state or {})
        given = dict(zip(frames.input_names, args, strict=False)) | kwargs
        axes = {x.name: steps_axis(x.batch_axis) for x in frames.inputs if _rank(given, x) > len(x.shape)}
        inputs = self._bind(frames_of(graph, axes), args, kwargs)
        if not axes:
            raise QjaxError("stream takes inputs with an axis of steps, as [sequences, steps, ...].")
        count_steps({name: inputs[name].shape[axis] for name, axis in axes.items()})
        frame = jax.eval_shape(lambda xs: xs | {n: xs[n].sum(axis) for n, axis in axes.items()}, inputs)
        if start and (missing := [name for name, _ in graph.state if name not in start]):
            raise QjaxError(f"The state lacks {missing}. Give all of it, as initial_state does.")
        if not start:
            sizes = (frame[x.name].shape[x.batch_axis] for x in frames.inputs if x.batch_axis is not None)
            start = self._zeros(max(sizes, default=graph.fixed_batch or 1), frame)
        inputs = self._bind(frames_of(graph, axes, with_state=True), (), inputs | start)
        check_constraints(graph, inputs | frame)
        outputs, last = _stream(self, inputs, tuple(axes.items()))
        return (unwrap(outputs), last) if return_state else unwrap(outputs)

    def _bind(self, graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensors:
        """`bind`, for values such as a call takes."""
        return bind(graph, args, kwargs)

    def _zeros(self, batch: int, frame: Mapping[str, Any]) -> Tensors:
        shapes = state_shapes(self.graph, self.constant_specs, batch, frame)
        return {x.name: jnp.zeros(shapes[x.name], x.dtype) for x in self.graph.inputs if x.name in shapes}

    def _run_steps(self, inputs: Tensors, axes: Mapping[str, int]) -> tuple[tuple[Array, ...], Tensors]:
        return over_steps(self.graph, self.forward, inputs, axes)

    def declare(self, output_kinds: Mapping[str, str] | str) -> Self:
        """States what outputs hold, which decides their ranges and how metrics read them.

        Args:
            output_kinds: `{output: kind}`, or the kind of the only output. A kind is "logits",
                "probabilities" or "indices".

        Returns:
            The same model with those kinds, which saved and exported files keep.
        """
        return self._with_graph(self.graph.declare(output_kinds))

    def _with_graph(self, graph: Graph) -> Self:
        children, static = self.tree_flatten()  # type: ignore[attr-defined]
        static = graph if static is self.graph else static.replace(graph=graph)
        return self.tree_unflatten(static, children)  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        return summary_html(self)


@program(static="names", shared=True)
def compute(reading: Reading, inputs: Tensors, names: tuple[str, ...]) -> tuple[Array, ...]:
    """Some tensors of any reading, as real values. What they do not depend on is not run."""
    return over_batch(reading.graph, reading.forward, inputs, names)


@program(static="axes", shared=True)
def _stream(reading: Reading, inputs: Tensors, axes: tuple[tuple[str, int], ...]) -> Any:
    return reading._run_steps(inputs, dict(axes))


def over_steps(
    graph: Graph, forward: Callable[[Tensors], Tensors], inputs: Tensors, axes: Mapping[str, int]
) -> tuple[tuple[Array, ...], Tensors]:
    """Runs `forward` along these axes of the inputs. Returns `graph.results` by step, and the last state."""

    def step(state: Tensors, frame: Tensors) -> tuple[Tensors, tuple[Array, ...]]:
        found = over_batch(graph, forward, inputs | state | frame, graph.outputs)
        outputs = dict(zip(graph.outputs, found, strict=True))
        for name, output in graph.state:
            if outputs[output].shape != state[name].shape:
                raise QjaxError(
                    f"The state {name!r} goes from the shape {state[name].shape} to {outputs[output].shape}, "
                    "and stream needs one that stays. Call the model in a loop, or give a cache a fixed size."
                )
        return {name: outputs[out] for name, out in graph.state}, tuple(
            map(outputs.__getitem__, graph.results)
        )

    frames = {name: jnp.moveaxis(inputs[name], axis, 0) for name, axis in axes.items()}
    state, series = jax.lax.scan(step, {name: inputs[name] for name, _ in graph.state}, frames)
    places = (
        min(steps_axis(graph.batch_axis(n)), y.ndim - 1) for n, y in zip(graph.results, series, strict=True)
    )
    return tuple(jnp.moveaxis(y, 0, place) for y, place in zip(series, places, strict=True)), state


def _rank(given: Mapping[str, Any], spec: Input) -> int:
    value = given.get(spec.name, 0)
    return value.ndim if hasattr(value, "ndim") else real_array(value, f"Input {spec.name!r}").ndim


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
        spec.name: in_parts(inputs[spec.name], spec.batch_axis, spec.batch)
        for spec in graph.inputs
        if isinstance(spec.batch, int) and spec.batch_axis is not None
        if inputs[spec.name].shape[spec.batch_axis] != spec.batch
    }
    if not stacked:
        return select(inputs)
    # What a caller passes beside the inputs has a row for each example.
    stacked |= {
        n: in_parts(x, 0, graph.fixed_batch or 1) for n, x in inputs.items() if n not in graph.input_names
    }
    results = jax.vmap(lambda part: select(inputs | part))(stacked)
    shared = {spec.name for spec in graph.inputs if spec.batch_axis is None}
    shared |= {output for name, output in graph.state if name in shared}
    return tuple(
        result[0] if name in shared else _joined(result, graph.batch_axis(name) or 0)
        for name, result in zip(names, results, strict=True)
    )


def in_parts(x: Array, axis: int, size: int) -> Array:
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
        leaves = [value] if isinstance(value, Array) else jax.tree.leaves(value)
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if not isinstance(value, Array):
            given[spec.name] = value = (
                jnp.asarray(value) if traced else real_array(value, f"Input {spec.name!r}")
            )
        check_shape(spec, value.shape)
        if not traced:
            check_whole(spec, value)
    inputs = {x.name: _as_type(given[x.name], (dtypes or {}).get(x.name, x.dtype)) for x in graph.inputs}
    check_constraints(graph, inputs)
    return _with_equal_batches(graph, inputs) if graph.constraints else inputs


def _as_type(x: Any, dtype: Any) -> Array:
    """`jnp.asarray` takes a tenth of a small model's time to find that it has nothing to do."""
    return x if isinstance(x, Array) and x.dtype == dtype and not x.weak_type else jnp.asarray(x, dtype)


def _with_equal_batches(graph: Graph, inputs: Tensors) -> Tensors:
    """Repeats a single row, where the constraints have allowed one to serve all examples."""
    axes = {x.name: x.batch_axis for x in graph.inputs if x.batch_axis is not None}
    if graph.fixed_batch or len({x.batch for x in graph.inputs} - {None}) > 1:
        return inputs
    sizes = {name: inputs[name].shape[axis] for name, axis in axes.items()}
    batch = next((size for size in sizes.values() if size != 1), 1)
    return inputs | {name: inputs[name].repeat(batch, axes[name]) for name in axes if sizes[name] != batch}


def check_constraints(graph: Graph, inputs: Mapping[str, Any], where: str = "") -> None:
    """Raises unless the shapes of the inputs are such as the graph was made for."""
    for constraint in graph.constraints:
        if constraint.slack.evaluate(inputs) < 0:
            names = (name for name in graph.input_names if name in measured_tensors(constraint.slack))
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
