"""A stand-in for all plain grids whose codes have one type, so that they share compiled programs.

It has every field of the scheme but its width. The lowest and the highest code travel as an array in
`QuantParams`. Whatever else asks for the width raises `StaticNeeded`, and the program is traced again with
the real schemes. Only `==` cannot raise, since JAX uses it: traced code must compare fields, not schemes.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from qjax.programs import StaticNeeded
from qjax.schemes import scaling
from qjax.schemes.scheme import Scheme

_OF_THE_WIDTH = ("bits", "narrow", "limits")


class StorageClass(Scheme):
    """Made by `storage_class`."""

    dtype: np.dtype = None  # type: ignore[assignment]
    uniform = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise StaticNeeded

    def _refuse(self) -> Any:
        raise StaticNeeded

    bits = narrow = limits = property(_refuse)

    @property
    def _is_centred_on_zero(self) -> bool:
        return self.symmetric or self._refuse()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorageClass) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"StorageClass({self.dtype})"


@lru_cache(maxsize=1024)
def storage_class(scheme: Scheme) -> Scheme:
    """Its stand-in; or itself, if more than the clipping of its codes depends on its width."""
    is_plain = type(scheme) is Scheme and scheme.uniform and not scheme.mirrored
    if not is_plain or callable(scheme.rounding) or (scheme.symmetric and scaling.centre(scheme)):
        return scheme
    stand_in = object.__new__(StorageClass)
    vars(stand_in).update({name: x for name, x in vars(scheme).items() if name not in _OF_THE_WIDTH})
    vars(stand_in).update(dtype=scheme.dtype)
    return stand_in


def least_bits(scheme: Scheme) -> int:
    """The width of a scheme, or the least that a stand-in may have."""
    return (2 if scheme.dtype.itemsize == 1 else 9) if isinstance(scheme, StorageClass) else scheme.bits
