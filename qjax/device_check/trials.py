"""Probes of the fast forms, at the very shapes in use: a GPU's libraries choose an algorithm for each shape.

`qjax.devices.passes_trial` finds them by name. A form that fails is left out, and the device stays in use.
"""

import math
from functools import partial

import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from qjax.device_check.probe import Probe
from qjax.kernels import tensor_cores
from qjax.kernels.dot import matmul

Sizes = tuple[int, ...]

# The host computes all channels of so many output pixels, since a whole batch would take it minutes.
_PIXELS = 256


def convolution(images: Sizes, kernel: Sizes, strides: Sizes, size: int) -> Probe:
    """Random bytes, except that the first pixel's first two sums are as large as the form allows."""
    rng = np.random.default_rng(0)
    x, w = _bytes(rng, images), _bytes(rng, kernel)
    window, spatial = kernel[:-2], tuple(range(1, len(images) - 1))
    first = x[0][tuple(map(slice, window))]
    first[:] = -128 + (rng.random(first.shape) < 0.1)
    columns = w.reshape(-1, kernel[-1])
    columns[:, :2] = np.array([-127, 127])[: kernel[-1]]
    if size >= kernel[-2]:  # in one part, the weights' magnitudes add up to at most 2^17
        norms = np.abs(columns.astype(np.int32)).cumsum(axis=0)
        columns[:, :2] *= norms[:, :2] <= 2**17
        columns[:, 2:] //= np.int8(min(127, math.ceil(len(columns) / tensor_cores.FLOAT32_TERMS)))
    windows = sliding_window_view(x, window, spatial)[:, *(slice(None, None, step) for step in strides)]
    pixels = windows.shape[: len(images) - 1]
    chosen = [0, math.prod(pixels) - 1, *rng.integers(math.prod(pixels), size=_PIXELS - 2)]
    at = tuple(index.astype(np.int32) for index in np.unravel_index(chosen, pixels))
    rows = np.moveaxis(windows[at], 1, -1).reshape(_PIXELS, -1)
    name = f"cuDNN's int8 convolution of {list(images)} with {list(kernel)}"
    return Probe(name, partial(_sums_at, strides, size), (x, w, at), _product(rows, columns))


def columns() -> Probe:
    rng = np.random.default_rng(0)
    x, w = _bytes(rng, (256, 2048)), _bytes(rng, (2048, 256))
    x[0], w[:, 0] = -128, -128
    return Probe(
        "the int8 matrix product by columns",
        matmul,
        (x, w),
        _product(x, w),
        place=lambda x, w: (x, tensor_cores.by_columns(w)),
    )


def _sums_at(strides: Sizes, size: int, x: Array, w: Array, at: tuple[Array, ...]) -> Array:
    return tensor_cores.conv_through_float32(x, w, strides, size)[at]


def _bytes(rng: np.random.Generator, shape: Sizes) -> np.ndarray:
    return rng.integers(-128, 128, shape, np.int8)


def _product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Exact, and much faster than NumPy's product of integers."""
    return x.astype(np.float64) @ w.astype(np.float64)
