"""One call of the user's function as a jaxpr, with what the function changes in its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax.errors import QjaxError


class Call(NamedTuple):
    """`jaxpr` takes `arrays`, the leaves at `positions`. The first `parameters` leaves are the parameters'.

    `finish` turns its results into the function's outputs.
    """

    jaxpr: Any
    arrays: list[Any]
    positions: list[int]
    parameters: int
    finish: Callable[..., Any]


def traced_call(fn: Callable[..., Any], params: Any, args: Any, kwargs: Any) -> Call:
    """Leaves that are no arrays stay as they are, in the arguments and in the result."""
    given = params, args, kwargs
    leaves, tree = jax.tree.flatten(given)
    positions = [position for position, leaf in enumerate(leaves) if _is_array(leaf)]
    returned: list[Any] = []

    def flat(arrays: list[Any]) -> list[Any]:
        before = _filled(leaves, arrays)
        params, args, kwargs = copy = jax.tree.unflatten(tree, before)
        outputs = fn(params, *args, **kwargs)
        after = jax.tree.leaves(copy)
        changed = len(after) != len(before) or any(a is not b for a, b in zip(after, before, strict=True))
        returned[:] = jax.tree.flatten((outputs, copy if changed else None))
        return list(filter(_is_array, returned[0]))

    def finish(results: list[Any], write_back: bool) -> Any:
        outputs, changed = jax.tree.unflatten(returned[1], _filled(returned[0], results))
        if changed is not None and write_back:
            _write_back(given, changed)
        return outputs

    arrays = [leaves[position] for position in positions]
    return Call(jax.make_jaxpr(flat)(arrays), arrays, positions, len(jax.tree.leaves(params)), finish)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _filled(leaves: list[Any], arrays: list[Any]) -> list[Any]:
    rest = iter(arrays)
    return [next(rest) if _is_array(leaf) else leaf for leaf in leaves]


def _write_back(given: Any, changed: Any) -> None:
    """Flax NNX updates batch statistics and random streams in place, and the function only had a copy."""

    def is_module(node: Any) -> bool:
        return any(kind.__module__.startswith("flax.nnx") for kind in type(node).__mro__)

    old, new = (jax.tree.leaves(tree, is_leaf=is_module) for tree in (given, changed))
    if len(old) != len(new) or not any(map(is_module, old)):
        raise QjaxError("The function changes its arguments in place. Return the new values instead.")
    from flax import nnx

    for module, copy in zip(old, new, strict=True):
        if is_module(module):
            nnx.update(module, nnx.state(copy, nnx.Not(nnx.Param)))
