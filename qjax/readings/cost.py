"""The one count of bit-operations, for the `bops` column and for budgets (arXiv 2005.07093)."""

import math
from collections.abc import Container
from typing import NamedTuple

from qjax.graph.graph import Node
from qjax.graph.loops import enclosing_loops
from qjax.graph.op import WeightedOp
from qjax.graph.shapes import Specs
from qjax.readings.model import Model, infer_specs
from qjax.readings.plan import Plan

_FLOAT_BITS = 32


class Term(NamedTuple):
    """A cost of `rate` times the product of some tensors' widths."""

    rate: float
    tensors: tuple[str, ...]


def operation_terms(model: Model, plan: Plan, varied: Container[str] = ()) -> list[Term]:
    """Multiplications × the bits of both factors, on one example, for each layer and matrix product.

    The widths of the `varied` tensors are left out of the rates.
    """
    specs, terms = infer_specs(model), []
    loops = enclosing_loops(model.graph.nodes)
    examples = next((x.example[x.batch_axis] for x in model.graph.inputs if x.batch_axis is not None), 1)
    for node in model.graph.live_nodes:
        if not (isinstance(node.op, WeightedOp) or node.op.kind == "matmul"):
            continue
        steps = math.prod(model.graph.producers[index].sized_op(specs).length for index in loops[node.output])  # type: ignore[attr-defined]
        rate, factors = round(_multiplications(node, specs) * steps / examples), node.inputs[:2]
        if tokens := plan.dynamic.get(node.name):
            rate, factors = rate * tokens.bits, factors[1:]
        owners = [plan.grid(name) for name in factors]
        fixed = [plan.scheme(name) for name in owners if name not in varied]
        rate *= math.prod(scheme.bits if scheme else _FLOAT_BITS for scheme in fixed)
        terms.append(Term(rate, tuple(name for name in owners if name in varied)))
    return terms


def _multiplications(node: Node, specs: Specs) -> float:
    x, w, y = (specs[name] for name in (*node.inputs[:2], node.output))
    if not isinstance(node.op, WeightedOp):
        return y.size * x.shape[-1]
    if getattr(node.op, "transposed", False):  # each input pixel meets each weight; the zeros between do not
        return math.prod(x.shape[:-1]) * w.size / math.prod(getattr(node.op, "strides", ()))
    return math.prod(y.shape[:-1]) * w.size
