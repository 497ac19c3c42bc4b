"""Peak activation memory: the arena that holds every tensor that a call computes."""

from collections.abc import Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.loops import Carry, Scan, Stacked, Steps, enclosing_loops, flattened, schedule
from qjax.graph.shapes import free_batch_axis, graph_shapes, graph_specs
from qjax.readings.cost import example_count
from qjax.readings.integer import IntegerModel
from qjax.readings.reading import Reading

_ALIGNMENT = 16


class Buffer(NamedTuple):
    """It is in use from the operator `first` to the operator `last`, both included. Time 0 is before any."""

    nbytes: int
    first: int
    last: int


def activation_bytes(model: Reading) -> int:
    """The peak activation memory of any reading, for one example or for the batch that it is fixed to."""
    runtime = model.plan.target.runtime if isinstance(model, IntegerModel) else None
    if runtime and runtime.buffers:
        with suppress(QjaxError):  # a model that its runtime cannot take still has a graph
            return arena_bytes(resolve_name(runtime.buffers)(model))
    return arena_bytes(graph_buffers(model))


def arena_bytes(buffers: Sequence[Buffer]) -> int:
    """The size of the arena that TFLite Micro's `GreedyMemoryPlanner` would lay these out in.

    From the largest down, each takes the lowest offset that is free all the time that it is in use. Of equal
    ones the last in the list goes first, as it does there.
    """
    sizes, first, last = np.array(buffers, np.int64).reshape(-1, 3)[::-1].T
    sizes = -(-sizes // _ALIGNMENT) * _ALIGNMENT
    offsets = np.full(len(sizes), -1)
    for index in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (first <= last[index]) & (last >= first[index]))
        offset = 0
        for rival in rivals[np.argsort(offsets[rivals])]:
            if offsets[rival] - offset >= sizes[index]:
                break
            offset = max(offset, offsets[rival] + sizes[rival])
        offsets[index] = offset
    return int((offsets + sizes).max(initial=0))


def graph_buffers(model: Reading) -> list[Buffer]:
    """One for each input and node, in the type that it is stored in. The steps of a loop reuse theirs."""
    graph, plan = model.graph, getattr(model, "plan", None)
    nodes = list(flattened(schedule(graph.live_nodes)))
    loops = enclosing_loops(nodes)
    first = dict.fromkeys(graph.input_names, 0) | {node.output: time for time, node in enumerate(nodes, 1)}
    ends = {node.inputs[0]: first[node.output] for node in nodes if isinstance(node.op, Scan)}
    last = dict(first)
    for time, node in enumerate(nodes, 1):
        if isinstance(node.op, Carry | Stacked):  # these hold their values from one step to the next
            first[node.output] = first[loops[node.inputs[1]][-1]]
        for name in filter(last.__contains__, node.inputs):
            # What comes from outside a loop is read again in each step, unless it only starts a carry.
            entered = [index for index in loops[node.output] if index not in loops.get(name, ())]
            times = [ends[index] for index in entered] or [time]
            if isinstance(node.op, Carry) and entered:
                times[-1] = first[node.output]
            last[name] = max(last[name], *times)
    last |= dict.fromkeys(graph.outputs, len(nodes))

    specs, examples = graph_specs(graph, model.constant_specs), example_count(graph)
    shapes = graph_shapes(graph, specs)

    def nbytes(name: str) -> int:
        spec, scheme = specs[name], plan and plan.scheme(name)
        axis = free_batch_axis(graph, shapes[name])
        is_batched = axis is not None and not graph.fixed_batch and spec.shape[axis] % examples == 0
        values = spec.size // examples if is_batched else spec.size
        return values * np.dtype(scheme.dtype if scheme else spec.dtype).itemsize

    counters = {node.output for node in nodes if isinstance(node.op, Steps | Scan)}
    return [Buffer(nbytes(name), first[name], last[name]) for name in first if name not in counters]
