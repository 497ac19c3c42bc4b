"""BERT (Devlin et al. 2018, arXiv 1810.04805), DistilBERT (1910.01108) and RoBERTa (1907.11692)."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.transformer import ACTIVATIONS, HIDDEN, IDS, LOGITS, SEGMENTS, Block, TextTransformer
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.discrete import Cast, Compare
from qjax.ops.indexing import CumulativeSum
from qjax.ops.movement import Identity, Reshape, Slice
from qjax.readings.model import Model

Head = Literal[
    "Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"
]

BERT_BLOCK = Block(
    attention="attention.self",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    projection="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    expand="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    contract="output.dense",
    mlp_norm="output.LayerNorm",
    norm_first=False,
)
_DISTILBERT_BLOCK = Block(
    attention="attention",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    projection="attention.out_lin",
    attention_norm="sa_layer_norm",
    expand="ffn.lin1",
    activation="ffn.activation",
    contract="ffn.lin2",
    mlp_norm="output_layer_norm",
    norm_first=False,
)
_TOKENS, _POSITIONS = "embeddings.word_embeddings", "embeddings.position_embeddings"
_SEGMENTS = "embeddings.token_type_embeddings"
_EPSILON = 1e-12
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "data2vec-text", "ibert")
_APPROXIMATE_ATTENTION = ("big_bird", "mra", "nystromformer", "yoso")


class Settings(NamedTuple):
    """`pad_id` is given if positions count the other tokens, from after that id."""

    layers: int
    heads: int
    activation: str
    epsilon: float
    pad_id: int | None = None


def _distilbert_settings(checkpoint: Checkpoint) -> Settings:
    setting = checkpoint.setting
    checkpoint.check_settings(is_causal=False)
    layers = setting("n_layers", setting("num_hidden_layers", 6))
    heads = setting("n_heads", setting("num_attention_heads", 12))
    return Settings(layers, heads, setting("activation", "gelu"), _EPSILON)


def _encoder_settings(checkpoint: Checkpoint) -> Settings:
    setting = checkpoint.setting
    checkpoint.check_settings(position_embedding_type="absolute")
    checkpoint.check_settings(is_decoder=False, is_causal=False, add_cross_attention=False)
    layers, heads = setting("num_hidden_layers", 12), setting("num_attention_heads", 12)
    return Settings(layers, heads, setting("hidden_act", "gelu"), setting("layer_norm_eps", _EPSILON))


def _bert_settings(checkpoint: Checkpoint) -> Settings:
    checkpoint.refuse_model_types(*_OFFSET_POSITIONS, *_APPROXIMATE_ATTENTION)
    return _encoder_settings(checkpoint)


def _roberta_settings(checkpoint: Checkpoint) -> Settings:
    if checkpoint.config.get("model_type") not in _OFFSET_POSITIONS:
        checkpoint.check_settings(model_type="roberta")
    return _encoder_settings(checkpoint)._replace(pad_id=checkpoint.index("pad_token_id", 1))


class Predictor(NamedTuple):
    """The modules that score the vocabulary. Without an `activation` of their own they have the model's."""

    dense: str
    norm: str
    decoder: str
    bias: str
    activation: str | None = None


class Family(NamedTuple):
    """What a family calls its modules.

    Attributes:
        classifier: the layer that reads the first token, its activation, and the layer after it.
        segments: whether it has a table of segments, and whether its tokenizer gives "pairs" a second one.
        sizes: the config's keys for the model's width and for that within a block.
        unused: buffers and the heads of pretraining, which a checkpoint may hold whatever its own head is.
    """

    prefix: str
    settings: Callable[[Checkpoint], Settings]
    classifier: tuple[str, str, str]
    predictor: Predictor
    unused: tuple[str, ...]
    segments: Literal["pairs", "one"] | None
    layers: str = "encoder.layer"
    block: Block = BERT_BLOCK
    sizes: tuple[str, str] = ("hidden_size", "intermediate_size")


_UNUSED = ("position_ids", "decoder.weight", "decoder.bias", "pooler.dense.weight", "pooler.dense.bias")
_ROBERTA = Family(
    "roberta",
    _roberta_settings,
    classifier=("classifier.dense", "tanh", "classifier.out_proj"),
    predictor=Predictor("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias", "gelu"),
    unused=(*_UNUSED, "lm_head.bias"),
    segments="one",
)
FAMILIES = {
    "Bert": Family(
        "bert",
        _bert_settings,
        classifier=("pooler.dense", "tanh", "classifier"),
        predictor=Predictor(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.decoder",
            "cls.predictions.bias",
        ),
        unused=(*_UNUSED, "cls.predictions.bias", "seq_relationship.weight", "seq_relationship.bias"),
        segments="pairs",
    ),
    "DistilBert": Family(
        "distilbert",
        _distilbert_settings,
        classifier=("pre_classifier", "relu", "classifier"),
        predictor=Predictor("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"),
        unused=("position_ids", "vocab_projector.weight"),
        segments=None,
        layers="transformer.layer",
        block=_DISTILBERT_BLOCK,
        sizes=("dim", "hidden_dim"),
    ),
    **dict.fromkeys(("Roberta", "XLMRoberta", "Camembert"), _ROBERTA),
}


