"""The Llama family (Touvron et al. 2023, arXiv 2302.13971): decoders whose matrices stay on disk."""

from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.rotary import Rotation, read_rotation
from qjax.importers.hub.transformer import HIDDEN, IDS, LOGITS, TextTransformer
from qjax.ops.arithmetic import Add, Multiply, Subtract
from qjax.ops.dense import Dense, MatMul
from qjax.ops.discrete import Compare
from qjax.ops.layer_norm import RMSNorm
from qjax.ops.lookup import Lookup
from qjax.ops.movement import Identity, Reshape, Slice, Transpose
from qjax.ops.rotary import Rotary
from qjax.ops.softmax import Softmax, TopSoftmax
from qjax.readings.model import Model

Head = Literal["Model", "ForCausalLM"]


class Family(NamedTuple):
    """How a family differs from Llama. The numbers are its defaults in `transformers`.

    Attributes:
        biases: the modules that have one, by the config's key that says so; None is always.
        sliding: whether "all" layers see only `sliding_window` tokens, or the "later" ones.
        head_norms: whether each head of the queries and keys is normalized.
        experts: their number, if the layers are mixtures (Jiang et al. 2024, arXiv 2401.04088).
    """

    model_type: str
    window: int
    biases: tuple[tuple[str | None, tuple[str, ...]], ...] = ()
    sliding: Literal["all", "later"] | None = None
    sliding_window: int | None = 4096
    key_heads: int | None = None
    head_size: int | None = None
    head_norms: bool = False
    epsilon: float = 1e-6
    base: float = 10000.0
    experts: int | None = None


_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_EXPERT = ("w1", "w3", "w2")
FAMILIES = {
    "Llama": Family("llama", 2048, (("attention_bias", _ATTENTION), ("mlp_bias", _MLP))),
    "Mistral": Family("mistral", 131072, sliding="all", key_heads=8),
    "Mixtral": Family("mixtral", 131072, (), "all", None, key_heads=8, epsilon=1e-5, base=1e6, experts=8),
    "Qwen2": Family("qwen2", 32768, ((None, _ATTENTION[:3]),), "later", key_heads=32),
    "Qwen3": Family(
        "qwen3",
        32768,
        (("attention_bias", _ATTENTION),),
        "later",
        key_heads=32,
        head_size=128,
        head_norms=True,
    ),
}
# Settings by which relatives and forks compute otherwise from the same weights, with their neutral values.
_NEUTRAL = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "no_rope_layers")),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "attention_chunk_size", "auto_map")),
    **dict.fromkeys(("rope_interleaved", "alibi", "use_parallel_residual", "add_cross_attention"), False),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "scale_emb"), 1),
    "is_causal": True,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


class Layout(NamedTuple):
    """What a config says of a decoder. `sliding` has for each layer how many tokens it sees, if not all."""

    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    rotation: Rotation
    sliding: tuple[int | None, ...]
    experts: int | None
    chosen_experts: int | None


def read_layout(family: Family, checkpoint: Checkpoint) -> Layout:
    config, setting = checkpoint.config, checkpoint.setting
    checkpoint.check_settings(model_type=family.model_type)
    checkpoint.check_settings(
        **{key: value for key, value in _NEUTRAL.items() if config.get(key) is not None}
    )

    def count(key: str, default: int | None, if_null: int | None) -> int | None:
        return if_null if config.get(key, default) is None else setting(key, default or 1)

    heads, layers = setting("num_attention_heads", 32), setting("num_hidden_layers", 32)
    key_heads = count("num_key_value_heads", family.key_heads, None) or heads
    head_size = count("head_dim", family.head_size, None) or setting("hidden_size", 4096) // heads
    if heads % key_heads:
        raise QjaxError(f"{checkpoint.name} cannot share {key_heads} heads of keys among {heads} of queries.")
    slides = family.sliding == "all" or (family.sliding and setting("use_sliding_window", False))
    seen = count("sliding_window", family.sliding_window, None) if slides else None
    first = config.get("max_window_layers", 28) if family.sliding == "later" else 0
    kinds = [_SLIDING if seen and isinstance(first, int) and i >= first else _FULL for i in range(layers)]
    if family.sliding == "later" and isinstance(config.get("layer_types"), list):
        given = [
            kind if kind == _FULL or (kind == _SLIDING and seen) else None for kind in config["layer_types"]
        ]
        kinds = given if len(given) == layers and all(given) else kinds
    checkpoint.check_settings(**{"layer_types": kinds} if config.get("layer_types") else {})
    checkpoint.check_settings(**{} if family.sliding else {"sliding_window": None})
    window = setting("max_position_embeddings", family.window)
    experts = family.experts and setting("num_local_experts", family.experts)
    return Layout(
        heads,
        key_heads,
        head_size,
        setting("rms_norm_eps", family.epsilon),
        read_rotation(checkpoint, head_size, family.base, window),
        tuple(seen if kind == _SLIDING else None for kind in kinds),
        experts,
        experts and setting("num_experts_per_tok", 2),
    )


