"""Collects ONNX nodes and initializers under unique names."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qjax.errors import require
from qjax.graph.graph import claim_name

onnx = require("onnx", "onnx")

# A tensor's name, a constant, or None for an optional input that is left out.
Argument = str | np.ndarray | np.generic | None


def element_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def int64s(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


class Emitter:
    """Names start with `scope`. Those in `reserved` are only given out by `rename`."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: dict[str, Any] = {}  # by output
        self.initializers: list[Any] = []
        self.scope = ""
        self.taken = set(reserved)

    def fresh(self, wanted: str) -> str:
        return claim_name(wanted, self.taken)

    def constant(self, value: Any, wanted: str | None = None) -> str:
        name = self.fresh(wanted or f"{self.scope}/constant")
        self.initializers.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op_type: str, *arguments: Argument, **attributes: Any) -> str:
        """Appends a node and returns its output. Attributes that are None are left out."""
        inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in arguments]
        while not inputs[-1]:
            inputs.pop()
        output = self.fresh(f"{self.scope}/{op_type}")
        self.nodes[output] = onnx.helper.make_node(op_type, inputs, [output], output, **attributes)
        return output

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=element_type(dtype))

    def rename(self, x: str, name: str) -> str:
        """Calls a node's output otherwise, before anything reads it."""
        self.nodes[name] = self.nodes.pop(x)
        self.nodes[name].output[0] = name
        return name
