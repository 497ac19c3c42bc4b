"""Random checkpoints, against what `transformers` made of them in checkpoints/make.py."""

import json

import numpy as np
import pytest

import qjax
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.llama import FAMILIES, read_layout
from tests.formats.checkpoints import random_weights as stored

CASES, OUTPUTS = json.loads(stored.CASES.read_text()), dict(np.load(stored.OUTPUTS))


def load(folder, name, **changes):
    return qjax.load(stored.write(folder, CASES[name], **changes))


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_greedy_tokens_are_those_of_transformers(name, tmp_path):
    model, texts = load(tmp_path, name), stored.texts()
    expected = {key.partition("/")[2]: x for key, x in OUTPUTS.items() if key.startswith(f"{name}/")}
    generated = expected.pop("generated", None)
    assert set(model.outputs) == expected.keys()
    assert ("token_type_ids" in model.inputs) == (name == "bert-answers")
    results = model({name: texts[name] for name in model.inputs})
    for output, values in zip(model.outputs, results if len(expected) > 1 else [results], strict=True):
        np.testing.assert_allclose(stored.at_real_tokens(values), expected[output], atol=3e-5)
    if generated is not None:
        mask = texts["attention_mask"] | (np.arange(stored.LENGTH) >= stored.PROMPT)
        chosen = np.argmax(np.asarray(model(generated, mask)), axis=-1)
        np.testing.assert_array_equal(chosen[:, stored.PROMPT - 1 : -1], generated[:, stored.PROMPT :])


def test_an_encoder_refuses_what_it_would_get_wrong(tmp_path):
    with pytest.raises(qjax.QjaxError, match="13 tokens, more than the model's window of 12"):
        load(tmp_path / "a", "roberta-answers")(*np.full((2, 1, 13), 2))
    with pytest.raises(qjax.QjaxError, match="token_type_ids"):
        load(tmp_path / "b", "bert-tokens")(stored.texts())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"vocab_size": 21}, "vocab_size is 21, but 'embed_tokens.weight' has 20"),
        ("llama", {"hidden_size": 16}, "hidden_size is 16"),
        ("llama", {"head_dim": 4}, r"num_attention_heads \* head_dim is 16"),
        ("llama", {"num_key_value_heads": 4}, r"num_key_value_heads \* head_dim is 32"),
        ("llama", {"intermediate_size": 8}, "intermediate_size is 8"),
        ("llama", {"attention_bias": True}, "no 'layers.0.self_attn.q_proj.bias'"),
        ("llama", {"sliding_window": 4}, "variant with sliding_window"),
        ("llama", {"partial_rotary_factor": 0.5}, "variant with partial_rotary_factor"),
        ("llama", {"is_causal": False}, "variant with is_causal"),
        ("llama", {"model_type": "granite"}, "variant with model_type"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "variant with per_layer_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Llama"}}, "variant with auto_map"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "rope_type 'longrope'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama-biases", {"mlp_bias": False}, "no place for 3 of its weights"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "variant with layer_types"),
        ("qwen2", {"max_window_layers": "1"}, "max_window_layers"),
        ("qwen3", {"use_sliding_window": False}, "variant with layer_types"),
        ("mixtral", {"num_experts": 2}, "num_local_experts is 2"),
        ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok"),
        ("roberta", {"model_type": "bert"}, "variant with model_type"),
        ("roberta", {"pad_token_id": None}, "pad_token_id"),
        ("roberta", {"pad_token_id": 31}, "no positions after its pad_token_id"),
        ("roberta", {"max_position_embeddings": 30}, "max_position_embeddings is 30"),
        ("distilbert-tokens", {"vocab_size": 19}, "vocab_size is 19"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(name, changes, message, tmp_path):
    with pytest.raises(qjax.QjaxError, match=message):
        load(tmp_path, name, **changes)


@pytest.mark.parametrize(
    ("family", "harmless"),
    [
        ("Llama", {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 2}),
        ("Llama", {"rope_scaling": None, "head_dim": None, "sliding_window": 4096, "rope_theta": 10000}),
        ("Llama", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}, "partial_rotary_factor": 1.0}),
        ("Mixtral", {"sliding_window": None, "router_jitter_noise": 0.1, "output_router_logits": True}),
        (
            "Qwen2",
            {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0, "use_mrope": False},
        ),
        ("Qwen3", {"sliding_window": None, "layer_types": ["full_attention"] * 32, "attention_dropout": 0.1}),
    ],
)
def test_a_harmless_setting_changes_nothing(family, harmless, tmp_path):
    def layout(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_layout(FAMILIES[family], Checkpoint(tmp_path))

    np.testing.assert_equal(layout(harmless), layout({}))
