"""Runs one node of a plan. The simulation and the integer model both get their values from here."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.devices import cpu_barrier
from qjax.graph.graph import Node
from qjax.graph.op import AccumulatingOp, WeightedOp
from qjax.graph.target import Codes, Constants
from qjax.native import layers
from qjax.native.call import call
from qjax.ops.tokens import RoundTokens
from qjax.readings.encoding import zero_point
from qjax.readings.model import is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.readings.tiles import in_tiles


def execute_integer(
    plan: Plan,
    node: Node,
    constants: Constants,
    zero_points: Tensors,
    tensors: Tensors,
    keeps_sums: bool = True,
) -> tuple[Array, Array | None]:
    """The node's output, and its accumulator if it has one and `keeps_sums`.

    Call it where 64-bit types are enabled.
    """
    site = plan.site(node, tensors)
    scheme, view = plan.scheme(node.output), plan.made_as(node.output)
    zero = zero_point(plan, zero_points, node.output)
    constants = {**constants, "zero_point": zero if view is None or view.table is None else jnp.int32(0)}
    inputs = [_codes(plan, name, tensors.get(name), zero_points) for name in node.inputs]
    limits: Any = constants.get("limits", (scheme.qmin, scheme.qmax) if scheme else (0, 0))

    def clamped(result: Array) -> Array:
        result = view.made(result, zero) if view else result
        if scheme is None or (result.dtype == scheme.dtype and "limits" not in constants):
            return result
        if "limits" not in constants:
            return jnp.clip(result, *limits).astype(scheme.dtype)
        common = np.promote_types(result.dtype, scheme.dtype)
        return jnp.clip(result.astype(common), *limits.astype(common)).astype(scheme.dtype)

    def computed(*inputs: Codes) -> tuple[Array, ...]:
        if not isinstance(site.form, AccumulatingOp):
            return (clamped(site.form.execute(site, constants, *inputs)),)
        sums = site.form.accumulate(site, constants, *inputs)
        return (clamped(site.form.finish(site, constants, sums)), sums)[: 1 + keeps_sums]

    def in_xla() -> tuple[Array, ...]:
        if keeps_sums or not isinstance(node.op, WeightedOp):
            return computed(*inputs)
        x, *rest = inputs
        return (in_tiles(lambda tile: computed(x._replace(values=tile), *rest)[0], x.values),)

    launch = None if view else layers.product(site, constants, inputs, limits, keeps_sums)
    result, *sums = call(launch, in_xla)
    if scheme is None:
        result = node.clipped(result) if is_float(result) else result
    elif plan.graph.uses(node.output) > 1:
        # XLA would compute a residual sum, and all the sums before it, anew for each of its readers.
        result = cpu_barrier(result)
    return result, sums[0] if sums else None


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
