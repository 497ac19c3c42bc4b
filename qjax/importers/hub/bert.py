"""BERT (Devlin et al. 2018, arXiv 1810.04805) and DistilBERT (Sanh et al. 2019, arXiv 1910.01108)."""

from typing import Literal

import numpy as np

from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.transformer import ACTIVATIONS, HIDDEN, LOGITS, Block, TextTransformer
from qjax.ops.arithmetic import Add
from qjax.ops.movement import Identity
from qjax.readings.model import Model

Head = Literal["Model", "ForSequenceClassification", "ForMaskedLM"]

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
_DECODER, _DECODER_BIAS = "cls.predictions.decoder", "cls.predictions.bias"
_EPSILON = 1e-12
# A buffer, and the heads of pretraining. A model that predicts tokens takes what it needs of them.
_BERT_UNUSED = (
    *("position_ids", "decoder.weight", "decoder.bias", _DECODER_BIAS),
    *("pooler.dense.weight", "pooler.dense.bias", "seq_relationship.weight", "seq_relationship.bias"),
)
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "data2vec-text", "ibert")
_APPROXIMATE_ATTENTION = ("big_bird", "mra", "nystromformer", "yoso")


def build_distilbert(head: Head, checkpoint: Checkpoint) -> Model:
    setting = checkpoint.setting
    checkpoint.check_settings(is_causal=False)
    heads = setting("n_heads", setting("num_attention_heads", 12))
    net = TextTransformer(checkpoint, "distilbert", heads, setting("activation", "gelu"), _EPSILON)
    # With sinusoidal_pos_embds, the stored table holds the sines.
    x, mask = _embeddings(net, net.take(f"{_POSITIONS}.weight", rank=2), "vocab_projector")
    for index in range(setting("n_layers", setting("num_hidden_layers", 6))):
        x = net.block(f"transformer.layer.{index}", _DISTILBERT_BLOCK, x, mask)
    if head == "ForSequenceClassification":
        x = _classify(net, x, "pre_classifier", "relu")
    elif head == "ForMaskedLM":
        x = _transform(net, x, "vocab_transform", "vocab_layer_norm")
        x = net.vocabulary_head("vocab_projector", x, _TOKENS, net.weight("vocab_projector.bias", rank=1))
    else:
        x = net.add(Identity(), x, name=HIDDEN)
    return net.finish(x, unused=("position_ids", "vocab_projector.weight"))


def build_bert(head: Head, checkpoint: Checkpoint) -> Model:
    """Every token is in the first segment, as in `transformers` without `token_type_ids`."""
    setting = checkpoint.setting
    checkpoint.refuse_model_types(*_OFFSET_POSITIONS, *_APPROXIMATE_ATTENTION)
    checkpoint.check_settings(position_embedding_type="absolute")
    checkpoint.check_settings(is_decoder=False, is_causal=False, add_cross_attention=False)
    heads, activation = setting("num_attention_heads", 12), setting("hidden_act", "gelu")
    net = TextTransformer(checkpoint, "bert", heads, activation, setting("layer_norm_eps", _EPSILON))
    first_segment = net.take("embeddings.token_type_embeddings.weight", rank=2)[0]
    x, mask = _embeddings(net, net.take(f"{_POSITIONS}.weight", rank=2) + first_segment, _DECODER)
    for index in range(setting("num_hidden_layers", 12)):
        x = net.block(f"encoder.layer.{index}", BERT_BLOCK, x, mask)
    if head == "ForSequenceClassification":
        x = _classify(net, x, "pooler.dense", "tanh")
    elif head == "ForMaskedLM":
        x = _transform(net, x, "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm")
        bias = net.constant(_DECODER_BIAS, net.take_either(f"{_DECODER}.bias", _DECODER_BIAS, rank=1))
        x = net.vocabulary_head(_DECODER, x, _TOKENS, bias)
    else:
        x = net.add(Identity(), x, name=HIDDEN)
    return net.finish(x, unused=_BERT_UNUSED)


def _embeddings(net: TextTransformer, position_table: np.ndarray, head: str) -> tuple[str, str]:
    columns, mask = net.text_inputs(window=len(position_table))
    tokens = net.embed_tokens(_TOKENS, head)
    x = net.add(Add(), tokens, net.embed(_POSITIONS, position_table, columns), name="embeddings.add")
    return net.norm("embeddings.LayerNorm", x), mask


def _classify(net: TextTransformer, x: str, pooler: str, activation: str) -> str:
    x = net.add(ACTIVATIONS[activation], net.dense(pooler, net.first_token(x)), name=f"{pooler}.activation")
    return net.dense("classifier", x, output=LOGITS)


def _transform(net: TextTransformer, x: str, dense: str, norm: str) -> str:
    return net.norm(norm, net.add(net.activation, net.dense(dense, x), name=f"{dense}.activation"))
