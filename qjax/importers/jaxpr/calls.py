"""Equations that only call another jaxpr."""

from collections.abc import Sequence
from typing import Any

_CALLS = {
    *("jit", "closed_call", "core_call", "call", "eval_jaxpr"),
    *("checkpoint", "remat", "remat2"),
    *("custom_jvp_call", "custom_vjp_call"),
}


def called_jaxpr(equation: Any) -> Any:
    """The jaxpr whose results are the equation's, or None. Custom derivative rules are left behind."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def body_and_constants(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """An open or a closed jaxpr as an open one, and the values of its constant variables."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
