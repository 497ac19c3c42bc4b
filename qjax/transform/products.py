"""Runs a jaxpr as it stands, but hands each matrix product and convolution to a hook.

All else keeps its types, its random numbers, its derivative rules and its checkpoints.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, jaxprs_in_params

from qjax.graph.op import WeightedOp
from qjax.importers.jaxpr.calls import body_and_constants, called_jaxpr, equations, scan_operands
from qjax.importers.jaxpr.control import MAX_STACKED_LAYERS
from qjax.ops.marked import marked_op
from qjax.promotion import lifted
from qjax.training.backward import Layout

_PRODUCTS = ("dot_general", "conv_general_dilated")
_MOVING = ("transpose", "reshape", "squeeze", "slice", "broadcast_in_dim", "sharding_constraint")


@dataclass(frozen=True)
class Value:
    """An array, and where it comes from.

    Attributes:
        live: whether it depends on the examples. Random keys do not count.
        leaves: the paths of the parameters that it is made of, if it is not live.
        master: a weight as it was before a cast to a narrower float, which is what its codes come from.
    """

    array: Any
    live: bool = False
    leaves: frozenset[str] = frozenset()
    master: Any = None

    def entry(self, index: int) -> "Value":
        return replace(
            self, array=self.array[index], master=None if self.master is None else self.master[index]
        )


class Product(NamedTuple):
    """`function(x, w)`. If only one operand is live, that is `x`."""

    function: Callable[[Array, Array], Array]
    x: Value
    w: Value
    layout: Layout
    bias: Any = None  # added outside the function, so that its gradient is never rounded

    def finish(self, y: Array) -> Array:
        return y if self.bias is None else y + lifted(self.bias, y.ndim)


# From a product and a random key to its result, and to the bounds that were seen there, by name.
Hook = Callable[[Product, Array], tuple[Array, dict[str, Any]]]


class Interpreter:
    """What the hook sees is a pair of bounds by name. Those of one name, or of a loop, are joined."""

    def __init__(self, hook: Hook, key: Array) -> None:
        self.hook, self.key = hook, key
        self.seen: dict[str, Any] = {}
        self._count = 0

    def run(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        body, constants = body_and_constants(jaxpr)
        values = dict(zip((*body.constvars, *body.invars), (*map(Value, constants), *inputs), strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [Value(atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for equation in body.eqns:
            with equation.ctx.manager:
                values.update(
                    zip(equation.outvars, self._equation(equation, read(equation.invars)), strict=True)
                )
        return read(body.outvars)

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, is_live = equation.primitive.name, any(x.live for x in inputs)
        if product := is_live and _product(equation, inputs):
            result, seen = self.hook(product, self._fresh_key())
            self._note(seen)
            return [Value(result, live=True)]
        inner = [] if not is_live else jaxprs_in_params(equation.params)
        if any(step.primitive.name in _PRODUCTS for jaxpr in inner for step in equations(jaxpr)):
            if name == "scan":
                return self._scan(equation, inputs)
            if name == "cond":
                return self._cond(equation, inputs)
            if name.startswith(("checkpoint", "remat")):
                return self._checkpoint(equation, inputs)
            if not name.startswith("custom_") and (callee := called_jaxpr(equation)) is not None:
                return self.run(callee, inputs)
        leaves = frozenset[str]().union(*(x.leaves for x in inputs if not is_live))
        results = [Value(y, is_live, leaves) for y in _bind(equation, *(x.array for x in inputs))]
        if leaves and name == "convert_element_type" and jnp.issubdtype(results[0].array.dtype, jnp.floating):
            source = inputs[0]
            is_master = source.master is None and source.array.dtype == jnp.float32
            return [replace(results[0], master=source.array if is_master else source.master)]
        if leaves and name in _MOVING and inputs[0].master is not None:
            return [replace(results[0], master=_bind(equation, inputs[0].master)[0])]
        return results

    def _fresh_key(self) -> Array:
        self._count += 1
        return jax.random.fold_in(self.key, self._count)

    def _note(self, seen: dict[str, Any]) -> None:
        for name, (lo, hi) in seen.items():
            low, high = self.seen.get(name, (lo, hi))
            self.seen[name] = jnp.minimum(lo, low), jnp.maximum(hi, high)

    def _nested(self, jaxpr: Any, inputs: Sequence[Value], key: Array) -> tuple[list[Any], dict[str, Any]]:
        """For use inside one of JAX's transformations, which only lets results out."""
        inner = Interpreter(self.hook, key)
        return [y.array for y in inner.run(jaxpr, inputs)], inner.seen

    def _checkpoint(self, equation: Any, inputs: list[Value]) -> list[Value]:
        key = self._fresh_key()

        def run(arrays: list[Any]) -> Any:
            given = [replace(x, array=array) for x, array in zip(inputs, arrays, strict=True)]
            return self._nested(equation.params["jaxpr"], given, key)

        recomputed = jax.checkpoint(
            run, prevent_cse=bool(equation.params["prevent_cse"]), policy=equation.params["policy"]
        )
        results, seen = recomputed([x.array for x in inputs])
        self._note(seen)
        return [Value(y, live=True) for y in results]

    def _cond(self, equation: Any, inputs: list[Value]) -> list[Value]:
        """Every branch runs, as under `vmap`, so that each layer is seen."""
        results = [self.run(branch, inputs[1:]) for branch in equation.params["branches"]]
        columns = ([jnp.asarray(y.array) for y in column] for column in zip(*results, strict=True))
        return [Value(lax.select_n(inputs[0].array, *column), live=True) for column in columns]

    def _scan(self, equation: Any, inputs: list[Value]) -> list[Value]:
        body, length, reverse = (equation.params[name] for name in ("jaxpr", "length", "reverse"))
        fixed, carry, series = scan_operands(equation, inputs)
        carry = [Value(x.array, live=True) for x in carry]
        if length <= MAX_STACKED_LAYERS and any(x.leaves and x.array.ndim > 2 for x in series):
            # A stack of layers, each with ranges of its own.
            rows = {}
            for step in range(length)[:: -1 if reverse else 1]:
                results = self.run(body, [*fixed, *carry, *(x.entry(step) for x in series)])
                carry, rows[step] = results[: len(carry)], [y.array for y in results[len(carry) :]]
            columns = zip(*(rows[step] for step in range(length)), strict=True)
            return [*carry, *(Value(jnp.stack(column), live=True) for column in columns)]

        def one_step(carried: list[Any], given: tuple[list[Any], Array]) -> tuple[list[Any], Any]:
            entries = (Value(array, x.live, x.leaves) for x, array in zip(series, given[0], strict=True))
            results, seen = self._nested(
                body, [*fixed, *(Value(x, live=True) for x in carried), *entries], given[1]
            )
            return results[: len(carried)], (results[len(carried) :], seen)

        given = [x.array for x in series], jax.random.split(self._fresh_key(), length)
        options = {"reverse": reverse, "unroll": equation.params["unroll"]}
        last, (stacked, seen) = lax.scan(one_step, [x.array for x in carry], given, **options)
        self._note(
            {name: (lo.min(axis=0), hi.max(axis=0) + 0 * hi.sum(axis=0)) for name, (lo, hi) in seen.items()}
        )
        return [Value(y, live=True) for y in (*last, *stacked)]


