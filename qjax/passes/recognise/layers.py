"""Patterns of reshapes and padding, and of arithmetic with per-channel constants."""

import dataclasses

import numpy as np

from qjax.analysis.whole_numbers import decides_whole_numbers
from qjax.graph.graph import Node
from qjax.ops.arithmetic import Add, Divide, Multiply
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.movement import Embedding, Gather, Pad, Reshape
from qjax.ops.pooling import MaxPool
from qjax.passes.recognise.matching import Matcher
from qjax.readings.model import is_float


def needless_reshape(m: Matcher, node: Node) -> str | None:
    """A reshape of a reshape, or to the shape that its input has."""
    if not isinstance(node.op, Reshape):
        return None
    x = m.behind_reshapes(node.inputs[0])
    if m.sizes[x] == m.sizes[node.output]:
        return x
    return m.add(node.op, x) if x != node.inputs[0] else None


def padded_max_pool(m: Matcher, node: Node) -> str | None:
    """Minus infinity, which no grid can hold, is what a max pool pads with itself."""
    pool, pad = node.op, m.made_by(node.inputs[0], Pad) if node.inputs else None
    if not isinstance(pool, MaxPool) or not pad or (pad.op.mode, pad.op.value) != ("constant", -np.inf):
        return None
    batch, *widths, channels = pad.op.widths
    plain = not pool.ceil_mode and max(pool.gaps) == 1 and pool.padding not in ("SAME", "SAME_LOWER")
    if not plain or not batch == channels == (0, 0) or pad.reads != pad.inputs:
        return None
    padding = np.add(widths, pool.pads(m.shape(pad.output)[1:-1]))
    if (padding.max(axis=1) >= pool.window).any():  # a window could lie in the padding alone
        return None
    pairs = tuple((before, after) for before, after in padding.tolist())
    return m.add(dataclasses.replace(pool, padding=pairs), *pad.inputs)


def embedding(m: Matcher, node: Node) -> str | None:
    """Rows of a stored matrix."""
    if node.op != Gather(0) or not m.graph.is_constant(table := node.inputs[0]):
        return None
    return m.add(Embedding(), *node.inputs) if len(m.shape(table)) == 2 and is_float(m.specs[table]) else None


def bias_behind_views(m: Matcher, node: Node) -> str | None:
    """A constant added to a product's channels after they were moved or split, as into attention heads."""
    pair = m.with_constant(node) if type(node.op) is Add else None
    if pair is None or m.shape(pair[0]) != m.shape(node.output):
        return None
    source, views = m.behind_views(pair[0])
    product = m.made_by(source, Dense, Conv)
    if (
        not views
        or not product
        or len(product.inputs) == 3
        or any(m.graph.uses(v.inputs[0]) > 1 for v in views)
    ):
        return None
    bias, channels = pair[1], m.shape(source)[-1]
    if m.specs[bias].size != channels or m.graph.uses(pair[0]) > 1:
        return None
    channel_numbers = np.arange(channels, dtype=np.int32)
    moved = m.moved(np.broadcast_to(channel_numbers, m.shape(source)), views)
    if (moved != channel_numbers.reshape(m.shape(bias))).any():
        return None
    vector = bias if m.shape(bias) == (channels,) else m.add(Reshape((channels,)), bias)
    return m.replay(views, m.add(Add(), source, vector))


def division_by_constant(m: Matcher, node: Node) -> str | None:
    """Division has no integer form, but multiplying by the reciprocal has. By a scalar it makes a table."""
    if not isinstance(node.op, Divide) or m.with_constant(node) != node.inputs:
        return None
    x, divisor = node.inputs
    if m.specs[divisor].size == 1 or not is_float(m.specs[x]) or decides_whole_numbers(m.graph, node.output):
        return None
    return m.add(Multiply(), x, m.add(Divide(), m.constant(1.0), divisor))
