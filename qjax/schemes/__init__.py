"""Schemes: how real values become codes, and how gradients pass through that."""

from qjax.schemes.params import QuantParams
from qjax.schemes.scheme import Scheme

__all__ = ["QuantParams", "Scheme"]