def _bind(equation: Any, *arrays: Any) -> list[Any]:
    results = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def _product(equation: Any, inputs: list[Value]) -> Product | None:
    name, params = equation.primitive.name, equation.params
    is_layer = isinstance(marked_op(params.get("name", "")), WeightedOp) and len(equation.outvars) == 1
    if not (is_layer or name in _PRODUCTS) or not jnp.issubdtype(
        equation.outvars[0].aval.dtype, jnp.floating
    ):
        return None
    (a, b, *bias), rank = inputs, equation.outvars[0].aval.ndim
    swapped = not a.live

    def function(x: Array, w: Array) -> Array:
        zeros = (jnp.zeros(value.array.shape, value.array.dtype) for value in bias)
        return _bind(equation, *((w, x) if swapped else (x, w)), *zeros)[0]

    if is_layer:  # of `qjax.nn`
        layout = Layout.channels_last(a.array.ndim, b.array.ndim)
    elif name == "dot_general":
        layout = _dot_layout(params["dimension_numbers"], (a.array.ndim, b.array.ndim), swapped)
    else:
        x_axes, w_axes, y_axes = params["dimension_numbers"]
        layout = Layout((x_axes[1],), (*w_axes[2:], w_axes[1]), (w_axes[0],), (y_axes[1],), window=rank - 2)
    return Product(function, *((b, a) if swapped else (a, b)), layout, *(value.array for value in bias))


def _dot_layout(numbers: Any, ranks: tuple[int, int], swapped: bool) -> Layout:
    summed, batch = numbers
    free = [[axis for axis in range(ranks[i]) if axis not in (*summed[i], *batch[i])] for i in (0, 1)]
    x, w = (1, 0) if swapped else (0, 1)
    pairs = sorted(zip(summed[x], summed[w], strict=True))
    first = len(batch[0]) + (0 if swapped else len(free[0]))
    x_summed, w_summed = (tuple(pair[i] for pair in pairs) for i in (0, 1))
    return Layout(x_summed, w_summed, (*batch[w], *free[w]), tuple(range(first, first + len(free[w]))))
