"""The small floats and the codebook that have a short name, as the fields of a `Scheme`."""

from typing import Any

import ml_dtypes
import numpy as np

# Quantiles of a normal distribution, from QLoRA (Dettmers et al. 2023, arXiv 2305.14314, appendix E).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _small_float(dtype: Any) -> dict[str, Any]:
    """Every finite value of the type. Counted from zero, even places have even mantissas, so ties agree."""
    bits = ml_dtypes.finfo(dtype).bits
    values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)
    return {"bits": bits, "levels": tuple((np.unique(values[np.isfinite(values)]) + 0.0).tolist())}


NAMED_FORMATS: dict[str, dict[str, Any]] = {
    # Micikevicius et al. 2022, arXiv 2209.05433.
    "fp8-e4m3": _small_float(ml_dtypes.float8_e4m3fn),
    "fp8-e5m2": _small_float(ml_dtypes.float8_e5m2),
    # The OCP Microscaling Formats specification, version 1.0.
    "mxfp4": _small_float(ml_dtypes.float4_e2m1fn)
    | {"granularity": "group", "group_size": 32, "power_of_two": "exponent"},
    "nf4": {"bits": 4, "levels": _NF4, "granularity": "group", "group_size": 64},
}
