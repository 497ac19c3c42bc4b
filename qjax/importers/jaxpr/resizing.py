"""Finds `jax.image.resize`, which would otherwise become dense layers with quantized weights."""

from functools import partial
from typing import Any

import jax

from qjax.importers.jaxpr.calls import called_jaxpr
from qjax.ops.resize import Resize


def linear_resize(equation: Any) -> Resize | None:
    """The op for a call that interpolates linearly between neighbouring pixels of a channels-last image.

    The method is not stored in a jaxpr, so the call is compared with one that is known to be linear.
    """
    if equation.params.get("name") != "_resize" or len(equation.invars) != 1 or len(equation.outvars) != 1:
        return None
    x, shape = equation.invars[0].aval, equation.outvars[0].aval.shape
    old, new = x.shape[1:-1], shape[1:-1]
    if len(shape) != x.ndim or not new or (shape[0], shape[-1]) != (x.shape[0], x.shape[-1]):
        return None
    if not all(isinstance(size, int) for size in (*old, *new)):
        return None
    enlarges = all(after >= before for before, after in zip(old, new, strict=True))
    for antialias in {False, enlarges}:  # it blurs only what shrinks
        resize = partial(jax.image.resize, shape=shape, method="linear", antialias=antialias)
        known = jax.make_jaxpr(resize)(jax.ShapeDtypeStruct(x.shape, x.dtype)).eqns[-1]
        if str(called_jaxpr(known)) == str(called_jaxpr(equation)):
            return Resize(new, mode="linear")
    return None
