"""Runs one node of a plan. The simulation and the integer model both get their values from here."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.devices import cpu_barrier
from qjax.graph.graph import Node
from qjax.graph.op import AccumulatingOp
from qjax.graph.target import Codes, Constants
from qjax.ops.tokens import RoundTokens
from qjax.readings.encoding import zero_point
from qjax.readings.model import is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors


def execute_integer(
    plan: Plan, node: Node, constants: Constants, zero_points: Tensors, tensors: Tensors
) -> tuple[Array, Array | None]:
    """The node's output, and its accumulator if it has one. Call it where 64-bit types are enabled."""
    site = plan.site(node, tensors)
    form = site.form
    inputs = [_codes(plan, name, tensors.get(name), zero_points) for name in node.inputs]
    scheme, view, zero = (
        plan.scheme(node.output),
        plan.made_as(node.output),
        zero_point(plan, zero_points, node.output),
    )
    constants = {**constants, "zero_point": zero if view is None or view.table is None else jnp.int32(0)}
    accumulator = None
    if isinstance(form, AccumulatingOp):
        accumulator = form.accumulate(site, constants, *inputs)
        result = form.finish(site, constants, accumulator)
    else:
        result = form.execute(site, constants, *inputs)
    if scheme is None:
        return (node.clipped(result) if is_float(result) else result), accumulator
    result = view.made(result, zero) if view else result
    if result.dtype != scheme.dtype or "limits" in constants:
        limits: Any = scheme.qmin, scheme.qmax
        if "limits" in constants:
            common = np.promote_types(result.dtype, scheme.dtype)
            result, limits = result.astype(common), constants["limits"].astype(common)
        result = jnp.clip(result, *limits).astype(scheme.dtype)
    # XLA would compute a residual sum, and all the sums before it, anew for each of its readers.
    return (cpu_barrier(result) if plan.graph.uses(node.output) > 1 else result), accumulator


def _codes(plan: Plan, tensor: str, values: Any, zero_points: Tensors) -> Codes:
    view = None if values is None else plan.read_as(tensor)
    return Codes(view.read(values) if view else values, zero_point(plan, zero_points, tensor))


def execute_float(node: Node, values: Mapping[str, Array]) -> Array:
    """The float form, fenced so that XLA compiles it alike whatever program it stands in."""
    inputs = lax.optimization_barrier({name: values[name] for name in node.inputs})
    if isinstance(node.op, RoundTokens):
        return lax.optimization_barrier(node.op.rounded(inputs[node.inputs[0]]))
    with jax.default_matmul_precision("highest"):
        return lax.optimization_barrier(node.apply({name: values[name] for name in node.reads} | inputs))
