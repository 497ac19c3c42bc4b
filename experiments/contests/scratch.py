"""What quantizers add to a step of training from random weights, beside Brevitas."""

from collections.abc import Iterator

import numpy as np
from brevitas_from_scratch import BATCH, step_seconds

from contests import Contest, Ratio


def scratch() -> Iterator[Contest]:
    rng = np.random.default_rng(0)
    data = {"x": rng.random((BATCH, 28, 28, 1), np.float32), "label": rng.integers(0, 10, BATCH)}
    ratios = [
        Ratio(f"{library} {row}", f"{library} float", at_most=bound)
        for library, bound in (("qjax", 1.25), ("brevitas", None))
        for row in ("w2a2", "w1a2")
    ]
    yield Contest(
        f"fashion-cnn, a training step of {BATCH}", step_seconds(["qjax", "brevitas"], data), ratios
    )
