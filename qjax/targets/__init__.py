"""Targets: one package for each runtime, with its arithmetic, its rewrites, its writer and its session."""

from qjax.errors import unknown
from qjax.graph.target import Target
from qjax.targets.generic import GENERIC
from qjax.targets.gguf import GGUF
from qjax.targets.litert import LITERT
from qjax.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_INT8
from qjax.targets.qonnx import QONNX

TARGETS = {target.name: target for target in (GENERIC, LITERT, ONNXRUNTIME, ONNXRUNTIME_INT8, GGUF)}
# By the suffix of their files.
RUNTIMES = {target.runtime.suffix: target.runtime for target in TARGETS.values() if target.runtime}
RUNTIMES[QONNX.suffix] = QONNX


def get_target(target: str | Target) -> Target:
    """The target with this name."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise unknown("target", target, TARGETS)
    return TARGETS[target]
