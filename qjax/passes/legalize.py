"""Rewrites a float model into the ops that a target's runtime has."""

from qjax.errors import unknown
from qjax.graph.model import Model
from qjax.passes.litert import batch_norm_to_depthwise, name_activations
from qjax.passes.onnxruntime import broadcast_second
from qjax.passes.spell_out import spell_out_norms
from qjax.targets.target import Target

# Targets lie below the passes, and so ask for them by name.
_REWRITES = {
    rewrite.__name__: rewrite
    for rewrite in (batch_norm_to_depthwise, broadcast_second, name_activations, spell_out_norms)
}


def legalize(model: Model, target: Target) -> Model:
    """Runs after folding and fusion, and before quantizers are placed."""
    for name in target.rewrites:
        if name not in _REWRITES:
            raise unknown("rewrite", name, _REWRITES)
        model = _REWRITES[name](model)
    return model
