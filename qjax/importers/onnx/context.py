"""What an operator's converter works with: a graph under construction, and the table it is listed in."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import claim_name
from qjax.graph.op import Op
from qjax.graph.shapes import Specs, infer_spec
from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.importers.onnx.values import Scaled, Value, evaluate, refuse_if
from qjax.ops.arithmetic import Multiply
from qjax.ops.discrete import Cast
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import Arange
from qjax.ops.movement import Reshape, Transpose
from qjax.ops.requantize import Concat

# Called with a context, the node's inputs by position (None if left out) and its attributes by name. It
# returns a value or a list of them. A node with an attribute that the converter does not name is refused.
Converter = Callable[..., Any]

OPERATORS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Lists a converter in `OPERATORS`."""

    def register(converter: Converter) -> Converter:
        OPERATORS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class Context:
    """Adds ops to a graph on behalf of one ONNX node at a time, evaluating those that need no data."""

    def __init__(self, opset: int, reserved: Collection[str], shared: Collection[str]) -> None:
        self.opset = opset
        self.builder = Builder()
        self.node: Any = None  # the NodeProto being converted
        self.name = ""  # and its short name
        self.stored_as: dict[str, str] = {}  # the channels-last tensor behind a channels-first one
        self.doubles: set[str] = set()  # the source's tensors that are cast to float64
        self.wide_quotients: dict[str, tuple[Value, Value]] = {}  # those that divide two such
        self._reserved = set(reserved)  # the source's tensor names
        self._shared = shared  # those that are read more than once
        self._views: dict[tuple[Op, Value], Value] = {}
        self._longer: Specs | None = {}
        self._measured = 0

    def add(self, op: Op, *inputs: Value) -> Value:
        """The result of an op."""
        if inputs and (op, inputs[0]) in self._views:
            return self._views[op, inputs[0]]
        if (data := evaluate(op, inputs)) is not None:
            value = Value.known(data)
            if isinstance(op, Reshape | Transpose) and value.constant and value.real:
                value.view_of = (op, inputs[0])
                self._views[op, inputs[0]] = value
            return value
        return self._append(op, *map(self.tensor, inputs))

    def _append(self, op: Op, *tensors: str) -> Value:
        name = f"{self.name}:{op.kind}"
        tensor = self.builder.add(op, *tensors, name=name, output=self._fresh(name))
        spec = self.builder.specs[tensor]
        return Value("", spec.shape, np.dtype(spec.dtype), tensor=tensor)

    def _fresh(self, wanted: str) -> str:
        return claim_name(wanted, self._reserved)

    def tensor(self, value: Value) -> str:
        """The name of a value in the graph, where a known value is put when an op first reads it."""
        if value.tensor is None:
            value.tensor = self._sizes_tensor(value) if value.symbolic else self._constant_tensor(value)
        return value.tensor

    def _constant_tensor(self, value: Value) -> str:
        chain = [value]
        while chain[-1].view_of:
            chain.append(chain[-1].view_of[1])
        if value.view_of and any(link.name in self._shared for link in chain[1:]):
            # Views of a weight with several readers are nodes, so that it stays one weight.
            return self.tensor(self._append(value.view_of[0], self.tensor(value.view_of[1])))
        data = np.asarray(value.data)
        if data.dtype == np.int64:
            refuse_if((data != data.astype(np.int32)).any(), "an integer beyond 32 bits")
        name = next((link.name for link in reversed(chain) if link.name), None)
        if name is None or name in self.builder.specs:
            name = self._fresh(name or f"{self.name}:constant")
        return self.builder.constant(name, data)

    def _sizes_tensor(self, value: Value) -> str:
        parts = []
        for item in np.asarray(value.data).flat:
            size = item.size if isinstance(item, Scaled) else item
            part = self.add(Arange(size, size + 1)) if isinstance(size, Size) else Value.known([size])
            part = self.add(Cast("float32"), part) if value.real else part
            if isinstance(item, Scaled) and item.factor != 1:
                part = self.add(Multiply(), part, Value.known(float(item.factor)))
            parts.append(part)
        return self.tensor(
            self.add(Reshape(value.shape), self.add(Concat(0), *parts) if parts[1:] else parts[0])
        )

    def sizes(self, value: Value) -> list[Any]:
        """A value's shape, with a `Size` for each axis that follows a free axis of an input."""
        if value.data is not None or all(None not in spec.shape for spec in self.builder.inputs):
            return list(value.shape)
        tensor, longer = self.tensor(value), self._longer_specs()
        return [
            size if longer and longer[tensor].shape[axis] == size else Size.of(tensor, axis)
            for axis, size in enumerate(value.shape)
        ]

    def _longer_specs(self) -> Specs | None:
        """The shapes so far on inputs with longer free axes, unless the graph does not take those."""
        if self._longer is None:
            return None
        if not self._longer:
            for spec in self.builder.inputs:
                shape = [size or 3 * example for size, example in zip(spec.shape, spec.example, strict=True)]
                self._longer[spec.name] = jax.ShapeDtypeStruct(shape, spec.dtype)
        self._longer |= {name: self.builder.specs[name] for name in self.builder.params}
        try:
            for node in list(self.builder.nodes.values())[self._measured :]:
                self._longer[node.output] = infer_spec(node, self._longer)
        except QjaxError:
            self._longer = None
        self._measured = len(self.builder.nodes)
        return self._longer

    def caution(self, what: str) -> None:
        """Warns that ONNX's specification and ONNX Runtime disagree on this node."""
        warnings.warn(
            f"ONNX Runtime departs from ONNX's specification in {self.name!r} ({self.node.op_type}): {what}.",
            QjaxWarning,
            stacklevel=2,
        )

    def example(self, size: int | Size) -> int:
        """A size on the example inputs."""
        return size.evaluate(self.builder.specs) if isinstance(size, Size) else size

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        return self.add(Reshape(tuple(shape)), x)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        return x if list(permutation) == list(range(x.rank)) else self.add(Transpose(tuple(permutation)), x)

    def function(self, x: Value, name: str, *constants: float) -> Value:
        """One of the elementwise functions."""
        return self.add(Elementwise.of(name, *constants), floats(x))

    def channels_last(self, op: Op, x: Value, *others: Value) -> Value:
        """The result of an op on `[batch, *spatial, channels]` for `x [batch, channels, *spatial]`."""
        stored = self.add(op, self.transpose(x, (0, *range(2, x.rank), 1)), *others)
        result = self.transpose(stored, (0, x.rank - 1, *range(1, x.rank - 1)))
        if result.data is None:
            self.stored_as[self.tensor(result)] = self.tensor(stored)
        return result


def floats(x: Value) -> Value:
    """`x`, for an operator that is only covered in floating point."""
    refuse_if(not x.real, f"the type {x.dtype}")
    return x
