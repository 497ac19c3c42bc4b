"""The type and shape of every tensor: on the example inputs, and as sizes that hold on all inputs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax

from qjax.errors import QjaxError
from qjax.graph import jax_dims
from qjax.graph.axes import Along, Axes
from qjax.graph.graph import Graph, Node
from qjax.graph.op import Op
from qjax.graph.size import Shape, Size, leaves, map_sizes, substituted

Specs = dict[str, jax.ShapeDtypeStruct]
Shapes = dict[str, Shape]

# A size with a longer text than this is taken as unknown, so that sizes cannot grow with a network's depth.
_LONGEST_FORMULA = 200


def specs_of(arrays: Mapping[str, Any]) -> Specs:
    return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}


def graph_specs(graph: Graph, constants: Mapping[str, Any]) -> Specs:
    """The shape and dtype of every tensor on the example inputs. In a loop, those of one step."""
    specs = specs_of(constants) | {x.name: jax.ShapeDtypeStruct(x.example, x.dtype) for x in graph.inputs}
    for node in graph.nodes:
        # An integer model holds only those constants that live nodes read.
        if not graph.is_constant(node.output) or (node.output not in specs and specs.keys() >= {*node.reads}):
            specs[node.output] = infer_spec(node, specs)
    return specs


def graph_shapes(graph: Graph, specs: Specs) -> Shapes:
    """The shape of every tensor in `specs`, in the variables of the inputs' shapes.

    An int holds on every input. An axis whose length has no formula is `Size.of(tensor, axis)`.
    """
    shapes: Shapes = {name: spec.shape for name, spec in specs.items()}
    shapes |= {spec.name: spec.sizes for spec in graph.inputs}
    for node in graph.live_nodes:
        shapes[node.output] = infer_shape(node, shapes, specs)
    return shapes


def infer_spec(node: Node, specs: Specs) -> jax.ShapeDtypeStruct:
    inputs = tuple(specs[name] for name in node.inputs)
    try:
        return _output_spec(node.sized_op(specs), inputs)
    except (TypeError, ValueError, IndexError) as error:
        shapes = [spec.shape for spec in inputs]
        raise QjaxError(
            f"Node {node.name!r} ({node.op.kind}) cannot take the shapes {shapes}: {error}"
        ) from error


@lru_cache(maxsize=8192)
def _output_spec(op: Op, inputs: tuple[jax.ShapeDtypeStruct, ...]) -> jax.ShapeDtypeStruct:
    output = op.spec(*inputs)
    return jax.ShapeDtypeStruct(output.shape, output.dtype)


def in_variables(value: Any, shapes: Shapes) -> Any:
    """An op, a tuple or a size with each axis that it measures replaced by that axis's size."""
    return substituted(value, lambda leaf: shapes[leaf.arguments[0]][leaf.arguments[1]])


def with_known_sizes(value: Any, shapes: Shapes) -> Any:
    """An op, a tuple or a size with an int for each of its sizes that cannot vary."""
    return map_sizes(value, lambda size: n if isinstance(n := in_variables(size, shapes), int) else size)


def infer_shape(node: Node, shapes: Shapes, specs: Specs) -> Shape:
    """The shape of a node's output by its op's rule. `specs` has that output already."""
    if all(isinstance(size, int) for name in node.reads for size in shapes[name]):
        return specs[node.output].shape
    op, inputs = in_variables(node.op, shapes), [shapes[name] for name in node.inputs]
    axes = op.result_axes(*inputs)
    if axes is None:
        axes = _traced_axes(op, inputs, [specs[name].dtype for name in node.inputs], specs[node.output].ndim)
    sizes = (axis.size(inputs) if isinstance(axis, Along) else axis for axis in axes)
    return tuple(
        Size.of(node.output, axis) if size is None or len(str(size)) > _LONGEST_FORMULA else size
        for axis, size in enumerate(sizes)
    )


def _traced_axes(op: Op, inputs: list[Shape], dtypes: list[Any], rank: int) -> Axes:
    """For an op with no rule: what JAX makes of its float form on symbolic dimensions."""
    free = dict.fromkeys(size for shape in inputs for size in shape if isinstance(size, Size))
    names = {f"d{index}": size for index, size in enumerate(free)}
    dims = dict(zip(free, jax.export.symbolic_shape(", ".join(names)), strict=True))
    specs = (
        jax.ShapeDtypeStruct(tuple(dims.get(size, size) for size in shape), dtype)  # type: ignore[arg-type]
        for shape, dtype in zip(inputs, dtypes, strict=True)
    )
    try:
        return [jax_dims.evaluate(dim, names) for dim in op.spec(*specs).shape]
    except Exception:  # Its code is the user's, and may need numbers for sizes in any way.
        return [None] * rank


def batch_axes(graph: Graph, shape: Shape) -> list[int]:
    """The axes of a shape that grow with a free batch."""
    batch = {*leaves(tuple(x.sizes[x.batch_axis] for x in graph.inputs if x.batch_axis is not None))}
    return [axis for axis, size in enumerate(shape) if not batch.isdisjoint(leaves(size))]


def free_batch_axis(graph: Graph, shape: Shape) -> int | None:
    """The first of `batch_axes`, or else the first axis whose length has no formula."""
    unknown = (axis for axis, size in enumerate(shape) if any(x.function == "axis" for x in leaves(size)))
    return next(iter(batch_axes(graph, shape) or unknown), None)
