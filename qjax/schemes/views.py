"""Plain grids that stand for a codebook, or for a rounding function, where kernels only know grids.

A kernel *reads* a codebook's codes as the whole multiples of a step that its levels are. It *makes* them by
rounding to a finer grid, whose codes a table takes to the scheme's. Each grid's scale is a fixed share of the
tensor's own, so the tables follow from the scheme alone.
"""

from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.schemes.number_formats import MX_FORMATS, Codebook
from qjax.schemes.params import QuantParams, encode
from qjax.schemes.rounding import Rounding, is_nearest, round_values
from qjax.schemes.scaling import MIN_SCALE
from qjax.schemes.scheme import Scheme

_LARGEST = 2**15 - 1
# A level such as 0.3 is a multiple of 0.1 only as nearly as float32 holds the two.
_TOLERANCE = 2.0**-23
# With fewer parts of a step than this, a finer grid says too little of where a rule's thresholds lie.
_LEAST_PARTS = 7
# The share of the gap between two levels by which a finer grid may miss their threshold.
_WORST_MISS = 1 / 8


class View(NamedTuple):
    """A plain grid, whose step is `unit` times the tensor's scale.

    Attributes:
        table: for reading, the grid's code for each of the tensor's. For making, the tensor's code less its
            zero point, for each of the grid's. None if the codes are the same.
    """

    scheme: Scheme
    unit: float = 1.0
    table: np.ndarray | None = None

    def params(self, own: QuantParams) -> QuantParams:
        if self.table is None:
            return QuantParams.tree_unflatten(self.scheme, (own.scale, own.zero_point))
        # Without the barrier, XLA may merge this factor with another in one program and not in the next.
        scale = lax.optimization_barrier(jnp.maximum(own.scale * np.float32(self.unit), MIN_SCALE))
        return QuantParams.tree_unflatten(self.scheme, (scale, jnp.zeros_like(scale)))

    def read(self, codes: Array) -> Array:
        """The grid's codes, from the tensor's."""
        if self.table is None:
            return codes
        gaps = np.unique(np.diff(self.table.astype(np.int32)))
        if len(gaps) == 1:  # far faster than a gather
            return (codes.astype(jnp.int32) * int(gaps[0]) + int(self.table[0])).astype(self.table.dtype)
        return jnp.take(self.table, codes.astype(jnp.int32), mode="clip")

    def made(self, codes: Array, zero_point: Array) -> Array:
        """The tensor's codes as int32, from the grid's. Neither are clamped."""
        if self.table is None:
            return codes
        lowest, highest = self.scheme.format.code_range
        wide = codes if codes.dtype.itemsize >= 4 else codes.astype(jnp.int32)
        places = jnp.clip(wide, lowest, highest).astype(jnp.int32) - lowest
        return jnp.take(self.table, places, mode="clip") + zero_point.astype(jnp.int32)

    def encode(self, own: QuantParams, x: Array) -> Array:
        """The tensor's codes for real values, by way of this grid."""
        own = lax.stop_gradient(own)
        codes = self.made(encode(self.params(own), x), own.zero_point)
        return jnp.clip(codes, own.scheme.qmin, own.scheme.qmax).astype(own.scheme.dtype)


@lru_cache(maxsize=256)
def multiples(scheme: Scheme) -> np.ndarray | None:
    """The least whole numbers within 16 bits that a codebook's levels are in proportion to, if any."""
    if scheme.levels is None or not scheme.symmetric or scheme.outer_format:
        return None
    if scheme.power_of_two and any(scheme.levels == own["levels"] for own in MX_FORMATS.values()):
        return None  # an MX format is defined by its products in float
    levels = _levels(scheme)
    shares, largest = levels / np.abs(levels).max(), np.arange(1, _LARGEST + 1)
    for share in shares:
        scaled = share * largest
        largest = largest[np.abs(scaled - np.round(scaled)) <= np.abs(scaled) * _TOLERANCE]
    found = np.round(shares * largest[0]).astype(np.int32) if largest.size else None
    return found if found is not None and np.diff(found).all() else None