def build(family: Family, head: Head, checkpoint: Checkpoint) -> Model:
    settings = family.settings(checkpoint)
    net = TextTransformer(checkpoint, family.prefix, settings.heads, settings.activation, settings.epsilon)
    takes_pairs = head == "ForQuestionAnswering" and family.segments == "pairs"
    x, mask = _embeddings(net, family, settings.pad_id, takes_pairs)
    for name in (f"{family.layers}.{index}" for index in range(settings.layers)):
        x = net.block(name, family.block, x, mask)
        net.check_sizes(f"{name}.{family.block.expand}.weight", *family.sizes[::-1])
    return net.finish(*_head(net, family, head, x), unused=family.unused)


def _embeddings(
    net: TextTransformer, family: Family, pad_id: int | None, takes_pairs: bool
) -> tuple[str, str]:
    """Unless it `takes_pairs`, every token is in the first segment, which is added to the positions."""
    table = net.take(f"{_POSITIONS}.weight", rank=2)  # With sinusoidal_pos_embds, it holds the sines.
    net.check_sizes(f"{_POSITIONS}.weight", "max_position_embeddings", family.sizes[0])
    if family.segments:
        segments = net.take(f"{_SEGMENTS}.weight", rank=2)
        net.check_sizes(f"{_SEGMENTS}.weight", "type_vocab_size", family.sizes[0])
        takes_pairs &= len(segments) > 1
        table = table if takes_pairs else table + segments[0]
    if (window := len(table) - (0 if pad_id is None else pad_id + 1)) < 1:
        raise QjaxError(f"{net.checkpoint.name} has no positions after its pad_token_id, {pad_id}.")
    columns, mask = net.text_inputs(window, *[SEGMENTS] * takes_pairs)
    x = net.embed_tokens(_TOKENS, family.predictor.decoder)
    if takes_pairs:
        x = net.add(Add(), x, net.embed(_SEGMENTS, segments, SEGMENTS), name="embeddings.add_segments")
    if pad_id is not None:
        table, columns = table[pad_id:], _counted(net, columns, pad_id)
    x = net.add(Add(), x, net.embed(_POSITIONS, table, columns), name="embeddings.add")
    return net.norm("embeddings.LayerNorm", x), mask


def _counted(net: TextTransformer, columns: str, pad_id: int) -> str:
    """0 for the padding token, and 1, 2, ... for the others. As in `transformers`, the mask has no say."""
    pad, one = net.constant("positions.pad_id", np.int32(pad_id)), net.constant("positions.one", np.int32(1))
    pads = net.add(Cast("int32"), net.add(Compare("eq"), IDS, pad, name="positions.is_pad"), name="pads")
    # Counted from the columns, which refuse a text that is longer than the window.
    count = net.add(Add(), columns, one, name="positions.columns")
    count = net.add(Subtract(), count, net.add(CumulativeSum(), pads, name="pads.count"), name="tokens.count")
    return net.add(Multiply(), count, net.add(Subtract(), one, pads, name="tokens"), name="positions")


def _head(net: TextTransformer, family: Family, head: Head, x: str) -> list[str]:
    if head == "ForSequenceClassification":
        pooler, activation, classifier = family.classifier
        x = _activated(net, net.first_token(x), pooler, activation)
        return [net.dense(classifier, x, output=LOGITS)]
    if head == "ForTokenClassification":
        return [net.dense("classifier", x, output=LOGITS)]
    if head == "ForQuestionAnswering":
        return _span(net, x)
    if head == "ForMaskedLM":
        own = family.predictor
        x = net.norm(own.norm, _activated(net, x, own.dense, own.activation))
        bias = net.constant(own.bias, net.take_either(f"{own.decoder}.bias", own.bias, rank=1))
        return [net.vocabulary_head(own.decoder, x, _TOKENS, bias)]
    return [net.add(Identity(), x, name=HIDDEN)]


def _activated(net: TextTransformer, x: str, dense: str, activation: str | None) -> str:
    function = ACTIVATIONS[activation] if activation else net.activation
    return net.add(function, net.dense(dense, x), name=f"{dense}.activation")


def _span(net: TextTransformer, x: str) -> list[str]:
    """The scores `[batch, tokens]` of an answer's first token, and of its last."""
    scores, whole = net.dense("qa_outputs", x), (None, None, None)
    if (count := net.specs[scores].shape[-1]) != 2:
        raise QjaxError(f"qa_outputs of {net.checkpoint.name} gives {count} scores, not a start and an end.")

    def column(index: int, name: str) -> str:
        kept = net.add(Slice((whole, whole, (index, index + 1, None))), scores, name=f"qa_outputs.{name}")
        return net.add(Reshape(net.rows(x)), kept, name=f"{name}_logits")

    return [column(0, "start"), column(1, "end")]
