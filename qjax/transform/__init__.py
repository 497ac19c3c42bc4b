"""Quantization-aware training as a transformation of the user's own function."""

from qjax.transform.training import Training

__all__ = ["Training"]
