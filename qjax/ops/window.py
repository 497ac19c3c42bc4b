"""The geometry that convolutions and pooling share. Tensors are `[batch, *spatial, channels]`."""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.export import is_symbolic_dim

from qjax.graph.size import Dim

Pads = tuple[tuple[int, int], ...]

# "VALID", "SAME" (an odd unit goes last), "SAME_LOWER" (it goes first), or (before, after) per spatial axis.
Padding = str | Pads


def spans(window: Sequence[Any], dilation: Sequence[int]) -> tuple[Any, ...]:
    """How far a dilated window reaches on each axis."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True))


def explicit_padding(
    padding: Padding, sizes: Sequence[int], reach: Sequence[int], strides: Sequence[int]
) -> Pads:
    """`(before, after)` for each spatial axis of these `sizes`."""
    if not isinstance(padding, str):
        return padding
    pads = lax.padtype_to_pads(sizes, reach, strides, padding)
    return tuple(tuple(pad if is_symbolic_dim(pad) else int(pad) for pad in pair) for pair in pads)  # type: ignore[misc]


def window_counts(
    padding: Padding, sizes: Sequence[Dim], reach: Sequence[Dim], strides: Sequence[int]
) -> list[Dim]:
    """How many windows fit on each spatial axis."""
    if padding in ("SAME", "SAME_LOWER"):
        return [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)]
    added = [0] * len(sizes) if isinstance(padding, str) else map(sum, padding)
    rows = zip(sizes, added, reach, strides, strict=True)
    return [(size + extra - span) // stride + 1 for size, extra, span, stride in rows]
