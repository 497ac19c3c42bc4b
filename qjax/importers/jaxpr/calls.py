"""Equations that only call another jaxpr."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

_CALLS = {
    *("jit", "closed_call", "core_call", "call", "eval_jaxpr"),
    *("checkpoint", "remat", "remat2"),
    *("custom_jvp_call", "custom_vjp_call"),
}


def called_jaxpr(equation: Any) -> Any:
    """The jaxpr whose results are the equation's, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def body_and_constants(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """An open or a closed jaxpr as an open one, and the values of its constant variables."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def equations(jaxpr: Any) -> Iterator[Any]:
    """All the equations of a jaxpr, and of those inside it."""
    for equation in body_and_constants(jaxpr)[0].eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def scan_operands(equation: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Those of a scan that stay the same, those that it carries, and its sequences, with an axis more."""
    body = body_and_constants(equation.params["jaxpr"])[0]
    carried, whole = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
        for outer, inner in ((equation.outvars, body.outvars), (equation.invars, body.invars))
    )
    return list(operands[: whole - carried]), list(operands[whole - carried : whole]), list(operands[whole:])
