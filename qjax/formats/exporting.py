"""What the writers of a runtime's file share."""

import warnings
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError, QjaxWarning, unknown
from qjax.graph.integer import IntegerModel
from qjax.targets.target import Target

_EDGES = ("float", "integer")


def has_float_edges(model: Any, path: Path, edges: str | None) -> bool:
    """Checks what `save` was given. By default a file takes and returns what the model does."""
    if not isinstance(model, IntegerModel):
        raise QjaxError(
            f"A {path.suffix} file holds the IntegerModel from qjax.lower, not a {type(model).__name__}. "
            "Save other models as .safetensors."
        )
    for name, scheme in model.plan.dynamic.items():
        raise QjaxError(
            f"A {path.suffix} file cannot hold the {scheme.name} scales that {name!r} finds on each call. "
            "Save the model as .safetensors, or use one scale per tensor."
        )
    if edges is not None and edges not in _EDGES:
        raise unknown("edges", edges, _EDGES)
    return model.plan.preserve_type if edges is None else edges == "float"


def warn_of_other_target(model: IntegerModel, target: Target, runtime: str, path: Path) -> None:
    if model.plan.target is not target:
        warnings.warn(
            f"This model has the arithmetic of the {model.plan.target.name} target, so the bits that "
            f'{runtime} computes from {path} may differ. Quantize with target="{target.name}" to fix it.',
            QjaxWarning,
            stacklevel=4,
        )
