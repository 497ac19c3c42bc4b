"""Weights that are read, or computed from others, each time that they are needed.

A large checkpoint does not fit in memory as float32. Code that handles one weight at a time takes them from a
model's `stored`, and lets each go again. `params`, and any compiled program, loads them all and keeps them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np
from jax import Array

from qjax import sharding

# A part has about this many values, in a multiple of `_WHOLE_COLUMNS`, so that no block of scales is cut.
_PART_VALUES = 2**24
_WHOLE_COLUMNS = 512


class Deferred:
    """A float32 tensor. `read` gives a slice of its last axis, and must give the same values each time."""

    dtype = np.dtype(np.float32)

    def __init__(self, shape: tuple[int, ...], read: Callable[[slice], Array]) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self._read = read
        self._kept: Array | None = None

    def read(self, columns: slice = slice(None)) -> Array:
        with jax.core.eval_context():  # it may be asked for while a program is traced
            if self._kept is None:
                return sharding.weight(self._read(columns))
            return self._kept if columns == slice(None) else self._kept[..., columns]

    def keep(self) -> Array:
        if self._kept is None:
            self._kept = self.read()
        return self._kept

    def parts(self) -> list[slice]:
        """Slices of the last axis that are small enough to work on."""
        width = self.shape[-1]
        step = max(_PART_VALUES * width // max(self.size, 1) // _WHOLE_COLUMNS, 1) * _WHOLE_COLUMNS
        return [slice(at, at + step) for at in range(0, width, step)] if step < width else [slice(None)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return jax.device_put, (np.asarray(self),)


Stored = dict[str, Any]  # arrays, and `Deferred` ones


def any_deferred(weights: Mapping[str, Any]) -> bool:
    return any(isinstance(weight, Deferred) for weight in weights.values())


def loaded(weight: Any) -> Array:
    return weight.read() if isinstance(weight, Deferred) else weight


def kept(weights: Any) -> Any:
    """The weights as arrays, which stay in memory from now on."""
    if not isinstance(weights, Mapping) or not any_deferred(weights):
        return weights
    return {name: x.keep() if isinstance(x, Deferred) else x for name, x in weights.items()}


def derived(function: Callable[[Array], Array], weight: Any, *, by_column: bool = False) -> Any:
    """`function(weight)`, of the same shape, and deferred if the weight is. `by_column` if it mixes none."""
    if not isinstance(weight, Deferred):
        return function(weight)
    if by_column:
        return Deferred(weight.shape, lambda columns: function(weight.read(columns)))
    return Deferred(weight.shape, lambda columns: function(weight.read())[..., columns])


class OnDemand(MutableMapping[str, Array]):
    """Stored weights as arrays, each read when it is asked for."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.stored = dict(stored)

    def __getitem__(self, name: str) -> Array:
        return loaded(self.stored[name])

    def __setitem__(self, name: str, weight: Any) -> None:
        self.stored[name] = weight

    def __delitem__(self, name: str) -> None:
        del self.stored[name]

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
