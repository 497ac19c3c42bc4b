"""Finds the padding in a batch of sequences, and the values that depend on it.

A position is padding if an attention mask hides it from every query. No op says where its tensors have
their positions, so the model is run a second time with other vectors at those: what changes came from them.
A model may read several sequences, as an encoder and a decoder do. Each has its own padding.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax import sharding
from qjax.batching.rows import Rows, example_axis, examples_first
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.loops import Scan, Steps, enclosing_loops
from qjax.graph.masks import mask_logic
from qjax.graph.op import Role
from qjax.programs import program
from qjax.promotion import lifted
from qjax.readings.model import Model, is_float
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.readings.stepwise import hollow

# Booleans `[batch, length]` for each sequence, by the tensors in which its vectors enter the model.
Paddings = dict[tuple[str, ...], Any]


def find_paddings(model: Model, inputs: Mapping[str, Any]) -> Paddings | None:
    """Where each sequence is padded, or None if the batch has no padding."""
    if not _masked_nodes(model.graph):
        return None
    paddings = sharding.gather(_paddings(hollow(model), inputs))
    return paddings if any(padding.any() for padding in paddings.values()) else None


def find_padding(model: Model, inputs: Mapping[str, Any]) -> np.ndarray | None:
    """Booleans `[batch, length]` that are true where every sequence of that length is padded, or None."""
    paddings = list((find_paddings(model, inputs) or {}).values())
    if not paddings:
        return None
    shape = max(paddings, key=np.sum).shape
    return np.all([padding for padding in paddings if padding.shape == shape], axis=0)


def padding_at(model: Model, layer: Node, padding: np.ndarray | None) -> np.ndarray | None:
    """Padding `[..., batch, length]` in the order of a dense layer's input. None where that is not known."""
    graph, name = model.graph, layer.inputs[0]
    if padding is None or layer.op.kind != "dense" or enclosing_loops(graph.nodes).get(name):
        return None
    if graph.fixed_batch == padding.shape[-1]:  # only its size tells a fixed batch from the positions
        return None
    axis = example_axis(model, name)
    return padding if axis == 0 else padding.swapaxes(-1, -2) if axis == 1 else None


def without_padding(x: np.ndarray, padding: np.ndarray | None) -> np.ndarray:
    """Of an input with a vector for each entry of `padding_at`, the real ones as rows. Others stay whole."""
    return x if padding is None or x.shape[:-1] != padding.shape or padding.all() else x[~padding]


def with_real_places(
    model: Model, inputs: Tensors, paddings: Paddings, names: tuple[str, ...]
) -> list[tuple[Array, Array]]:
    """Each named tensor, and booleans of its shape that are false where it depends on the padding."""
    plain, (padding, *others) = compute(model, inputs, names), paddings.values()
    # A vector for each position of the one sequence needs no second run.
    axes = [example_axis(model, name) for name in names]
    if not others and not any(axes) and all(x.shape[:-1] == padding.shape for x in plain):
        return [(x, jnp.broadcast_to(~padding[..., None], x.shape)) for x in plain]
    graph, logic, loops = model.graph, mask_logic(model.graph), enclosing_loops(model.graph.nodes)
    hidden = {f"\0{name}": own for entries, own in paddings.items() for name in entries}

    def run(disturbance: Array) -> tuple[Array, ...]:
        def forward(part: Tensors) -> Tensors:
            def disturbed(name: str, x: Array) -> Array:
                if (key := f"\0{name}") not in part:
                    return x
                # It varies by channel, since a norm would take a constant out again.
                noise = np.random.default_rng(0).normal(size=x.shape[-1]).astype(np.float32)
                where = jnp.moveaxis(part[key], 0, example_axis(model, name) or 0)[..., None]
                return jnp.where(where, x + disturbance * lifted(noise, x.ndim), x)

            def apply(node: Node, tensors: Mapping[str, Array]) -> Array:
                if node.output in logic and not isinstance(node.op, Steps | Scan):
                    return disturbed(
                        node.output, masks[node.output][tuple(tensors[i] for i in loops[node.output])]
                    )
                return disturbed(node.output, node.apply(tensors))

            masks = model.forward(part)  # XLA runs only what the masks need of this
            given = {name: disturbed(name, part[name]) for name in graph.input_names}
            return interpret(graph.nodes, model.params | given, apply)

        return over_batch(graph, forward, inputs | hidden, names)

    # One compiled body for both runs, so that what does not depend on the padding is equal to the bit.
    runs = lax.map(run, jnp.float32([0, 1]))
    return [
        (x, _real_places(x, other, axis, len(padding))) for (x, other), axis in zip(runs, axes, strict=True)
    ]


