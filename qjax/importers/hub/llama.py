"""The Llama family (Touvron et al. 2023, arXiv 2302.13971): decoders whose matrices stay on disk."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.deferred import Deferred
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.rotary import Rotation, read_rotation
from qjax.importers.hub.tensors import Tensor
from qjax.importers.hub.transformer import HIDDEN, IDS, LOGITS, TextTransformer
from qjax.limits import check_nodes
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
        window: the most tokens in a text.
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
_MISTRAL = Family("mistral", 131072, sliding="all", key_heads=8)
_QWEN = Family("qwen2", 32768, biases=((None, _ATTENTION[:3]),), sliding="later", key_heads=32)
FAMILIES = {
    "Llama": Family("llama", 2048, biases=(("attention_bias", _ATTENTION), ("mlp_bias", _MLP))),
    "Mistral": _MISTRAL,
    "Mixtral": _MISTRAL._replace(
        model_type="mixtral", sliding_window=None, epsilon=1e-5, base=1e6, experts=8
    ),
    "Qwen2": _QWEN,
    "Qwen3": _QWEN._replace(
        model_type="qwen3", biases=(("attention_bias", _ATTENTION),), head_size=128, head_norms=True
    ),
}
# Settings by which relatives and forks compute otherwise from the same weights, with their neutral values.
_NEUTRAL = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "no_rope_layers")),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "attention_chunk_size")),
    **dict.fromkeys(("per_layer_config", "kv_sharing_modes")),
    **dict.fromkeys(("rope_interleaved", "alibi", "use_parallel_residual", "add_cross_attention"), False),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "scale_emb"), 1),
    "is_causal": True,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
# The config's keys for the axes `[out, in]` of each module's weight.
_WIDTH, _QUERIES, _KEYS = "hidden_size", "num_attention_heads * head_dim", "num_key_value_heads * head_dim"
_AXES = {
    **dict.fromkeys(("embed_tokens", "lm_head"), ("vocab_size", _WIDTH)),
    **dict.fromkeys(("k_proj", "v_proj"), (_KEYS, _WIDTH)),
    **dict.fromkeys(("q_norm", "k_norm"), ("head_dim",)),
    **dict.fromkeys((*_MLP[:2], *_EXPERT[:2]), ("intermediate_size", _WIDTH)),
    **dict.fromkeys((_MLP[2], _EXPERT[2]), (_WIDTH, "intermediate_size")),
    "q_proj": (_QUERIES, _WIDTH),
    "o_proj": (_WIDTH, _QUERIES),
    "gate": ("num_local_experts", _WIDTH),
}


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
    setting = checkpoint.setting
    _refuse_variants(family, checkpoint)
    heads, window = setting("num_attention_heads", 32), setting("max_position_embeddings", family.window)
    key_heads = _count(checkpoint, "num_key_value_heads", family.key_heads) or heads
    head_size = _count(checkpoint, "head_dim", family.head_size) or setting("hidden_size", 4096) // heads
    if heads % key_heads:
        raise QjaxError(
            f"{checkpoint.name} cannot share its {key_heads} num_key_value_heads among {heads} heads."
        )
    rotation, experts, chosen = read_rotation(checkpoint, head_size, family.base, window), None, None
    if family.experts:
        experts = setting("num_experts", setting("num_local_experts", family.experts))
        if (chosen := setting("num_experts_per_tok", 2)) > experts:
            raise QjaxError(f"num_experts_per_tok of {checkpoint.name} is {chosen}, of {experts} experts.")
    epsilon, sliding = setting("rms_norm_eps", family.epsilon), _sliding(family, checkpoint, rotation.window)
    return Layout(heads, key_heads, head_size, epsilon, rotation, sliding, experts, chosen)


def _refuse_variants(family: Family, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    stated = {key: value for key, value in _NEUTRAL.items() if config.get(key) is not None}
    checkpoint.check_settings(model_type=family.model_type, **stated)
    if "AutoModel" in str(config.get("auto_map")):  # It brings code of its own, and not only a tokenizer.
        checkpoint.check_settings(auto_map=None)


def _count(checkpoint: Checkpoint, key: str, default: int | None) -> int | None:
    """A setting that may be null, which is not the same as leaving it out."""
    return None if checkpoint.config.get(key, default) is None else checkpoint.setting(key, default or 1)


def _sliding(family: Family, checkpoint: Checkpoint, window: int) -> tuple[int | None, ...]:
    layers, stated = checkpoint.setting("num_hidden_layers", 32), checkpoint.config.get("layer_types", [])
    check_nodes(layers)
    seen, first = None, 0
    if family.sliding == "all":
        seen = _count(checkpoint, "sliding_window", family.sliding_window)
    elif family.sliding is None:
        # `transformers` would shorten the cache of `generate` by it, and yet not the attention.
        if (_count(checkpoint, "sliding_window", None) or window) < window:
            checkpoint.check_settings(sliding_window=None)
    elif checkpoint.setting("use_sliding_window", False):
        seen = _count(checkpoint, "sliding_window", family.sliding_window)
        first = checkpoint.index("max_window_layers", 28)
        fits = isinstance(stated, list) and [kind in (_FULL, _SLIDING) for kind in stated] == [True] * layers
        if seen and fits:
            return tuple(seen if kind == _SLIDING else None for kind in stated)
    sliding = tuple(seen if index >= first else None for index in range(layers))
    if stated:
        checkpoint.check_settings(layer_types=[_SLIDING if own else _FULL for own in sliding])
    return sliding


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


def _separate_experts(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Under their first names. `transformers` 5 holds a layer's experts stacked, and may save them so."""
    for name, tensor in weights.items():
        name = name.replace(".mlp.", ".block_sparse_moe.")
        stack = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        modules = _EXPERT[:2] if "gate_up" in name else _EXPERT[2:]
        if not stack or len(tensor.shape) != 3 or 0 in tensor.shape or tensor.shape[1] % len(modules):
            yield name, tensor
            continue
        names = [
            f"{stack[1]}.{index}.{module}.weight" for index in range(tensor.shape[0]) for module in modules
        ]
        yield from zip(names, tensor.matrices(len(names)), strict=True)


