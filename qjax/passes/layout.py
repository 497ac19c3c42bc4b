"""Moves transposes down a graph until they cancel, so that a channels-first network runs channels-last.

One walk does it. A transpose is not run where it stands: its result is remembered as a *view* of its input.
An op that can work in any order of axes works on the viewed tensor, and its result is a view in turn. Only an
op that needs a particular order, or an output, makes a view real.
"""

from collections.abc import Sequence
from typing import NamedTuple

from qjax.graph.axes import Order, picked, places, reshape_groups
from qjax.graph.graph import Node, claim_name
from qjax.graph.op import Op
from qjax.graph.shapes import Shapes
from qjax.graph.size import Dim, Shape, Size, substituted
from qjax.ops.dense import Dense
from qjax.ops.movement import Pad, Reshape, Slice, Transpose
from qjax.passes.tidy import drop_identities, fold_constants, rebuild
from qjax.readings.model import Model, infer_shapes, infer_specs


class _View(NamedTuple):
    tensor: str
    order: Order


def channels_last(model: Model) -> Model:
    """The same function with its transposes cancelled or moved to the edges.

    Inputs and outputs keep their names and layout. Tensors between them keep their names, and may have their
    axes in another order. Follow it with `tidy`.
    """
    if not any(isinstance(node.op, Transpose) for node in model.graph.live_nodes):
        return model
    model = drop_identities(model)
    return fold_constants(rebuild(model, _Walk(model).run()))


