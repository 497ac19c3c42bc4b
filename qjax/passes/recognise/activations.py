"""Patterns of activation functions."""

from collections.abc import Container

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import Op
from qjax.ops.arithmetic import Add, Maximum, Minimum, Multiply, PRelu
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.requantize import Where
from qjax.passes.recognise.matching import Matcher
from qjax.readings.model import is_float

_SELECTING = {"gt", "ge", "lt", "le", "where", "max", "min", "clip"}
# Each named function, and the steps of which a program must have one to be worth comparing with it.
_NAMED: tuple[tuple[Elementwise, set[str]], ...] = (
    (Elementwise.of("silu"), {"sigmoid", "exp"}),
    (Elementwise.of("sigmoid"), {"exp"}),
    (Elementwise.of("gelu"), {"erf", "erfc"}),
    (Elementwise.of("gelu_tanh"), {"tanh"}),
    (Elementwise.of("softplus"), {"log1p"}),
    (Elementwise.of("elu", 1), {"expm1", "exp"}),
    (Elementwise.of("hard_sigmoid"), {"clip", "min"}),
    (Elementwise.of("hard_swish"), {"clip", "min"}),
    (Elementwise.of("tanh"), set()),
    (Elementwise.of("abs"), set()),
)


def named_activation(m: Matcher, node: Node) -> str | None:
    """A chain that has a name, so that its table is the same however a library spells it out."""
    found = name_of(node.op)
    return m.add(found, *node.inputs) if found else None


def name_of(op: Op, wanted: Container[str] = ()) -> Elementwise | None:
    """The one function that a chain spells out. If some are `wanted`, one of those, whatever its steps."""
    if not isinstance(op, Elementwise) or len(op.steps) == 1:
        return None
    functions = {step[0] for step in op.steps}
    if "stop_gradient" in functions:  # the named function has other derivatives
        return None
    candidates = [named for named, signs in _NAMED if wanted or signs & functions]
    constants = {operand for step in op.steps for operand in step if isinstance(operand, float)}
    if wanted:
        slope = -float(op.sample(-np.ones(1))[0])
        candidates += [Elementwise.of("leaky_relu", slope)] if 0 < slope < 1 else []
        candidates = [named for named in candidates if named.steps[0][0] in wanted]
    elif constants and functions <= _SELECTING:
        candidates.append(Elementwise.of("clip", min(constants), max(constants)))
    elif functions - _SELECTING == {"mul"}:
        candidates += [Elementwise.of("leaky_relu", slope) for slope in constants - {0.0}]
    return next((named for named in candidates if op.matches(named)), None)


def clip(m: Matcher, node: Node) -> str | None:
    """`where(x > bound, x, bound)` and its mirror images, which can be fused once they are seen as a clip."""
    if (choice := _choice(m, node)) is None:
        return None
    x, bound, above, below = choice
    for kept, other, op in ((above, below, Maximum()), (below, above, Minimum())):
        if kept == x and m.scalar(other) == bound:
            return m.add(op, x, other)
    return None


def prelu(m: Matcher, node: Node) -> str | None:
    """`where(x > 0, x, slope * x)` or `max(x, 0) + slope * min(x, 0)`, with a slope per channel."""
    if choice := _choice(m, node):
        x, bound, above, below = choice
        pair = _sloped(m, below)
        return m.add(PRelu(), *pair) if pair and bound == 0 and pair[0] == x == above else None
    for positive, sloped in (node.inputs, node.inputs[::-1]) if type(node.op) is Add else ():
        pair, part = _sloped(m, sloped), _against_zero(m, positive, Maximum)
        if pair and part and part == _against_zero(m, pair[0], Minimum):
            return m.add(PRelu(), part, pair[1])
    return None


def _choice(m: Matcher, node: Node) -> tuple[str, float, str, str] | None:
    """`(x, bound, a, b)`, if the node gives `a` where `x` is above a constant bound and `b` below it."""
    test = m.made_by(node.inputs[0], Compare) if isinstance(node.op, Where) else None
    if (
        not test
        or test.op.function not in ("gt", "ge", "lt", "le")
        or (bound := m.scalar(test.inputs[1])) is None
    ):
        return None
    above, below = node.inputs[1:] if test.op.function in ("gt", "ge") else node.inputs[:0:-1]
    return (test.inputs[0], bound, above, below) if m.shape(test.inputs[0]) == m.shape(node.output) else None


def _sloped(m: Matcher, tensor: str) -> tuple[str, str] | None:
    product = m.made_by(tensor, Multiply)
    pair = m.with_constant(product) if product else None
    return pair if pair and m.specs[pair[1]].size > 1 and is_float(m.specs[tensor]) else None


def _against_zero(m: Matcher, tensor: str, kind: type[Maximum]) -> str | None:
    node = m.made_by(tensor, kind)
    pair = m.with_constant(node) if node else None
    return pair[0] if pair and m.scalar(pair[1]) == 0 else None
