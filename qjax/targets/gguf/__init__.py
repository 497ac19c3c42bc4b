"""The `gguf` target: a decoder's weights in llama.cpp's block formats, with all else in float."""

from qjax.graph.target import Runtime, Target, WeightsOnly
from qjax.schemes import Scheme
from qjax.targets.generic import GENERIC
from qjax.targets.gguf.settling import as_stored, check_biases, norm_biases, settle

GGUF = Target(
    "gguf",
    weights=Scheme.parse("q8_0"),
    activations=GENERIC.activations,
    rescaler=GENERIC.rescaler,
    weights_only=WeightsOnly(settle, as_stored, check_biases, norm_biases),
    runtime=Runtime("llama.cpp", ".gguf", "qjax.targets.gguf.writer:write", None, "gguf", ("gguf",)),
)
