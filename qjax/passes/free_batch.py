"""Finds the batch in a model's outputs, and frees the batch of a graph that was written for one example.

Freeing it is a proof by induction. Every activation gets an axis along which the results for the single
examples, joined in order, are the result for the batch. `Op.batched` says how an op carries that axis, and
rewrites the op if it has the batch size baked in. Where one does not, the graph stays as it is.
"""

from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Scan
from qjax.graph.shapes import Shapes, free_batch_axis, graph_shapes, graph_specs
from qjax.graph.size import Size, leaves, substituted
from qjax.readings.model import Model, infer_shapes
from qjax.readings.reading import Reading


def find_batch(model: Model) -> Model:
    """Notes the batch axis of each output. Later passes move axes of length 1 freely, so it comes first."""
    axes = output_axes(model)
    model = Model(model.graph.replace(output_axes=axes), model.params)
    return free_batch(model) if any(axes) else model


def output_axes(model: Reading) -> tuple[int | None, ...]:
    """As `Graph.output_axes`."""
    graph = model.graph
    shapes = graph_shapes(graph, graph_specs(graph, model.constant_specs))
    proved = _carried(graph, shapes)[1] if graph.fixed_batch else {}

    def axis_of(name: str) -> int | None:
        shape = shapes[name]
        if graph.fixed_batch is None:
            return free_batch_axis(graph, shape)
        equal = [axis for axis, size in enumerate(shape) if size == graph.fixed_batch]
        return proved.get(name, equal[0] if len(equal) == 1 else 0 if shape else None)

    axes = tuple(map(axis_of, graph.outputs))
    return axes if any(axis != 0 for axis in axes) else ()


def keeps_examples_apart(model: Model) -> bool:
    """Whether it is proved that no example's results depend on another example."""
    return _carried(model.graph, infer_shapes(model))[1].keys() >= set(model.outputs)


def free_batch(model: Model) -> Model:
    """The model with a free batch, if it is written for one example and examples provably stay apart.

    Otherwise the model itself, which is mapped over larger batches when called. The results are the same.
    """
    graph = model.graph
    if {spec.batch for spec in graph.inputs} - {None} != {1}:
        return model
    nodes, axes = _carried(graph, infer_shapes(model))
    if any(axes.get(name, -1) != graph.batch_axis(name) for name in graph.outputs):
        return model
    if any(axes.get(x.arguments[0]) == x.arguments[1] for x in leaves(graph.constraints)):
        return model
    inputs = tuple(
        spec
        if (axis := spec.batch_axis) is None
        else spec.replace(
            sizes=(*spec.sizes[:axis], None, *spec.sizes[axis + 1 :]),
            example=(*spec.example[:axis], 2, *spec.example[axis + 1 :]),
        )
        for spec in graph.inputs
    )
    return Model(graph.replace(nodes, inputs=inputs), model.params)


def _carried(graph: Graph, shapes: Shapes) -> tuple[list[Node], dict[str, int]]:
    """The nodes for any batch size, and each tensor's axis that holds examples. Empty without a proof."""
    axes = {spec.name: spec.batch_axis for spec in graph.inputs if spec.batch_axis is not None}
    batch = next((Size.of(name, axis) for name, axis in axes.items()), None)
    nodes = []
    for node in graph.nodes:
        measured = (size.arguments for size in leaves(node.op))
        # A fixed batch that is measured would change its meaning.
        if graph.fixed_batch and any(axes.get(name) == axis % len(shapes[name]) for name, axis in measured):
            return [], {}
        batched = {index: axes[name] for index, name in enumerate(node.inputs) if name in axes}
        if isinstance(node.op, Scan):
            if any(batched.get(index) != batched.get(index + 1) for index in range(1, len(node.inputs), 2)):
                return [], {}
        elif batched:
            found = node.op.batched([shapes[name] for name in node.inputs], shapes[node.output], batched)
            if found is None:
                return [], {}
            op, axes[node.output] = found
            node = node.replace(op=substituted(op, lambda size: size if size.function == "axis" else batch))
        nodes.append(node)
    return nodes, axes
