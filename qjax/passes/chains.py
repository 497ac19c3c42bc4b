"""Joins elementwise ops on one tensor into one node, and so into one lookup table."""

from typing import NamedTuple

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import Op
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise, Step
from qjax.readings.model import Model, infer_specs, is_float

# The ops of several tensors that are a step in a chain when all their inputs are one tensor's or scalars.
_AS_FUNCTION = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "maximum": "max",
    "minimum": "min",
    "where": "where",
    "stop_gradient": "stop_gradient",
}
# Longer programs are split, which bounds the work on a graph that is one long chain.
_MAX_STEPS = 64


class _Chain(NamedTuple):
    root: str
    steps: dict[str, Step]  # by the name of each result; operands are such names, the root's, or floats


def merge_chains(model: Model) -> list[Node]:
    """The nodes, with each float function of one tensor computed from that tensor directly.

    The intermediate nodes stay in the list, for those that something else still reads.
    """
    graph, specs = model.graph, infer_specs(model)
    chains: dict[str, _Chain] = {}
    nodes = []
    for node in graph.nodes:
        if (
            node.clip is None
            and not graph.is_constant(node.output)
            and (chain := _extend(model, chains, node))
        ):
            same_shape = specs[node.output].shape == specs[chain.root].shape
            if same_shape and is_float(specs[chain.root]):
                chains[node.output] = chain
                if is_float(specs[node.output]) and node.op.kind != "stop_gradient":
                    node = node.replace(op=_program(chain), inputs=(chain.root,))
                if _ends_chain(model, node):
                    del chains[node.output]
        nodes.append(node)
    return nodes


def _ends_chain(model: Model, node: Node) -> bool:
    """A clip that can be fused into its producer is worth more there than in a table."""
    if not isinstance(node.op, Elementwise) or node.op.as_clip() is None:
        return False
    source = model.graph.producers.get(node.inputs[0])
    readers = model.graph.consumers(node.output)
    clips_on = len(readers) == 1 and _AS_FUNCTION.get(readers[0].op.kind) in ("min", "max")
    fusable = source is not None and (source.op.takes_clip or source.op.kind == "max_pool")
    return fusable and not clips_on and model.graph.uses(node.inputs[0]) == 1


def _extend(model: Model, chains: dict[str, _Chain], node: Node) -> _Chain | None:
    function = _function(node.op)
    if function is None and not isinstance(node.op, Elementwise):
        return None
    operands: list[str | float] = []
    for name in node.inputs:
        if not model.graph.is_constant(name):
            operands.append(name)
        elif name in model.params and model.params[name].size == 1:
            operands.append(float(np.asarray(model.params[name]).item()))
        else:
            return None
    parts = [chains.get(name, _Chain(name, {})) for name in operands if isinstance(name, str)]
    if len({part.root for part in parts}) > 1 or sum(len(part.steps) for part in parts) > _MAX_STEPS:
        parts = [_Chain(name, {}) for name in operands if isinstance(name, str)]
    if len({part.root for part in parts}) > 1:
        return None
    steps = {name: step for part in parts for name, step in part.steps.items()}
    if isinstance(node.op, Elementwise):
        last = len(node.op.steps) - 1
        names = {
            "x": node.inputs[0],
            **{f"t{i}": f"{node.output}\0{i}" for i in range(last)},
            f"t{last}": node.output,
        }
        steps |= {names[f"t{i}"]: _renamed(step, names) for i, step in enumerate(node.op.steps)}
    else:
        steps[node.output] = (function, *operands)
    return _Chain(parts[0].root, steps)


def _function(op: Op) -> str | None:
    return op.function if isinstance(op, Compare) else _AS_FUNCTION.get(op.kind)


def _renamed(step: Step, names: dict[str, str]) -> Step:
    return (step[0], *(names[operand] if isinstance(operand, str) else operand for operand in step[1:]))


def _program(chain: _Chain) -> Elementwise:
    names = {chain.root: "x", **{name: f"t{index}" for index, name in enumerate(chain.steps)}}
    op = Elementwise(tuple(_renamed(step, names) for step in chain.steps.values()))
    bounds = op.as_clip()
    return op if bounds is None else Elementwise.of("clip", *bounds)
