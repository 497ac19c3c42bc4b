"""A graph builder that knows each tensor's symbolic shape, and writes no more reshapes than it must."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.graph import jax_dims
from qjax.graph.graph import Input, Node
from qjax.graph.jax_dims import JaxDim, JaxShape
from qjax.graph.op import Op
from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.indexing import Arange
from qjax.ops.movement import Broadcast, Reshape, Slice, Transpose
from qjax.ops.pooling import Sum

# A rule takes the writer, an equation and its input tensors. It returns the output tensor, a list of
# several, or None if it has no ops for this case.
Rule = Callable[..., str | list[str] | None]
RULES: dict[str, Rule] = {}
# The primitives whose rules accept a tensor that only broadcasts to the shape that the jaxpr states.
BROADCASTING: set[str] = set()

Bounds = tuple[JaxDim | None, JaxDim | None, int | None]


def rule(*primitives: str, broadcasting: bool = False) -> Callable[[Rule], Rule]:
    """Registers the rule for some primitives."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        BROADCASTING.update(primitives if broadcasting else ())
        return function

    return register


class Writer:
    """Nodes are called `scope/#number` until the graph is final."""

    def __init__(self, variables: Mapping[str, Size]) -> None:
        self.builder = Builder()
        self.variables = variables
        self.scope: tuple[str, ...] = ()
        self.loops: list[str] = []  # the indices of those that are being written
        self.shapes: dict[str, JaxShape] = {}
        self.producers: dict[str, Node] = {}
        self.dimension_values: dict[str, JaxDim] = {}  # the scalar tensors that hold a symbolic size
        self._live: set[str] = set()
        self._data: set[str] = set()  # what depends on the values of the examples
        self._derived: dict[tuple[Op, tuple[str, ...]], str] = {}
        self._values: dict[str, Any] = {}

    def input(self, spec: Input, shape: JaxShape) -> None:
        self.shapes[self.builder.input(spec.name, spec.sizes, spec.dtype, spec.example, spec.batch_axis)] = (
            shape
        )
        self._live.add(spec.name)
        self._data |= {spec.name} if spec.batch_axis is not None else set()

    def constant(self, value: Any, name: str | None = None) -> str:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        name = self.builder.constant(name or f"#{len(self.shapes)}", value)
        self._values[name] = self.builder.params[name]
        self.shapes[name] = self._values[name].shape
        return name

    def add(self, op: Op, *inputs: str, shape: Sequence[JaxDim]) -> str:
        """Appends a node. The same view of a weight or a mask is written once, so that its users share it."""
        if (op, inputs) in self._derived:
            return self._derived[op, inputs]
        name = "/".join((*self.scope, f"#{len(self.shapes)}"))
        output = self.builder.add(op, *inputs, name=name)
        self.shapes[output], self.producers[output] = tuple(shape), self.builder.nodes[name]
        if op.varies or not self._live.isdisjoint(self.producers[output].reads):
            self._live.add(output)
        if op.varies or not self._data.isdisjoint(inputs):
            self._data.add(output)
        if output not in self._live or (isinstance(op, Reshape) and self.builder.specs[output].dtype == bool):
            self._derived[op, inputs] = output
        return output

    def add_broadcasting(self, op: Op, *inputs: str) -> str:
        return self.add(op, *inputs, shape=jnp.broadcast_shapes(*(self.shapes[name] for name in inputs)))

    def is_constant(self, tensor: str) -> bool:
        return tensor not in self._live

    def is_setting(self, tensor: str) -> bool:
        """Whether a tensor follows from sizes and from inputs that all examples share."""
        return tensor not in self._data

    def size_value(self, dim: JaxDim) -> str:
        """A size as an int32 scalar. A free one is that many ones, added up."""
        if not jax.export.is_symbolic_dim(dim):
            return self.constant(np.int32(dim))
        count = self.add(Sum((0,)), self.expand(self.size_value(1), (dim,)), shape=())
        self.dimension_values[count] = dim
        return count

    def arange(self, dim: JaxDim) -> str:
        if not jax.export.is_symbolic_dim(dim):
            return self.constant(np.arange(dim, dtype=np.int32))
        return self.add(Arange(0, self.sizes(dim)), shape=(dim,))

    def value(self, tensor: str) -> np.ndarray:
        """The value of a constant tensor."""
        if tensor not in self._values:
            node = self.producers[tensor]
            self._values[tensor] = np.asarray(node.apply({name: self.value(name) for name in node.inputs}))
        return self._values[tensor]

    def made_by(self, tensor: str, kind: type[Op]) -> Any:
        """The node that computes a tensor, if its op is of this type."""
        node = self.producers.get(tensor)
        return node if node is not None and type(node.op) is kind else None

    def sizes(self, dims: Any) -> Any:
        """Dimensions, in nested sequences, as an op's attributes."""
        if isinstance(dims, tuple | list):
            return tuple(map(self.sizes, dims))
        return None if dims is None else jax_dims.evaluate(dims, self.variables)

    def reshape(self, tensor: str, shape: Sequence[JaxDim]) -> str:
        if earlier := self.made_by(tensor, Reshape):
            if self.shapes[tensor] == tuple(shape):
                return tensor
            tensor = earlier.inputs[0]
        if self.shapes[tensor] == tuple(shape):
            return tensor
        return self.add(Reshape(self.sizes(shape)), tensor, shape=shape)

    def transpose(self, tensor: str, permutation: Sequence[int]) -> str:
        order = tuple(map(int, permutation))
        if order == tuple(sorted(order)):
            return tensor
        if earlier := self.made_by(tensor, Transpose):
            return self.transpose(earlier.inputs[0], [earlier.op.permutation[axis] for axis in order])
        return self.add(Transpose(order), tensor, shape=[self.shapes[tensor][axis] for axis in order])

    def slice(self, tensor: str, bounds: Mapping[int, Bounds], shape: Sequence[JaxDim]) -> str:
        """`(start, stop, step)` on some axes, giving this shape."""
        whole = (None, None, None)
        triples: list[Bounds] = []
        for axis, size in enumerate(self.shapes[tensor]):
            start, stop, step = bounds.get(axis, whole)
            triples.append(
                (None if start == 0 else start, None if stop == size else stop, None if step == 1 else step)
            )
        while triples and triples[-1] == whole:
            triples.pop()
        return self.add(Slice(self.sizes(triples)), tensor, shape=shape) if triples else tensor

    def expand(self, tensor: str, shape: Sequence[JaxDim]) -> str:
        """The tensor broadcast to a shape, by a reshape if that only adds axes of size 1."""
        shape = tuple(shape)
        aligned = self.aligned_shape(tensor, len(shape))
        if aligned == shape:
            return self.reshape(tensor, shape)
        grown = [1 if size == wanted else wanted for size, wanted in zip(aligned, shape, strict=True)]
        return self.add(Broadcast(self.sizes(grown)), tensor, shape=shape)

    def aligned_shape(self, tensor: str, rank: int) -> JaxShape:
        """A tensor's shape with the leading ones that broadcasting to this rank implies."""
        return (1,) * (rank - len(self.shapes[tensor])) + self.shapes[tensor]


def is_floating(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def output_shape(equation: Any) -> JaxShape:
    return equation.outvars[0].aval.shape
