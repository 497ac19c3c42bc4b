"""Finds the batch in a model's outputs, and frees the batch of a graph that was written for one example.

Freeing it is a proof by induction. Every activation gets an axis along which the results for the single
examples, joined in order, are the result for the batch. `Op.batched` says how an op carries that axis, and
rewrites the op if it has the batch size baked in. Where one does not, the graph stays as it is.
"""

import math
from collections.abc import Mapping

from qjax.graph.axes import Along
from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Scan
from qjax.graph.shapes import Shapes, free_batch_axis, graph_shapes, graph_specs, in_variables
from qjax.graph.size import Size, leaves, substituted
from qjax.ops.movement import Reshape
from qjax.readings.model import Model, infer_shapes
from qjax.readings.reading import Reading

# The axes that one axis has become, for each tensor that still has it.
Places = dict[str, set[int]]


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
        if name not in proved and len(equal) > 1:
            equal = sorted(batch_places(graph, shapes).get(name, set()).intersection(equal))[:1]
        return proved.get(name, equal[0] if len(equal) == 1 else 0 if shape else None)

    axes = tuple(map(axis_of, graph.outputs))
    return axes if any(axis != 0 for axis in axes) else ()


def batch_places(graph: Graph, shapes: Shapes) -> Places:
    return followed(graph, shapes, {x.name: x.batch_axis for x in graph.inputs if x.batch_axis is not None})


def followed(graph: Graph, shapes: Shapes, axes: Mapping[str, int]) -> Places:
    """Where these axes of the inputs go. It proves nothing: other ops may mix their entries."""
    places = {name: {axis} for name, axis in axes.items()}
    for node in graph.live_nodes:
        for index, name in enumerate(node.inputs):
            for axis in places.get(name, ()):
                if found := _places(node, shapes, index, axis):
                    places.setdefault(node.output, set()).update(found)
    return places


def _places(node: Node, shapes: Shapes, index: int, axis: int) -> list[int]:
    """An axis of length 1 may be any of a reshape's, and is lost where it is broadcast."""
    op, inputs, result = in_variables(node.op, shapes), [shapes[x] for x in node.inputs], shapes[node.output]
    if isinstance(op, Reshape):
        found = [i for i in range(len(result)) if math.prod(result[:i]) == math.prod(inputs[0][:axis])]
    else:
        rules = enumerate(op.result_axes(*inputs) or ())
        found = [i for i, rule in rules if isinstance(rule, Along) and (index, axis) in rule.sources]
        found = found or list((op.batched(inputs, result, {index: axis}) or ())[1:])
    return [place for place in found if (result[place] == 1) == (inputs[index][axis] == 1)]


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