def build(family: Family, head: Head, checkpoint: Checkpoint) -> Model:
    net = _Decoder(family, checkpoint)
    columns, mask = net.text_inputs(net.layout.rotation.window)
    masks = {seen: net.causal(columns, mask, seen) for seen in dict.fromkeys(net.layout.sliding)}
    tied = checkpoint.setting("tie_word_embeddings", False)
    stored = "lm_head" if tied and not net.stored_as("embed_tokens.weight") else "embed_tokens"
    table = net.constant("embed_tokens.weight", net.matrix(stored))
    x, positions = net.add(Lookup(), table, IDS, name="embed_tokens"), net.positions()
    for index, seen in enumerate(net.layout.sliding):
        x = net.layer(f"layers.{index}", x, positions, masks[seen])
    x = net.norm("norm", x)
    if head == "Model":
        x = net.add(Identity(), x, name=HIDDEN)
    elif tied and (not net.stored_as("lm_head.weight") or net.same(f"{stored}.weight", "lm_head.weight")):
        x = net.add(Dense(), x, table, name="lm_head", output=LOGITS)
    else:  # As in `transformers`, a stored head that differs from the table is used whatever the config says.
        x = net.dense("lm_head", x, output=LOGITS)
    return net.finish(x, unused=("rotary_emb.inv_freq", "lm_head.weight"))


