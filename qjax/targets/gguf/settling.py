"""What `quantize` does for this target, so that the simulation has the weights that the file will hold."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.errors import QjaxError, warn
from qjax.graph.deferred import Stored, derived
from qjax.graph.graph import Graph
from qjax.graph.weights import sources
from qjax.readings.model import Model, stored_constants
from qjax.readings.place import Settings
from qjax.readings.plan import Plan
from qjax.schemes import Scheme
from qjax.targets.gguf.decoder import BLOCKS, ROUTER, Decoder
from qjax.targets.gguf.vocabulary import vocabulary

_BESIDE_WEIGHTS = {"activations": "activations", "reads": "product_inputs", "cache": "cache"}
_BESIDE_WEIGHTS |= {"parameters": "constants"}
# What stands in for Q4_K has an offset in each block too.
_SMALL_BLOCKS = "Q4_1"
_NAMES_SHOWN = 3


def settle(
    model: Model, settings: Mapping[str, Settings], asked: Container[tuple[str, str]]
) -> dict[str, Settings]:
    """Refuses all that the writer would, and gives each weight a type whose blocks divide its rows."""
    decoder, weights, settled = Decoder(model.graph), stored_constants(model), dict(settings)
    for name, own in settings.items():
        for attribute, field in _BESIDE_WEIGHTS.items():
            if scheme := getattr(own, attribute):
                raise QjaxError(
                    f"The gguf target quantizes weights alone, but the recipe has {scheme.name} {field} at "
                    f"{name!r}. Leave `{field}` out, or use target='generic'."
                )
    check_biases(model)
    vocabulary(model.graph, decoder.settings(weights)[f"{decoder.architecture}.vocab_size"])
    replaced: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for module in decoder.modules.values():
        if module.is_norm:
            continue
        names, width = [node.name for node in module.nodes], weights[module.weights[0]].shape[0]
        wanted = used = module.type_of([settings[name].weights for name in names])
        if module.kind == ROUTER and (names[0], "weights") not in asked:
            used = module.float_type  # It is tiny, and an error in it sends a token to another expert.
        elif width % BLOCKS.get(wanted, 1):
            used = module.float_type if width % BLOCKS[_SMALL_BLOCKS] else _SMALL_BLOCKS
            replaced[wanted, width, used] += names
        if used != wanted:
            scheme = Scheme.parse(used.lower()) if used in BLOCKS else None
            settled |= {name: dataclasses.replace(settings[name], weights=scheme) for name in names}
    for (wanted, width, used), names in replaced.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        warn(
            f"{wanted.lower()} has blocks of {BLOCKS[wanted]}, which do not divide the width {width} of "
            f"{', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}. "
            f"{used.lower() if used in BLOCKS else used} is used there instead."
        )
    return settled


def check_biases(model: Model) -> None:
    decoder, weights = Decoder(model.graph), stored_constants(model)
    for module in decoder.modules.values():
        decoder.biases(module, weights)


def norm_biases(graph: Graph) -> set[str]:
    """The op has one, which is zero in these families."""
    return sources(graph, (node.inputs[2] for node in graph.live_nodes if node.op.kind == "rms_norm"))


def as_stored(plan: Plan, weights: Stored) -> Stored:
    """The weights, with the matrices that stay in float rounded to F16."""
    modules = (module for module in Decoder(plan.graph).modules.values() if module.float_type == "F16")
    floats = sources(plan.graph, (x for module in modules for x in module.weights if not plan.scheme(x)))
    return weights | {
        name: derived(partial(_rounded, name), weights[name], by_column=True) for name in floats
    }


def _rounded(name: str, weight: Array) -> Array:
    return jnp.asarray(to_float_type(name, weight, "F16").astype(np.float32))


def to_float_type(name: str, weight: Any, type_name: str) -> np.ndarray:
    values = np.asarray(weight)
    with np.errstate(over="ignore"):
        stored = values.astype({"F16": "<f2", "F32": "<f4"}[type_name])
    if np.isfinite(stored).all():
        return stored
    if not np.isfinite(values).all():
        raise QjaxError(f"Weight {name!r} holds NaN or infinity.")
    raise QjaxError(
        f"Weight {name!r} reaches {np.abs(values).max():g}, and overflows F16, which ends at 65504. "
        "Quantize it to q8_0, or save the model as .safetensors."
    )
