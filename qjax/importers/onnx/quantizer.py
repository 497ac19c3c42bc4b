"""The quantizer of a tensor in an ONNX file, as a hashable record."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.schemes import QuantParams, Scheme
from qjax.schemes.file_values import real_values


@dataclass(frozen=True)
class Quantizer:
    """A tensor's scales and zero points, the type of its codes, and any narrower limits that they keep to."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    dtype: str
    limits: tuple[int, int] | None = None

    @property
    def scheme(self) -> Scheme:
        granularity: Any = "tensor" if len(self.scale) == 1 else "channel"
        bits, signed = jnp.iinfo(self.dtype).bits, self.dtype.startswith("int")
        return Scheme(bits, signed=signed, symmetric=False, granularity=granularity, limits=self.limits)

    def params(self, symmetric: bool = False) -> QuantParams:
        scale, zero_point = np.squeeze(self.scale), np.squeeze(self.zero_point)
        return QuantParams(self.scheme.replace(symmetric=symmetric), scale, zero_point)

    def value(self, code: Any) -> Any:
        return real_values(code, self.scale[0], self.zero_point[0])
