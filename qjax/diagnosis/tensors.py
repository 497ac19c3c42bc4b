"""What quantization does to each tensor, measured in one pass over the data."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.batching.batches import Batches
from qjax.diagnosis.noise import powers, total, unpadded
from qjax.progress import track
from qjax.readings.model import Model, constant_values, infer_specs, is_float
from qjax.readings.reading import Tensors, over_batch
from qjax.readings.simulated import SimulatedModel, in_force, simulate
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import decode, encode

# By tensor, then by statistic: one of `_MERGE`'s keys.
Statistics = dict[str, dict[str, Any]]

_MERGE: dict[str, np.ufunc] = {
    "accumulated": np.add,  # signal and noise against the float model
    "local": np.add,  # the same against the float node on the simulated inputs
    "clipped": np.add,  # how many values were clipped, and how many there were
    "float_lo": np.minimum,  # by channel, as are the next three
    "float_hi": np.maximum,
    "lo": np.minimum,
    "hi": np.maximum,
    "used": np.maximum,  # by code
}


class _Versions(NamedTuple):
    """One tensor, computed four ways."""

    exact: Array  # by the float model
    local: Array  # by the float model's node, from simulated inputs
    unrounded: Array  # likewise, with the quantized weights: what the quantizer is given
    simulated: Array


def measure(sim: SimulatedModel, reference: Model, data: Batches) -> tuple[Statistics, int]:
    """The statistics of every real activation and quantized constant, and the number of examples."""
    specs = infer_specs(reference)
    names = tuple(name for name in sim.graph.activations if is_float(specs[name]))
    merged: Statistics = defaultdict(dict, jax.device_get(_measure_constants(sim, reference)))
    examples = 0
    for batch in track(data, "Measuring tensors", data.count):
        counted = unpadded(batch)
        for name, found in jax.device_get(_measure(sim, reference, batch.inputs, counted, names)).items():
            for key, value in found.items():
                merged[name][key] = _merge(key, merged[name].get(key), value.astype(np.float64))
        examples += batch.size
    return dict(merged), examples


def _merge(key: str, old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    if old is None:
        return new
    if old.shape != new.shape:  # a last axis that is free holds no channels
        old, new = (_MERGE[key].reduce(x, keepdims=True) for x in (old, new))
    return _MERGE[key](old, new)


@jax.jit(static_argnames="names")
def _measure(
    sim: SimulatedModel, reference: Model, inputs: Tensors, counted: Array, names: tuple[str, ...]
) -> Statistics:
    def versions(inputs: Tensors) -> dict[Any, Array]:
        exact, simulated = reference.forward(inputs), simulate(sim, inputs)
        float_weights = simulated | constant_values(reference)
        found: dict[Any, Array] = {}
        for name in names:
            node = sim.graph.producers.get(name)
            computed = [node.apply(own) if node else inputs[name] for own in (float_weights, simulated)]
            four = (exact[name], *computed, simulated[name])
            found |= {(name, field): x for field, x in zip(_Versions._fields, four, strict=True)}
        return found

    keys: Any = [(name, field) for name in names for field in _Versions._fields]
    values, qparams = (
        dict(zip(keys, over_batch(sim.graph, versions, inputs, keys), strict=True)),
        in_force(sim)[1],
    )
    return {
        name: _statistics(
            _Versions(*(values[name, field] for field in _Versions._fields)), qparams.get(name), counted
        )
        for name in names
    }


@jax.jit
def _measure_constants(sim: SimulatedModel, reference: Model) -> Statistics:
    (floats, qparams), exact = in_force(sim), constant_values(reference)
    return {
        name: _statistics(
            _Versions(exact[name], exact[name], floats[name], decode(own, encode(own, floats[name]))),
            own,
            counted=jnp.ones(1, bool),
        )
        for name, own in qparams.items()
        if sim.graph.is_constant(name)
    }


def _statistics(tensor: _Versions, params: QuantParams | None, counted: Array) -> dict[str, Array]:
    exact, simulated = (jnp.atleast_2d(x) for x in (tensor.exact, tensor.simulated))
    axes = tuple(range(exact.ndim - 1))
    found = {
        "accumulated": powers(tensor.exact, tensor.simulated, counted),
        "local": powers(tensor.local, tensor.simulated, counted),
        "float_lo": exact.min(axes),
        "float_hi": exact.max(axes),
        "lo": simulated.min(axes),
        "hi": simulated.max(axes),
    }
    if params is None:
        return found
    scheme, x = params.scheme, tensor.unrounded
    lo, hi, step = (scaling.spread(scheme, part, x.shape) for part in (*params.range, params.scale))
    # Within half a step of the range, a value is only rounded. A codebook's scale is no step.
    margin = step / 2 if scheme.uniform else (hi - lo) / 2 ** (scheme.bits + 1)
    clipped = (x < lo - margin) | (x > hi + margin)
    codes = encode(params, tensor.simulated).astype(jnp.int32).ravel() - scheme.qmin
    return found | {
        "clipped": jnp.stack([total(clipped, counted), total(jnp.ones_like(clipped), counted)]),
        "used": jnp.zeros(scheme.qmax - scheme.qmin + 1, jnp.uint8).at[codes].set(1),
    }
