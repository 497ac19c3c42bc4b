"""The state of one import: which value each tensor of the file has become."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Input, claim_name
from qjax.graph.op import ForwardingOp, Op
from qjax.importers.context import Context, Converter
from qjax.importers.values import Value
from qjax.ops.arithmetic import Maximum, Minimum
from qjax.ops.movement import Identity, Transpose
from qjax.passes.pinning import without_ports
from qjax.readings.model import Model
from qjax.targets.exporting import with_interface
from qjax.targets.litert.file.flatbuffer import CLIPS, Operator, Subgraph, Tensor

# The file's record of each tensor of a graph: its quantization, and a constant's codes.
Sources = Mapping[str, Tensor]
RUN_OUTSIDE = "Use another release of the model if there is one, or run this file in its own runtime."


class TfliteContext(Context):
    """Converters see real values. `on_codes` says that the graph is for an integer model."""

    def __init__(self, subgraph: Subgraph, on_codes: bool) -> None:
        tensors = [tensor for each in subgraph.operators for tensor in (*each.inputs, *each.outputs)]
        super().__init__({tensor.name for tensor in tensors if tensor})
        self.subgraph, self.on_codes = subgraph, on_codes
        self.operator: Operator  # the one being converted
        self.layers: set[str] = set()  # the names of the recurrent ones
        self._values: dict[Tensor, Value] = {}
        self._sources: dict[Value, Tensor] = {}

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def add(self, op: Op, *operands: Value | None, name: str | None = None) -> Value:
        """What an operator only moves on the way to its result stays on its grid."""
        y = super().add(op, *operands, name=name)
        if isinstance(op, ForwardingOp) and operands[0] and (source := self._sources.get(operands[0])):
            self._sources[y] = source.replace(data=None)
            if isinstance(op, Transpose) and np.size(source.scale) > 1:
                self._sources[y].axis = op.permutation.index(source.axis)
        return y

    def convert(
        self,
        converters: Mapping[str, Converter],
        inputs: Sequence[Input],
        constants: Mapping[str, np.ndarray],
    ) -> tuple[Model, Sources]:
        given = {spec.name: self.input(spec) for spec in inputs}
        given |= {name: Value.known(data) for name, data in constants.items()}
        names = [spec.name for spec in declared_inputs(self.subgraph)]
        for name, tensor in zip(names, self.subgraph.inputs, strict=True):
            self._define(tensor, given[name])
        for index, operator in enumerate(self.subgraph.operators):
            self.operator = operator
            where = f"operator {index} ({operator.code}, writing {[out.name for out in operator.outputs]})"
            try:
                results = converters[operator.code](self, *(x and self._value(x) for x in operator.inputs))
                results = results if isinstance(results, list) else [results]
                for tensor, y in zip(operator.outputs, results, strict=True):
                    self._define(tensor, self._result(tensor, y))
            except QjaxError as error:
                raise QjaxError(f"{where}: {str(error).removesuffix('.')}.") from error
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise QjaxError(f"{where} is malformed ({error!r}). Copy or download it again.") from error
        model = self.build([self.tensor(self._value(tensor)) for tensor in self.subgraph.outputs])
        sources = {self.renamed.get(x.tensor, x.tensor): own for x, own in self._sources.items() if x.tensor}
        assert self.subgraph.interface is not None
        interface = without_ports(self.subgraph.interface, [name not in constants for name in names])
        graph = with_interface(model.graph, interface)
        fed = [(names[i], graph.outputs[i]) for i in range(-self.subgraph.variables, 0)]
        graph = graph.replace(state=(*graph.state, *(pair for pair in fed if pair[0] not in constants)))
        return Model(graph, model.params), defaultdict(lambda: Tensor(""), sources)

    def _define(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor], self._sources[value], value.name = value, tensor, tensor.name

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            if tensor.unreadable:
                raise QjaxError(f"{tensor.name!r} {tensor.unreadable}, which qjax cannot read. {RUN_OUTSIDE}")
            if tensor.data is None:
                raise QjaxError(f"it reads {tensor.name!r}, which nothing has written.")
            data = tensor.real_values()
            self._define(
                tensor, Value.known(np.asarray(data, np.float32 if data.dtype.kind == "f" else None))
            )
        return self._values[tensor]

    def _result(self, tensor: Tensor, y: Value) -> Value:
        """A value of the tensor's own, after the operator's fused activation."""
        if (activation := self.option("fusedActivationFunction")) not in CLIPS:
            raise QjaxError("its fused activation is TANH or SIGN_BIT, which LiteRT's own kernels ignore.")
        y, clip = self.add(Identity(), y) if y.name and y.data is None else y, CLIPS[activation]
        if clip and y.real and y.data is None:
            self.edits[self.tensor(y)]["clip"] = clip
        elif clip:  # a node's own clip has float bounds
            for op, end in zip((Maximum(), Minimum()), clip, strict=True):
                y = self.add(op, y, Value.known(np.asarray(end, y.dtype))) if end < math.inf else y
        if y.data is not None:
            ends: Any = tensor.ends() if y.constant and tensor.has_one_grid() else None
            return Value.known(y.data.clip(*ends) if ends else y.data)
        self.rename(self.tensor(y), tensor.name)
        return y


def declared_inputs(subgraph: Subgraph) -> list[Input]:
    """A file names none of its free axes, and may give several tensors one name."""
    inputs, taken = [], set[str]()
    for x in subgraph.inputs:
        sizes = tuple(None if axis in x.free else size for axis, size in enumerate(x.shape))
        inputs.append(Input(claim_name(x.name, taken), sizes, x.shape, real_dtype(x).name, None))
    return inputs


def real_dtype(tensor: Tensor) -> np.dtype:
    """The type of a tensor's real values."""
    if tensor.dtype in ("string", "resource", "variant") or tensor.dtype.startswith("complex"):
        raise QjaxError(
            f"tensor {tensor.name!r} has the type {tensor.dtype}, which qjax does not compute with."
        )
    return np.dtype(tensor.dtype if tensor.scale is None else "float32")


def known(x: Value) -> list[Any]:
    """An operand such as an axis or a shape, as nested lists of numbers and sizes. A scalar is a list too."""
    if x.data is None:
        raise QjaxError(f"its operand {x.name!r} depends on the data, but must be a constant or a shape.")
    return np.atleast_1d(x.data).tolist()
