"""The geometry that convolutions and pooling share. Tensors are `[batch, *spatial, channels]`."""

from collections.abc import Sequence

from jax import lax

Pads = tuple[tuple[int, int], ...]

# "VALID", "SAME" (an odd unit goes last), "SAME_LOWER" (it goes first), or (before, after) per spatial axis.
Padding = str | Pads


def spans(window: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """How far a dilated window reaches on each axis."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True))


def explicit_padding(
    padding: Padding, sizes: Sequence[int], reach: Sequence[int], strides: Sequence[int]
) -> Pads:
    """`(before, after)` for each spatial axis of these `sizes`."""
    if not isinstance(padding, str):
        return padding
    return tuple(
        (int(before), int(after)) for before, after in lax.padtype_to_pads(sizes, reach, strides, padding)
    )
