"""The one walk over a graph's nodes. What a node does there is up to a hook."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from qjax.graph.graph import Node

# A node's output, from the tensors so far. It must be pure: in a loop it is traced once for all steps.
Hook = Callable[[Node, Mapping[str, Any]], Any]


def interpret(nodes: Iterable[Node], tensors: Mapping[str, Any], hook: Hook = Node.apply) -> dict[str, Any]:
    """`tensors`, with the outputs of `nodes` added. By default those are the float forms'."""
    tensors = dict(tensors)
    for node in nodes:
        with jax.named_scope(node.name):
            tensors[node.output] = hook(node, tensors)
    return tensors
