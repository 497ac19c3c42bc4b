"""What the three readings of a graph share: how they are called."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.devices import check_devices
from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Input
from qjax.graph.summary import summary_html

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

    fixed = [
        spec for spec in graph.inputs if spec.shape and spec.shape[0] not in (None, len(inputs[spec.name]))
    ]
    if not fixed:
        return select(inputs)
    stacked = {
        spec.name: inputs[spec.name].reshape(-1, spec.example[0], *inputs[spec.name].shape[1:])
        for spec in fixed
    }
    results = jax.vmap(lambda part: select(inputs | part))(stacked)
    return tuple(result.reshape(-1, *result.shape[2:]) for result in results)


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
    if len(given) != len(names) or len(args) + len(kwargs) != len(names):
        raise QjaxError(
            f"The model takes the inputs {list(names)}, each once, but got {len(args) + len(kwargs)}."
        )
    for spec in graph.inputs:
        check_shape(spec, np.shape(given[spec.name]))
        check_whole(spec, given[spec.name])
    return {
        spec.name: jnp.asarray(given[spec.name], (dtypes or {}).get(spec.name, spec.dtype))
        for spec in graph.inputs
    }


def check_whole(spec: Input, value: Any) -> None:
    """Raises if the cast to an integer input would cut fractions off."""
    if np.dtype(spec.dtype).kind in "iu" and not isinstance(value, jax.core.Tracer):
        array = np.asarray(value)
        if array.dtype.kind == "f" and (array != np.rint(array)).any():
            raise QjaxError(f"Input {spec.name!r} takes whole numbers ({spec.dtype}), but got fractions.")


def check_shape(spec: Input, shape: tuple[int, ...], where: str = "", any_batch: bool = False) -> None:
    """Raises unless the graph can run on an input of this shape."""
    fits = len(shape) == len(spec.shape) and all(
        wanted is None or size == wanted or (axis == 0 and (any_batch or size % wanted == 0))
        for axis, (wanted, size) in enumerate(zip(spec.shape, shape, strict=True))
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in spec.shape)
        raise QjaxError(f"Input {spec.name!r} must have the shape ({wanted}), but has {shape}{where}.")
