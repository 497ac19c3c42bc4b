"""The frequencies of rotary embeddings, and their scalings for long texts, as `transformers` has them."""

import math
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.limits import MAX_HEAD_SIZE

# The keys that each scaling takes beside `factor`.
_ORIGINAL = "original_max_position_embeddings"
_SCALINGS = {
    "default": (),
    "linear": (),
    "dynamic": (_ORIGINAL,),
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


class Rotation(NamedTuple):
    """`frequencies` are in radians a token. `factor` scales both queries and keys."""

    frequencies: np.ndarray
    factor: float
    window: int
    base: float
    scaling: str
    stretch: float = 1.0  # the scaling's factor
    original: float | None = None  # the window from before it


def read_rotation(checkpoint: Checkpoint, head_size: int, base: float, window: int) -> Rotation:
    """`base` is the family's default for `rope_theta`, and `window` the config's longest text."""
    config = checkpoint.config
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        raise QjaxError(f"{checkpoint.name} cannot turn heads of size {head_size} by {given!r:.80}.")
    options = {key: value for key, value in given.items() if value is not None}
    scaling = options.pop("rope_type", options.pop("type", "default"))
    for key in ("partial_rotary_factor", *["factor"] * (scaling == "default")):
        if options.get(key) == 1:
            del options[key]
    if not isinstance(scaling, str) or scaling not in _SCALINGS:
        raise QjaxError(
            f"{checkpoint.name} has the rope_type {scaling!r}. Supported: {', '.join(_SCALINGS)}."
        )
    if left := options.keys() - {"rope_theta", *["factor"] * (scaling != "default"), *_SCALINGS[scaling]}:
        raise QjaxError(
            f"{checkpoint.name} is a variant with {sorted(left)} in its {scaling} rotary scaling."
        )

    def number(key: str, default: Any = None) -> float:
        value = options.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise QjaxError(
                f"{key} in the rotary scaling of {checkpoint.name} must be positive, not {value!r}."
            )
        return value

    base = number("rope_theta", config.get("rope_theta", base))
    if base <= 1:
        raise QjaxError(f"rope_theta in the config of {checkpoint.name} must be more than 1, not {base!r}.")
    plain = 1 / np.float32(base) ** (np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size))
    if scaling in ("default", "dynamic"):  # which only sets in past the window
        return Rotation(plain, 1.0, window, base, "default")
    if scaling == "linear":
        stretch = number("factor")
        window = max(window, int(window * stretch))
        return Rotation(plain / np.float32(stretch), 1.0, window, base, scaling, stretch)
    original = number(_ORIGINAL, window) if _ORIGINAL not in config else checkpoint.setting(_ORIGINAL, 1)
    stretch, factor = number("factor", window / original if scaling == "yarn" else None), 1.0
    if scaling == "llama3":  # Grattafiori et al. 2024, arXiv 2407.21783
        low, high = number("low_freq_factor"), number("high_freq_factor")
        slowed = np.interp(original * plain / (2 * math.pi), [low, max(low, high)], [1, 0])
    else:  # Peng et al. 2023, arXiv 2309.00071
        low, high = (
            head_size * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in (number("beta_fast", 32), number("beta_slow", 1))
        )
        low, high = (math.floor(low), math.ceil(high)) if given.get("truncate", True) else (low, high)
        low, high = max(low, 0), min(high, head_size - 1)
        slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)

        def gain(weight: float) -> float:
            return 0.1 * weight * math.log(max(stretch, 1)) + 1

        has_both = options.get("mscale") and options.get("mscale_all_dim")
        usual = gain(number("mscale")) / gain(number("mscale_all_dim")) if has_both else gain(1)
        factor, window = number("attention_factor", usual), max(window, int(original * stretch))
    frequencies = (plain * (1 - slowed + slowed / stretch)).astype(np.float32)
    return Rotation(frequencies, factor, window, base, scaling, stretch, original)
