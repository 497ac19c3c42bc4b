"""Reads JAX functions through their jaxprs, with public JAX APIs only."""

from qjax.formats.jaxpr.tracing import trace
from qjax.formats.jaxpr.weights import read_back

__all__ = ["read_back", "trace"]
