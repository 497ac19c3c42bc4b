"""Constants that a model writes in places that it means to ignore. They must not stretch a range."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.op import ForwardingOp
from qjax.ops.discrete import ArgMax
from qjax.ops.indexing import GatherElements, TopIndices
from qjax.ops.movement import Broadcast, Pad
from qjax.ops.pooling import MaxPool, ReduceMax, ReduceMin
from qjax.ops.requantize import Requantize, Where
from qjax.ops.softmax import SENTINEL
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_specs, is_float

# Stands for an infinite fill, which calibration would take for an overflow.
_HUGE = 1e30


class Fill(NamedTuple):
    """`tensor` is `source` with `value` in some places, and all its readers pass over those.

    `constant` is the weight that holds the value, unless the op does. `ranked` is whether a reader returns
    indices, for which the fill must stay beyond every real value, and not only tie with the last.
    """

    tensor: str
    source: str
    value: float
    constant: str | None
    ranked: bool


def tame_fills(model: Model) -> Model:
    """Drops the NaN that stands for an empty axis, and gives each losing fill a finite value of its own."""
    graph, params, taken = model.graph, {}, model.graph.names()
    fills = {fill.tensor: fill for fill in losing_fills(model)}
    nodes = []
    for node in graph.nodes:
        if (found := _filled(model, node)) and np.isnan(found[1]) and _guards_a_size(graph, node):
            node = node.replace(op=Broadcast(()), inputs=(found[0],))
        elif fill := fills.get(node.output):
            value = float(np.clip(fill.value, -_HUGE, _HUGE))
            if isinstance(node.op, Pad):
                node = node.replace(op=Pad(node.op.widths, value=value))
            else:
                own = claim_name(f"{node.name}:fill", taken)
                params[own] = jax.device_put(np.float32(value))
                node = node.replace(inputs=tuple(own if n == fill.constant else n for n in node.inputs))
        nodes.append(node)
    return rebuild(model, nodes, params)


def _guards_a_size(graph: Graph, node: Node) -> bool:
    """Whether a `where` goes by shapes alone, as the one does with which `jnp.var` checks its count."""
    waiting = list(node.inputs[:1])
    for name in waiting:
        waiting += (
            [n for n in graph.producers[name].inputs if n not in waiting] if name in graph.producers else []
        )
    return isinstance(node.op, Where) and set(graph.input_names).isdisjoint(waiting)


def losing_fills(model: Model) -> Iterator[Fill]:
    """The fills that lose to every real value: a low one before a maximum, or a high one before a minimum."""
    graph = model.graph
    for node in graph.live_nodes:
        if (found := _filled(model, node)) is None:
            continue
        source, value, constant = found
        readers = list(_comparers(graph, node.output))
        if not readers or any(reader is None or _keeps_highest(reader) != (value < 0) for reader in readers):
            continue
        ops = [reader.op for reader in readers if reader]
        if abs(value) >= -SENTINEL or (value and all(_always_sees_data(node, op) for op in ops)):
            yield Fill(
                node.output, source, value, constant, any(isinstance(op, ArgMax | TopIndices) for op in ops)
            )


def _filled(model: Model, node: Node) -> tuple[str, float, str | None] | None:
    """The data, the value and the weight that holds it, if a node writes one number over some of its data."""
    if isinstance(node.op, Pad) and node.op.mode == "constant":
        return node.inputs[0], node.op.value, None
    if isinstance(node.op, Where):
        for source, constant in (node.inputs[1:], node.inputs[:0:-1]):
            value = model.stored.get(constant)
            if (
                value is not None
                and value.size == 1
                and is_float(value)
                and not model.graph.is_constant(source)
            ):
                specs = infer_specs(model)
                if specs[source].shape == specs[node.output].shape:
                    return source, np.asarray(value).item(), constant
    return None


def _comparers(graph: Graph, tensor: str) -> Iterator[Node | None]:
    """The nodes that pick among a tensor's values, through ops that move them. None is any other use."""
    if tensor in graph.outputs:
        yield None
    for node in (node for node in graph.consumers(tensor) if tensor in node.inputs):
        if _keeps_highest(node) is not None:
            yield node
        elif isinstance(node.op, GatherElements) and _picked_by_rank(graph, node):
            continue
        elif isinstance(node.op, Requantize) or (isinstance(node.op, ForwardingOp) and not node.inputs[1:]):
            yield from _comparers(graph, node.output)
        else:
            yield None


def _picked_by_rank(graph: Graph, node: Node) -> bool:
    ranking = graph.producers.get(node.inputs[1])
    return ranking is not None and _keeps_highest(ranking) is not None and ranking.inputs == node.inputs[:1]


def _keeps_highest(node: Node) -> bool | None:
    match node.op:
        case MaxPool() | ReduceMax():
            return True
        case ReduceMin():
            return False
        case ArgMax(minimum=minimum):
            return not minimum
        case TopIndices(largest=largest):
            return largest
    return None


def _always_sees_data(node: Node, reader: object) -> bool:
    """Whether no window of a pool lies wholly in the padding that a node adds."""
    if not isinstance(node.op, Pad) or not isinstance(reader, MaxPool) or node.reads != node.inputs:
        return False
    batch, *widths, channels = node.op.widths
    plain = reader.padding == "VALID" or not np.any(np.asarray(reader.padding, object) != 0)
    fits = len(widths) == len(reader.window) and batch == channels == (0, 0) and max(reader.gaps) == 1
    return plain and fits and not reader.ceil_mode and bool((np.max(widths, axis=1) < reader.window).all())
