"""Float nodes that read a quantized weight's codes, where dequantizing it would take most of the time."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.graph import Node
from qjax.kernels import few_rows
from qjax.kernels.few_rows import GroupedCodes
from qjax.native import layers
from qjax.native.call import call
from qjax.ops.dense import Dense
from qjax.ops.lookup import Lookup
from qjax.promotion import lifted
from qjax.readings.plan import Plan
from qjax.schemes import QuantParams, scaling
from qjax.schemes.packed import unpacked
from qjax.schemes.params import decode

# Beyond so many rows, a matrix product with the dequantized weight is faster.
_FEW_ROWS = 4
# A smaller weight is dequantized in no time.
_LEAST_WEIGHTS = 2**15
# The rows of a weight come in multiples of this, or its blocks would be too short to gain anything.
_LEAST_BLOCK = 8
# With one block, XLA would have no loop that keeps its scaling apart from the bias.
_LEAST_DEPTH = 64


def weight_read_as_codes(plan: Plan, node: Node, tensors: Any) -> str | None:
    """The name of the weight, if `execute_on_codes` takes this float node with inputs of these shapes."""
    if type(node.op) not in (Dense, Lookup):
        return None
    other, name = node.inputs[:2] if isinstance(node.op, Dense) else node.inputs[::-1]
    scheme = plan.scheme(name) if plan.graph.is_constant(name) else None
    if scheme is None or not scheme.uniform or scheme.offset or scheme.bits > 8 or scheme.group_columns > 1:
        return None
    shape, x = tensors[name].shape, tensors[other]
    if len(shape) != 2 or math.prod(shape) < _LEAST_WEIGHTS or scheme.granularity == "filter":
        return None
    if isinstance(node.op, Lookup):
        return name
    rows, block = math.prod(x.shape[:-1]), math.gcd(shape[0], scheme.group_size or 0)
    is_plain = block % _LEAST_BLOCK == 0 and shape[0] >= _LEAST_DEPTH
    return name if is_plain and isinstance(rows, int) and 0 < rows <= _FEW_ROWS else None


def execute_on_codes(node: Node, params: QuantParams, zero_points: Any, codes: Any, *others: Array) -> Array:
    """It is fenced as any float node is.

    `zero_points` are as an integer model stores them, if it does. `others` are the real values of the node's
    inputs but the weight.
    """
    scheme, (x, *bias) = params.scheme, lax.optimization_barrier(others)
    if isinstance(node.op, Lookup):
        return lax.optimization_barrier(node.clipped(_columns(node.op, params, unpacked(codes), x)))
    zero_points = jnp.asarray(scaling.centre(scheme), codes.dtype) if zero_points is None else zero_points
    scales, zero_points = (p.reshape(-1, *p.shape[-1:] or (1,)) for p in (params.scale, zero_points))
    weight = GroupedCodes(
        codes, lax.optimization_barrier(scales), zero_points, scheme.group_size or codes.shape[0]
    )
    (y,) = call(layers.few_rows(x, weight), lambda: (few_rows.product(x, weight),))
    return lax.optimization_barrier(node.clipped(y + lifted(bias[0], y.ndim) if bias else y))


def _columns(op: Lookup, params: QuantParams, codes: Array, ids: Array) -> Array:
    def chosen(table: Array) -> Array:
        if table.size == 1:
            return table
        columns = op.apply(table.reshape(-1, codes.shape[1]), ids.ravel()).T
        return columns.reshape(*table.shape[:-1], ids.size)

    own = QuantParams.tree_unflatten(params.scheme, [*map(chosen, (params.scale, params.zero_point))])
    return decode(lax.optimization_barrier(own), chosen(codes)).T.reshape(*ids.shape, len(codes))
