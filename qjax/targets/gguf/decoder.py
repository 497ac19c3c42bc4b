"""A graph as one of llama.cpp's architectures: its settings, and the nodes behind each tensor."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node
from qjax.schemes import Scheme
from qjax.schemes.ggml import type_name
from qjax.targets.gguf.source import DecoderSource, digests, source_of

# How many weights share a block.
BLOCKS = {"Q8_0": 32, "Q4_0": 32, "Q4_1": 32, "IQ4_NL": 32, "Q4_K": 256}
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
TABLE, HEAD, ROUTER, STRETCHES = "token_embd", "output", "ffn_gate_inp", "rope_freqs"
# The modules to which llama.cpp adds a bias.
_QKV = ("attn_q", "attn_k", "attn_v")
BIASED = {"llama": (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"), "qwen2": _QKV, "qwen3": _QKV}
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    ROUTER: "block_sparse_moe.gate",
}
_EXPERT = {"ffn_gate_exps": "w1", "ffn_up_exps": "w3", "ffn_down_exps": "w2"}


class Module(NamedTuple):
    """The nodes whose weights make one tensor: a single one, or one for each expert."""

    name: str
    nodes: tuple[Node, ...]

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(node.inputs[self.kind != TABLE] for node in self.nodes)

    @property
    def is_norm(self) -> bool:
        return self.kind.endswith("norm")

    @property
    def float_type(self) -> str:
        """As in llama.cpp's own files."""
        return "F32" if self.is_norm or self.kind == ROUTER else "F16"

    def type_of(self, schemes: list[Scheme | None]) -> str:
        """The tensor's type, given the scheme of each of its weights."""
        types = set()
        for node, scheme in zip(self.nodes, schemes, strict=True):
            if scheme and (self.is_norm or type_name(scheme) not in BLOCKS):
                known = "float only" if self.is_norm else f"{', '.join(BLOCKS).lower()}, or None for F16"
                raise QjaxError(f"GGUF has no {scheme.name} for the weights of {node.name!r}. Use {known}.")
            types.add(str(type_name(scheme)) if scheme else self.float_type)
        if len(types) > 1:
            raise QjaxError(
                f"GGUF holds {self.nodes[0].name!r} and its like in the other experts as one tensor, so they "
                f"cannot be {' and '.join(sorted(types))}. Give them one scheme."
            )
        return types.pop()


