"""Tiny random checkpoints of the Llama family, laid out as `transformers` saves them."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 48,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}


def write_llama(folder, seed=0, **changes):
    """Writes bfloat16 weights, in which a few channels of each norm stand out as in trained models."""
    config, random = CONFIG | changes, np.random.default_rng(seed)
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    matrices = {
        **{"self_attn.q_proj": (width, width), "self_attn.k_proj": (keys, width)},
        **{"self_attn.v_proj": (keys, width), "self_attn.o_proj": (width, width)},
        **{"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)},
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (config["vocab_size"], width)}
    for layer in range(config["num_hidden_layers"]):
        own = matrices | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}

    def drawn(shape):
        if len(shape) == 2:
            return random.normal(0, shape[1] ** -0.5, shape)
        return random.uniform(0.3, 0.7, shape) * np.where(random.permutation(width) < 2, 10, 1)

    weights = {f"{name}.weight": drawn(shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def texts(count=8, length=16, seed=0):
    ids = np.random.default_rng(seed).integers(0, CONFIG["vocab_size"], (count, length), np.int32)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
