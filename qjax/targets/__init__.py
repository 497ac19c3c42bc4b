"""Targets: one package for each runtime, with its arithmetic, its rewrites, its writer and its session."""

from qjax.errors import unknown
from qjax.graph.target import Runtime, Target
from qjax.targets.generic import GENERIC
from qjax.targets.gguf import GGUF
from qjax.targets.litert import LITERT
from qjax.targets.litert_micro import LITERT_MICRO
from qjax.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_INT8
from qjax.targets.qonnx import QONNX

_BUILT_IN = (GENERIC, LITERT, LITERT_MICRO, ONNXRUNTIME, ONNXRUNTIME_INT8, GGUF)
TARGETS = {target.name: target for target in _BUILT_IN}
# By the suffix of their files, the targets that a file's name stands for, and their runtimes.
DEFAULT_TARGETS = {target.runtime.suffix: target for target in (LITERT, ONNXRUNTIME, GGUF) if target.runtime}
RUNTIMES = {target.runtime.suffix: target.runtime for target in DEFAULT_TARGETS.values() if target.runtime}
RUNTIMES[QONNX.suffix] = QONNX


def get_target(target: str | Target) -> Target:
    """Looks up a built-in target.

    Args:
        target: "generic", "onnxruntime", "onnxruntime-int8", "litert", "litert-micro" or "gguf". A `Target`
            stands for itself.

    Returns:
        The target.
    """
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise unknown("target", target, TARGETS)
    return TARGETS[target]


def runtime_for(suffix: str, model: object) -> Runtime:
    """The runtime of such a file: that of the model's target, if it is one of several that read them."""
    own = model.plan.target.runtime if hasattr(model, "plan") else None
    return own if own and own.suffix == suffix else RUNTIMES[suffix]
