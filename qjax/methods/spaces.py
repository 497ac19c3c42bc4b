"""Finds the sets of tensors that can be rotated by changing weights alone, and rotates them.

An RMS norm without its weights commutes with a rotation, and so does a sum (Ashkboos et al. 2024, arXiv
2401.15024). So a residual stream turns with the layers that write and read it, and so do a head's values.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.analysis.derivatives import ruled_constants
from qjax.graph.attention import attentions, cached_operands
from qjax.graph.axes import Along
from qjax.graph.deferred import Stored, derived
from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.shapes import Specs
from qjax.methods.blocks import is_layer
from qjax.methods.channels import is_own, readers
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_specs, stored_constants

# `x · Q` for an orthogonal Q, on an array `[rows, width]`.
Turn = Callable[[Array], Array]

_MOVES = ("identity", "requantize", "round_tokens", "reshape", "transpose", "broadcast", "slice")


class Space(NamedTuple):
    """Vectors of `width` values, side by side on a last axis. Each reader comes with any norm before it."""

    width: int
    writers: Sequence[Any]
    readers: Sequence[tuple[Any, Node | None]]


def streams(model: Model) -> list[Space]:
    """The residual streams that only layers and embeddings write, and only layers read, past an RMS norm."""
    graph, specs = model.graph, infer_specs(model)
    found, seen = [], set()

    def is_linear(node: Node) -> bool:
        widths = {specs[name].shape[-1:] for name in (*node.inputs, node.output)}
        if len(widths) > 1 or widths == {()} or node.clip or any(map(graph.is_constant, node.inputs)):
            return False
        return node.op.kind in ("add", "subtract") or _moved_axis(node, specs, *widths.pop()) == -1

    def is_foldable(node: Node) -> bool:
        known = node.op.kind == "rms_norm" and all(name in model.stored for name in node.inputs[1:])
        return known and not node.clip and not np.asarray(model.stored[node.inputs[2]]).any()

    for start in (node.inputs[0] for node in graph.live_nodes if is_foldable(node)):
        if start in seen:
            continue
        tensors, writers = [start], []
        reading: list[tuple[Node | None, Node | None]] = []
        for name in tensors:
            source, after = graph.producers.get(name), [n for n in graph.consumers(name) if name in n.inputs]
            links = [node for node in (source, *after) if node and is_linear(node)]
            linked = dict.fromkeys(x for node in links for x in (*node.inputs, node.output))
            tensors += [x for x in linked if x not in tensors]
            writers += [] if source in links else [source]
            reading += [(None, None)] * (name in graph.outputs)
            for node in (node for node in after if node not in links):
                beyond = readers(graph, node.output, lambda reader: reader.op.kind == "requantize")
                reading += [(layer, node) for layer in beyond] if is_foldable(node) else [(node, None)]
        seen.update(tensors)
        found.append(Space(specs[start].shape[-1], writers, reading))
    return [space for space in found if _is_closed(graph, space)]


def value_heads(model: Model) -> list[Space]:
    """For each attention, the heads that go from the layer of values to that of the output."""
    graph, specs = model.graph, infer_specs(model)
    operands = cached_operands(graph, specs)
    contexts = (own.context for own in attentions(graph) if own.context.name in operands)
    found = (_heads(graph, specs, context, *operands[context.name]) for context in contexts)
    return [space for space in found if space and _is_closed(graph, space)]


def _heads(graph: Graph, specs: Specs, context: Node, side: int, width_axis: int) -> Space | None:
    width = specs[context.output].shape[width_axis]

    def ends(tensor: str, axis: int) -> Iterator[tuple[Node | None, int]]:
        """`readers` past the nodes that move the vectors, each with the axis that it finds them on."""
        for node in readers(graph, tensor, lambda _: False):
            moved = node and _moved_axis(node, specs, width, axis)
            yield from ends(node.output, moved) if node and moved else [(node, axis)]

    writer = graph.producers.get(context.inputs[side])
    while writer and writer.op.kind in _MOVES:
        writer = graph.producers.get(writer.inputs[0])
    if not writer or context.clip or [*ends(writer.output, -1)] != [(context, width_axis)]:
        return None
    reading = [(node if axis == -1 else None, None) for node, axis in ends(context.output, width_axis)]
    return Space(width, [writer], reading)


def _moved_axis(node: Node, specs: Specs, width: int, axis: int = -1) -> int | None:
    """Where a node that only moves whole runs of `width` values puts their axis. Both count from the end."""
    if node.op.kind not in _MOVES or node.clip:
        return None
    before, after = (specs[name].shape or (1,) for name in (node.inputs[0], node.output))
    if node.op.kind == "reshape":
        stays = len(after) >= -axis and before[axis:][1:] == after[axis:][1:]
        return axis if stays and before[axis] % width == after[axis] % width == 0 else None
    if node.op.along_axis:
        return axis
    results = enumerate(node.sized_op(specs).result_axes(before) or (), -len(after))
    source = ((0, len(before) + axis),)
    return next((at for at, own in results if isinstance(own, Along) and own.sources == source), None)


def _is_closed(graph: Graph, space: Space) -> bool:
    ruled = ruled_constants(graph)

    def is_dense(node: Node | None) -> bool:
        return bool(
            node and node.op.kind == "dense" and is_layer(graph, node) and ruled.isdisjoint(node.inputs)
        )

    def is_table(node: Node | None) -> bool:
        table = node and node.op.kind in ("lookup", "embedding") and node.inputs[0]
        return bool(table and graph.is_constant(table) and table not in ruled)

    writes = all((is_dense(node) or is_table(node)) and not node.clip for node in space.writers)
    return writes and all(is_dense(layer) for layer, _ in space.readers)


def rotated(model: Model, turns: Sequence[tuple[Space, Turn]]) -> Model:
    """The same function, with each space turned. Each use of a tied weight gets one of its own."""
    constants, taken = stored_constants(model), model.graph.names()
    nodes = {node.output: node for node in model.graph.nodes}
    changed: Stored = {}

    def is_shared(name: str) -> bool:
        """The last of the uses keeps the name."""
        return name not in model.stored or sum(node.reads.count(name) for node in nodes.values()) > 1

    def change(node: Node, index: int, function: Callable[[Array], Array], by_column: bool = False) -> None:
        node = nodes[node.output]
        name = node.inputs[index]
        weight = derived(function, changed.get(name, constants.get(name)), by_column=by_column)
        if name not in changed and not is_own(model, name) and is_shared(name):
            name = claim_name(f"{node.name}.{'bias' if index == 2 else 'weight'}", taken)
            nodes[node.output] = node.replace(inputs=(*node.inputs[:index], name, *node.inputs[index + 1 :]))
        changed[name] = weight

    for space, turn in turns:
        columns, rows = partial(_on_columns, turn, space.width), partial(_on_rows, turn, space.width)
        for layer, norm in space.readers:
            change(layer, 1, partial(rows, gamma=constants[norm.inputs[1]] if norm else None), by_column=True)
        for norm in dict.fromkeys(norm for _, norm in space.readers if norm):
            change(norm, 1, jnp.ones_like)
        for node in space.writers:
            if node.op.kind == "lookup":
                change(node, 0, rows, by_column=True)
            for index in {"embedding": [0], "dense": range(1, len(node.inputs))}.get(node.op.kind, ()):
                change(node, index, columns)
    origins = tuple(origin for origin in model.graph.origins if origin.tensor not in changed)
    return rebuild(Model(model.graph.replace(origins=origins), model.stored), nodes.values(), changed)


def _on_columns(turn: Turn, width: int, weight: Array) -> Array:
    """`W · Q`."""
    return turn(weight.reshape(-1, width)).reshape(weight.shape)


def _on_rows(turn: Turn, width: int, weight: Array, gamma: Array | None = None) -> Array:
    """`Qᵀ · diag(gamma) · W`."""
    return _on_columns(turn, width, (weight if gamma is None else weight * gamma.reshape(-1, 1)).T).T