class Decoder:
    """Refuses a graph that llama.cpp would compute otherwise."""

    def __init__(self, graph: Graph) -> None:
        self.source = source = source_of(graph, DecoderSource)
        self._nodes = {node.name: node for node in graph.live_nodes}
        if source.model_type not in ARCHITECTURES or "lm_head" not in source.digests:
            raise QjaxError(
                f"GGUF holds a ForCausalLM model of the types {', '.join(ARCHITECTURES)}, and this "
                f"{source.model_type} model is none. Use another target and another format."
            )
        self.architecture = ARCHITECTURES[source.model_type]
        found = digests(graph)
        changed = [name for name in found if name not in source.digests]
        changed += [name for name, digest in source.digests.items() if found.get(name) != digest]
        if changed:
            raise QjaxError(
                f"GGUF holds no graph, and this one is no longer a {source.model_type} model's: the node "
                f"{changed[0]!r} was added, removed or changed. Quantize the model as it was loaded, with "
                "target='gguf' and methods that only change weights."
            )
        if source.activation not in ("silu", "swish"):
            raise QjaxError(
                f"llama.cpp runs a {source.model_type} model with silu, not with its hidden_act "
                f"{source.activation!r}. Use another target and another format."
            )
        if source.sliding and source.sliding < source.window:
            raise QjaxError(
                f"llama.cpp would not apply this model's sliding_window of {source.sliding} tokens. For "
                f"shorter texts, set max_position_embeddings to {source.sliding} in its config.json."
            )
        if source.window >= 2**32:
            raise QjaxError(
                f"GGUF cannot hold a window of {source.window} tokens. Lower max_position_embeddings in the "
                "model's config.json."
            )
        self._rotary, self.stretches = self._rotation()
        self.modules = {module.name: module for module in self._modules()}

    def _modules(self) -> Iterator[Module]:
        def module(name: str, *nodes: str) -> list[Module]:
            present = tuple(self._nodes[node] for node in nodes if node in self._nodes)
            return [Module(name, present)] if present else []

        yield from module(TABLE, "embed_tokens")
        for layer in range(self.source.layers):
            for name, node in _LAYER.items():
                yield from module(f"blk.{layer}.{name}", f"layers.{layer}.{node}")
            for name, node in _EXPERT.items():
                experts = range(self.source.experts or 0)
                scope = f"layers.{layer}.block_sparse_moe.experts"
                yield from module(f"blk.{layer}.{name}", *(f"{scope}.{i}.{node}" for i in experts))
        yield from module("output_norm", "norm") + module(HEAD, "lm_head")

    def _rotation(self) -> tuple[dict[str, Any], np.ndarray | None]:
        """The settings that give our frequencies, and by how much each is slowed if no setting does."""
        source = self.source
        pairs, size, stretch = np.arange(source.head_size // 2), source.head_size, source.stretch
        plain = source.base ** (-2 * pairs / size)
        # llama.cpp's YaRN always blends between the pairs that turn 32 times and once in the window.
        low, high = (size / 2 * math.log(source.original / (2 * math.pi * n), source.base) for n in (32, 1))
        low, high = max(math.floor(low), 0), min(math.ceil(high), size - 1)
        blend = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        for scaling, slowed in (("none", 0), ("linear", 1), ("yarn", blend)):
            if np.allclose(plain * (1 - slowed + slowed / stretch), source.frequencies, rtol=1e-5, atol=0):
                settings: dict[str, Any] = {} if scaling == "none" else {"type": scaling, "factor": stretch}
                if scaling == "yarn":
                    settings["original_context_length"] = source.original
                gain = 1 + 0.1 * math.log(stretch) if scaling == "yarn" else 1
                return settings | _attention_factor(source.factor / gain), None
        if self.architecture != "llama":
            raise QjaxError(
                f"llama.cpp cannot give a {source.model_type} model this rope_scaling. It has 'linear', and "
                "'yarn' with the usual beta_fast, beta_slow and truncate. Use another target and format."
            )
        return _attention_factor(source.factor), (plain / source.frequencies).astype(np.float32)

    def settings(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The header's entries for the architecture. Only the shapes of the weights count."""
        source = self.source
        width, vocabulary = weights[self.modules[TABLE].weights[0]].shape
        up = self.modules["blk.0.ffn_up_exps" if source.experts else "blk.0.ffn_up"]
        settings = {
            "vocab_size": vocabulary,
            "context_length": source.window,
            "embedding_length": width,
            "feed_forward_length": weights[up.weights[0]].shape[1],
            "block_count": source.layers,
            "expert_count": source.experts,
            "expert_used_count": source.chosen_experts,
            "attention.head_count": source.heads,
            "attention.head_count_kv": source.key_heads,
            "attention.key_length": source.head_size,
            "attention.value_length": source.head_size,
            "attention.layer_norm_rms_epsilon": float(source.epsilon),
            "rope.dimension_count": source.head_size,
            "rope.freq_base": float(source.base),
            **{f"rope.scaling.{key}": value for key, value in self._rotary.items()},
        }
        return {f"{self.architecture}.{key}": value for key, value in settings.items() if value is not None}

    def biases(self, module: Module, weights: Mapping[str, Any]) -> tuple[str, ...]:
        """Those of the module that the file has to hold."""
        biases = {name: node for node in module.nodes for name in node.inputs[2:]}
        if module.kind in BIASED[self.architecture]:
            return tuple(biases)
        for name, node in biases.items():
            if not module.is_norm or np.asarray(weights[name]).any():
                raise QjaxError(
                    f"{node.name!r} has a bias, which llama.cpp does not add in a {self.source.model_type} "
                    "model. Leave out the method or training that gave it one, or use another format."
                )
        return ()


def _attention_factor(factor: float) -> dict[str, float]:
    return {} if math.isclose(factor, 1) else {"attn_factor": factor}
