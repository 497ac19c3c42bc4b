"""What TFLite Micro keeps in the activation part of its arena."""

import math

import numpy as np

from qjax.readings.integer import IntegerModel
from qjax.readings.memory import Buffer
from qjax.targets.litert.file.flatbuffer import Subgraph
from qjax.targets.litert.file.serialize import tensors_of
from qjax.targets.litert_micro.interpreter import scratch
from qjax.targets.litert_micro.writer import default_subgraph


def buffers(model: IntegerModel) -> list[Buffer]:
    """Those of the file that `save` writes by default."""
    return subgraph_buffers(default_subgraph(model))


def subgraph_buffers(subgraph: Subgraph) -> list[Buffer]:
    """Each computed tensor, and then the reference kernels' scratch."""
    timed = list(enumerate(subgraph.operators, 1))
    first = dict.fromkeys(subgraph.inputs, 0) | {y: time for time, op in timed for y in op.outputs}
    last = first | {x: time for time, op in timed for x in op.inputs}
    last |= dict.fromkeys(subgraph.outputs, len(timed))
    held = [
        Buffer(math.prod(x.shape) * np.dtype(x.dtype).itemsize, first[x], last[x])
        for x in tensors_of(subgraph)
        if x in first
    ]
    return held + [Buffer(nbytes, time, time) for time, op in timed for nbytes in scratch(op)]
