"""Tiny checkpoints of each architecture, with tokenizers laid out as those on the hub are."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import safetensors.numpy

from tests.decoders import write_llama

TEXT = "The weather in 2024 wasn't bad: 1234567 others' feathers,  there\n\n  and then the theatre. I'LL go"
SPECIAL = ("<unk>", "<s>", "</s>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def split_by(digits):
    pattern = {"Regex": _WORDS + digits + _REST}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, _BYTES | {"use_regex": False}]}


PRE_TOKENIZERS = {
    "gpt-2": _BYTES,
    "smollm": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, _BYTES]},
    "llama-bpe": split_by(r"\p{N}{1,3}"),
    "qwen2": split_by(r"\p{N}"),
    "default": None,  # SentencePiece
}


def _learned(symbols, count=50):
    """Merges across spaces and digits too, so that the pre-tokenizers give different tokens."""
    merges = []
    for _ in range(count):
        merges.append(Counter(pairwise(symbols)).most_common(1)[0][0])
        joined = []
        for symbol in symbols:
            if joined and (joined[-1], symbol) == merges[-1]:
                joined[-1] += symbol
            else:
                joined.append(symbol)
        symbols = joined
    return merges


def write_tokenizer(folder, kind="gpt-2", **changes):
    if kind == "default":
        symbols = TEXT.replace("\n", "").replace(" ", "▁")
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(symbols))]
        space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    else:
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = [byte for byte in range(256) if byte not in visible]
        alphabet = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
        symbols = [alphabet[byte] for byte in TEXT.encode()]
        normalizer = {"type": "NFC"} if kind == "qwen2" else None
    merges = _learned([*symbols[20:]], 30)
    tokens = [*SPECIAL, *alphabet, *dict.fromkeys(map("".join, merges))]
    if kind == "default":  # as `transformers` converts it, with every way to make each token
        halves = ((token[:at], token[at:]) for token in tokens[259:] for at in range(1, len(token)))
        merges = list(filter(set(tokens).issuperset, halves))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": i, "content": text, "special": True, **flags} for i, text in enumerate(SPECIAL)]
    added.append({"id": len(tokens), "content": "<tool>", "special": False, **flags})
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    template = {
        **{"type": "TemplateProcessing", "single": [start, text]},
        "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    model |= {"byte_fallback": True, "unk_token": "<unk>"} if kind == "default" else {}
    saved = {
        **{"version": "1.0", "added_tokens": added, "normalizer": normalizer, "decoder": None},
        "pre_tokenizer": PRE_TOKENIZERS[kind],
        "post_processor": template if kind in ("default", "llama-bpe") else None,
        "model": model | {"ignore_merges": kind == "llama-bpe"},
    }
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer.json").write_text(json.dumps(saved | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_checkpoint(folder, family="Llama", tokenizer="gpt-2", **changes):
    config = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "head_dim": 16}
    config |= {"vocab_size": 336, "num_hidden_layers": 1, "max_position_embeddings": 256} | changes
    write_llama(folder, **config | ({"num_local_experts": 3} if family == "Mixtral" else {}))
    weights, random = safetensors.numpy.load_file(folder / "model.safetensors"), np.random.default_rng(1)
    biased = ["q_proj", "k_proj", "v_proj"] * (family == "Qwen2" or config.get("attention_bias", False))
    biased += ["o_proj"] * config.get("attention_bias", False)
    biased += ["gate_proj", "up_proj", "down_proj"] * config.get("mlp_bias", False)
    added = {}
    for name, weight in list(weights.items()):
        scope, _, module = name.removesuffix(".weight").rpartition(".")
        if module in biased:
            added[f"{scope}.{module}.bias"] = random.normal(0, 0.3, len(weight))
        if family == "Qwen3" and module in ("q_proj", "k_proj"):
            added[f"{scope}.{module[0]}_norm.weight"] = random.uniform(0.5, 1.5, config["head_dim"])
        if family == "Mixtral" and scope.endswith("mlp"):
            scope, shape = scope.replace("mlp", "block_sparse_moe"), weights.pop(name).shape
            module = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[module]
            added |= {f"{scope}.experts.{i}.{module}.weight": random.normal(0, 0.1, shape) for i in range(3)}
            added[f"{scope}.gate.weight"] = random.normal(0, 0.1, (3, shape[module != "w2"]))
    weights |= {name: weight.astype(np.float32) for name, weight in added.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return write_tokenizer(folder, tokenizer) if tokenizer else folder