def _real_places(x: Array, other: Array, batch_axis: int | None, batch: int) -> Array:
    """A model may mix its padding into the rest, as an unmasked mean does. Then all of that row counts."""
    axes = tuple(axis for axis, size in enumerate(x.shape) if (axis, size) != (batch_axis, batch))
    same = x == other
    return same | ~(same & (x != 0)).any(axes, keepdims=True)


@lru_cache(maxsize=64)
def _ancestors(graph: Graph) -> dict[str, frozenset[str]]:
    """For each tensor, the inputs and embeddings whose values it depends on. Their shapes do not count."""
    found = {name: frozenset([name]) for name in graph.input_names}
    for node in graph.live_nodes:
        if names := frozenset().union(*(found.get(name, ()) for name in node.inputs)):
            found[node.output] = names | {node.output} if node.op.kind in ("embedding", "lookup") else names
    return found


def _masked_nodes(graph: Graph) -> list[Node]:
    """A mask that follows from the length alone, such as a causal one, says nothing of padding."""
    return [
        node
        for node in graph.live_nodes
        if len(node.inputs) == 2 and node.op.role(1) is Role.MASK and node.inputs[1] in _ancestors(graph)
    ]


def _attended(graph: Graph, softmax: Node) -> str:
    """The values that a softmax weighs, or else its scores. In cross-attention the two differ in origin."""
    tensor = softmax.output
    while reader := next((node for node in graph.consumers(tensor) if tensor in node.inputs), None):
        if reader.op.kind == "matmul":
            return reader.inputs[reader.inputs[0] == tensor]
        tensor = reader.output
    return softmax.inputs[0]


@program
def _paddings(model: Model, inputs: Tensors) -> Paddings:
    graph, nodes, ancestors = model.graph, _masked_nodes(model.graph), _ancestors(model.graph)
    loops = enclosing_loops(graph.nodes)
    sequences = {x.shape[:2] for x in Rows.of(graph, inputs).arrays.values()}  # type: ignore[arg-type]
    entries = tuple(name for name, names in ancestors.items() if name in names and not loops.get(name))
    shapes = {
        name: x.shape[:-1]
        for name, x in zip(
            entries, examples_first(model, entries, compute(model, inputs, entries)), strict=True
        )
        if is_float(x) and x.shape[:-1] in sequences and example_axis(model, name) in (0, 1)
    }
    by_origin: dict[tuple[frozenset[str], tuple[int, ...]], Array] = {}
    names = tuple(node.inputs[1] for node in nodes)
    for node, name, mask in zip(nodes, names, compute(model, inputs, names), strict=True):
        rank, batch = mask.ndim - len(loops.get(name, ())), example_axis(model, name)
        # A mask that all examples share, such as that of a position, says nothing of any one's padding.
        if rank < 2 or batch in (None, mask.ndim - 1) or getattr(node.op, "axis", -1) not in (-1, rank - 1):
            continue
        hidden = ~mask.any(axis=tuple(axis for axis in range(mask.ndim - 1) if axis != batch))
        if hidden.shape in sequences:
            origins = ancestors.get(_attended(graph, node), ())
            key = frozenset(name for name in origins if shapes.get(name) == hidden.shape), hidden.shape
            by_origin[key] = by_origin.get(key, hidden) & hidden
    # A decoder's later layers depend on both sequences, so each goes by the attention that sees the fewest.
    found: Paddings = {}
    left = dict(shapes)
    for origins, shape in sorted(by_origin, key=lambda key: len(key[0])):
        if own := tuple(name for name in shapes if name in origins and left.pop(name, None)):
            found[own] = by_origin[origins, shape]
        elif not origins:
            found[()] = by_origin[origins, shape]
    return found | {(name,): jnp.zeros(shape, bool) for name, shape in left.items()}