class _Decoder(TextTransformer):
    def __init__(self, family: Family, checkpoint: Checkpoint) -> None:
        self.family, self.layout = family, read_layout(family, checkpoint)
        activation = checkpoint.setting("hidden_act", "silu")
        super().__init__(checkpoint, "model", self.layout.heads, activation, self.layout.epsilon)
        self.biased = [
            m for key, own in family.biases if not key or checkpoint.setting(key, False) for m in own
        ]

    def matrix(self, name: str) -> object:
        return self.checkpoint.take_transposed(self.stored_as(f"{name}.weight") or f"{name}.weight")

    def same(self, *names: str) -> bool:
        return self.checkpoint.are_equal(*(self.stored_as(name) or name for name in names))

    def dense(self, name: str, x: str, output: str | None = None, factor: float = 1.0) -> str:
        bias = [self.weight(f"{name}.bias", rank=1)] if name.rpartition(".")[2] in self.biased else []
        weight = self.constant(f"{name}.weight", self.matrix(name))
        return self.add(Dense(), x, weight, *bias, name=name, output=output)

    def norm(self, name: str, x: str) -> str:
        gamma = self.weight(f"{name}.weight", rank=1)
        beta = self.constant(f"{name}.bias", np.zeros_like(self.params[gamma]))
        return self.add(RMSNorm(self.epsilon), x, gamma, beta, name=name)

    def causal(self, columns: str, keys: str, seen: int | None = None) -> str:
        """`[batch, 1, 1, queries, keys]`, for heads in groups."""
        mask, (batch, length) = super().causal(columns, keys), self.rows(IDS)
        if seen:
            rows = self.add(Reshape((-1, 1)), columns, name="mask.rows")
            back = self.add(Subtract(), rows, columns, name="mask.distances")
            near = self.add(
                Compare("lt"), back, self.constant("mask.window", np.int32(seen)), name="mask.near"
            )
            mask = self.add(Compare("and"), mask, near, name="mask.sliding")
        return self.add(Reshape((batch, 1, 1, length, length)), mask, name="mask.groups")

    def layer(self, name: str, x: str, positions: str, mask: str) -> str:
        y = self.attend(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x), positions, mask)
        x = self.add(Add(), x, y, name=f"{name}.attention_residual")
        y = self.norm(f"{name}.post_attention_layernorm", x)
        y = self.mixture(f"{name}.block_sparse_moe", y) if self.layout.experts else self.mlp(f"{name}.mlp", y)
        return self.add(Add(), x, y, name=f"{name}.mlp_residual")

    def attend(self, scope: str, x: str, positions: str, mask: str) -> str:
        """Several heads of queries share one of keys and values (Ainslie et al. 2023, arXiv 2305.13245)."""
        layout, rows, size = self.layout, self.rows(x), self.layout.head_size

        def by_head(part: str, heads: int, order: tuple[int, ...], factor: float | None = None) -> str:
            name = f"{scope}.{part}_proj"
            y = self.dense(name, x)
            if factor is not None:
                y = self.add(Reshape((*rows, heads, size)), y, name=f"{name}.split")
                y = self.norm(f"{scope}.{part}_norm", y) if self.family.head_norms else y
                rotary = Rotary(tuple(layout.rotation.frequencies.tolist()), factor * layout.rotation.factor)
                y = self.add(rotary, y, positions, name=f"{name}.rotary")
            groups = Reshape((*rows, layout.key_heads, heads // layout.key_heads, size))
            return self.add(
                Transpose(order), self.add(groups, y, name=f"{name}.groups"), name=f"{name}.heads"
            )

        query = by_head("q", layout.heads, (0, 2, 3, 1, 4), size**-0.5)
        key = by_head("k", layout.key_heads, (0, 2, 3, 4, 1), 1.0)
        value = by_head("v", layout.key_heads, (0, 2, 3, 1, 4))
        scores = self.add(MatMul(), query, key, name=f"{scope}.scores")
        shares = self.add(Softmax(), scores, mask, name=f"{scope}.softmax")
        y = self.add(MatMul(), shares, value, name=f"{scope}.context")
        y = self.add(Transpose((0, 3, 1, 2, 4)), y, name=f"{scope}.context.tokens")
        y = self.add(Reshape((*rows, layout.heads * size)), y, name=f"{scope}.context.merged")
        return self.dense(f"{scope}.o_proj", y)

    def mlp(self, scope: str, x: str, modules: tuple[str, ...] = _MLP, share: str | None = None) -> str:
        gate, up = (self.dense(f"{scope}.{module}", x) for module in modules[:2])
        y = self.add(
            Multiply(), self.add(self.activation, gate, name=f"{scope}.act_fn"), up, name=f"{scope}.gated"
        )
        y = self.add(Multiply(), y, share, name=f"{scope}.routed") if share else y
        return self.dense(f"{scope}.{modules[2]}", y)

    def mixture(self, scope: str, x: str) -> str:
        """Every expert runs on every token, and the router's share is zero where it was not chosen."""
        experts, chosen = self.layout.experts or 0, self.layout.chosen_experts or 0
        scores = self.dense(f"{scope}.gate", x)
        if not chosen <= experts == self.specs[scores].shape[-1]:
            raise QjaxError(
                f"The router of {self.checkpoint.name} cannot choose {chosen} of {experts} experts."
            )
        shares = self.add(TopSoftmax(count=chosen), scores, name=f"{scope}.shares")

        def expert(index: int) -> str:
            name, whole = f"{scope}.experts.{index}", (None, None, None)
            share = self.add(Slice((whole, whole, (index, index + 1, None))), shares, name=f"{name}.share")
            return self.mlp(name, x, _EXPERT, share)

        return reduce(
            lambda y, i: self.add(Add(), y, expert(i), name=f"{scope}.sum"), range(1, experts), expert(0)
        )
