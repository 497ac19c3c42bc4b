"""Named recipes. A preset is data: the fields of a `Recipe`."""

import re
from collections.abc import Mapping
from typing import Any

from qjax.errors import unknown
from qjax.schemes.scheme import Scheme, modified_fields

_MINDSPORE = Scheme(rounding="half_away", zero_point_first=True)
_MINDSPORE_FILTERS = _MINDSPORE.replace(symmetric=False, granularity="filter")

PRESETS: dict[str, dict[str, Any]] = {
    "w8a8": {},
    "w8a16": {"activations": "int16", "ranges": "minmax"},
    "w4a8": {"weights": "int4", "edge_bits": 8, "ranges": "percentile", "methods": ("gptq",)},
    "w4a4": {
        "weights": "int4",
        "activations": "uint4",
        "edge_bits": 8,
        "ranges": "fisher",
        "methods": ("equalize", "gptq"),
    },
    "transformer-w8a8": {
        "activations": None,
        "product_inputs": "uint8",
        "ranges": "mse",
        "methods": ("smooth",),
    },
    "transformer-integer": {
        "activations": "int16",
        "product_inputs": "uint8",
        "ranges": "mse",
        "methods": ("smooth",),
    },
    # For decoders. Weights alone, in the block types of llama.cpp.
    "gguf-q8_0": {"target": "gguf", "weights": "q8_0", "activations": None, "ranges": "minmax"},
    "gguf-q4_0": {
        "target": "gguf",
        "weights": "q4_0",
        "activations": None,
        "ranges": "minmax",
        "overrides": {"lm_head": {"weights": "q8_0"}},
        "methods": ({"gptq": {"samples": 64}},),
    },
    "decoder-w8a8": {
        "activations": None,
        "product_inputs": "uint8",
        "cache": "uint8",
        "select": {"skip": ("matmul",)},
        "ranges": "mse",
        "methods": ("rotate",),
    },
    "decoder-w4a4": {
        "weights": "int4",
        "activations": None,
        "product_inputs": "uint4/token",
        "cache": "uint4/token",
        "edge_bits": 8,
        "ranges": "minmax",
        "methods": ("rotate", {"gptq": {"samples": 32}}),
    },
    # The network quantizer of Arm NN 20.08.
    "armnn": {
        "weights": "QAsymmU8/tensor",
        "activations": "QAsymmU8",
        "state": None,
        "constants": "QAsymmU8",
        "ranges": "static",
        "keep_input_range": ("average_pool", "resize"),
        "bias_bits": 32,
        "fold_batch_norm": False,
        "fuse_activations": False,
    },
    # The two modes of MindSpore Lite's converter in 2020. Importers turn global pooling into a mean.
    "mindspore": {
        "weights": _MINDSPORE_FILTERS.replace(narrow=True),
        "activations": _MINDSPORE.replace(narrow=True),
        "state": None,
        "ranges": {"kl": {"two_pass": True, "clip_edges": True}},
        "select": {
            "kinds": (
                *("conv", "dense", "matmul", "add", "max_pool", "average_pool", "mean"),
                *("concat", "reshape", "transpose", "identity", "elementwise"),
            ),
            "skip": ("transposed_conv",),
        },
    },
    "mindspore-weights": {
        "weights": _MINDSPORE_FILTERS.replace(signed=False),
        "activations": None,
        "constants": "weights",
        "ranges": "minmax",
        "select": {"kinds": ("conv", "dense", "matmul", "multiply"), "channel_threshold": 16},
    },
}


def preset_fields(name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The preset's fields, with `changes` in their place."""
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    preset = PRESETS[name]
    return preset | {field: _changed(field, preset.get(field), change) for field, change in changes.items()}


def _changed(field: str, own: Any, change: Any) -> Any:
    """A policy changes key by key. A scheme that has no short name takes just the width and sign of one."""
    if field == "select" and own and isinstance(change, Mapping):
        return {**own, **change}
    if isinstance(own, Scheme) and isinstance(change, str) and re.fullmatch(r"u?int\d+(/.*)?", change):
        named = Scheme.parse(change)
        grid = {"bits": named.bits, "signed": named.signed, "narrow": own.narrow and named.signed}
        return own.replace(**grid | modified_fields(change))
    return change
