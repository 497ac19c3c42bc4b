"""Finds the ops that an importer received in pieces, such as a softmax written as exp, sum and divide.

A pattern is a function that looks back from one node (see `matching.py`). To add one, list it in `PATTERNS`
after those whose results it builds on.
"""

from qjax.passes.recognise import activations, layer_norm, layers, masks, normalisation, reductions
from qjax.passes.recognise.matching import Pattern, rewrite
from qjax.passes.tidy import drop_identities
from qjax.readings.model import Model

PATTERNS: tuple[Pattern, ...] = (
    reductions.kept_axes,
    reductions.average_pool,
    reductions.mean,
    reductions.softmax,
    reductions.log_softmax,
    reductions.less_logsumexp,
    masks.masked_softmax,
    layer_norm.layer_norm_with_shift,
    layer_norm.layer_norm,
    normalisation.batch_norm,
    activations.clip,
    activations.prelu,
    layers.embedding,
    layers.bias_behind_views,
    layers.division_by_constant,
    layers.needless_reshape,
)


def recognise(model: Model) -> Model:
    """Applies every pattern. Call it before `tidy`, which folds away the constants that they look at."""
    return drop_identities(rewrite(drop_identities(model), PATTERNS))


def recognise_after_layout(model: Model) -> Model:
    """After `tidy`: the patterns that need whole chains, or the transposes between two nodes gone."""
    patterns = activations.named_activation, layers.needless_reshape, layers.padded_max_pool
    return drop_identities(rewrite(model, patterns))
