"""The passes that every importer ends with, so that a network has one graph whatever it came from."""

from qjax.passes.free_batch import free_batch
from qjax.passes.fuse import fuse_activations
from qjax.passes.layout import channels_last
from qjax.passes.recognise import recognise, recognise_after_layout
from qjax.passes.tidy import attach_biases, drop_identities, fold_constants, prune, tidy
from qjax.readings.model import Model


def canonicalize(model: Model) -> Model:
    """A float model with whole ops for their pieces, channels-last, and its batch free if that is right."""
    model = recognise(model)  # first, since the other passes fold the constants that its patterns look at
    if (laid_out := channels_last(model)) is not model:
        model = recognise(laid_out)  # a norm over the channels is only now one over the last axis
    return free_batch(recognise_after_layout(tidy(model)))


def canonicalize_quantized(model: Model, rounds_in_nodes: bool) -> Model:
    """The part that changes no code of a quantized file.

    If each rounding is a node, which no pass crosses, those between two of them may be moved and fused.
    Otherwise any tensor may be rounded, and so all of them stay.
    """
    model = prune(model)
    if rounds_in_nodes:
        model = fuse_activations(attach_biases(fold_constants(drop_identities(channels_last(model)))))
    return free_batch(model)
