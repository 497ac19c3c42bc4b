"""The passes that every importer ends with, so that a network has one graph whatever it came from."""

from qjax.passes.free_batch import find_batch, free_batch
from qjax.passes.fuse import fuse_activations
from qjax.passes.layout import channels_last
from qjax.passes.recognise import PATTERNS, recognise, recognise_after_layout
from qjax.passes.recognise.layers import bias_behind_views
from qjax.passes.recognise.matching import rewrite
from qjax.passes.tidy import attach_biases, drop_identities, fold_constants, prune, tidy
from qjax.readings.model import Model

# Patterns run before the layout pass, which folds constants that they look at, and again after it, when a
# norm over the channels is over the last axis. A bias waits: moved past a transpose, its sum loses its name.
_BEFORE_LAYOUT = tuple(pattern for pattern in PATTERNS if pattern is not bias_behind_views)


def canonicalize(model: Model, keep_layout: bool = False) -> Model:
    """A float model with whole ops for their pieces, channels-last, and its batch free if that is right.

    `keep_layout` is for a graph that was written channels-last, whose transposes would only lose their names.
    """
    model = drop_identities(rewrite(drop_identities(find_batch(prune(model))), _BEFORE_LAYOUT))
    model = recognise(model if keep_layout else channels_last(model))
    return free_batch(recognise_after_layout(tidy(model)))


def canonicalize_quantized(model: Model, rounds_in_nodes: bool) -> Model:
    """The part that changes no code of a quantized file.

    If each rounding is a node, which no pass crosses, those between two of them may be moved and fused.
    Otherwise any tensor may be rounded, and so all of them stay.
    """
    model = find_batch(prune(model))
    if rounds_in_nodes:
        model = fuse_activations(attach_biases(fold_constants(drop_identities(channels_last(model)))))
    return free_batch(model)
