"""Notices a model that quantization has ruined, finds the layer, and finds a change that repairs it."""

from qjax.health.examination import examine, is_ruin

__all__ = ["examine", "is_ruin"]
