"""Finds the padding in a batch of sequences, and the values that depend on it.

A position is padding if an attention mask hides it from every query. No op says where its tensors have
their positions, so the model is run a second time with other vectors at those: what changes came from them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph import sharding
from qjax.graph.graph import Graph, Node
from qjax.graph.masks import mask_logic
from qjax.graph.model import Model, is_float
from qjax.graph.op import Role
from qjax.graph.reading import Tensors, compute, over_batch


def find_padding(model: Model, inputs: Mapping[str, Any]) -> np.ndarray | None:
    """Booleans `[batch, length]` that are true at padding, or None if the batch has none."""
    if not _masked_nodes(model.graph):
        return None
    padding = sharding.gather(_padding(model, inputs))
    return padding if padding is not None and padding.any() else None


def without_padding(layer: Node, x: np.ndarray, padding: np.ndarray | None) -> np.ndarray:
    """Of a dense layer's input `[batch, length, n]`, the real positions as rows. Other inputs stay whole."""
    by_position = padding is not None and layer.op.kind == "dense" and x.shape[:-1] == padding.shape
    return x[~padding] if by_position and padding is not None and not padding.all() else x


def with_real_places(
    model: Model, inputs: Tensors, padding: Array, names: tuple[str, ...]
) -> list[tuple[Array, Array]]:
    """Each named tensor, and booleans of its shape that are false where it depends on the padding."""
    plain = compute(model, inputs, names)
    if all(x.shape[:-1] == padding.shape for x in plain):  # a vector for each position needs no second run
        return [(x, jnp.broadcast_to(~padding[..., None], x.shape)) for x in plain]
    graph, logic, key = model.graph, mask_logic(model.graph), "\0padding"

    def run(disturbance: Array) -> tuple[Array, ...]:
        def forward(part: Tensors) -> Tensors:
            def disturbed(x: Array) -> Array:
                if not is_float(x) or x.shape[:-1] != part[key].shape:
                    return x
                # It varies by channel, since a norm would take a constant out again.
                noise = np.random.default_rng(0).normal(size=x.shape[-1]).astype(np.float32)
                return jnp.where(part[key][..., None], x + disturbance * noise, x)

            masks = model.forward(part)  # XLA runs only what the masks need of this
            tensors = model.params | {name: disturbed(part[name]) for name in graph.input_names}
            for node in graph.nodes:
                value = masks[node.output] if node.output in logic else node.apply(tensors)
                tensors[node.output] = disturbed(value) if node.op.kind == "embedding" else value
            return tensors

        return over_batch(graph, forward, inputs | {key: padding}, names)

    # One compiled body for both runs, so that what does not depend on the padding is equal to the bit.
    runs = lax.map(run, jnp.float32([0, 1]))
    return [(x, _real_places(x, other, len(padding))) for x, other in runs]


def _real_places(x: Array, other: Array, batch: int) -> Array:
    """A model may mix its padding into the rest, as an unmasked mean does. Then all of that row counts."""
    axes = tuple(range(x.shape[:1] == (batch,), x.ndim))
    same = x == other
    return same | ~(same & (x != 0)).any(axes, keepdims=True)


def _masked_nodes(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.live_nodes
        if len(node.inputs) == 2 and node.op.role(1) is Role.MASK and not graph.is_constant(node.inputs[1])
    ]


@jax.jit
def _padding(model: Model, inputs: Tensors) -> Array | None:
    nodes = _masked_nodes(model.graph)
    sequences = {x.shape[:2] for x in inputs.values()}
    found: Array | None = None
    for node, mask in zip(nodes, compute(model, inputs, tuple(n.inputs[1] for n in nodes)), strict=True):
        if mask.ndim < 2 or getattr(node.op, "axis", -1) not in (-1, mask.ndim - 1):
            continue
        hidden = ~mask.any(axis=tuple(range(1, mask.ndim - 1)))
        if hidden.shape in sequences and (found is None or found.shape == hidden.shape):
            found = hidden if found is None else found & hidden
    return found
