"""Runs an op's float form inside a jit that is named after it, so that the tracer finds the op again."""

import hashlib
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array

from qjax.graph.op import Op

MARK = "qjax_"
_MARKED: dict[str, tuple[Op, tuple[int, ...]]] = {}


def apply_marked(op: Op, *inputs: Array) -> Array:
    """`op.apply(*inputs)` in float32."""
    return _jitted(op, tuple(map(jnp.ndim, inputs)))(*(jnp.asarray(x, jnp.float32) for x in inputs))


def marked_op(name: str, ranks: tuple[int, ...] | None = None) -> Op | None:
    """The op that a jit of this name runs. Any ranks that are given must agree: `vmap` changes them."""
    op, original_ranks = _MARKED.get(name, (None, None))
    return op if ranks in (None, original_ranks) else None


@cache
def _jitted(op: Op, ranks: tuple[int, ...]) -> Callable[..., Array]:
    def run(*inputs: Array) -> Array:
        return op.apply(*inputs)

    # The name is the same in every process, as JAX's persistent compilation cache needs.
    run.__name__ = f"{MARK}{op.kind}_{hashlib.sha256(repr((op, ranks)).encode()).hexdigest()[:12]}"
    _MARKED[run.__name__] = op, ranks
    return jax.jit(run)
