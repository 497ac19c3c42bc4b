"""LiteRT's interpreter with its reference kernels, whose arithmetic the `litert` target reproduces."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.errors import require
from qjax.targets.litert.file.flatbuffer import Operator, Subgraph
from qjax.targets.litert.file.serialize import pack


def open_interpreter(content: bytes, keep_tensors: bool = False) -> Any:
    litert = require("ai_edge_litert.interpreter", "litert")
    return litert.Interpreter(
        model_content=content,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=keep_tensors,
    )


def invoke(interpreter: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs, with the model resized to these inputs."""
    details = interpreter.get_input_details()
    for detail, x in zip(details, inputs, strict=True):
        if x.shape != tuple(detail["shape"]):
            interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    for detail, x in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def tabulate(operator: Operator, codes: np.ndarray) -> np.ndarray | None:
    """What an operator of one tensor makes of these codes; None if LiteRT has no such kernel.

    LiteRT builds its own tables with the C library's `expf` and `tanhf`, whose last bits only it can tell.
    """
    x, y = (t.replace(shape=codes.shape, free=()) for t in (operator.inputs[0], operator.outputs[0]))
    alone = Subgraph([x], [Operator(operator.code, [x], [y], operator.options)], [y])
    if operator.code in ("SQRT", "RSQRT"):
        codes = np.maximum(codes, x.zero_point[0])  # these stop at a negative number
    try:
        return invoke(open_interpreter(pack(alone)), [codes.astype(x.dtype)])[0]
    except RuntimeError:
        return None
