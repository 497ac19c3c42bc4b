"""TFLite Micro's own interpreter, as the `tflite-micro` package builds it for a desktop."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qjax.errors import require
from qjax.targets.litert.file.detection import POST_PROCESS, detect_op
from qjax.targets.litert.file.flatbuffer import Operator, Subgraph
from qjax.targets.litert.file.serialize import pack, tensors_of


def scratch(operator: Operator) -> Iterator[int]:
    """The bytes of each buffer that its reference kernel asks the arena for."""
    code, y = operator.code, operator.outputs[0]
    for x in operator.inputs:
        if x is not None and x.dtype == "int4":  # unpacked on each call
            yield math.prod(x.shape)
    if y.scale is not None and code in ("TRANSPOSE_CONV", "MEAN", "SUM"):  # accumulators
        yield math.prod(y.shape) * (8 if code == "TRANSPOSE_CONV" and y.dtype == "int16" else 4)
    if code == POST_PROCESS:  # as DetectionPostProcessPrepare does
        op, scores = detect_op(operator), operator.inputs[1]
        boxes, count = scores.shape[1], op.count
        words = 4, scores.shape[2], 1, 1, count, count, 1, count, max(op.classes, count), min(boxes, count)
        yield from (boxes, *(4 * boxes * each for each in words))


def open_interpreter(subgraph: Subgraph, content: bytes, keep_tensors: bool = False) -> Any:
    """`content` is the file of the subgraph. The arena holds all its tensors at once, and their scratch."""
    runtime = require("tflite_micro.python.tflite_micro.runtime", "micro")
    tensors = tensors_of(subgraph)
    sizes = [np.prod(x.shape, dtype=int) * (12 if x.data is None else 2) for x in tensors]
    sizes += [nbytes for operator in subgraph.operators for nbytes in scratch(operator)]
    channels = sum(x.scale.size for x in tensors if x.scale is not None)
    config = runtime.InterpreterConfig
    return runtime.Interpreter.from_bytes(
        content,
        arena_size=min(int(sum(sizes)) + 32 * channels + 2048 * len(tensors) + 2**16, 2**31 - 1),
        intrepreter_config=config.kPreserveAllTensors if keep_tensors else config.kAllocationRecording,
    )


def invoke(interpreter: Any, inputs: Sequence[np.ndarray], outputs: int) -> list[np.ndarray]:
    for index, x in enumerate(inputs):
        interpreter.set_input(np.asarray(x, order="C"), index)
    interpreter.invoke()
    return [np.array(interpreter.get_output(index)) for index in range(outputs)]


def run(subgraph: Subgraph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return invoke(open_interpreter(subgraph, pack(subgraph)), inputs, len(subgraph.outputs))


def can_run(operator: Operator) -> bool:
    """Found by trying, since a kernel may refuse a type or a rank as late as when it runs."""
    live = [*dict.fromkeys(x for x in operator.inputs if x is not None and x.data is None)]
    # These are valid as an index, under a root and, but for whole numbers, as a divisor.
    one = 0 if "GATHER" in operator.code else 1
    inputs = [np.full(x.shape, one if x.scale is None else np.iinfo(x.dtype).max, x.dtype) for x in live]
    try:
        run(Subgraph(live, [operator], operator.outputs), inputs)
    except RuntimeError:
        return False
    return True
