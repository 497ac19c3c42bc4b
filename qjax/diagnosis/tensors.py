"""What quantization does to each tensor, measured in one pass over the data."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.batching.batches import Batches
from qjax.batching.rows import examples_first
from qjax.graph.graph import Node
from qjax.graph.loops import Handover, enclosing_loops
from qjax.metrics.counted import powers, real_places, total
from qjax.programs import SMALL, program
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


def measure(sim: SimulatedModel, reference: Model, data: Batches) -> tuple[Statistics, int]:
    """The statistics of every real activation and quantized constant, and the number of examples."""
    specs = infer_specs(reference)
    names = tuple(name for name in sim.graph.activations if is_float(specs[name]))
    merged: Statistics = defaultdict(dict, jax.device_get(_measure_constants(sim, reference)))
    examples = 0
    for batch in track(data, "Measuring tensors", data.count):
        real = real_places(batch)
        for name, found in jax.device_get(_measure(sim, reference, batch.inputs, real, names)).items():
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


@program(static="names", quick=SMALL)
def _measure(
    sim: SimulatedModel, reference: Model, inputs: Tensors, real: Array, names: tuple[str, ...]
) -> Statistics:
    loops = enclosing_loops(sim.graph.nodes)

    def versions(inputs: Tensors) -> dict[Any, Array]:
        exact, simulated = reference.forward(inputs), simulate(sim, inputs)
        weights = simulated | constant_values(reference), simulated
        found: dict[Any, Array] = {}
        for name in names:
            node = sim.graph.producers.get(name)
            alone = [_alone(node, own, loops) if node else inputs[name] for own in weights]
            found |= {(name, index): x for index, x in enumerate((exact[name], *alone, simulated[name]))}
        return found

    keys: Any = [(name, index) for name in names for index in range(4)]
    values, qparams = over_batch(sim.graph, versions, inputs, keys), in_force(sim)[1]
    values = examples_first(reference, (name for name, _ in keys), values)
    return {
        name: _statistics(qparams.get(name), real, *values[4 * i : 4 * i + 4]) for i, name in enumerate(names)
    }


def _alone(node: Node, tensors: Tensors, loops: Mapping[str, tuple[str, ...]]) -> Array:
    """A node's float form on these tensors. In a loop, at every step."""
    if isinstance(node.op, Handover):  # it computes nothing
        return tensors[node.output]
    apply: Any = node.apply
    for index in reversed(loops[node.output]):
        apply = jax.vmap(apply, ({name: 0 if index in loops.get(name, ()) else None for name in node.reads},))
    return apply({name: tensors[name] for name in node.reads})


@program(quick=SMALL)
def _measure_constants(sim: SimulatedModel, reference: Model) -> Statistics:
    (floats, qparams), exact, whole = in_force(sim), constant_values(reference), jnp.ones(1, bool)
    return {
        name: _statistics(
            own, whole, exact[name], exact[name], floats[name], decode(own, encode(own, floats[name]))
        )
        for name, own in qparams.items()
        if sim.graph.is_constant(name)
    }


def _statistics(
    params: QuantParams | None, real: Array, exact: Array, local: Array, unrounded: Array, simulated: Array
) -> dict[str, Array]:
    """Of one tensor, computed four ways.

    `exact` is the float model's, and `local` its node's on simulated inputs. `unrounded` is the same with the
    quantized weights, which is what the quantizer is given; `simulated` is what it returns.
    """
    axes = tuple(range(max(exact.ndim, 2) - 1))
    found = {
        "accumulated": powers(exact, simulated, real),
        "local": powers(local, simulated, real),
        "float_lo": jnp.atleast_2d(exact).min(axes),
        "float_hi": jnp.atleast_2d(exact).max(axes),
        "lo": jnp.atleast_2d(simulated).min(axes),
        "hi": jnp.atleast_2d(simulated).max(axes),
    }
    if params is None:
        return found
    scheme, x = params.scheme, unrounded
    lo, hi, step = (scaling.spread(scheme, part, x.shape) for part in (*params.range, params.scale))
    # Within half a step of the range, a value is only rounded. A codebook's scale is no step.
    margin = step / 2 if scheme.uniform else (hi - lo) / 2 ** (scheme.bits + 1)
    clipped = (x < lo - margin) | (x > hi + margin)
    codes = encode(params, simulated).astype(jnp.int32).ravel() - scheme.qmin
    return found | {
        "clipped": jnp.stack([total(clipped, real), total(jnp.ones_like(clipped), real)]),
        "used": jnp.zeros(scheme.qmax - scheme.qmin + 1, jnp.uint8).at[codes].set(1),
    }
