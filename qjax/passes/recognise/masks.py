"""The pattern of a masked softmax: scores that are replaced by a sentinel, or have one added to them.

The result is a softmax of the plain scores under a boolean mask, so that no sentinel reaches a quantizer.
"""

from typing import NamedTuple

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import ForwardingOp
from qjax.ops.arithmetic import Add, Divide, Maximum, Multiply, Subtract
from qjax.ops.discrete import Compare
from qjax.ops.requantize import Where
from qjax.ops.softmax import SENTINEL, Softmax, Unmask
from qjax.passes.recognise.matching import VIEWS, Matcher
from qjax.passes.recognise.truth_tables import broadcast_like, conjunction, negation, tabulate, where_true

_MAX_DEPTH = 8


class _Parts(NamedTuple):
    """A tensor equals `rest` wherever all of `kept` hold, and is a sentinel elsewhere. None is zero."""

    rest: str | None
    kept: tuple[str, ...] = ()


def masked_softmax(m: Matcher, node: Node) -> str | None:
    if not isinstance(node.op, Softmax) or len(node.inputs) != 1:
        return None
    scores, kept = _split(m, node.inputs[0], 1.0, 0)
    if not kept or scores is None or m.shape(scores) != m.shape(node.output):
        return None
    return m.add(node.op, scores, conjunction(m, kept))


def _split(m: Matcher, tensor: str, factor: float, depth: int) -> _Parts:
    """`factor` is what the tensor is multiplied by on its way to the softmax."""
    whole, node = _Parts(tensor), m.graph.producers.get(tensor)
    if m.graph.is_constant(tensor):
        kept = m.value(tensor).astype(np.float64) * factor > SENTINEL
        if kept.all():
            return whole
        bias = np.where(kept, m.value(tensor), 0)
        return _Parts(m.constant(bias) if bias.any() else None, (m.constant(kept, bool),))
    if mask := _pure_mask(m, tensor, factor):
        return _Parts(None, (mask,))
    if node is None or node.clip is not None or depth == _MAX_DEPTH:
        return whole
    if isinstance(node.op, Where):
        return _split_choice(m, node, factor, depth) or whole
    if type(node.op) in (Add, Subtract):
        return _split_sum(m, node, factor, depth) or whole
    if isinstance(node.op, VIEWS):
        rest, masks = _split(m, node.inputs[0], factor, depth + 1)
        if not masks or rest is None or m.shape(rest) != m.shape(node.inputs[0]):
            return whole
        return _Parts(m.add(node.op, rest), (m.add(node.op, broadcast_like(m, conjunction(m, masks), rest)),))
    pair = m.with_constant(node) if type(node.op) in (Multiply, Divide, Maximum) else None
    if not pair or (number := m.scalar(pair[1])) is None:
        return whole
    if isinstance(node.op, Maximum):  # keeps the sum of two sentinels finite
        return _split(m, pair[0], factor, depth + 1) if number * factor <= SENTINEL else whole
    if number <= 0 or (isinstance(node.op, Divide) and pair != node.inputs):
        return whole
    rest, masks = _split(m, pair[0], factor * number ** (-1 if isinstance(node.op, Divide) else 1), depth + 1)
    return _Parts(rest and m.add(node.op, rest, pair[1]), masks) if masks else whole


def _pure_mask(m: Matcher, tensor: str, factor: float) -> str | None:
    """Where a tensor is zero, if it is a sentinel everywhere else."""
    exact = tabulate(m, tensor)
    table = exact or tabulate(m, tensor, floats_are_flags=True)
    if table is None:
        return None
    values = table.at_zero_and_one.astype(np.float64) * factor
    if not ((values == 0) | (values <= SENTINEL)).all() or values.all() or not values.any():
        return None
    logic = exact and where_true(m, exact, lambda values: values.astype(np.float64) * factor > SENTINEL)
    return logic or m.add(Compare("gt" if factor > 0 else "lt"), tensor, m.constant(SENTINEL / factor))


def _split_choice(m: Matcher, node: Node, factor: float, depth: int) -> _Parts | None:
    condition, *branches = node.inputs
    for index, branch in enumerate(branches):
        table = tabulate(m, branch)
        if table and not table.sources and float(table.values) * factor <= SENTINEL:
            logic = tabulate(m, condition)
            condition = (logic and where_true(m, logic, lambda values: values != 0)) or condition
            rest, kept = _split(m, branches[1 - index], factor, depth + 1)
            return _Parts(rest, (condition if index else negation(m, condition), *kept))
    return None


def _split_sum(m: Matcher, node: Node, factor: float, depth: int) -> _Parts | None:
    if isinstance(node.op, Subtract):
        first = _split(m, node.inputs[0], factor, depth + 1)
        if mask := _pure_mask(m, node.inputs[1], -factor):
            return _Parts(first.rest, (*first.kept, mask))
        return (
            _Parts(m.add(node.op, first.rest, node.inputs[1]), first.kept)
            if first.kept and first.rest
            else None
        )
    parts = [_split(m, name, factor, depth + 1) for name in node.inputs]
    if not any(part.kept for part in parts) and (index := _given_mask(m, node)) is not None:
        given = node.inputs[index]
        parts[index] = _Parts(m.add(Unmask(), given), (m.add(Compare("gt"), given, m.constant(SENTINEL)),))
    rests, kept = [part.rest for part in parts if part.rest], (*parts[0].kept, *parts[1].kept)
    return (
        _Parts(m.add(Add(), *rests) if len(rests) == 2 else next(iter(rests), None), kept) if kept else None
    )


def _given_mask(m: Matcher, node: Node) -> int | None:
    """Which term of a sum may be an additive mask that the caller passes in: the smaller, or the second."""
    sources = [_source_input(m, name) for name in node.inputs]
    given = [index for index in (1, 0) if sources[index]]
    if not given or sources[0] == sources[1] or any(map(m.graph.is_constant, node.inputs)):
        return None
    return min(given, key=lambda index: ("mask" not in str(sources[index]), m.specs[node.inputs[index]].size))


def _source_input(m: Matcher, tensor: str) -> str | None:
    """The float input that a tensor only rearranges, if that input feeds nothing but sums."""
    while (node := m.graph.producers.get(tensor)) and isinstance(node.op, ForwardingOp):
        tensor = node.inputs[0]
    readers = (reader for reader in m.graph.consumers(tensor) if tensor in reader.inputs)
    only_added = all(type(reader.op) is Add or isinstance(reader.op, ForwardingOp) for reader in readers)
    return tensor if tensor in m.graph.input_names and only_added else None