class _Walk:
    def __init__(self, model: Model) -> None:
        self.graph = model.graph
        self.shapes: Shapes = infer_shapes(model)
        self.specs = infer_specs(model)
        self.views: dict[str, _View] = {}
        self.nodes: dict[str, Node] = {}
        self.copies: dict[tuple[str, Order], str] = {}
        self.row_orders: dict[str, tuple[Shape, Order]] = {}
        self.taken = self.graph.names()

    def run(self) -> list[Node]:
        for name in self.graph.input_names:
            if order := self.order_wanted_of(name):
                self.views[name] = _View(self.fetch(name, order), order)
        for node in self.graph.nodes:
            if self.graph.is_constant(node.output):
                self.nodes[node.output] = node
            elif isinstance(node.op, Transpose) and node.clip is None:
                tensor, order = self.view(node.inputs[0])
                self.views[node.output] = _View(tensor, places(order, node.op.permutation))
            elif isinstance(node.op, Reshape):
                self.reshape(node, node.op)
            else:
                flattened = any(name in self.row_orders for name in node.inputs)
                self.compute(self.with_permuted_rows(node) if flattened else node)
            if node.output in self.graph.outputs and node.output not in self.nodes:
                tensor, order = self.view(node.output)
                op, name = self.reordering(tensor, places(sorted(order), order)), node.name
                if not isinstance(node.op, Transpose):
                    name = self.fresh(f"{name}:transpose")
                self.append(Node(name, op, (tensor,), node.output))
        return list(self.nodes.values())

    def order_wanted_of(self, name: str) -> Order | None:
        """The transpose that an input is heading for, so that what comes before it is channels-last too."""
        rank = len(self.shapes[name])
        while readers := [node for node in self.graph.consumers(name) if name in node.inputs]:
            op, name = readers[0].op, readers[0].output
            if isinstance(op, Transpose):
                return op.permutation
            keeps_axes = op.pointwise or op.along_axis or isinstance(op, Pad | Slice)
            if len(self.shapes[name]) != rank or not keeps_axes:
                break
        return None

    def view(self, name: str) -> _View:
        return self.views.get(name) or _View(name, tuple(range(len(self.shapes[name]))))

    def fresh(self, wanted: str) -> str:
        return claim_name(wanted, self.taken)

    def append(self, node: Node) -> str:
        source = self.nodes.get(node.inputs[0]) if isinstance(node.op, Reshape) else None
        if source is not None and isinstance(source.op, Reshape) and source.clip is None:
            node = node.replace(inputs=source.inputs)
        self.nodes[node.output] = node
        return node.output

    def add(self, op: Op, tensor: str, shape: Sequence[Dim]) -> str:
        name = self.fresh(f"{tensor}:{op.kind}")
        self.shapes[name] = tuple(shape)
        return self.append(Node(self.fresh(op.kind), op, (tensor,), name))

    def stored_shape(self, tensor: str) -> Shape:
        view = self.view(tensor)
        return picked(self.shapes[tensor], view.order) if view.tensor == tensor else self.shapes[tensor]

    def sizes(self, tensor: str) -> list[int | Size]:
        shape = self.stored_shape(tensor)
        return [size if isinstance(size, int) else Size.of(tensor, axis) for axis, size in enumerate(shape)]

    def reordering(self, tensor: str, permutation: Order) -> Op:
        """A transpose; or a reshape, if only axes of length 1 move."""
        shape = self.stored_shape(tensor)
        moved = [axis for axis in permutation if shape[axis] != 1]
        if moved != sorted(moved):
            return Transpose(permutation)
        return Reshape(picked(self.sizes(tensor), permutation))

    def fetch(self, name: str, order: Order | None = None) -> str:
        """A tensor that holds `name` with its axes in `order`. Missing leading axes are added."""
        tensor, stored = self.view(name)
        order = tuple(sorted(stored)) if order is None else order
        if missing := len(order) - len(stored):
            if all(size == 1 for size in self.shapes[name]):
                return tensor
            if (tensor, (-missing,)) not in self.copies:
                op, shape = Reshape((*(1,) * missing, *self.sizes(tensor))), self.stored_shape(tensor)
                self.copies[tensor, (-missing,)] = self.add(op, tensor, (*(1,) * missing, *shape))
            tensor = self.copies[tensor, (-missing,)]
            stored = (*range(missing), *(axis + missing for axis in stored))
        return self.transposed(tensor, places(order, stored))

    def transposed(self, tensor: str, permutation: Order) -> str:
        shape = self.stored_shape(tensor)
        if all(axis == place or shape[axis] == shape[place] == 1 for place, axis in enumerate(permutation)):
            return tensor
        if (tensor, permutation) not in self.copies:
            copy = self.add(self.reordering(tensor, permutation), tensor, picked(shape, permutation))
            self.copies[tensor, permutation] = copy
            self.copies[copy, places(sorted(permutation), permutation)] = tensor
        return self.copies[tensor, permutation]

    def measured(self, size: Size) -> Size:
        tensor, order = self.view(size.arguments[0])
        return Size.of(tensor, order.index(size.arguments[1] % len(order)))

    def emit(self, node: Node, op: Op, inputs: Sequence[str], order: Order) -> None:
        """Appends a node whose result is stored in `order`."""
        output = node.output
        if order != tuple(sorted(order)):
            if output in self.graph.outputs:
                output = self.fresh(f"{output}:channels_last")
                self.shapes[output] = picked(self.shapes[node.output], order)
            self.views[node.output] = _View(output, order)
        self.append(node.replace(op=substituted(op, self.measured), inputs=tuple(inputs), output=output))

    def compute(self, node: Node) -> None:
        rank = len(self.shapes[node.output])
        if node.op.pointwise or node.op.along_axis:
            order = self.common_order(node.inputs, rank)
            plain = order == tuple(range(rank))
            op = node.op if node.op.pointwise else node.op.along(order)
            self.emit(node, op, [self.fetch(name, None if plain else order) for name in node.inputs], order)
        elif moved := self.reordered(node, rank):
            inputs = [self.view(node.inputs[0]).tensor, *map(self.fetch, node.inputs[1:])]
            self.emit(node, moved[0], inputs, moved[1])
        else:
            self.emit(node, node.op, [self.fetch(name) for name in node.inputs], tuple(range(rank)))

    def reordered(self, node: Node, rank: int) -> tuple[Op, Order] | None:
        order = self.view(node.inputs[0]).order if node.inputs else ()
        return None if order == tuple(sorted(order)) else node.op.reordered(order, rank)

    def common_order(self, inputs: Sequence[str], rank: int) -> Order:
        """That of the largest activation, preferring one that is a view."""
        plain = tuple(range(rank))
        candidates = [
            (self.specs[name].size, self.view(name).order)
            for name in inputs
            if not self.graph.is_constant(name) and len(self.shapes[name]) == rank
        ]
        return max(candidates, key=lambda pair: (pair[0], pair[1] != plain), default=(0, plain))[1]

    def reshape(self, node: Node, op: Reshape) -> None:
        """Splits and merges axes where they are stored, transposing only to bring merged axes together."""
        source, stored = node.inputs[0], self.view(node.inputs[0]).order
        shape, result = self.shapes[source], self.shapes[node.output]
        groups = reshape_groups(shape, result)
        if stored == tuple(sorted(stored)) or not groups:
            self.emit(node, op, [self.fetch(source)], tuple(range(len(result))))
            return
        if self.feeds_weights(node, *groups[-1]):
            merged = groups[-1][0]
            rows = sorted(merged, key=stored.index)
            if rows != merged:
                self.row_orders[node.output] = (picked(shape, merged), places(rows, merged))
            groups[-1] = (rows, groups[-1][1])
        else:
            groups.sort(key=lambda group: min(map(stored.index, group[0])))
        wanted = iter(axis for axes, _ in groups for axis in axes)
        tensor = self.fetch(source, tuple(axis if shape[axis] == 1 else next(wanted) for axis in stored))
        order = [axis for _, axes in groups for axis in axes]
        ones = [axis for axis, size in enumerate(result) if size == 1]
        batch = int(order[0] == 0)
        order = sorted(order + ones) if order == sorted(order) else [*order[:batch], *ones, *order[batch:]]
        self.emit(node, Reshape(picked(op.shape, order)), [tensor], tuple(order))

    def feeds_weights(self, node: Node, merged: list[int], made: list[int]) -> bool:
        """Whether the last axis of a reshape is only summed over, by dense layers with weights of their own.

        An integer sum does not depend on its order, so the weights' rows may be permuted in its place.
        """
        graph = self.graph
        return (
            made == [len(self.shapes[node.output]) - 1]
            and all(isinstance(self.shapes[node.inputs[0]][axis], int) for axis in merged)
            and node.output not in graph.outputs
            and all(
                type(reader.op) is Dense
                and all(map(graph.is_constant, reader.inputs[1:]))
                and graph.uses(reader.inputs[1]) == 1
                for reader in graph.consumers(node.output)
            )
        )

    def with_permuted_rows(self, node: Node) -> Node:
        """A dense layer that takes its input's last axis as it is stored."""
        (rows, permutation), weight = self.row_orders[node.inputs[0]], node.inputs[1]
        matrix = self.shapes[weight]
        blocks = self.add(Reshape((*rows, -1)), weight, (*rows, matrix[1]))
        moved = self.transposed(blocks, (*permutation, len(rows)))
        weight = self.add(Reshape((matrix[0], -1)), moved, matrix)
        return node.replace(inputs=(node.inputs[0], weight, *node.inputs[2:]))