class _Decoder(TextTransformer):
    def __init__(self, family: Family, checkpoint: Checkpoint) -> None:
        self.family, self.layout = family, read_layout(family, checkpoint)
        activation = checkpoint.setting("hidden_act", "silu")
        super().__init__(checkpoint, "model", self.layout.heads, activation, self.layout.epsilon)
        biases = (own for key, own in family.biases if key is None or checkpoint.setting(key, False))
        self.biased = {module for modules in biases for module in modules}
        if family.experts:
            checkpoint.weights = dict(_separate_experts(checkpoint.weights))
        # By the keys that decide them. Those that a config leaves out follow from the first weight.
        self.sizes: dict[str, Any] = checkpoint.config | {
            _QUERIES: self.layout.heads * self.layout.head_size,
            _KEYS: self.layout.key_heads * self.layout.head_size,
            "head_dim": self.layout.head_size,
            "num_local_experts": self.layout.experts,
        }

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Of a module's weight or bias, as it is stored."""
        keys = _AXES.get(name.split(".")[-2], (_WIDTH,))
        for key, size in zip(keys, shape, strict=False):
            self.checkpoint.check_size(name, size, key, self.sizes.setdefault(key, size))

    def matrix(self, module: str) -> Deferred:
        name = f"{module}.weight"
        matrix = self.checkpoint.take_transposed(self.stored_as(name) or name)
        self.check_shape(name, matrix.shape[::-1])
        return matrix

    def vector(self, name: str) -> str:
        self.check_shape(name, self.specs[vector := self.weight(name, rank=1)].shape)
        return vector

    def same(self, *names: str) -> bool:
        return self.checkpoint.are_equal(*(self.stored_as(name) or name for name in names))

    def dense(self, name: str, x: str, output: str | None = None, factor: float = 1.0) -> str:
        bias = [self.vector(f"{name}.bias")] if name.rpartition(".")[2] in self.biased else []
        weight = self.constant(f"{name}.weight", self.matrix(name))
        return self.add(Dense(), x, weight, *bias, name=name, output=output)

    def norm(self, name: str, x: str) -> str:
        gamma = self.vector(f"{name}.weight")
        beta = self.constant(f"{name}.bias", np.zeros_like(self.params[gamma]))
        return self.add(RMSNorm(self.epsilon), x, gamma, beta, name=name)

    def causal(self, columns: str, keys: str, seen: int | None = None) -> str:
        """`[batch, 1, 1, queries, keys]`, for heads in groups."""
        mask, (batch, length) = super().causal(columns, keys), self.rows(IDS)
        if seen:
            rows = self.add(Reshape((-1, 1)), columns, name="mask.rows")
            back = self.add(Subtract(), rows, columns, name="mask.distances")
            window = self.constant("mask.window", np.int32(min(seen, self.layout.rotation.window)))
            near = self.add(Compare("lt"), back, window, name="mask.near")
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

        def turned(part: str, heads: int, factor: float = 1.0) -> str:
            name = f"{scope}.{part}_proj"
            y = self.add(Reshape((*rows, heads, size)), self.dense(name, x), name=f"{name}.split")
            y = self.norm(f"{scope}.{part}_norm", y) if self.family.head_norms else y
            rotary = Rotary(tuple(layout.rotation.frequencies.tolist()), factor * layout.rotation.factor)
            return self.add(rotary, y, positions, name=f"{name}.rotary")

        def grouped(part: str, y: str, heads: int, order: tuple[int, ...]) -> str:
            """`order` takes `[batch, tokens, groups, heads of a group, size]` to what the product needs."""
            name, groups = f"{scope}.{part}_proj", Reshape((*rows, layout.key_heads, heads, size))
            y = self.add(groups, y, name=f"{name}.groups")
            return self.add(Transpose(order), y, name=f"{name}.heads")

        query = turned("q", layout.heads, size**-0.5)
        query = grouped("q", query, layout.heads // layout.key_heads, (0, 2, 3, 1, 4))
        key = grouped("k", turned("k", layout.key_heads), 1, (0, 2, 3, 4, 1))
        value = grouped("v", self.dense(f"{scope}.v_proj", x), 1, (0, 2, 3, 1, 4))
        scores = self.add(MatMul(), query, key, name=f"{scope}.scores")
        shares = self.add(Softmax(), scores, mask, name=f"{scope}.softmax")
        y = self.add(MatMul(), shares, value, name=f"{scope}.context")
        y = self.add(Transpose((0, 3, 1, 2, 4)), y, name=f"{scope}.context.tokens")
        y = self.add(Reshape((*rows, layout.heads * size)), y, name=f"{scope}.context.merged")
        return self.dense(f"{scope}.o_proj", y)

    def mlp(self, scope: str, x: str, modules: tuple[str, ...] = _MLP, share: str | None = None) -> str:
        gate, up = (self.dense(f"{scope}.{module}", x) for module in modules[:2])
        gate = self.add(self.activation, gate, name=f"{scope}.act_fn")
        y = self.add(Multiply(), gate, up, name=f"{scope}.gated")
        y = self.add(Multiply(), y, share, name=f"{scope}.routed") if share else y
        return self.dense(f"{scope}.{modules[2]}", y)

    def mixture(self, scope: str, x: str) -> str:
        """Every expert runs on every token, and the router's share is zero where it was not chosen."""
        router = TopSoftmax(count=self.layout.chosen_experts or 1)
        shares = self.add(router, self.dense(f"{scope}.gate", x), name=f"{scope}.shares")

        def expert(index: int) -> str:
            name, whole = f"{scope}.experts.{index}", (None, None, None)
            share = self.add(Slice((whole, whole, (index, index + 1, None))), shares, name=f"{name}.share")
            return self.mlp(name, x, _EXPERT, share)

        total = expert(0)
        for index in range(1, self.layout.experts or 1):
            total = self.add(Add(), total, expert(index), name=f"{scope}.sum")
        return total
