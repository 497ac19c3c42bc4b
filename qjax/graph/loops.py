"""Loops. Their nodes stand in the graph once, like any others, so that every pass and method sees them.

    index  = Steps(length)()                   opens a loop
    state  = Carry(initial, index)             `initial` in the first step, and then the last step's `next`
    next   = ... any nodes ...                 whatever reads a tensor of a loop belongs to that loop
    scan   = Scan(index, state, next, ...)     closes it, with a pair for each carry
    final  = Last(next, scan)                  the loop's outputs, as many as it has
    series = Stacked(y, scan)

`initial` and `next` lie on one grid (`Plan.tied`), so that codes are fed back as they are.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qjax.graph.axes import Axes, aligned
from qjax.graph.graph import Node
from qjax.graph.op import FloatOp, ForwardingOp, Role
from qjax.graph.size import Dim, Shape


@dataclass(frozen=True)
class Steps(FloatOp):
    """The int32 index of the current step. A loop inside another takes that one's index as its input."""

    kind = "steps"
    varies = True
    length: Dim
    reverse: bool = False

    def apply(self, *outer: Array) -> Array:
        """All the indices. The interpreter hands them to the body one by one."""
        return jnp.arange(self.length, dtype=jnp.int32)

    def spec(self, *inputs: Any) -> Any:
        return jax.ShapeDtypeStruct((), jnp.int32)

    def result_axes(self, *shapes: Shape) -> Axes:
        return []


class Handover(ForwardingOp):
    """Passes on its first input, for which the interpreter puts a value from another step or from all."""

    def apply(self, x: Array, loop: Array) -> Array:
        return x

    def result_axes(self, x: Shape, loop: Shape) -> Axes:
        return aligned(x)


@dataclass(frozen=True)
class Carry(Handover):
    kind = "carry"


@dataclass(frozen=True)
class Scan(FloatOp):
    """Its result stands for the finished loop, and has an entry for each step."""

    kind = "scan"
    length: Dim

    def role(self, index: int) -> Role:
        return Role.PASSIVE

    def apply(self, *inputs: Array) -> Array:
        return Steps(self.length).apply()

    def result_axes(self, *shapes: Shape) -> Axes:
        return [self.length]


class Exit(Handover):
    """An output of a loop."""

    homogeneous = True


@dataclass(frozen=True)
class Last(Exit):
    """A tensor's value in the step that runs last."""

    kind = "last"


@dataclass(frozen=True)
class Stacked(Exit):
    """A tensor's values in all steps, by index along a new first axis."""

    kind = "stacked"

    def spec(self, x: Any, loop: Any) -> Any:
        return jax.ShapeDtypeStruct((*loop.shape, *x.shape), x.dtype)

    def result_axes(self, x: Shape, loop: Shape) -> Axes:
        return [*loop, *aligned(x)]


class Loop(NamedTuple):
    """The nodes of one loop. `body` has its carries, and a `Loop` for each loop inside."""

    steps: Node
    body: "list[Node | Loop]"
    scan: Node
    exits: list[Node]

    @property
    def nexts(self) -> dict[str, str]:
        """For each carry, the tensor that is its value in the next step."""
        return dict(zip(self.scan.inputs[1::2], self.scan.inputs[2::2], strict=True))


def flattened(items: Iterable[Node | Loop]) -> Iterator[Node]:
    for item in items:
        if isinstance(item, Loop):
            yield from flattened([item.steps, *item.body, item.scan, *item.exits])
        else:
            yield item


def fed_back(nodes: Iterable[Node]) -> dict[str, str]:
    """`Loop.nexts` of all the loops among these nodes."""
    scans = (node for node in nodes if isinstance(node.op, Scan))
    return {carry: after for scan in scans for carry, after in Loop(scan, [], scan, []).nexts.items()}


def enclosing_loops(nodes: Iterable[Node]) -> dict[str, tuple[str, ...]]:
    """For each node's output, the indices of the loops that it lies in, from the outermost."""
    loops: dict[str, tuple[str, ...]] = {}
    for node in nodes:
        around = max((loops.get(name, ()) for name in node.reads), key=len, default=())
        if isinstance(node.op, Steps):
            around = (*around, node.output)
        loops[node.output] = around[:-1] if isinstance(node.op, Exit) else around
    return loops


def schedule(nodes: Sequence[Node]) -> list[Node | Loop]:
    """The nodes in an order in which they can run, with those of each loop as one `Loop`."""
    if not any(isinstance(node.op, Steps) for node in nodes):
        return list(nodes)
    return _schedule(nodes, enclosing_loops(nodes), 0)


def _schedule(nodes: Sequence[Node], loops: dict[str, tuple[str, ...]], depth: int) -> list[Node | Loop]:
    units: dict[str, list[Node]] = defaultdict(list)
    unit_of: dict[str, str] = {}
    for node in nodes:
        around = loops[node.inputs[1] if isinstance(node.op, Exit) else node.output]
        unit_of[node.output] = unit = around[depth] if len(around) > depth else node.output
        units[unit].append(node)
    needs = {
        unit: [unit_of[name] for node in own for name in node.reads if unit_of.get(name, unit) != unit]
        for unit, own in units.items()
    }
    items: list[Node | Loop] = []
    for steps, *rest in map(units.__getitem__, TopologicalSorter(needs).static_order()):
        if not isinstance(steps.op, Steps):
            items.append(steps)
            continue
        (scan,) = (node for node in rest if isinstance(node.op, Scan) and node.inputs[0] == steps.output)
        exits = [node for node in rest if isinstance(node.op, Exit) and node.inputs[1] == scan.output]
        body = [node for node in rest if node is not scan and node not in exits]
        items.append(Loop(steps, _schedule(body, loops, depth + 1), scan, exits))
    return items
