"""From a tensor to the bounds that its scales are to cover: its extremes, or what a scale rule says."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.errors import QjaxError
from qjax.programs import program
from qjax.schemes.rounding import to_float32
from qjax.schemes.scaling import blocks

if TYPE_CHECKING:
    from qjax.schemes.scheme import Scheme

# From `[values, *the scale's shape]` to their reach, which the largest level is to stand for, or `(lo, hi)`.
ScaleRule = str | Callable[[Array], Any]

SCALE_RULES: dict[str, Callable[[Array], Any]] = {
    "absmax": lambda values: jnp.abs(values).max(axis=0),
    # XNOR-Net (Rastegari et al. 2016, arXiv 1603.05279) and BitNet b1.58 (Ma et al. 2024, arXiv 2402.17764).
    "absmean": lambda values: jnp.abs(values).mean(axis=0),
}


@program(static="scheme", shared=True)
def observe(scheme: "Scheme", x: Array) -> tuple[Array, Array]:
    """The bounds of each set of values that share a scale."""
    rule, size = scheme.scale_rule, scheme.group_size
    if rule is None:
        if scheme.granularity == "token":
            return x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        values = blocks(scheme, x)
        return values.min(axis=0), values.max(axis=0)
    if size and x.ndim >= 2 and x.shape[-2] > size and (short := x.shape[-2] % size):
        # Padding would count in a mean.
        parts = observe(scheme, x[..., :-short, :]), observe(scheme, x[..., -short:, :])
        return jax.tree.map(lambda *own: jnp.concatenate(own), *parts)
    values = jnp.moveaxis(x, -1, 0)[..., None] if scheme.granularity == "token" else blocks(scheme, x)
    return _by_rule(rule if callable(rule) else SCALE_RULES[rule], lax.stop_gradient(values))


def _by_rule(rule: Callable[[Array], Any], values: Array) -> tuple[Array, Array]:
    """In float64, so that a sum does not depend on how the tensor is laid out."""
    with jax.enable_x64(True):
        found = rule(values.astype(jnp.float64))
        bounds = found if isinstance(found, tuple | list) else (-jnp.abs(found), jnp.abs(found))
        # One number would do for all, but is more likely a forgotten axis.
        shapes = [jnp.shape(bound) for bound in bounds if not isinstance(bound, int | float)]
        is_constant = isinstance(found, int | float)
        if len(bounds) != 2 or (not is_constant and any(shape != values.shape[1:] for shape in shapes)):
            raise QjaxError(
                f"For values of shape {values.shape}, a scale rule must return a reach or a pair (lo, hi) of "
                f"shape {values.shape[1:]}, not {jax.tree.map(jnp.shape, found)}. Reduce over axis 0."
            )
        lo, hi = (to_float32(jnp.full(values.shape[1:], bound, jnp.float64)) for bound in bounds)
    return lo, hi
