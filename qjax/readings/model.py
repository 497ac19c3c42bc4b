"""`Model`: the float reading of a graph."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.op import Op
from qjax.readings.reading import Reading, Tensors

Specs = dict[str, jax.ShapeDtypeStruct]


@jax.tree_util.register_pytree_node_class
class Model(Reading):
    """A float network: a static graph, and `params`, its weights by tensor name."""

    def __init__(self, graph: Graph, params: Mapping[str, Array]) -> None:
        self._graph = graph
        self.params = dict(params)

    @property
    def graph(self) -> Graph:
        return self._graph

    def forward(self, inputs: Tensors) -> Tensors:
        return interpret(self.graph.nodes, self.params | inputs)

    def apply(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        """The outputs with other weights; differentiable in them."""
        if not isinstance(params, Mapping) or not self.params.keys() <= params.keys():
            raise QjaxError(f"params must be like model.params, a flat dict of {list(self.params)!r:.200}.")
        return self.replace(params=params)(*args, **kwargs)

    def replace(self, *, params: Mapping[str, Array]) -> "Model":
        """The same graph with other weights."""
        return Model(self.graph, params)

    def __repr__(self) -> str:
        return f"Model({list(self.inputs)} -> {list(self.outputs)}, {len(self.graph.live_nodes)} nodes)"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Graph]:
        return (self.params,), self.graph

    @classmethod
    def tree_unflatten(cls, graph: Graph, children: tuple[Any, ...]) -> "Model":
        return cls(graph, *children)


def constant_values(model: Model) -> Tensors:
    """The stored weights and the constants derived from them."""
    return interpret(model.graph.constant_nodes, model.params)


def infer_specs(model: Model) -> Specs:
    """The shape and dtype of every tensor on the graph's example inputs."""
    specs = {name: jax.ShapeDtypeStruct(value.shape, value.dtype) for name, value in model.params.items()}
    specs |= {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in model.graph.inputs}
    for node in model.graph.nodes:
        specs[node.output] = infer_spec(node, specs)
    return specs


def infer_spec(node: Node, specs: Specs) -> jax.ShapeDtypeStruct:
    inputs = tuple(specs[name] for name in node.inputs)
    try:
        return _output_spec(node.sized_op(specs), inputs)
    except (TypeError, ValueError, IndexError) as error:
        shapes = [spec.shape for spec in inputs]
        raise QjaxError(
            f"Node {node.name!r} ({node.op.kind}) cannot take the shapes {shapes}: {error}"
        ) from error


@lru_cache(maxsize=8192)
def _output_spec(op: Op, inputs: tuple[jax.ShapeDtypeStruct, ...]) -> jax.ShapeDtypeStruct:
    output = jax.eval_shape(op.apply, *inputs)
    return jax.ShapeDtypeStruct(output.shape, output.dtype)


def is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)
