"""Targets: whose integer arithmetic to reproduce. Each `Target` that a module here defines is registered."""

import importlib
import pkgutil

from qjax.errors import unknown
from qjax.targets.target import Target

TARGETS = {
    value.name: value
    for module in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, Target)
}


def get_target(target: str | Target) -> Target:
    """The target with this name."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise unknown("target", target, TARGETS)
    return TARGETS[target]
