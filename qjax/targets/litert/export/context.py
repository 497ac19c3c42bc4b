"""The state of one export: the operators so far, and the file's tensors for each of the graph's.

Codes travel in int8, uint8 or int16, whichever a kernel takes. Between those, a QUANTIZE at an unchanged
scale only moves the zero point, which is exact.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, claim_name
from qjax.graph.shapes import Specs
from qjax.graph.size import Size
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model, infer_specs
from qjax.targets.exporting import constant_specs
from qjax.targets.litert.file.flatbuffer import INT32, Operator, Tensor, type_limits
from qjax.targets.litert.file.guards import saturating

SIZE_OPERATORS = {
    "add": "ADD",
    "sub": "SUB",
    "mul": "MUL",
    "floordiv": "FLOOR_DIV",
    "mod": "FLOOR_MOD",
    "max": "MAXIMUM",
    "min": "MINIMUM",
}


class Exporter:
    """`specs` has each tensor's shape as the file stores it, with a batch of one."""

    def __init__(self, model: IntegerModel) -> None:
        self.model, self.plan = model, model.plan
        self.operators: list[Operator] = []
        self.author = ""  # the node that is being written
        self.specs, self._other_specs = _two_sets_of_specs(model)
        self.qparams = jax.device_get(model.qparams)
        self._taken = set(model.graph.tensors)
        self._written: dict[str, dict[str, Tensor]] = {}

    def signed_type(self, name: str) -> str:
        """The type that a tensor travels in unless a kernel wants another."""
        scheme = self.plan.scheme(name)
        return self.specs[name].dtype.name if scheme is None else f"int{8 * scheme.dtype.itemsize}"

    def offset(self, name: str, dtype: str) -> int:
        """What is added to a tensor's codes when they travel in a type."""
        params = self.qparams[name]
        if dtype == "int16":
            return -int(params.zero_point.flat[0])
        return int(np.iinfo(dtype).min) - int(np.iinfo(params.scheme.dtype).min)

    def describe(self, name: str, dtype: str) -> Tensor:
        """A new record of a graph tensor: its codes in an integer type, or its real values in "float32"."""
        shape = self.specs[name].shape
        free = tuple(axis for axis, size in enumerate(self._other_specs[name].shape) if size != shape[axis])
        if name not in self.qparams or dtype == "float32":
            return Tensor(name, shape, self.specs[name].dtype.name, free=free)
        scale, zero_point = self.qparams[name].scale.ravel(), self.qparams[name].zero_point.ravel()
        zero_point = zero_point.astype(np.int64) + self.offset(name, dtype)
        return Tensor(name, shape, dtype, None, scale, zero_point, len(shape) - 1, free)

    def stored(self, name: str, dtype: str) -> Tensor:
        """A constant, with its codes if it has any."""
        tensor, data = self.describe(name, dtype), np.asarray(self.model.weights[name])
        if tensor.scale is not None:
            data = (data.astype(np.int32) + self.offset(name, dtype)).astype(dtype)
        return tensor.replace(data=data)

    def record(self, name: str, tensor: Tensor) -> None:
        self._written.setdefault(name, {})[tensor.dtype] = tensor

    def read(self, name: str, dtype: str) -> Tensor:
        """A graph tensor in a type, converted if need be. One that is not quantized keeps its own."""
        wanted = self.describe(name, dtype)
        if name not in self._written:
            self.record(name, self.stored(name, self.signed_type(name)))
        forms = self._written[name]
        if wanted.dtype not in forms:
            source = next(iter(forms.values()))
            if source.data is not None and wanted.scale is not None:
                forms[dtype] = self.stored(name, dtype).replace(name=self.fresh(name))
            else:
                forms[dtype] = self.convert(source, wanted)
        return forms[wanted.dtype]

    def fresh(self, wanted: str) -> str:
        return claim_name(wanted, self._taken)

    def add(self, code: str, inputs: Sequence[Tensor | None], like: Tensor, **options: Any) -> Tensor:
        """Appends an operator whose output has the shape, type and quantization of `like`."""
        output = like.replace(name=self.fresh(f"{self.author}:{code.lower()}"), data=None)
        self.operators.append(Operator(code, list(inputs), [output], options))
        return output

    def constant(self, value: Any, dtype: str = "int32") -> Tensor:
        return Tensor.constant(self.fresh(f"{self.author}:constant"), value, dtype)

    def codes_like(self, like: Tensor, value: Any) -> Tensor:
        """A constant with the type and quantization of `like`."""
        return self.constant(value, like.dtype).replace(scale=like.scale, zero_point=like.zero_point)

    def convert(self, x: Tensor, like: Tensor) -> Tensor:
        """`x` with the type and quantization of `like`."""
        if x.has_grid_of(like):
            return x
        result = self.add("DEQUANTIZE" if like.scale is None else "QUANTIZE", [x], x.on_grid_of(like))
        if x.scale is None:
            self.guard(saturating)
        return result

    def guard(self, guard: Callable[[Operator], list[Operator]]) -> None:
        """Puts the last operator inside a guard."""
        self.operators += guard(self.operators.pop())

    def quantized(self, name: str, x: Tensor) -> Tensor:
        """Real values, or codes that are too wide, on the grid of a graph tensor."""
        scheme, dtype = self.plan.scheme(name), self.signed_type(name)
        if scheme is None:
            return x
        codes, offset = self.convert(x, self.describe(name, dtype)), self.offset(name, dtype)
        return self.clamp(codes, (scheme.qmin + offset, scheme.qmax + offset), type_limits(codes))

    def clamp(self, x: Tensor, limits: Sequence[Any], within: Sequence[Any]) -> Tensor:
        """`x`, which is known to lie `within` two bounds, cut to `limits`."""
        if limits[0] > within[0]:
            x = self.add("MAXIMUM", [x, self.codes_like(x, limits[0])], x)
        if limits[1] < within[1]:
            x = self.add("MINIMUM", [x, self.codes_like(x, limits[1])], x)
        return x

    def settled(self, size: Any) -> Any:
        """A size, with numbers in place of the axes that are not free."""
        if not isinstance(size, Size):
            return size
        if size.function == "axis":
            number = size.evaluate(self.specs)
            return number if number == size.evaluate(self._other_specs) else size
        size = Size(size.function, (self.settled(size.arguments[0]), self.settled(size.arguments[1])))
        return size if any(isinstance(part, Size) for part in size.arguments) else size.evaluate({})

    def sizes(self, sizes: Sequence[Any]) -> Tensor:
        """An int32 vector, computed when the model runs if it depends on a free axis."""
        sizes = [self.settled(size) for size in sizes]
        if not any(isinstance(size, Size) for size in sizes):
            return self.constant(sizes)
        return self.add("CONCATENATION", [self._size(size) for size in sizes], _vector(len(sizes)))

    def scalar(self, size: Any) -> Tensor:
        size = self.settled(size)
        if not isinstance(size, Size):
            return self.constant(size)
        return self.add("SQUEEZE", [self._size(size)], Tensor("", (), "int32"), squeezeDims=[0])

    def _size(self, size: int | Size) -> Tensor:
        if not isinstance(size, Size):
            return self.constant([size])
        if size.function != "axis":
            return self.add(SIZE_OPERATORS[size.function], [*map(self._size, size.arguments)], _vector(1))
        name, axis = size.arguments
        x = next(iter(self._written[name].values()))
        shape = self.add("SHAPE", [x], _vector(len(x.shape)), outType=INT32)
        return self.add("GATHER", [shape, self.constant([axis % len(x.shape)])], _vector(1))

    def reshape(self, x: Tensor, sizes: Sequence[Any], like: Tensor) -> Tensor:
        """`x` with these sizes, which give it the shape of `like`."""
        sizes = [self.settled(size) for size in sizes]
        if sum(isinstance(size, Size) or size == -1 for size in sizes) == 1:
            sizes = [-1 if isinstance(size, Size) else size for size in sizes]
        return self.add("RESHAPE", [x, self.sizes(sizes)], like.on_grid_of(x))


def _vector(length: int) -> Tensor:
    return Tensor("", (length,), "int32")


def _two_sets_of_specs(model: IntegerModel) -> tuple[Specs, Specs]:
    """The shapes at two sizes of the inputs' free axes. Where they differ, an axis is free."""
    graph, constants = model.graph, constant_specs(model)

    def specs(batch: int | None, factor: int) -> Specs:
        inputs = []
        for spec in graph.inputs:
            example = [
                size if fixed else size * factor for fixed, size in zip(spec.shape, spec.example, strict=True)
            ]
            if batch and spec.shape[:1] == (None,):
                example[0] = batch
            inputs.append(dataclasses.replace(spec, example=tuple(example)))
        return infer_specs(Model(Graph(tuple(inputs), graph.live_nodes, graph.outputs), constants))

    def first_that_works(*choices: tuple[int | None, int]) -> Specs:
        try:
            return specs(*choices[0])
        except QjaxError:
            return first_that_works(*choices[1:]) if choices[1:] else specs(None, 1)

    return first_that_works((1, 1)), first_that_works((None, 2), (3, 1))
