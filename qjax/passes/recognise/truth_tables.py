"""Turns float arithmetic on integer and boolean masks, such as `(1 - mask) * -1e9`, into boolean logic."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.size import Size
from qjax.ops.discrete import Cast, Compare
from qjax.ops.movement import Broadcast, Identity, Reshape, Slice, Transpose
from qjax.passes.recognise.matching import Matcher
from qjax.readings.model import is_float

# The values at which each source is tried. A boolean is false at the first two.
_PROBES = np.array([-1, 0, 1, 2, 1000], np.float32)
_MAX_SOURCES = 5
_MAX_DEPTH = 24
_MOVING = (Broadcast, Identity, Reshape, Slice, Transpose)


class Table(NamedTuple):
    """A tensor as a function of some integer or boolean tensors: `values` has an axis of probes for each."""

    sources: tuple[str, ...]
    values: np.ndarray

    @property
    def at_zero_and_one(self) -> np.ndarray:
        return self.values[(slice(1, 3),) * len(self.sources)]


def tabulate(m: Matcher, tensor: str, floats_are_flags: bool = False, depth: int = 0) -> Table | None:
    """The tensor's table, if it has one. With `floats_are_flags`, float inputs are sources too."""
    node, spec = m.graph.producers.get(tensor), m.specs[tensor]
    if m.graph.is_constant(tensor):
        return _of_constant(m, m.value(tensor))
    if _passes_through_floats(m, tensor, _MAX_DEPTH - depth):
        found = _of_node(m, node, floats_are_flags, depth) if node and depth < _MAX_DEPTH else None
        if found or (is_float(spec) and (node or not floats_are_flags)):
            return found
    return Table((tensor,), _PROBES > 0 if spec.dtype == bool else _PROBES.astype(spec.dtype))


def _passes_through_floats(m: Matcher, tensor: str, depth: int) -> bool:
    """Whether a tensor is a float, or comes from one by way of booleans."""
    level = {tensor}
    for _ in range(depth + 1):
        if any(is_float(m.specs[name]) for name in level):
            return True
        nodes = (
            m.graph.producers.get(name) for name in level if name == tensor or m.specs[name].dtype == bool
        )
        level = {name for node in nodes if node for name in node.inputs}
    return False


def _of_constant(m: Matcher, value: np.ndarray) -> Table | None:
    levels = np.unique(value)
    if len(levels) == 1:
        return Table((), levels.reshape(()))
    if len(levels) != 2:
        return None
    return Table((m.constant(value == levels[1], bool),), np.where(_PROBES > 0, levels[1], levels[0]))


def _of_node(m: Matcher, node: Node, floats_are_flags: bool, depth: int) -> Table | None:
    if not (node.op.pointwise or isinstance(node.op, _MOVING)) or node.clip is not None:
        return None
    tables = []
    for name in node.inputs:
        if (table := tabulate(m, name, floats_are_flags, depth + 1)) is None:
            return None
        tables.append(table)
    if isinstance(node.op, _MOVING):
        sources = _aligned(m, tables[0].sources, m.shape(node.inputs[0]))
        return Table(tuple(m.add(node.op, source) for source in sources), tables[0].values)
    sources = tuple(dict.fromkeys(source for table in tables for source in table.sources))
    if len(sources) > _MAX_SOURCES:
        return None
    grids = dict(zip(sources, np.indices((len(_PROBES),) * len(sources)), strict=True))
    operands = (table.values[tuple(grids[source] for source in table.sources)] for table in tables)
    with np.errstate(all="ignore"):
        values = node.apply(dict(zip(node.inputs, map(np.asarray, operands), strict=True)))
    return Table(sources, np.asarray(values))


def _aligned(m: Matcher, tensors: Sequence[str], shape: tuple[int, ...]) -> tuple[str, ...]:
    """Broadcast against each other, and to `shape`. What they do not reach of it comes from constants."""
    aligned = []
    for tensor in tensors:
        for other in tensors:
            if np.broadcast_shapes(m.shape(tensor), m.shape(other)) != m.shape(tensor):
                tensor = broadcast_like(m, tensor, other)
        own = (1,) * (len(shape) - len(m.shape(tensor))) + m.shape(tensor)
        missing = tuple(size if size != have else 1 for size, have in zip(shape, own, strict=True))
        aligned.append(tensor if m.shape(tensor) == shape else m.add(Broadcast(missing), tensor))
    return tuple(aligned)


def broadcast_like(m: Matcher, tensor: str, other: str) -> str:
    sizes = m.shape(other)
    fixed = m.graph.is_constant(other) and (other in m.graph.tensors or other in m.new_params)
    return m.add(Broadcast(sizes if fixed else tuple(Size.of(other, i) for i in range(len(sizes)))), tensor)


def conjunction(m: Matcher, conditions: Sequence[str]) -> str:
    return reduce(lambda a, b: m.add(Compare("and"), a, b), conditions)


def negation(m: Matcher, condition: str) -> str:
    return m.add(Compare("eq"), condition, m.constant(False, bool))


def where_true(m: Matcher, table: Table, test: Callable[[np.ndarray], np.ndarray]) -> str | None:
    """A boolean tensor that says where the values pass, if that only depends on which sources are set."""
    passes = np.asarray(test(table.values))
    flags = []
    for axis, source in enumerate(table.sources):
        negative, zero, one, *larger = np.moveaxis(passes, axis, 0)
        if m.specs[source].dtype == bool:
            flags.append(source)
        elif not all(np.array_equal(one, other) for other in larger):
            if not all(np.array_equal(zero, other) for other in (negative, *larger)):
                return None
            flags.append(m.add(Compare("eq"), source, m.constant(1, m.specs[source].dtype)))
        elif np.array_equal(negative, one):
            flags.append(m.add(Cast("bool"), source))
        elif np.array_equal(negative, zero):
            flags.append(m.add(Compare("gt"), source, m.constant(0, m.specs[source].dtype)))
        else:
            return None
    cases = [
        conjunction(m, [flag if on else negation(m, flag) for flag, on in zip(flags, case, strict=True)])
        for case in (np.argwhere(Table(table.sources, passes).at_zero_and_one) if flags else ())
    ]
    return reduce(lambda a, b: m.add(Compare("or"), a, b), cases) if cases else None
