"""Proves that a graph can run on its newest tokens alone, and says how.

Tensors that do not depend on the ids' values, such as masks and positions, are *fixed*: they are computed
once at the full length. Every other tensor has a place where its *rows*, one for each token, lie. Between the
two products of an attention it also has a place for the *keys*, of which those of later tokens are not known
yet. Only a masked softmax may mix the keys, and only attention's products may mix the rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from qjax.graph.attention import cached_operands
from qjax.graph.axes import Along
from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Steps
from qjax.graph.op import ForwardingOp
from qjax.graph.shapes import Specs
from qjax.ops.movement import Broadcast, Reshape, Slice
from qjax.ops.softmax import Softmax


class NoCache(Exception):
    """Why a cache could change what the model computes."""


class Place(NamedTuple):
    """Where tokens lie: along `axis`, which is `[outer, tokens, any]` flattened."""

    axis: int
    outer: int = 1

    def blocks(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[: self.axis]) * self.outer

    def resized(self, shape: tuple[int, ...], old: int, new: int) -> tuple[int, ...]:
        return (*shape[: self.axis], shape[self.axis] // old * new, *shape[self.axis + 1 :])


class Step(NamedTuple):
    """A node that runs on new tokens, with the place of the rows in each input that has them."""

    node: Node
    rows: Mapping[str, Place]
    cached: str | None  # the input that is kept for all tokens


@dataclass(frozen=True, eq=False)
class Layout:
    """How to run a graph on inputs of one shape. The sizes in its nodes' ops are numbers.

    Attributes:
        rows: the place of the rows in each tensor that depends on the ids.
        masks: each softmax's mask, with the axis of the keys and the rows' place, both counted from the end.
        remembered: the tensors that the cache is computed from. Of all others, only the last row is needed.
    """

    ids: str
    output: str
    length: int
    specs: Specs
    fixed: tuple[Node, ...]
    steps: tuple[Step, ...]
    rows: Mapping[str, Place]
    masks: frozenset[tuple[str, int, Place]]
    remembered: frozenset[str]

    def for_rows(self, node: Node, count: int) -> Node:
        if not isinstance(node.op, Reshape | Broadcast):
            return node
        shape = self.rows[node.output].resized(self.specs[node.output].shape, self.length, count)
        return node.replace(op=type(node.op)(shape))

    @property
    def positions(self) -> set[str]:
        """The fixed tensors, other than masks, that tell one token from another."""
        read = {name for step in self.steps for name in step.rows}
        return read - self.rows.keys() - {name for name, _, _ in self.masks}


def lay_out(graph: Graph, specs: Specs, ids: str, output: str, inexact_zeros: frozenset[str]) -> Layout:
    """Raises `NoCache` unless the tokens stay apart. `inexact_zeros` are on grids that have no zero."""
    length, operands = specs[ids].shape[1], cached_operands(graph, specs)
    rows, keys, zeroed = {ids: Place(1)}, dict[str, Place](), set[str]()
    fixed, steps, masks = [], [], set()
    for node in graph.live_nodes:
        if isinstance(node.op, Steps):
            raise NoCache(f"{node.name!r} starts a loop")
        node = node.replace(op=node.sized_op(specs))
        own_rows, own_keys = (
            {i: found[name] for i, name in enumerate(node.inputs) if name in found} for found in (rows, keys)
        )
        if not own_rows:
            fixed.append(node)
            continue
        cached = None
        if node.name in operands and len(own_rows) == 2:
            index = operands[node.name].side
            cached, place = node.inputs[index], own_rows.pop(index)
            if not own_keys:
                keys[node.output], _ = _follow(node, specs, {index: place}, length)
            else:
                summed = [Place(specs[name].ndim - 1 - i) for i, name in enumerate(node.inputs)]
                fits = own_keys == {1 - index: summed[1 - index]} and place == summed[index]
                if not fits or node.inputs[1 - index] not in zeroed:
                    raise NoCache(f"{node.name!r} may give weight to later tokens")
        elif own_keys and type(node.op) is Softmax:
            rank, place = specs[node.output].ndim, own_rows[0]
            if own_keys != {0: Place(node.op.axis % rank)} or len(node.inputs) < 2 or 1 in own_rows:
                raise NoCache(f"{node.name!r} has no causal mask that is known before the tokens are")
            masks.add((node.inputs[1], own_keys[0].axis - rank, Place(place.axis - rank, place.outer)))
            keys[node.output] = own_keys[0]
            zeroed |= {node.output} - inexact_zeros
        elif own_keys:
            keys[node.output], _ = _follow(node, specs, own_keys, length)
            scales = isinstance(node.op, ForwardingOp) or node.op.kind in ("requantize", "multiply", "cast")
            if scales and not node.clip and zeroed.intersection(node.inputs):
                zeroed |= {node.output} - inexact_zeros
        rows[node.output], aligned = _follow(node, specs, own_rows, length)
        if cached in aligned or (node.output in keys and keys[node.output].axis == rows[node.output].axis):
            raise NoCache(f"{node.name!r} mixes tokens")
        steps.append(Step(node, aligned, cached))
    if rows.get(output) != Place(1) or output in keys:
        raise NoCache(f"the output {output!r} does not have the tokens on its second axis")
    remembered = {step.cached for step in steps if step.cached}
    for step in reversed(steps):
        remembered.update(step.node.inputs if step.node.output in remembered else ())
    return Layout(
        ids, output, length, specs, tuple(fixed), tuple(steps), rows, frozenset(masks), frozenset(remembered)
    )


def _follow(
    node: Node, specs: Specs, places: Mapping[int, Place], length: int
) -> tuple[Place, dict[str, Place]]:
    """Where tokens at these places of a node's inputs end up, and their place in each input that has them."""
    op, shapes, result = node.op, [specs[name].shape for name in node.inputs], specs[node.output].shape
    first = next(iter(places.values()))
    alone = {node.inputs[0]: first}
    if isinstance(op, Reshape):
        for axis, size in enumerate(result):
            outer, rest = divmod(first.blocks(shapes[0]), math.prod(result[:axis]))
            if not rest and size % (outer * length) == 0:
                return Place(axis, outer), alone
    elif isinstance(op, Broadcast):
        return Place(first.axis + len(result) - len(shapes[0]), first.outer), alone
    elif isinstance(op, Slice) and first.axis < len(op.bounds):
        whole, cut = range(shapes[0][first.axis]), cast(Any, op.bounds[first.axis])
        if whole[slice(*cut)] == whole:
            return first, alone
    elif all(place.outer == first.outer for place in places.values()):
        wanted = {(index, place.axis) for index, place in places.items()}
        for axis, along in enumerate(op.result_axes(*shapes) or ()):
            if isinstance(along, Along) and wanted <= set(along.sources):
                spread = ((node.inputs[i], own) for i, own in along.sources if shapes[i][own] != 1)
                return Place(axis, first.outer), {name: Place(own, first.outer) for name, own in spread}
    raise NoCache(f"{node.name!r} ({op.kind}) may mix tokens")
