"""Builds a float model node by node, keeping names unique and shapes known."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import jax
import numpy as np

from qjax.graph.deferred import Deferred
from qjax.graph.graph import Graph, Input, Node, Origin, first_axis_if_batch, unique_name
from qjax.graph.op import Op
from qjax.graph.shapes import Shapes, infer_shape, infer_spec
from qjax.graph.size import Dim, Shape
from qjax.limits import check_nodes, check_tensor
from qjax.readings.model import Model


class Builder:
    """Each method returns the name of its tensor. `specs` has its shape on the example inputs."""

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.nodes: dict[str, Node] = {}
        self.params: dict[str, Any] = {}
        self.origins: list[Origin] = []
        self.specs: dict[str, jax.ShapeDtypeStruct] = {}
        self._shapes: Shapes = {}

    def input(
        self,
        name: str,
        shape: Sequence[Dim | str | None],
        dtype: Any = "float32",
        example: Sequence[int] | None = None,
        batch_axis: int | EllipsisType | None = ...,
    ) -> str:
        """`shape` is as `Input.sizes`. By default the batch axis is found by `first_axis_if_batch`."""
        sizes = tuple(
            (size if isinstance(size, int) else 2 for size in shape) if example is None else example
        )
        check_tensor(f"The input {name!r}", sizes)
        spec = Input(
            name, tuple(shape), sizes, _working_dtype(dtype).name, 0 if batch_axis is ... else batch_axis
        )
        self.inputs.append(first_axis_if_batch(spec, self.inputs) if batch_axis is ... else spec)
        self.specs[name] = jax.ShapeDtypeStruct(sizes, _working_dtype(dtype))
        return name

    def shape(self, tensor: str) -> Shape:
        """A tensor's shape in the variables of the inputs' shapes."""
        if tensor not in self._shapes:
            self._shapes |= {name: value.shape for name, value in self.params.items()}
            self._shapes |= {spec.name: spec.sizes for spec in self.inputs}
            for node in (node for node in self.nodes.values() if node.output not in self._shapes):
                self._shapes[node.output] = infer_shape(node, self._shapes, self.specs)
        return self._shapes[tensor]

    def constant(self, name: str, value: Any) -> str:
        name, array = (
            unique_name(name, self.specs),
            value if isinstance(value, Deferred) else np.asarray(value),
        )
        check_tensor(f"The constant {name!r}", array.shape)
        self.params[name] = (
            array if isinstance(array, Deferred) else array.astype(_working_dtype(array.dtype), copy=False)
        )
        self.specs[name] = jax.ShapeDtypeStruct(array.shape, self.params[name].dtype)
        return name

    def add(
        self,
        op: Op,
        *inputs: str,
        name: str | None = None,
        output: str | None = None,
        clip: tuple[float, float] | None = None,
    ) -> str:
        """Appends a node, called after its op unless `name` is given. The tensor is called after the node."""
        name = unique_name(name or op.kind, self.nodes)
        node = Node(name, op, inputs, unique_name(output or name, self.specs), clip)
        self.specs[node.output] = infer_spec(node, self.specs)
        check_tensor(f"The result of {name!r}", self.specs[node.output].shape)
        self.nodes[name] = node
        check_nodes(len(self.nodes))
        return node.output

    def build(self, *outputs: str) -> Model:
        graph = Graph(tuple(self.inputs), tuple(self.nodes.values()), outputs, tuple(self.origins))
        arrays = {name: value for name, value in self.params.items() if not isinstance(value, Deferred)}
        return Model(graph, self.params | jax.device_put(arrays))


def _working_dtype(dtype: Any) -> np.dtype:
    """Graphs compute in float32 and index in int32."""
    dtype = np.dtype(dtype)
    if jax.dtypes.issubdtype(dtype, np.floating):
        return np.dtype(np.float32)
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize == 8 else dtype
