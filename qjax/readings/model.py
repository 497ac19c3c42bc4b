"""`Model`: the float reading of a graph."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qjax.errors import QjaxError, unknown
from qjax.graph.deferred import Deferred, Stored, any_deferred, kept, loaded
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.shapes import Shapes, Specs, graph_shapes, graph_specs, specs_of
from qjax.graph.size import shape_text
from qjax.graph.weights import statistics, untrained
from qjax.readings.reading import Reading, Tensors


@jax.tree_util.register_pytree_node_class
class Model(Reading):
    """A float network, from `trace` or `load`. It is called as every `Reading` is."""

    def __init__(self, graph: Graph, params: Mapping[str, Array]) -> None:
        self._graph = graph
        self.stored: Stored = dict(params)  # some may still be on disk

    @property
    def params(self) -> Tensors:
        """The weights, as a flat dict by tensor name. A weight's last axis is its output channel."""
        self.stored = kept(self.stored)
        return self.stored

    @params.setter
    def params(self, params: Tensors) -> None:
        self.stored = params

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def constant_specs(self) -> Specs:
        return specs_of(self.stored)

    def forward(self, inputs: Tensors) -> Tensors:
        return interpret(self.graph.nodes, kept(self.stored) | inputs)

    def apply(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model with other weights, and is differentiable in all but the statistics of batch norms.

        Args:
            params: A dict like `self.params`.
            *args: The inputs by position.
            **kwargs: The inputs by name.

        Returns:
            The output, or a tuple of several.
        """
        if not isinstance(params, Mapping) or not self.params.keys() <= params.keys():
            raise QjaxError(f"params must be like model.params, a flat dict of {list(self.params)!r:.200}.")
        return self.replace(params=without_gradients(params, statistics(self.graph)))(*args, **kwargs)

    def trainable(self, params: Mapping[str, Array]) -> dict[str, bool]:
        """Says which weights an optimizer should change. It serves as the `mask` of one.

        Args:
            params: A dict like `self.params`.

        Returns:
            A dict with the same keys, which is false where `apply` gives no gradient.
        """
        fixed = untrained(self.graph)
        return {name: is_float(weight) and name not in fixed for name, weight in params.items()}

    def replace(self, *, params: Mapping[str, Array]) -> "Model":
        """Gives the same graph other weights.

        Args:
            params: A dict with the names and the shapes of `self.params`.

        Returns:
            A new model.
        """
        return Model(self.graph, params)

    def specialize(
        self,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> "Model":
        """Pins free axes, and turns inputs into constants.

        Args:
            shapes: Shapes by input name, such as `{"x": (1, 3, 48, 192)}`. An axis that is None stays as it
                is.
            constants: Values by input name. Whatever they decide, such as a branch, is decided now.

        Returns:
            A new model, which no longer takes the inputs in `constants`.
        """
        return resolve_name("qjax.passes.pinning:specialize")(self, shapes, constants)  # passes lie above

    def with_state(self, state: Mapping[str, str]) -> "Model":
        """Says that some inputs are fed by outputs of the call before.

        Such a pair gets one scale and zero point, so that an integer model's codes go back in as they came
        out.

        Args:
            state: `{input: output}`, for pairs of one shape and type.

        Returns:
            A new model, which can `stream` and is calibrated on sequences.
        """
        if not isinstance(state, Mapping):
            raise QjaxError(f"with_state takes {{input: output}}, not {state!r:.60}.")
        inputs, specs, shapes = {x.name: x for x in self.graph.inputs}, infer_specs(self), infer_shapes(self)
        for name, output in state.items():
            if name not in inputs:
                raise unknown("input", name, inputs)
            if output not in self.outputs:
                raise unknown("output", output, self.outputs)
            sizes = zip(shapes[name], shapes[output], strict=False)
            differ = any(a != b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
            if differ or (specs[name].ndim, specs[name].dtype) != (specs[output].ndim, specs[output].dtype):
                taken, given = (f"{specs[x].dtype}{shape_text(shapes[x])}" for x in (name, output))
                raise QjaxError(
                    f"The input {name!r} is {taken}, and cannot take {output!r}, which is {given}."
                )
        pairs = tuple((dict(self.graph.state) | dict(state)).items())
        return Model(self.graph.replace(state=pairs), self.params)

    def _with_graph(self, graph: Graph) -> "Model":
        return Model(graph, self.stored)

    def __repr__(self) -> str:
        return f"Model({list(self.inputs)} -> {list(self.outputs)}, {len(self.graph.live_nodes)} nodes)"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Graph]:
        return (kept(self.stored),), self.graph

    @classmethod
    def tree_unflatten(cls, graph: Graph, children: tuple[Any, ...]) -> "Model":
        return cls(graph, *children)


def without_gradients(tensors: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: jax.lax.stop_gradient(x) if name in names else x for name, x in tensors.items()}


def apply_precisely(node: Node, tensors: Mapping[str, Any]) -> Array:
    """For a constant. Whatever precision the user has chosen, all readings must round the same weights."""
    with jax.default_matmul_precision("highest"):
        return node.apply(tensors)


def constant_values(model: Model) -> Tensors:
    """The stored weights and the constants derived from them."""
    return interpret(model.graph.constant_nodes, kept(model.stored), apply_precisely)


def stored_constants(model: Model) -> Stored:
    """`constant_values`, with those deferred that follow from a deferred weight."""
    if not any_deferred(model.stored):
        return constant_values(model)
    specs = infer_specs(model)

    def read(node: Node, inputs: Stored, columns: slice) -> Array:
        return apply_precisely(node, {name: loaded(x) for name, x in inputs.items()})[..., columns]

    def apply(node: Node, tensors: Mapping[str, Any]) -> Any:
        if not any_deferred(inputs := {name: tensors[name] for name in node.reads}):
            return apply_precisely(node, inputs)
        is_alias = node.op.kind == "identity" and node.clip is None
        return (
            inputs[node.inputs[0]]
            if is_alias
            else Deferred(specs[node.output].shape, partial(read, node, inputs))
        )

    return interpret(model.graph.constant_nodes, model.stored, apply)


def infer_specs(model: Model) -> Specs:
    """The shape and dtype of every tensor on the graph's example inputs."""
    return graph_specs(model.graph, model.stored)


def infer_shapes(model: Model) -> Shapes:
    """The shape of every tensor, with a `Size` on each axis that follows the inputs'."""
    return graph_shapes(model.graph, infer_specs(model))


def is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)
