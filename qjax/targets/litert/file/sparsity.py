"""TFLite's format for sparse tensors, which is that of TACO (Kjolstad et al., 2017) with blocks."""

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
    paths = np.zeros((1, 0), np.int64)  # [nodes, levels]
    for level in sparsity.dimMetadata:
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
    for axis, level, steps in zip(sparsity.traversalOrder, sparsity.dimMetadata, paths.T, strict=True):
        own = axis if axis < len(shape) else sparsity.blockMap[axis - len(shape)]
        places[own] = places[own] * level.denseSize + steps
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places)] = values[: len(paths)]
    return dense
