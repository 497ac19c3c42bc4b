"""The context of an ONNX node's converter, and the table that it is listed in."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

from qjax.errors import QjaxWarning
from qjax.graph.op import Op
from qjax.importers.context import Context, Converter
from qjax.importers.values import Value

# A converter takes the node's attributes by name. A node with one that it does not name is refused.
OPERATORS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Lists a converter in `OPERATORS`."""

    def register(converter: Converter) -> Converter:
        OPERATORS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class OnnxContext(Context):
    def __init__(self, opset: int, names: Collection[str], tied: Collection[str]) -> None:
        super().__init__(names, tied)
        self.opset = opset
        self.node: Any = None  # the NodeProto being converted
        self.stored_as: dict[str, str] = {}  # the channels-last tensor behind a channels-first one
        self.doubles: set[str] = set()  # the file's tensors that are cast to float64
        self.wide_quotients: dict[str, tuple[Value, Value]] = {}  # those that divide two such

    def subgraph(self, graph: Any, *inputs: Value) -> list[Value]:
        """The outputs of a branch or a body, which may read the tensors around it."""
        raise NotImplementedError

    def caution(self, what: str) -> None:
        """Warns that ONNX's specification and ONNX Runtime disagree on this node."""
        where = f"{self.prefix.removesuffix(':')!r} ({self.node.op_type})"
        message = f"ONNX Runtime departs from ONNX's specification in {where}: {what}."
        warnings.warn(message, QjaxWarning, stacklevel=2)

    def channels_last(self, op: Op, x: Value, *others: Value | None) -> Value:
        """The result of an op on `[batch, *spatial, channels]` for `x [batch, channels, *spatial]`."""
        stored = self.add(op, self.transpose(x, (0, *range(2, x.rank), 1)), *others)
        result = self.transpose(stored, (0, -1, *range(1, x.rank - 1)))
        if result.data is None:
            self.stored_as[self.tensor(result)] = self.tensor(stored)
        return result
