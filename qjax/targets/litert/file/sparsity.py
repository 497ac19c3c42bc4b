"""TFLite's format for sparse tensors, which is that of TACO (Kjolstad et al., 2017) with blocks."""

import math
from typing import Any

import numpy as np

from qjax.limits import check_tensor

_DENSE = 0


def densified(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """The array whose stored entries are `values`, with 0 in all other places.

    The entries are the leaves of a tree. It has a level for each axis, counted in blocks, and then one for
    each axis of a block. A node of a dense level has all its children, and a compressed level lists them.
    """
    check_tensor("A sparse constant", shape)
    rank, order, levels = len(shape), sparsity.traversalOrder, sparsity.dimMetadata
    axes = [axis if axis < rank else sparsity.blockMap[axis - rank] for axis in order]
    for axis, size in enumerate(shape):
        own = [level for each, level in zip(axes, levels, strict=True) if each == axis]
        span = math.prod(level.denseSize for level in own if level.format == _DENSE)
        if span < 1 or size % span or (span != size and all(level.format == _DENSE for level in own)):
            raise ValueError(f"the levels of a sparse constant do not fit its shape {shape}")
    paths = np.zeros((1, 0), np.int64)  # [nodes, levels]
    for level in levels:
        if level.format == _DENSE:
            check_tensor("A sparse constant", (len(paths), level.denseSize))
            counts, children = level.denseSize, np.tile(np.arange(level.denseSize), len(paths))
        else:
            counts = np.diff(np.asarray(level.arraySegments.values, np.int64))
            children = np.asarray(() if level.arrayIndices.values is None else level.arrayIndices.values, int)
            if counts.sum() != children.size or (children < 0).any():
                raise ValueError("the segments do not fit the indices")
        paths = np.column_stack([np.repeat(paths, counts, axis=0), children])
    places = np.zeros((len(shape), len(paths)), np.int64)
    for axis, level, steps in zip(axes, levels, paths.T, strict=True):
        places[axis] = places[axis] * level.denseSize + steps
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places)] = values[: len(paths)]
    return dense
