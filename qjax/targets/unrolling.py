"""Writes out the loops of an integer model, for files that hold none.

Each step has a copy of the loop's nodes, and all copies read the same weights. A carry is the tensor of the
step before, which is on its grid. What does not depend on the data, such as a step's index or a zero state of
a fixed shape, is computed here by the integer model's own arithmetic.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.errors import QjaxError
from qjax.graph.axes import Axes, aligned
from qjax.graph.graph import Node
from qjax.graph.loops import Carry, Last, Loop, Stacked, Steps, schedule
from qjax.graph.op import ForwardingOp
from qjax.graph.shapes import graph_shapes, graph_specs, with_known_sizes
from qjax.graph.size import Shape, leaves
from qjax.ops.movement import Identity
from qjax.programs import program
from qjax.readings.integer import IntegerModel
from qjax.readings.plan import has_integer_kernels
from qjax.targets.free_axes import require_fixed

# The largest result that is stored in place of its operator: once, and again in each later step.
_MOST_STORED, _MOST_STORED_AGAIN = 2**16, 2**8

Step = tuple[int, ...]  # an index for each enclosing loop
Names = dict[str, str]  # what the model's tensors are called in the current step


@dataclass(frozen=True)
class _Known(Identity):
    """A stored value in the place of a computed one. Its readers keep the forms that they have for that."""

    varies = True


@dataclass(frozen=True)
class _Stack(ForwardingOp):
    """`Stacked`, with an input for each step."""

    varies = True

    def apply(self, *steps: Array) -> Array:
        return jnp.stack(steps)

    def result_axes(self, *steps: Shape) -> Axes:
        return [len(steps), *aligned(steps[0])]


_Stack.kind = Stacked.kind  # not in the class, where it would take the other's place among the saved ops


def in_step(name: str, step: Sequence[int]) -> str:
    """What a file calls one step's copy of a node or a tensor."""
    return "#".join((name, *map(str, step)))


def unroll(model: IntegerModel) -> tuple[IntegerModel, Names]:
    """The model without loops, and the original name of each copied node and tensor."""
    unroller = _Unroller(model)
    unroller.run(schedule(model.graph.live_nodes), {}, (), _MOST_STORED)
    return unroller.result(), unroller.originals


@program(static="node")
def _computed(model: IntegerModel, node: Node, tensors: Mapping[str, Any]) -> Array:
    return model.execute_node(node, tensors)


class _Unroller:
    def __init__(self, model: IntegerModel) -> None:
        self.model, self.graph = model, model.graph
        self.specs = graph_specs(self.graph, model.constant_specs)
        self.shapes = graph_shapes(self.graph, self.specs)
        self.nodes: list[Node] = []
        self.originals: Names = {}
        self.known: dict[str, Any] = dict(model.weights)

    def run(self, items: Iterable[Node | Loop], names: Names, step: Step, most: int) -> None:
        """`names` has, under each carry, the tensor that feeds it."""
        for item in items:
            if isinstance(item, Loop):
                self.run_loop(item, names, step, most)
            elif not isinstance(item.op, Carry):
                self.add(item, names, step, most)
            elif item.clip or names[item.output] in self.model.weights:
                self.add_identity(item, names[item.output], names, step, most)

    def run_loop(self, loop: Loop, names: Names, step: Step, most: int) -> None:
        op = loop.steps.op
        assert isinstance(op, Steps)
        require_fixed(self.graph, self.shapes, op, loop.scan.name, "is a loop, which is written step by step")
        if not (length := with_known_sizes(op.length, self.shapes)):
            raise QjaxError(f"the loop {loop.scan.name!r} has no steps. Choose larger inputs with shapes=.")
        feeds = {carry: self.graph.producers[carry].inputs[0] for carry in loop.nexts}
        steps, own = {}, names
        for index in range(length)[:: -1 if op.reverse else 1]:
            steps[index] = own = names | {carry: own.get(x, x) for carry, x in feeds.items()}
            self.store(self.copy(loop.steps, own, (*step, index)), np.int32(index))
            self.run(loop.body, own, (*step, index), most if len(steps) == 1 else _MOST_STORED_AGAIN)
            feeds = loop.nexts
        for node in loop.exits:
            x = node.inputs[0]
            if isinstance(node.op, Last):
                self.add_identity(node, own.get(x, x), names, step, most)
            else:
                series = tuple(steps[index].get(x, x) for index in range(length))
                self.nodes.append(self.copy(node, names, step).replace(op=_Stack(), inputs=series))

    def add_identity(self, node: Node, source: str, names: Names, step: Step, most: int) -> None:
        own = names | {node.inputs[0]: source}
        self.add(node.replace(op=Identity(), inputs=node.inputs[:1]), own, step, most)
        names[node.output] = in_step(node.output, step)

    def add(self, node: Node, names: Names, step: Step, most: int) -> None:
        copy = self.copy(node, names, step)
        if self.specs[node.output].size <= most and all(name in self.known for name in copy.inputs):
            op = with_known_sizes(node.op, self.shapes)
            if not any(leaves(op)):
                values = {old: self.known[new] for old, new in zip(node.inputs, copy.inputs, strict=True)}
                self.store(copy, _computed(self.model, node.replace(op=op), values))
                return
        self.nodes.append(copy)

    def copy(self, node: Node, names: Names, step: Step) -> Node:
        """The node in a step, whose output `names` then has."""
        if step:
            names[node.output] = in_step(node.output, step)
            self.originals |= {in_step(name, step): name for name in (node.name, node.output)}
        return node.renamed(names).replace(name=in_step(node.name, step))

    def store(self, node: Node, value: Any) -> None:
        stored = f"{node.output}:value"
        self.known[stored] = self.known[node.output] = np.asarray(value)
        self.originals[stored] = self.originals.get(node.output, node.output)
        self.nodes.append(Node(node.name, _Known(), (stored,), node.output))

    def result(self) -> IntegerModel:
        model, plan = self.model, self.model.plan
        needed, nodes = set(model.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.reads)
                nodes.append(node)

        def copied(table: Mapping[str, Any]) -> dict[str, Any]:
            return {**table, **{new: table[old] for new, old in self.originals.items() if old in table}}

        shared = copied(plan.shared)
        integer_nodes = set(copied(dict.fromkeys(plan.integer_nodes)))
        weights = dict(model.weights)
        for node in (node for node in nodes if isinstance(node.op, _Known)):
            (stored,) = node.inputs
            weights[stored], scheme = self.known[stored], plan.scheme(self.originals[stored])
            integer_nodes.discard(node.name)
            if scheme and has_integer_kernels(scheme):
                integer_nodes.add(node.name)
                shared[node.output] = plan.owner(self.originals[stored])  # so that its codes are only moved
        plan = plan.replace(
            graph=self.graph.replace(reversed(nodes)),
            schemes=copied(plan.schemes),
            shared=shared,
            integer_nodes=frozenset(integer_nodes),
            accumulator_bits=copied(plan.accumulator_bits),
        )
        return IntegerModel(
            plan, weights, copied(model.scales), copied(model.zero_points), copied(model.constants)
        )
