"""Looks at the program that a GPU would get, on a machine without one."""

import jax
import numpy as np
from jax.extend.core import Literal

# What a compiler can move a conversion past, or drop.
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "stop_gradient", "copy"}


def for_cuda(function, *args):
    """Its `call` runs that very program on the CPU."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    return jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=anywhere)(*args)


def lost_roundings(function, *args):
    """Where a float64 is cast to float32 and straight back. XLA for a GPU drops both casts."""
    found = []

    def walk(jaxpr, flags):
        """From which inputs were cast down from float64, to which outputs were."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        narrowed = {variable for variable, flag in zip(jaxpr.invars, flags, strict=True) if flag}
        rounded = set()

        def among(variables, marked):
            return [not isinstance(variable, Literal) and variable in marked for variable in variables]

        for equation in jaxpr.eqns:
            name, params, inputs = equation.primitive.name, equation.params, among(equation.invars, narrowed)
            outputs = [name in _MOVES and inputs[0]] * len(equation.outvars)
            if name == "reduce_precision":
                rounded.update(equation.outvars)
            elif name == "convert_element_type":
                if inputs[0] and params["new_dtype"] == np.float64:
                    found.append(str(equation.source_info.traceback))
                is_cast_down = (equation.invars[0].aval.dtype, params["new_dtype"]) == (
                    np.float64,
                    np.float32,
                )
                outputs = [inputs[0] or (is_cast_down and not among(equation.invars, rounded)[0])]
            elif platforms := params.get("branches_platforms"):
                outputs = walk(params["branches"][platforms.index(None)], inputs[1:])
            elif name in ("jit", "custom_jvp_call"):
                outputs = walk(params.get("jaxpr") or params["call_jaxpr"], inputs)
            narrowed.update(
                variable for variable, flag in zip(equation.outvars, outputs, strict=True) if flag
            )
        return among(jaxpr.outvars, narrowed)

    jaxpr = jax.make_jaxpr(function)(*args)
    walk(jaxpr, [False] * len(jaxpr.in_avals))
    return found
