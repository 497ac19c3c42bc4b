"""Which layer cost the accuracy? A simulated model measured against its float form."""

from qjax.diagnosis.result import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
