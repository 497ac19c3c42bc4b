"""How patterns look at a graph and replace parts of it."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.graph.graph import Node, unique_name
from qjax.graph.op import Op
from qjax.graph.shapes import Shapes, graph_shapes, infer_spec
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Identity, Reshape, Transpose
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_specs

VIEWS = (Identity, Reshape, Transpose)


class Matcher:
    """Answers questions about a model's tensors, and collects the nodes that a pattern writes."""

    def __init__(self, model: Model) -> None:
        self.graph, self.specs = model.graph, infer_specs(model)
        self.new_nodes: list[Node] = []
        self.new_params: dict[str, Any] = {}
        self.anchor: Node  # the node being replaced, after which new ones are named
        self._values: dict[str, Any] = dict(model.params)

    def shape(self, tensor: str) -> tuple[int, ...]:
        """The shape on the example inputs."""
        return self.specs[tensor].shape

    @cached_property
    def sizes(self) -> Shapes:
        """The shapes that hold on all inputs, of the tensors that were there before this pattern."""
        return graph_shapes(self.graph, self.specs)

    def made_by(self, tensor: str, *kinds: type[Op]) -> Any:
        """The node that computes a tensor, if its op has exactly one of these types."""
        node = self.graph.producers.get(tensor)
        return node if node is not None and type(node.op) in kinds and node.clip is None else None

    def argument_of(self, tensor: str, function: str, *constants: float) -> str | None:
        """`x`, if the tensor is this elementwise function of `x`."""
        node = self.made_by(tensor, Elementwise)
        return node.inputs[0] if node and node.op == Elementwise.of(function, *constants) else None

    def behind_views(self, tensor: str) -> tuple[str, list[Node]]:
        """The tensor that this one is a reshape or transpose of, and those nodes in order."""
        views: list[Node] = []
        while node := self.made_by(tensor, *VIEWS):
            tensor, views = node.inputs[0], [node, *views]
        return tensor, views

    def behind_reshapes(self, tensor: str) -> str:
        while node := self.made_by(tensor, Reshape):
            tensor = node.inputs[0]
        return tensor

    def moved(self, array: Any, views: Iterable[Node]) -> np.ndarray:
        """An array of the example's shape, after these views."""
        for view in views:
            array = view.sized_op(self.specs).apply(array)
        return array

    def with_constant(self, node: Node) -> tuple[str, str] | None:
        """The two inputs of a node as (activation, constant), if there is one of each."""
        a, b = sorted(node.inputs, key=self.graph.is_constant)
        return (a, b) if self.graph.is_constant(b) and not self.graph.is_constant(a) else None

    def value(self, tensor: str) -> np.ndarray:
        """The value of a constant tensor."""
        if tensor not in self._values:
            node = self.graph.producers[tensor]
            self._values[tensor] = node.apply({name: self.value(name) for name in node.inputs})
        return np.asarray(self._values[tensor])

    def scalar(self, tensor: str) -> float | None:
        """The value of a constant tensor of one element."""
        single = self.graph.is_constant(tensor) and self.specs[tensor].size == 1
        return float(self.value(tensor).item()) if single else None

    def add(self, op: Op, *inputs: str) -> str:
        """Writes a node, and returns its output."""
        name = unique_name(f"{self.anchor.name}:{op.kind}", self.specs)
        node = Node(name, op, inputs, name)
        self.specs[name] = infer_spec(node, self.specs)
        self.new_nodes.append(node)
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = unique_name(f"{self.anchor.name}:constant", self.specs)
        self.new_params[name] = jnp.asarray(np.asarray(value, dtype))
        self.specs[name] = jax.ShapeDtypeStruct(np.shape(value), dtype)
        return name

    def replay(self, views: Iterable[Node], tensor: str) -> str:
        """Writes the same views of another tensor."""
        for view in views:
            tensor = self.add(view.op, tensor)
        return tensor


# Returns a tensor, usually one that it has just written, that equals the node's output; or None.
Pattern = Callable[[Matcher, Node], str | None]


def rewrite(model: Model, patterns: Iterable[Pattern]) -> Model:
    """Tries each pattern on every node from the last to the first, so that the longest match wins."""
    matcher = Matcher(model)
    for pattern in patterns:
        needed, changed = set(model.outputs), False
        nodes: list[Node] = []
        for node in reversed(model.graph.nodes):
            if node.output not in needed:
                continue
            matcher.anchor, matcher.new_nodes = node, []
            result = None if model.graph.is_constant(node.output) else pattern(matcher, node)
            written = [node] if result is None else _replacement(node, result, matcher.new_nodes)
            changed |= result is not None
            for new in reversed(written):
                needed.update(new.reads)
                nodes.append(new)
        if changed:
            model = rebuild(model, reversed(nodes), matcher.new_params)
            matcher = Matcher(model)
    return model


def _replacement(node: Node, result: str, written: list[Node]) -> list[Node]:
    """The last new node takes over the old one's name, output and clip."""
    if written and written[-1].output == result:
        return [*written[:-1], node.replace(op=written[-1].op, inputs=written[-1].inputs)]
    return [*written, node.replace(op=Identity(), inputs=(result,))]
