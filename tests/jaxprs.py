"""Looks inside traced programs."""

import jax
import jax.numpy as jnp


def equations(jaxpr):
    """Every equation, those of nested calls, loops and branches included."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(getattr(parameter, "jaxpr", parameter), "eqns"):
                yield from equations(parameter)


def float_primitives(function, *args):
    """The names of the primitives that read or write a float."""
    return {
        equation.primitive.name
        for equation in equations(jax.make_jaxpr(function)(*args))
        for variable in (*equation.invars, *equation.outvars)
        if jnp.issubdtype(variable.aval.dtype, jnp.inexact)
    }
