"""Finds the two products of each attention."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from qjax.graph.axes import reshape_groups
from qjax.graph.graph import Graph, Node
from qjax.graph.shapes import Specs


class Attention(NamedTuple):
    """The products `queries @ keys [..., width, tokens]` and `shares @ values [..., tokens, width]`.

    Either may be transposed as a whole, with its operands in the other order. See `cached_operands`.
    """

    scores: Node
    softmax: Node
    context: Node


class CachedOperand(NamedTuple):
    """Which input of a product holds the keys or the values, and the axis of a head's width in it."""

    side: int
    width_axis: int


@lru_cache(maxsize=64)
def attentions(graph: Graph) -> tuple[Attention, ...]:
    return tuple(attention for attention, _ in _in_any_order(graph))


def cached_operands(graph: Graph, specs: Specs) -> dict[str, CachedOperand]:
    """By the name of each product. A traced `einsum` may have put either operand first."""
    found = {}
    for (scores, softmax, context), shares in _in_any_order(graph):
        if (axis := _key_axis(graph, specs, softmax)) in (-2, -1):
            found[scores.name] = CachedOperand(1, -2) if axis == -1 else CachedOperand(0, -1)
            found[context.name] = CachedOperand(1, -1) if shares == 0 else CachedOperand(0, -2)
    return found


def _in_any_order(graph: Graph) -> Iterator[tuple[Attention, int]]:
    """Each attention, with the input of its second product that holds the shares."""
    for context in (node for node in graph.live_nodes if _is_product(graph, node)):
        for side, name in enumerate(context.inputs):
            softmax = _source(graph, name)
            scores = _source(graph, softmax.inputs[0]) if softmax and softmax.op.kind == "softmax" else None
            if softmax and scores and _is_product(graph, scores):
                yield Attention(scores, softmax, context), side
                break


def _key_axis(graph: Graph, specs: Specs, softmax: Node) -> int | None:
    """The axis of the scores' product, counted from the end, that the softmax runs along."""
    rank = specs[softmax.output].ndim
    axis = getattr(softmax.op, "axis", -1) % rank - rank
    for node in _path(graph, softmax.inputs[0])[:-1]:
        before, after = specs[node.inputs[0]].shape, specs[node.output].shape
        if node.op.kind == "transpose":
            axis = getattr(node.op, "permutation", ())[axis] - len(before)
        elif node.op.kind == "reshape":
            sources = [old for old, new in reshape_groups(before, after) if axis + len(after) in new]
            if [len(old) for old in sources] != [1]:
                return None
            axis = sources[0][0] - len(before)
    return axis


def _is_product(graph: Graph, node: Node) -> bool:
    return node.op.kind == "matmul" and not any(map(graph.is_constant, node.inputs))


def _source(graph: Graph, tensor: str) -> Node | None:
    return next(reversed(_path(graph, tensor)), None)


def _path(graph: Graph, tensor: str) -> list[Node]:
    """The nodes back to the product or softmax that a tensor comes from, through scaling, terms and views."""
    waiting, seen = [(tensor, list[Node]())], {tensor}
    for name, path in waiting:
        if node := graph.producers.get(name):
            if node.op.kind in ("matmul", "softmax"):
                return [*path, node]
            if node.op.pointwise or node.op.kind in ("reshape", "transpose"):
                waiting += [(source, [*path, node]) for source in node.inputs if source not in seen]
                seen.update(node.inputs)
    return []
