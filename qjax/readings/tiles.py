"""Runs a large layer on a few examples at a time, so that its sums are rescaled while they are in cache."""

from collections.abc import Callable

import jax
from jax import Array, lax

from qjax.sharding import device_count

# Outputs in one tile. Their int32 sums take 4 MB.
_TILE = 2**20
# Below this many tiles, the copies cost more than the cache saves.
_MIN_TILES = 8


def in_tiles(layer: Callable[[Array], Array], x: Array) -> Array:
    """`layer(x)`, for a layer that treats each entry of the first axis on its own."""
    if x.ndim < 2 or not all(isinstance(size, int) for size in x.shape) or device_count() > 1:
        return layer(x)
    outputs = jax.eval_shape(layer, x).size
    if outputs < _MIN_TILES * _TILE:
        return layer(x)
    count = max(count for count in range(1, outputs // _TILE + 1) if len(x) % count == 0)

    def tiled() -> Array:
        tiles = lax.optimization_barrier(x).reshape(count, -1, *x.shape[1:])
        y = lax.map(lambda tile: lax.optimization_barrier(layer(tile)), tiles)
        return y.reshape(-1, *y.shape[2:])

    return lax.platform_dependent(cpu=tiled, default=lambda: layer(x))
