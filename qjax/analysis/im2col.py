"""Any layer as one matrix product per group: `rows [groups, n, terms] @ [groups, terms, out]`."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qjax.graph.graph import Node
from qjax.ops.conv import Conv
from qjax.ops.window import spans


def group_count(layer: Node) -> int:
    return layer.op.groups if isinstance(layer.op, Conv) else 1


def as_matrices(layer: Node, weight: np.ndarray) -> np.ndarray:
    """A weight, or anything of its shape, as `[groups, terms, outputs / groups]`."""
    return in_groups(np.asarray(weight), group_count(layer))


def in_groups(weight: Any, groups: int) -> Any:
    return weight.reshape(-1, groups, weight.shape[-1] // groups).swapaxes(0, 1)


def from_matrices(matrices: Any, shape: tuple[int, ...]) -> Any:
    return matrices.swapaxes(0, 1).reshape(shape)


def input_rows(
    layer: Node, weight_shape: tuple[int, ...], x: np.ndarray, limit: int | None = None, seed: int = 0
) -> np.ndarray:
    """The inputs that each output position sees, `[groups, positions, terms]`; at most `limit`, at random."""
    window = weight_shape[:-2]
    if isinstance(layer.op, Conv):
        x = x.reshape(-1, *x.shape[-1 - len(window) :])  # the steps of a loop count as examples
        spread, geometry = layer.op.geometry(x, window, 0.0)  # type: ignore[arg-type]
        padded = np.pad(spread, [(0, 0), *geometry["padding"], (0, 0)])
        views = sliding_window_view(padded, spans(window, geometry["dilation"]), range(1, x.ndim - 1))  # type: ignore[call-overload]
        steps = (1, *geometry["strides"], 1, *geometry["dilation"])
        views = np.moveaxis(views[tuple(slice(None, None, step) for step in steps)], x.ndim - 1, -1)
    else:
        views = x.reshape(-1, weight_shape[-2])
        if limit is None or limit >= len(views):
            return views[None]
    positions = views.shape[: -1 - len(window)]
    chosen = np.arange(math.prod(positions))
    if limit is not None and limit < len(chosen):
        chosen = np.sort(np.random.default_rng(seed).choice(chosen, limit, replace=False))
    rows = views[np.unravel_index(chosen, positions)]
    rows = rows.reshape(len(chosen), -1, group_count(layer), weight_shape[-2])
    return np.moveaxis(rows, 2, 0).reshape(group_count(layer), len(chosen), -1)
