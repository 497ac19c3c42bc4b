"""Keeps an equation that no rule covers, in a form that runs at any input size."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from qjax.graph import jax_dims
from qjax.importers.jaxpr.calls import body_and_constants, called_jaxpr
from qjax.importers.jaxpr.writer import Writer, is_floating
from qjax.ops.opaque import Opaque


def write_opaque(w: Writer, equation: Any, *inputs: str) -> list[str]:
    """One node for each output. XLA computes the equation once."""
    names = sorted(_variables(list(equation.params.values())))
    sizes = tuple(w.variables[name] for name in names)
    # Constant indices stay out of the weights, which `jax.grad` needs to be floats.
    indices = {
        position: w.value(tensor)
        for position, tensor in enumerate(inputs)
        if w.is_constant(tensor) and not is_floating(equation.invars[position])
    }
    others = [tensor for position, tensor in enumerate(inputs) if position not in indices]
    outputs = []
    for index, output in enumerate(equation.outvars):
        run, shape = partial(_run_one_output, equation, index, indices, names), _stored_shape(output.aval)
        outputs.append(
            w.add(Opaque(equation.primitive.name, run, sizes, w.sizes(shape)), *others, shape=shape)
        )
    return outputs


def is_key(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _stored_shape(aval: Any) -> tuple[Any, ...]:
    """Graphs hold random keys as their integer data."""
    if not is_key(aval):
        return aval.shape
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype)).shape


def _run_one_output(
    equation: Any,
    index: int,
    indices: Mapping[int, Any],
    names: Sequence[str],
    sizes: Sequence[int],
    *others: Array,
) -> Array:
    rest = iter(others)
    inputs = [indices[i] if i in indices else next(rest) for i in range(len(equation.invars))]
    operands = as_operands(inputs, equation.invars)
    y = _run_equation(equation, dict(zip(names, sizes, strict=True)), operands)[index]
    if is_key(y):
        return jax.random.key_data(y)
    return y.astype(jnp.float32) if jnp.issubdtype(y.dtype, jnp.floating) else y


def as_operands(inputs: Sequence[Any], variables: Sequence[Any]) -> list[Array]:
    """A graph's tensors in the types of a jaxpr's variables."""
    return [
        jax.random.wrap_key_data(x, impl=jax.random.key_impl(jnp.zeros((), variable.aval.dtype)))
        if is_key(variable.aval)
        else jnp.asarray(x, variable.aval.dtype)
        for x, variable in zip(inputs, variables, strict=True)
    ]


def _run_equation(equation: Any, sizes: Mapping[str, int], operands: Sequence[Any]) -> Sequence[Any]:
    if (callee := called_jaxpr(equation)) is not None:
        return run_jaxpr(callee, sizes, *operands)
    if equation.primitive.name == "dim_as_value":
        return [jnp.asarray(jax_dims.evaluate(equation.params["dim"], sizes), equation.outvars[0].aval.dtype)]
    params = {name: _with_sizes(value, sizes) for name, value in equation.params.items()}
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def run_jaxpr(jaxpr: Any, sizes: Mapping[str, int], *arguments: Any) -> list[Any]:
    body, constants = body_and_constants(jaxpr)
    values = dict(zip((*body.constvars, *body.invars), (*constants, *arguments), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in body.eqns:
        values.update(
            zip(equation.outvars, _run_equation(equation, sizes, read(equation.invars)), strict=True)
        )
    return read(body.outvars)


def _with_sizes(value: Any, sizes: Mapping[str, int]) -> Any:
    """A primitive's parameter without symbolic dimensions. Inner jaxprs are traced again."""
    if not _variables(value):
        return value
    if is_symbolic_dim(value):
        return jax_dims.evaluate(value, sizes)
    if isinstance(value, ClosedJaxpr | Jaxpr):
        avals = [variable.aval for variable in body_and_constants(value)[0].invars]
        specs = [
            jax.ShapeDtypeStruct(_with_sizes(a.shape, sizes), a.dtype, weak_type=a.weak_type) for a in avals
        ]
        closed = jax.make_jaxpr(partial(run_jaxpr, value, sizes))(*specs)
        return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr
    items = [_with_sizes(item, sizes) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _variables(value: Any) -> set[str]:
    """The dimension variables anywhere in a primitive's parameter."""
    if is_symbolic_dim(value):
        return jax_dims.variables_of(value)
    if isinstance(value, ClosedJaxpr | Jaxpr):
        body = body_and_constants(value)[0]
        shapes = [getattr(variable.aval, "shape", ()) for variable in body.invars]
        return _variables([shapes, [list(equation.params.values()) for equation in body.eqns]])
    return set().union(*map(_variables, value)) if isinstance(value, tuple | list) else set()
