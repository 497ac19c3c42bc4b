"""GPT-2 (Radford et al. 2019)."""

from typing import Literal

import numpy as np

from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.transformer import HIDDEN, Block, TextTransformer
from qjax.ops.arithmetic import Add
from qjax.ops.movement import Identity
from qjax.readings.model import Model

Head = Literal["Model", "LMHeadModel"]

_BLOCK = Block(
    attention="attn",
    query="attn.c_attn.query",
    key="attn.c_attn.key",
    value="attn.c_attn.value",
    projection="attn.c_proj",
    attention_norm="ln_1",
    expand="mlp.c_fc",
    activation="mlp.act",
    contract="mlp.c_proj",
    mlp_norm="ln_2",
    norm_first=True,
)
_FUSED = ("query", "key", "value")


def build(head: Head, checkpoint: Checkpoint) -> Model:
    setting = checkpoint.setting
    checkpoint.check_settings(add_cross_attention=False)
    checkpoint.check_settings(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    heads = setting("n_head", setting("num_attention_heads", 12))
    activation = setting("activation_function", "gelu_new")
    net = _GPT2(checkpoint, "transformer", heads, activation, setting("layer_norm_epsilon", 1e-5))
    position_table = net.take("wpe.weight", rank=2)
    columns, mask = net.text_inputs(window=len(position_table))
    mask = net.causal(columns, mask) if setting("is_causal", True) else mask
    positions = net.positions()
    tokens = net.embed_tokens("wte", head="lm_head")
    x = net.add(Add(), tokens, net.embed("wpe", position_table, positions), name="embeddings")
    for index in range(setting("n_layer", setting("num_hidden_layers", 12))):
        x = net.block(f"h.{index}", _BLOCK, x, mask)
    x = net.norm("ln_f", x)
    x = net.add(Identity(), x, name=HIDDEN) if head == "Model" else net.vocabulary_head("lm_head", x, "wte")
    return net.finish(x, unused=(".attn.bias", ".attn.masked_bias", "lm_head.weight"))


class _GPT2(TextTransformer):
    def linear(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Weights are stored `[in, out]`. `c_attn` is split, so that each part has its own range."""
        module, _, part = name.rpartition(".")
        if part not in _FUSED:
            return self.take(f"{name}.weight", rank=2), self.take(f"{name}.bias", rank=1)
        weight, bias = (
            np.array_split(array, 3, axis=-1)[_FUSED.index(part)] for array in self.linear(module)
        )
        return weight, bias
