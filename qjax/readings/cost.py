"""The one count of multiply-adds, and from it of bit-operations (arXiv 2005.07093), for rows and budgets."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from qjax.graph.graph import Graph, Node
from qjax.graph.loops import enclosing_loops
from qjax.graph.op import WeightedOp
from qjax.graph.shapes import Specs, graph_specs
from qjax.readings.plan import Plan
from qjax.readings.reading import Reading

_FLOAT_BITS = 32


class Term(NamedTuple):
    """A cost of `rate` times the product of some tensors' widths."""

    rate: float
    tensors: tuple[str, ...]


def multiply_adds(model: Reading) -> int:
    """Those of all layers and matrix products, on one example. A loop counts in each of its steps."""
    return sum(count for _, count in _products(model))


def example_count(graph: Graph) -> int:
    """The size of the batch in a graph's example inputs."""
    return next((x.example[x.batch_axis] for x in graph.inputs if x.batch_axis is not None), 1)


def operation_terms(model: Reading, plan: Plan, varied: Container[str] = ()) -> list[Term]:
    """Multiplications × the bits of both factors, on one example, for each layer and matrix product.

    The widths of the `varied` tensors are left out of the rates.
    """
    terms = []
    for node, rate in _products(model):
        factors = node.inputs[:2]
        if tokens := plan.dynamic.get(node.name):
            rate, factors = rate * tokens.bits, factors[1:]
        owners = [plan.grid(name) for name in factors]
        fixed = [plan.scheme(name) for name in owners if name not in varied]
        rate *= math.prod(scheme.bits if scheme else _FLOAT_BITS for scheme in fixed)
        terms.append(Term(rate, tuple(name for name in owners if name in varied)))
    return terms


def _products(model: Reading) -> Iterator[tuple[Node, int]]:
    graph = model.graph
    specs, loops = graph_specs(graph, model.constant_specs), enclosing_loops(graph.nodes)
    for node in graph.live_nodes:
        if isinstance(node.op, WeightedOp) or node.op.kind == "matmul":
            steps = math.prod(graph.producers[index].sized_op(specs).length for index in loops[node.output])  # type: ignore[attr-defined]
            yield node, round(_multiplications(node, specs) * steps / example_count(graph))


def _multiplications(node: Node, specs: Specs) -> float:
    x, w, y = (specs[name] for name in (*node.inputs[:2], node.output))
    if not isinstance(node.op, WeightedOp):
        return y.size * x.shape[-1]
    if getattr(node.op, "transposed", False):  # each input pixel meets each weight; the zeros between do not
        return math.prod(x.shape[:-1]) * w.size / math.prod(getattr(node.op, "strides", ()))
    return math.prod(y.shape[:-1]) * w.size
