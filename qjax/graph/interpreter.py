"""The one walk over a graph's nodes. What a node does there is up to a hook."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from qjax.graph.graph import Node
from qjax.graph.loops import Carry, Last, Loop, Steps, flattened, schedule

# A node's output, from the tensors so far: an array, or any pytree with a `shape`. A hook must be pure,
# since in a loop it is traced once for all steps.
Hook = Callable[[Node, Mapping[str, Any]], Any]


def interpret(
    nodes: Iterable[Node],
    tensors: Mapping[str, Any],
    hook: Hook = Node.apply,
    shifts: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`tensors`, with the outputs of `nodes` added. By default those are the float forms'.

    The nodes of a loop must all be there. Their outputs come back with a leading axis of steps.
    `shifts` are added to the outputs that they name, and have the shapes in which those come back.
    """
    return _run(schedule(tuple(nodes)), tensors, hook, {}, shifts or {})


def _run(
    items: Iterable[Node | Loop],
    given: Mapping[str, Any],
    hook: Hook,
    carried: Mapping[str, Any],
    shifts: Mapping[str, Any],
) -> dict[str, Any]:
    tensors = dict(given)
    for item in items:
        if isinstance(item, Loop):
            tensors |= _run_loop(item, tensors, hook, shifts)
        else:
            handed = {item.inputs[0]: carried[item.output]} if isinstance(item.op, Carry) else {}
            tensors[item.output] = _call(hook, item, tensors, handed, shifts)
    return tensors


def _call(
    hook: Hook, node: Node, tensors: dict[str, Any], handed: dict[str, Any], shifts: Mapping[str, Any]
) -> Any:
    with jax.named_scope(node.name):
        value = hook(node, ChainMap(handed, tensors) if handed else tensors)
    return value + shifts[node.output] if node.output in shifts else value


def _run_loop(loop: Loop, outer: dict[str, Any], hook: Hook, shifts: Mapping[str, Any]) -> dict[str, Any]:
    assert isinstance(loop.steps.op, Steps)
    inner = {node.output: node for node in flattened(loop.body)}
    # Those that nothing asks for in the end are never stored: JAX drops a scan's unused outputs.
    recorded = {*inner, *(node.inputs[0] for node in loop.exits)}

    def step(carried: dict[str, Any], given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        index, own_shifts = given
        tensors = _run(loop.body, outer | {loop.steps.output: index}, hook, carried, own_shifts)
        return {carry: tensors[name] for carry, name in loop.nexts.items()}, {n: tensors[n] for n in recorded}

    indices = _call(hook, loop.steps, outer, {}, {})
    initial = {carry: outer[inner[carry].inputs[0]] for carry in loop.nexts}
    by_step = indices, {name: shifts[name] for name in inner if name in shifts}
    carried, series = jax.lax.scan(step, initial, by_step, reverse=loop.steps.op.reverse)
    final = {name: carried[carry] for carry, name in loop.nexts.items()}
    last_step = 0 if loop.steps.op.reverse else -1

    results = {name: series[name] for name in inner} | {loop.steps.output: indices, loop.scan.output: indices}
    for node in loop.exits:
        value = series[source := node.inputs[0]]
        if isinstance(node.op, Last):
            value = final[source] if source in final else jax.tree.map(lambda x: x[last_step], value)
        results[node.output] = _call(hook, node, outer | results, {source: value}, shifts)
    return results
