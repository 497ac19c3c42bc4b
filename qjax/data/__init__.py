"""Data sets for calibration, training and evaluation, read from files, folders or by name."""

from qjax.data.dataset import Dataset
from qjax.data.source import load

__all__ = ["Dataset", "load"]
