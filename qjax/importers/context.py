"""What the converter of a file's operator works with: a graph under construction."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import numpy as np

from qjax.graph.graph import Input, claim_name
from qjax.graph.loops import Carry, Last, Scan, Stacked, Steps
from qjax.graph.op import Op
from qjax.graph.size import Dim, Size, leaves, substituted
from qjax.importers.builder import Builder
from qjax.importers.values import Scaled, Unsupported, Value, evaluate, floats
from qjax.ops.arithmetic import Multiply
from qjax.ops.discrete import Cast
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import Arange
from qjax.ops.movement import Reshape, Transpose
from qjax.ops.requantize import Concat
from qjax.readings.model import Model

# Called with a context and an operator's inputs (None if left out). It returns a value or a list of them.
Converter = Callable[..., Any]
_NODES_SHOWN = 10


class Context:
    """Adds ops to a graph on behalf of one operator at a time, and evaluates those that need no data.

    `names` are those of the file's tensors, and `tied` those of them that are read more than once.
    """

    def __init__(self, names: Collection[str], tied: Container[str] = ()) -> None:
        self.builder = Builder()
        self.prefix = ""  # of the names that are made up
        self.renamed: dict[str, str] = {}  # the file's names, which replace made-up ones at the end
        self.edits: dict[str, dict[str, Any]] = defaultdict(dict)  # of a node's fields, by its output
        self._taken, self._unclaimed, self._tied = set(names), set(names), tied
        self._views: dict[tuple[Op, Value], Value] = {}
        self._loops: list[Value] = []  # the indices of those that are open

    def input(self, spec: Input) -> Value:
        name = self._claim(spec.name)
        tensor = self.builder.input(name, spec.sizes, spec.dtype, spec.example, spec.batch_axis)
        return Value(spec.name, spec.example, np.dtype(spec.dtype), tensor=tensor)

    def add(self, op: Op, *operands: Value | None, name: str | None = None) -> Value:
        """The result of an op. Its node is called after its kind, unless `name` is given."""
        inputs = [x for x in operands if x is not None]
        if inputs and (op, inputs[0]) in self._views:
            return self._views[op, inputs[0]]
        if (data := evaluate(op, inputs)) is None:
            return self._append(op, inputs, name)
        value = Value.known(data)
        if isinstance(op, Reshape | Transpose) and value.constant and value.real:
            value.view_of = (op, inputs[0])
            self._views[op, inputs[0]] = value
        return value

    def reshape(self, x: Value, shape: Iterable[Any]) -> Value:
        return self.add(Reshape(tuple(shape)), x)

    def transpose(self, x: Value, axes: Iterable[int]) -> Value:
        order = tuple(map(x.axis, axes))
        return x if order == tuple(range(x.rank)) else self.add(Transpose(order), x)

    def function(self, x: Value, name: str, *constants: float) -> Value:
        """One of the elementwise functions."""
        return self.add(Elementwise.of(name, *constants), floats(x))

    def loop(
        self, length: Dim, initial: Sequence[Value], step: Callable[..., list[Value]], reverse: bool = False
    ) -> list[Value]:
        """The last state, and the other results stacked, of `step(index, *state) -> [*state, *others]`."""
        self._loops.append(index := self.add(Steps(length, reverse), *self._loops[-1:]))
        carries = [self.add(Carry(), x, index) for x in initial]
        results = step(index, *carries)
        self._loops.pop()
        pairs = [*zip(carries, results[: len(carries)], strict=True)]
        for old, new in pairs:
            if old.shape != new.shape:
                raise ValueError(f"a step turns a state of the shape {old.shape} into {new.shape}")
        done = self.add(Scan(length), index, *(x for pair in pairs for x in pair))
        return [self.add(Last() if i < len(pairs) else Stacked(), y, done) for i, y in enumerate(results)]

    def sizes(self, value: Value) -> list[Any]:
        """A value's shape: an int for each fixed axis, and a `Size` for each that follows a free one."""
        if value.data is not None:
            return list(value.shape)
        tensor = self.tensor(value)
        return [
            n if isinstance(n, int) else Size.of(tensor, axis)
            for axis, n in enumerate(self.builder.shape(tensor))
        ]

    def example(self, size: int | Size) -> int:
        """A size on the example inputs."""
        return size.evaluate(self.builder.specs) if isinstance(size, Size) else size

    def resolved(self, size: Dim) -> Dim:
        """A size in the variables of the inputs' shapes, where those that are always equal compare so."""
        return substituted(size, lambda axis: self.builder.shape(axis.arguments[0])[axis.arguments[1]])

    def dependencies(self, value: Value) -> tuple[list[str], list[str]]:
        """The inputs whose values decide a value, and the others whose shapes do."""
        read: set[str] = {self.tensor(value)}
        measured: set[str] = set()  # tensors with an axis that matters, and has no formula
        variables: set[Size] = set()
        for node in reversed(self.builder.nodes.values()):
            if node.output in measured:
                measured.update(node.reads)
            if node.output in read:
                read.update(node.inputs)
                variables.update(leaves(tuple(map(self.resolved, leaves(node.op)))))
                measured.update(size.arguments[0] for size in variables if size.function == "axis")
        free = [spec for spec in self.builder.inputs if None in spec.shape and spec.name not in read]
        return (
            [spec.name for spec in self.builder.inputs if spec.name in read],
            [spec.name for spec in free if spec.name in measured or variables.intersection(spec.sizes)],
        )

    def tensor(self, value: Value) -> str:
        """The name of a value in the graph, where a known value is put when an op first reads it."""
        if value.tensor is None:
            value.tensor = self._sizes_tensor(value) if value.symbolic else self._constant_tensor(value)
        return value.tensor

    def rename(self, tensor: str, name: str) -> None:
        """Gives a node's output one of the file's names, unless it has one."""
        if name and tensor not in self.renamed:
            self.renamed[tensor] = self._claim(name)

    def build(self, outputs: Iterable[str]) -> Model:
        """The model node for node, before any pass."""
        model = self.builder.build(*[self.renamed.get(name, name) for name in outputs])
        nodes = (node.replace(**self.edits[node.output]).renamed(self.renamed) for node in model.graph.nodes)
        return Model(model.graph.replace(nodes), model.params)

    def _claim(self, name: str) -> str:
        """A name of the file's for the first tensor that asks for it, and one like it for any other."""
        if name not in self._unclaimed:
            return claim_name(name, self._taken)
        self._unclaimed.remove(name)
        return name

    def _append(self, op: Op, inputs: Sequence[Value], name: str | None = None) -> Value:
        tensors, name = [*map(self.tensor, inputs)], self.prefix + (name or op.kind)
        tensor = self.builder.add(op, *tensors, name=name, output=claim_name(name, self._taken))
        spec = self.builder.specs[tensor]
        return Value("", spec.shape, np.dtype(spec.dtype), tensor=tensor)

    def _constant_tensor(self, value: Value) -> str:
        chain = [value]
        while chain[-1].view_of:
            chain.append(chain[-1].view_of[1])
        if value.view_of and any(link.name in self._tied for link in chain[1:]):
            # Views of a weight with several readers are nodes, so that it stays one weight.
            return self.tensor(self._append(value.view_of[0], [value.view_of[1]]))
        data, name = np.asarray(value.data), next((link.name for link in reversed(chain) if link.name), "")
        name = self._claim(name) if name else claim_name(f"{self.prefix}constant", self._taken)
        if data.dtype == np.int64 and (data != data.astype(np.int32)).any():
            raise Unsupported(
                f"the constant {name!r} does not fit the 32 bits in which qjax computes with integers. "
                "Cut that part out of the file, and run it outside"
            )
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
        joined = self.add(Concat(0), *parts) if parts[1:] else parts[0]
        self.rename(tensor := self.tensor(self.reshape(joined, value.shape)), value.name)
        return tensor


def check_operators(nodes: Iterable[tuple[str, str]], supported: Container[str], advice: str) -> None:
    """Lists all the operators that have no converter in one error. A node is its operator and its name."""
    missing = defaultdict(list)
    for operator, name in nodes:
        if operator not in supported:
            missing[operator].append(name)
    lines = "".join(
        f"\n  {operator}: {', '.join(names[:_NODES_SHOWN])}"
        + (f" and {len(names) - _NODES_SHOWN} more" if names[_NODES_SHOWN:] else "")
        for operator, names in missing.items()
    )
    if missing:
        raise Unsupported(f"these operators are not supported:{lines}\n{advice}")