def is_whole(scheme: Scheme) -> bool:
    """Whether integer kernels can read its codes."""
    return (scheme.uniform and not scheme.outer_format) or multiples(scheme) is not None


@lru_cache(maxsize=256)
def reading(scheme: Scheme, rounding: Rounding = "half_even", reach: int = 1) -> View | None:
    """The grid that kernels read a scheme's codes on. None if it is a plain grid itself, or cannot be one.

    A codebook's multiples are doubled for as long as they stay within `reach`.
    """
    if scheme.uniform:
        return View(scheme.replace(rounding=rounding)) if callable(scheme.rounding) else None
    if (whole := multiples(scheme)) is None:
        return None
    whole = whole << max((reach // int(np.abs(whole).max())).bit_length() - 1, 0)
    largest = int(np.abs(whole).max())
    grid = _grid(largest, rounding).replace(granularity=scheme.granularity, group_size=scheme.group_size)
    return View(grid, float(np.abs(_levels(scheme)).max() / largest), whole.astype(grid.dtype))


@lru_cache(maxsize=256)
def moving(scheme: Scheme, rounding: Rounding) -> View | None:
    """For a kernel that only moves codes, and so makes them on the grid that it read them on."""
    view = reading(scheme, rounding)
    if view is None or view.table is None:
        return view
    table = _table(scheme, np.arange(view.scheme.qmin, view.scheme.qmax + 1))
    table[view.table.astype(np.int32) - view.scheme.qmin] = range(len(view.table))
    return view._replace(table=table)


@lru_cache(maxsize=256)
def making(scheme: Scheme, rounding: Rounding, bits: int) -> View | None:
    """The finer grid that kernels round to. None if none is needed, or `bits` are too few for one."""
    if (view := reading(scheme, rounding)) is None:
        return None
    last = 2 ** (bits - 1) - 1
    if view.table is not None and is_nearest(scheme.rounding):
        parts = _parts_at_thresholds(view.table.astype(np.float64), last)
    else:
        # An odd count has every level on a code, and every point halfway on a boundary between two.
        parts = (last // (scheme.qmax - scheme.qmin if scheme.uniform else view.scheme.qmax) - 1) | 1
        parts = parts if parts >= _LEAST_PARTS else None
    if parts is None:
        return None
    grid = Scheme(bits, granularity="tensor", rounding=rounding)
    return View(grid, view.unit / parts, _table(scheme, np.arange(grid.qmin, grid.qmax + 1) / parts))


def _parts_at_thresholds(whole: np.ndarray, last: int) -> float | None:
    """The codes to a step at which the points halfway between levels lie nearest to boundaries of codes."""
    thresholds = (whole[1:] + whole[:-1]) / 2
    if not thresholds.any():  # A sign needs no range. A grid finer still could overflow a runtime's kernels.
        return 8.0 * (last + 1)
    boundaries = np.arange(last - 1, last // 2, -1)[:256] + 0.5
    parts = boundaries[:, None] / np.abs(thresholds).max()
    misses = (np.abs(thresholds * parts % 1 - 0.5) / parts / np.diff(whole)).max(axis=1)
    return float(parts[misses.round(9).argmin(), 0]) if misses.min() <= _WORST_MISS else None


def _table(scheme: Scheme, steps: np.ndarray) -> np.ndarray:
    """The scheme's codes, less their zero point, for these multiples of its step."""
    whole = multiples(scheme)
    values = np.float32(steps if whole is None else np.interp(steps, whole, _levels(scheme)))

    def rounded(x: Array) -> Array:
        if whole is None:
            return round_values(x, scheme.rounding)
        return scheme.format.encode(x, jnp.float32(0), scheme.rounding, None)

    with jax.enable_x64(False), jax.core.eval_context():
        return np.array(jax.jit(rounded)(values), np.int32)


def _levels(scheme: Scheme) -> np.ndarray:
    assert isinstance(scheme.format, Codebook)
    return np.array(scheme.format.levels, np.float32).astype(np.float64)


def _grid(largest: int, rounding: Rounding) -> Scheme:
    return Scheme(largest.bit_length() + 1, limits=(-largest, largest), rounding=rounding)
