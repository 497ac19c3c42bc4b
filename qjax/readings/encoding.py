"""From float weights and ranges to codes, multipliers and tables.

The simulation does this on every call and `lower` does it once, with these same functions.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.graph import Node
from qjax.graph.op import WeightedOp
from qjax.graph.target import Constants, Operand, Site
from qjax.programs import program
from qjax.readings.accumulators import fit_accumulator
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import encode, make_valid
from qjax.schemes.storage_class import StorageClass

ParamsByTensor = dict[str, QuantParams]


def as_in(plan: Plan, qparams: ParamsByTensor) -> ParamsByTensor:
    """With their limits as data, wherever the plan has a stand-in for their scheme."""
    return {
        name: own._as_data() if isinstance(plan.scheme(name), StorageClass) else own
        for name, own in qparams.items()
    }


def with_schemes(plan: Plan, qparams: ParamsByTensor) -> ParamsByTensor:
    """Undoes `as_in`, given the real plan."""
    return {
        name: QuantParams.tree_unflatten(plan.schemes[plan.owner(name)], jax.tree.leaves(own))
        if isinstance(own.scheme, StorageClass)
        else own
        for name, own in qparams.items()
    }


def biased_nodes(plan: Plan) -> list[tuple[Node, WeightedOp]]:
    """The nodes whose bias is added to an integer accumulator."""
    return [
        (node, node.op)
        for node in plan.graph.live_nodes
        if isinstance(node.op, WeightedOp) and len(node.inputs) == 3 and node.name in plan.integer_nodes
    ]


def operands(
    plan: Plan, node: Node, qparams: Mapping[str, QuantParams], data: Mapping[str, Array]
) -> list[Operand]:
    """The inputs on the grids that `plan.site` has for them. `data` holds codes where they are quantized."""

    def operand(name: str) -> Operand:
        params, codes, view = qparams.get(name), data.get(name), plan.read_as(name)
        if view and params:
            params, codes = view.params(params), None if codes is None else view.read(codes)
        return Operand(params, codes)  # type: ignore[arg-type]

    return [operand(name) for name in node.inputs]


def encode_activation(plan: Plan, tensor: str, params: QuantParams, x: Array) -> Array:
    """A runtime has no quantizer but that of a grid, so there floats go the way of a kernel's result."""
    view = None if plan.target.unrestricted else plan.made_as(tensor)
    return view.encode(params, x) if view else encode(params, x)


def derive_qparams(plan: Plan, ranges: ParamsByTensor, floats: Mapping[str, Array]) -> ParamsByTensor:
    """The parameters in force for every quantized tensor; differentiable in `ranges`.

    They are the stored ones, unless those are invalid, the target prescribes others, or a weight's scale is
    so small that the bias, or under a limit the whole sum, would not fit its accumulator.
    """
    ranges = {name: lax.stop_gradient(own) if name in plan.pinned else own for name, own in ranges.items()}
    qparams = {name: make_valid(ranges[name]) for name in plan.schemes}
    for node in plan.graph.live_nodes:
        if fixed := plan.fixed_output(node):
            qparams[node.output] = QuantParams(plan.schemes[node.output], *fixed)
    qparams |= {name: qparams[source] for name, source in plan.tied.items()}
    qparams |= {name: qparams[owner] for name, owner in plan.shared.items()}
    for node, op in biased_nodes(plan):
        _, weight, bias = node.inputs
        known = lax.stop_gradient(operands(plan, node, qparams, {bias: floats[bias]}))
        floor = op.min_weight_scale(plan.site(node), known, floats[weight].shape)
        floor = floor * np.float32(1 / view.unit) if (view := plan.read_as(weight)) else floor
        per_tensor = ranges[weight].scale.ndim == 0
        qparams[weight] = make_valid(ranges[weight], floor.max() if per_tensor else floor)
    for node in plan.graph.live_nodes:
        if (bits := plan.accumulator_limits.get(node.name)) and isinstance(node.op, WeightedOp):
            weight = node.inputs[1]
            known = operands(plan, node, qparams, {name: floats[name] for name in node.inputs[2:]})
            known[1] = Operand(qparams[weight], floats[weight])
            qparams[weight] = fit_accumulator(node.op, plan.site(node), known, bits, plan.read_as(weight))
    return qparams


def encode_constants(
    plan: Plan, qparams: ParamsByTensor, floats: Tensors, keys: Mapping[str, Array]
) -> Tensors:
    """Each constant that a node reads, as an integer model holds it: codes, a bias's integers, or floats."""
    qparams, floats = lax.stop_gradient((qparams, floats))
    stored = {
        name: encode(qparams[name], floats[name], keys.get(name)) if name in qparams else floats[name]
        for name in read_constants(plan)
    }
    return with_integer_biases(plan, qparams, stored)


def read_constants(plan: Plan) -> list[str]:
    read = [*(name for node in plan.graph.live_nodes for name in node.reads), *plan.graph.outputs]
    return [name for name in dict.fromkeys(read) if plan.graph.is_constant(name)]


def with_integer_biases(plan: Plan, qparams: ParamsByTensor, stored: Tensors) -> Tensors:
    stored = dict(stored)
    for node, op in biased_nodes(plan):
        with jax.enable_x64(True):
            stored[node.inputs[2]] = op.encode_bias(plan.site(node), operands(plan, node, qparams, stored))
    return stored


def derive_constants(plan: Plan, qparams: ParamsByTensor, stored: Tensors) -> dict[str, Constants]:
    """What each integer node needs beside its inputs, by node name."""
    qparams = lax.stop_gradient(qparams)
    constants = {}
    for node in plan.graph.live_nodes:
        if node.name not in plan.integer_nodes:
            continue
        site, output = plan.site(node), qparams.get(node.output)
        made = view.params(qparams[node.output]) if (view := plan.made_as(node.output)) else output
        prepare: Any = site.form.prepare
        if isinstance(node.op, WeightedOp):  # without its name, a layer is traced once for all that are alike
            prepare, site = _prepare, dataclasses.replace(site, name="")
        with jax.enable_x64(True):
            own = prepare(site, operands(plan, node, qparams, stored), made)
        if output is not None and node.clip is not None:
            own["limits"] = encode(output, jnp.asarray(node.clip, jnp.float32))
        # Without the barrier, XLA recomputes a table or a multiplier for every element that uses it.
        constants[node.name] = lax.optimization_barrier(own)
    return constants


@program(static="site")
def _prepare(site: Site, operands: list[Operand], output: QuantParams) -> Constants:
    return site.form.prepare(site, operands, output)


def integer_zero_points(qparams: ParamsByTensor) -> Tensors:
    """The zero points that vary, as integers unless they stand for offsets. Symmetric schemes have none."""
    return {
        name: lax.stop_gradient(params.zero_point).astype(
            np.float32 if params.scheme.offset else params.scheme.dtype
        )
        for name, params in qparams.items()
        if not params.scheme.symmetric
    }


def zero_point(plan: Plan, zero_points: Tensors, tensor: str) -> Array:
    """A tensor's zero point as int32; 0 if it is not quantized."""
    scheme = plan.scheme(tensor)
    if scheme is None or scheme.symmetric:
        return jnp.asarray(scaling.centre(scheme) if scheme else 0, jnp.int32)
    return zero_points[plan.owner(tensor)].astype(jnp.int32)
