"""The scales and inputs on which LiteRT's reference kernels abort the process, and report nothing."""

from collections.abc import Sequence

import numpy as np

from qjax.errors import QjaxError
from qjax.targets.litert.forms import headroom

# The 8-bit softmax aborts once a row's sum of exp(x - max) reaches this.
SOFTMAX_SUM_LIMIT = 512


def check_add(scales: Sequence[float], output_scale: float, wide: bool) -> None:
    """The multiplier from twice the larger scale to the output's must stay below 1."""
    if (ratio := max(scales) / output_scale) >= 2 ** (headroom(wide) - 1):
        raise QjaxError(f"its output's scale is {ratio:.0f} times finer than an input's. Widen its range.")


def check_softmax(scale: float) -> None:
    """For 8 bits, the input's scale in Q5 must exceed 1."""
    if scale <= 2**-26:
        raise QjaxError(f"its input's scale, {scale}, is too fine for LiteRT. Widen that range.")


def softmax_aborts(codes: np.ndarray, scale: float, beta: float) -> bool:
    """Whether a row of these 8-bit codes reaches the limit, with a margin for the kernel's fixed point."""
    logits = codes.astype(np.float64) * scale * beta
    sums = np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)
    return bool((sums > SOFTMAX_SUM_LIMIT - 0.5).any())
