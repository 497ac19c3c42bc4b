"""Time the int8 kernels against their peers: `python experiments/bench_kernels.py`.

Weights are arguments, not constants. Each pair runs in turn, and figures are medians with their quartiles.
The exit status is 1 if a speed-up misses its target, set for the newest JAX on an idle CPU with VNNI.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from rich.console import Console
from rich.table import Table
from timing import median_with_spread, time_in_turn

from qjax.kernels.conv import conv_float, conv_int8
from qjax.kernels.dot import dot_int8, matmul

SAME_3X3 = {"strides": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}


class Contest(NamedTuple):
    work: str
    peer_name: str
    target: float
    ours: Callable[[], jax.Array]
    peer: Callable[[], jax.Array]


def bind(kernel: Callable[..., jax.Array], dtype: type, *shapes: tuple[int, ...]) -> Callable[[], jax.Array]:
    """Compile `kernel` for random operands of these shapes."""
    rng = np.random.default_rng(0)
    operands = [jnp.asarray(rng.integers(-128, 128, shape), dtype) for shape in shapes]
    return functools.partial(jax.jit(kernel), *operands)


def xla_depthwise(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(
        x,
        w,
        (1, 1),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
        preferred_element_type=jnp.int32,
    )


def contests() -> Iterator[Contest]:
    shapes = ((1024, 1024), (1024, 1024))
    yield Contest(
        "1024³ matmul", "float32", 2, bind(dot_int8, np.int8, *shapes), bind(matmul, np.float32, *shapes)
    )

    shapes = ((16, 28, 28, 128), (3, 3, 128, 128))
    ours = bind(functools.partial(conv_int8, groups=1, pad_value=0, **SAME_3X3), np.int8, *shapes)
    peer = bind(functools.partial(conv_float, groups=1, **SAME_3X3), np.float32, *shapes)
    yield Contest("3×3 convolution, 16×28×28×128", "float32", 2, ours, peer)

    shapes = ((8, 56, 56, 144), (3, 3, 1, 144))
    ours = bind(functools.partial(conv_int8, groups=144, pad_value=0, **SAME_3X3), np.int8, *shapes)
    yield Contest(
        "3×3 depthwise, 8×56×56×144", "XLA grouped", 20, ours, bind(xla_depthwise, np.int8, *shapes)
    )


def main() -> int:
    title = f"int8 kernels, JAX {jax.__version__} on {jax.default_backend()}"
    table = Table("work", "qjax", "peer", "peer's time", "speed-up", "target", title=title)
    missed = False
    for contest in contests():
        seconds = time_in_turn({"ours": contest.ours, "peer": contest.peer})
        speedups = seconds["peer"] / seconds["ours"]
        met = np.median(speedups) >= contest.target
        missed |= not met
        table.add_row(
            contest.work,
            median_with_spread(seconds["ours"] * 1e3, " ms"),
            contest.peer_name,
            median_with_spread(seconds["peer"] * 1e3, " ms"),
            median_with_spread(speedups, "×"),
            f"{contest.target}× {'met' if met else 'MISSED'}",
        )
    Console().print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
