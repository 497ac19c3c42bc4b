"""Data sets for calibration, training and evaluation, read from files, folders or by name."""

from qjax.data.dataset import Dataset
from qjax.data.preprocess import Preprocess
from qjax.data.source import Source, load

__all__ = ["Dataset", "Preprocess", "Source", "load"]
