"""Finds the floats that hold indices, counts or ids. Rounding those to a grid would change which they are."""

from collections.abc import Callable, Iterable

import numpy as np

from qjax.graph.deferred import Deferred
from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Carry
from qjax.graph.op import FloatOp, RankingOp, WeightedOp
from qjax.graph.shapes import Specs
from qjax.ops.detection import Detect, Suppress
from qjax.ops.elementwise import Elementwise
from qjax.readings.model import Model, is_float

ROUNDING = frozenset({"floor", "ceil", "round"})
PERIODIC = frozenset({"sin", "cos"})
# The least error in the argument of one of these can change its result outright.
_TOUCHY = ROUNDING | PERIODIC | {"sign", "eq", "ne"}
# A whole number that goes through one of these is still there in the result, at its full size.
_CARRYING = frozenset({"add", "subtract", "concat", "where", "maximum", "minimum", "multiply"})


def kept_exact(model: Model, specs: Specs, ordinary: frozenset[str] = frozenset()) -> set[str]:
    """The float tensors that must not be quantized.

    Whole numbers that only feed a layer or scale an activation, as pixels and masks do, become activations.
    Those that are returned, compared, decoded or used as indices stay exact, with all that computes them.
    So does a detector's post-processing.
    The `ordinary` functions are treated as any other, and not as making or needing whole numbers.
    """
    graph = model.graph
    real = {name for name in graph.activations if is_float(specs[name])}
    raw = _before_layers(graph) & real
    numbers = _numbers(model, real, raw, rounded=not ordinary >= ROUNDING)
    exact = _upstream(graph, graph.outputs, numbers.__contains__)
    for node in graph.live_nodes:
        live = [name for name in node.inputs if name in real]
        cancels = node.op.kind in ("add", "subtract") and len(live) == 2 and numbers.issuperset(live)
        if node.op.kind == "compare" or cancels or _functions(node) & (_TOUCHY - (ordinary & PERIODIC)):
            exact |= _upstream(graph, [*live, node.output], numbers.__contains__)
    for node in graph.live_nodes:
        to_integers = node.op.kind == "cast" and np.dtype(specs[node.output].dtype).kind in "iu"
        if to_integers or (node.output in exact and _functions(node) & ROUNDING):
            exact |= _upstream(graph, node.inputs, (numbers | raw).__contains__)
    declared = [name for name in graph.outputs if graph.kind_of(name) == "indices" and name in real]
    plain = {node.output for node in graph.live_nodes if _is_plain(node)} | raw
    exact |= detection_tail(graph) & real
    return exact | {*declared} | _upstream(graph, declared, (plain & real).__contains__)


def detection_tail(graph: Graph) -> set[str]:
    """What decodes a detector's boxes after its last layers, and what is made of those that it chooses."""
    ahead = _upstream(graph, [n.inputs[0] for n in graph.live_nodes if isinstance(n.op, WeightedOp)], bool)
    plain = {node.output for node in graph.live_nodes if _is_plain(node)} - ahead
    decoded = [name for node in graph.live_nodes if isinstance(node.op, Suppress) for name in node.inputs]
    tail = _upstream(graph, decoded, plain.__contains__)
    chosen: set[str] = set()
    for node in graph.live_nodes:
        follows = not isinstance(node.op, WeightedOp) and not chosen.isdisjoint(node.inputs)
        if follows or isinstance(node.op, Detect | Suppress):
            chosen.add(node.output)
    return tail | chosen


def decides_whole_numbers(graph: Graph, tensor: str) -> bool:
    """Whether a tensor is rounded, compared or cast to integers before any layer reads it."""
    waiting, seen = [tensor], {tensor}
    while waiting:
        for node in graph.consumers(waiting.pop()):
            if node.op.kind in ("cast", "compare") or _functions(node) & (
                ROUNDING | {"eq", "ne", "ge", "le"}
            ):
                return True
            if _is_plain(node) and node.output not in seen:
                seen.add(node.output)
                waiting.append(node.output)
    return False


def _numbers(model: Model, real: set[str], raw: set[str], rounded: bool) -> set[str]:
    """The floats that are whole numbers, or are computed from such and constants alone.

    An index is followed further, through sums and joins with activations, as a cell plus an offset is.
    """
    graph = model.graph
    numbers: set[str] = set()
    indices: set[str] = set()
    for node in graph.live_nodes:
        live = [name for name in node.inputs if name in real]
        from_index = not indices.isdisjoint(node.inputs)
        if node.output not in real:
            is_index = isinstance(node.op, RankingOp) or (from_index and node.op.kind != "compare")
            indices |= {node.output} if is_index else set()
            continue
        if not _is_plain(node) and not (node.op.kind in ("dense", "mean") and indices.issuperset(live)):
            continue
        remainder = node.op.kind == "subtract" and node.inputs[0] in raw and node.inputs[1] in numbers
        carries_index = node.op.kind in _CARRYING and not indices.isdisjoint(live)
        pure = numbers.issuperset(live) if live else _has_whole_constants(model, node)
        if pure or carries_index or remainder or (rounded and _gives_whole_numbers(node)):
            numbers.add(node.output)
            indices |= {node.output} if from_index else set()
    return numbers


def _before_layers(graph: Graph) -> set[str]:
    """The inputs, and what is computed from them with no layer on the way."""
    raw = set(graph.input_names)
    for node in graph.live_nodes:
        if _is_plain(node) and all(name in raw or graph.is_constant(name) for name in node.inputs):
            raw.add(node.output)
    return raw


def _upstream(graph: Graph, ends: Iterable[str], within: Callable[[str], bool]) -> set[str]:
    found: set[str] = set()
    waiting = list(ends)
    while waiting:
        if (name := waiting.pop()) not in found and within(name):
            found.add(name)
            waiting += graph.producers[name].inputs if name in graph.producers else ()
    return found


def _is_plain(node: Node) -> bool:
    """Whether a node moves values or does arithmetic on them, as opposed to a layer, which blends many."""
    op = node.op
    if isinstance(op, Carry):  # it starts as whole numbers, such as zeros, but does not stay so
        return False
    return op.pointwise or op.keeps_params(op) or isinstance(op, FloatOp) or op.kind in ("concat", "sum")


def _functions(node: Node) -> set[str]:
    return {step[0] for step in node.op.steps} if isinstance(node.op, Elementwise) else set()


def _has_whole_constants(model: Model, node: Node) -> bool:
    """True of a cast, and of a table of labels. Not of an embedding."""
    constants = [model.stored.get(name) for name in node.inputs if model.graph.is_constant(name)]
    return all(x is not None and not isinstance(x, Deferred) and _is_whole(np.asarray(x)) for x in constants)


def _gives_whole_numbers(node: Node) -> bool:
    if not isinstance(node.op, Elementwise) or not _functions(node) & (ROUNDING | {"sign", "where"}):
        return False
    values = node.op.sample(np.geomspace(0.013, 9777, 64) * np.resize([1, -1], 64))
    return _is_whole(values[np.isfinite(values)])


def _is_whole(values: np.ndarray) -> bool:
    flat = values.ravel()
    return all((part == np.rint(part)).all() for part in (flat[-64:], flat)) if is_float(flat) else True
