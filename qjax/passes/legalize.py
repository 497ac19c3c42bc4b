"""Rewrites a float model into the ops that a target's runtime has."""

from collections.abc import Callable

from qjax.graph.model import Model
from qjax.passes import litert, onnxruntime
from qjax.passes.spell_out import spell_out_norms
from qjax.targets.target import Target

# By target name. These run after folding and fusion, and before quantizers are placed.
LEGALIZE: dict[str, tuple[Callable[[Model], Model], ...]] = {
    "litert": (spell_out_norms, litert.batch_norm_to_depthwise, litert.name_activations),
    "onnxruntime": (spell_out_norms, litert.batch_norm_to_depthwise, onnxruntime.broadcast_second),
}


def legalize(model: Model, target: Target) -> Model:
    for rewrite in LEGALIZE.get(target.name, ()):
        model = rewrite(model)
    return model
