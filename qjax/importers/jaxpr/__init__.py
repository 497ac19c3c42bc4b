"""Reads JAX functions through their jaxprs, with public JAX APIs only."""

from qjax.importers.jaxpr.insertion import insert
from qjax.importers.jaxpr.tracing import trace
from qjax.importers.jaxpr.weights import read_back

__all__ = ["insert", "read_back", "trace"]
