"""Runs a model with deferred weights one node at a time, holding only what later nodes still read.

Each op compiles once for each shape, so the blocks of a deep model share their programs too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qjax.graph.deferred import Deferred, any_deferred, loaded
from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.op import Op
from qjax.ops.movement import Broadcast
from qjax.programs import program
from qjax.readings.model import Model, stored_constants
from qjax.readings.reading import compute

_apply = program(lambda op, *inputs: op.apply(*inputs), static="op")


def apply_alone(node: Node, tensors: Mapping[str, Any]) -> Array:
    """`Node.apply` as a program of its own."""
    op: Op = node.sized_op(tensors)
    return node.clipped(_apply(op, *(tensors[name] for name in node.inputs)))


def in_turn(
    graph: Graph,
    given: Mapping[str, Any],
    names: Sequence[str],
    hook: Callable[[Node, Mapping[str, Any]], Array] = apply_alone,
) -> Iterator[tuple[str, Array]]:
    """The named tensors as they are computed, from the inputs and constants. The graph has no loops."""
    needed, nodes = set(names), []
    for node in reversed(graph.live_nodes):
        if node.output in needed:
            nodes.append(node)
            needed.update(node.reads)
    last_reader = {name: node for node in reversed(nodes) for name in node.reads}
    wanted, tensors = set(names), dict(given)
    yield from ((name, loaded(given[name])) for name in dict.fromkeys(names) if name in given)
    for node in reversed(nodes):
        # Waiting keeps the weights of later nodes from being loaded ahead of time.
        value = jax.block_until_ready(hook(node, {name: loaded(tensors[name]) for name in node.reads}))
        if node.output in last_reader:
            tensors[node.output] = value
        for name in {name for name in node.reads if last_reader[name] is node}:
            del tensors[name]
        if node.output in wanted:
            yield node.output, value


def activations(model: Model, inputs: Mapping[str, Any], names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """Tensors of a float model by name, in any order. Deferred weights stay so."""
    if any_deferred(model.stored):
        return in_turn(model.graph, stored_constants(model) | dict(inputs), names)
    return zip(names, compute(model, dict(inputs), tuple(names)), strict=True)


def hollow(model: Model) -> Model:
    """With zeros for the deferred weights, which take no memory: for what does not depend on them."""
    shapes = {name: weight.shape for name, weight in model.stored.items() if isinstance(weight, Deferred)}
    if not shapes:
        return model
    zero = claim_name("zero", model.graph.names())
    zeros = (Node(name, Broadcast(shape), (zero,), name) for name, shape in shapes.items())
    others = {name: weight for name, weight in model.stored.items() if name not in shapes}
    return Model(model.graph.replace([*zeros, *model.graph.nodes]), others | {zero: jnp.float32(0)})
