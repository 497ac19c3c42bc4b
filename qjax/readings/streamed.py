"""Ranges and codes for a model with deferred weights, found for one part of one weight at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.devices import check_devices
from qjax.graph.deferred import Deferred, OnDemand
from qjax.programs import program
from qjax.readings import encoding
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.model import Model, stored_constants
from qjax.readings.plan import Plan
from qjax.schemes import QuantParams, Scheme
from qjax.schemes.packed import Packed, unpacked
from qjax.schemes.params import encode, make_valid, values_of

_pack = program(Packed.of, static="bits")


def observe(scheme: Scheme, weight: Any) -> tuple[np.ndarray, np.ndarray]:
    """`scheme.observe(weight)`."""
    if not isinstance(weight, Deferred):
        return jax.device_get(scheme.observe(weight))
    by_column = scheme.granularity in ("channel", "group")
    parts = weight.parts() if by_column or not scheme.scale_rule else [slice(None)]
    lows, highs = zip(*(jax.device_get(scheme.observe(weight.read(part))) for part in parts), strict=True)
    if by_column:
        return np.concatenate(lows, -1), np.concatenate(highs, -1)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def of_columns(params: QuantParams, columns: slice) -> QuantParams:
    return jax.tree.map(lambda x: x[..., columns] if x.ndim and x.shape[-1] > 1 else x, params)


def codes_of(params: QuantParams, weight: Deferred) -> Array:
    parts = [encode(of_columns(params, at), weight.read(at)).block_until_ready() for at in weight.parts()]
    return jnp.concatenate(parts, -1)


def packed(scheme: Scheme, codes: Array) -> Array | Packed:
    return jax.block_until_ready(_pack(codes, scheme.bits)) if scheme.bits < 8 else codes


def from_codes(params: QuantParams, codes: Array) -> Deferred:
    """A weight that rounds to these codes, and is held as those."""
    held = packed(params.scheme, codes)
    return Deferred(codes.shape, lambda at: values_of(of_columns(params, at), unpacked(held)[..., at]))


def apart(plan: Plan, constants: Mapping[str, Any]) -> tuple[list[str], Plan]:
    """The deferred weights that no integer node reads, and the plan for all that remains."""
    read = {name for node in plan.graph.live_nodes if node.name in plan.integer_nodes for name in node.inputs}
    names = [name for name in plan.schemes if isinstance(constants.get(name), Deferred) and name not in read]
    return names, plan.replace(
        schemes={name: plan.schemes[name] for name in plan.schemes if name not in names}
    )


def in_force(plan: Plan, ranges: ParamsByTensor, model: Model) -> ParamsByTensor:
    """`encoding.derive_qparams`. Valid ranges are not copied, since those of small groups are large."""
    check_devices(ranges)
    names, rest = apart(plan, constants := stored_constants(model))

    def valid(params: QuantParams) -> QuantParams:
        return jax.tree.map(
            lambda old, new: old if np.array_equal(old, new) else new, params, make_valid(params)
        )

    qparams = encoding.derive_qparams(rest, ranges, OnDemand(constants))
    return qparams | {name: valid(ranges[name]) for name in names}
