"""Builds a float model node by node, keeping names unique and shapes known."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax.graph.graph import Graph, Input, Node, Origin, unique_name
from qjax.graph.op import Op
from qjax.limits import check_nodes, check_tensor
from qjax.readings.model import Model, infer_spec


class Builder:
    """Each method returns the name of its tensor. `specs` has its shape on the example inputs."""

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.nodes: dict[str, Node] = {}
        self.params: dict[str, np.ndarray] = {}
        self.origins: list[Origin] = []
        self.specs: dict[str, jax.ShapeDtypeStruct] = {}

    def input(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: Any = "float32",
        example: Sequence[int] | None = None,
    ) -> str:
        sizes = tuple(2 if size is None else size for size in shape) if example is None else tuple(example)
        check_tensor(f"The input {name!r}", sizes)
        self.inputs.append(Input(name, tuple(shape), sizes, _working_dtype(dtype).name))
        self.specs[name] = jax.ShapeDtypeStruct(sizes, _working_dtype(dtype))
        return name

    def constant(self, name: str, value: Any) -> str:
        name, array = unique_name(name, self.specs), np.asarray(value)
        check_tensor(f"The constant {name!r}", array.shape)
        self.params[name] = array.astype(_working_dtype(array.dtype), copy=False)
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
        return Model(graph, jax.device_put(self.params))


def _working_dtype(dtype: Any) -> np.dtype:
    """Graphs compute in float32 and index in int32."""
    dtype = np.dtype(dtype)
    if jax.dtypes.issubdtype(dtype, np.floating):
        return np.dtype(np.float32)
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize == 8 else dtype
