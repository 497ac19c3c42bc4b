"""Stores what `transformers` makes of small random checkpoints: `python -m tests.formats.checkpoints.make`.

It needs torch, transformers 5 and ml_dtypes, and not qjax. The names and shapes of the weights are those that
`save_pretrained` writes. So is the config, unless a case keeps the spelling of older versions.
"""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors
import torch
import transformers

from tests.formats.checkpoints import random_weights as stored

SIZES = {"vocab_size": stored.VOCABULARY, "max_position_embeddings": 32, "pad_token_id": stored.PAD}
ENCODER = SIZES | {
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "eos_token_id": None}
DISTILLED = SIZES | {"dim": 32, "hidden_dim": 24, "n_layers": 1, "n_heads": 4}
ROBERTA = ENCODER | {"type_vocab_size": 1, "layer_norm_eps": 0.01}
TIED, TWO, ORIGINAL = (
    {"tie_word_embeddings": True},
    {"num_hidden_layers": 2},
    "original_max_position_embeddings",
)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 24}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 8}
TUNED = {"beta_fast": 2.0, "beta_slow": 0.1, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, **TWO}
EXPERTS = {"num_local_experts": 3}


def case(architecture, config, *, old=False, dtype="float32", generates=False, extra=None, **saving):
    """`extra` are the shapes of further weights, and `saving` goes to `save_pretrained`."""
    return architecture, config, old, dtype, generates, extra or {}, saving


def llama(changes, family="Llama", **options):
    return case(f"{family}ForCausalLM", DECODER | changes, **options)


def old_scaling(scaling, **changes):
    return llama({"rope_scaling": scaling, "rope_theta": 50, **changes}, old=True)


WANTED = {
    "llama": llama(TWO, generates=True, dtype="bfloat16", max_shard_size="8KB"),
    "llama-biases": llama({"attention_bias": True, "mlp_bias": True, "head_dim": 6, **TIED}, dtype="float16"),
    "llama-base": case("LlamaModel", ENCODER | {"hidden_act": "gelu", "rms_norm_eps": 0.1}, old=True),
    "llama-own-head": llama(TIED, extra={"lm_head.weight": [stored.VOCABULARY, 32]}),
    "linear": old_scaling({"type": "linear", "factor": 2.5}),
    "dynamic": old_scaling({"type": "dynamic", "factor": 2.0}, max_position_embeddings=stored.LENGTH),
    "llama3-old": old_scaling(LLAMA3),
    "llama3": llama({"rope_parameters": LLAMA3 | {"rope_theta": 20.0}}),
    "yarn-old": old_scaling(YARN),
    "yarn": llama({"rope_parameters": YARN | TUNED | {"rope_theta": 20.0}}),
    "yarn-given": old_scaling(YARN | {"attention_factor": 0.7, "truncate": None}, **{ORIGINAL: 16}),
    "mistral": llama({"sliding_window": 4, "head_dim": 4, **TWO}, "Mistral", generates=True),
    "qwen2": llama(SLIDING | TIED | {"max_window_layers": 1}, "Qwen2", old=True),
    "qwen3": llama(
        SLIDING
        | {"head_dim": 6, "attention_bias": True, "layer_types": ["sliding_attention", "full_attention"]},
        "Qwen3",
    ),
    "mixtral": llama(EXPERTS, "Mixtral", generates=True, old=True),
    "mixtral-stacked": llama(
        EXPERTS | {"num_experts_per_tok": 1, "sliding_window": 5}, "Mixtral", save_original_format=False
    ),
    "bert-tokens": case("BertForTokenClassification", ENCODER | {"num_labels": 5}),
    "bert-answers": case("BertForQuestionAnswering", ENCODER),
    "bert-masked": case("BertForMaskedLM", ENCODER),
    "distilbert-tokens": case("DistilBertForTokenClassification", DISTILLED | {"num_labels": 5}),
    "distilbert-answers": case("DistilBertForQuestionAnswering", DISTILLED),
    "roberta": case("RobertaModel", ROBERTA | {"pad_token_id": 0}),
    "roberta-masked": case("RobertaForMaskedLM", ROBERTA | {"hidden_act": "relu"}),
    "roberta-answers": case("RobertaForQuestionAnswering", ROBERTA | {"max_position_embeddings": 14}),
    "xlm-roberta-classes": case("XLMRobertaForSequenceClassification", ROBERTA),
    "camembert-tokens": case("CamembertForTokenClassification", ROBERTA | {"num_labels": 5}),
}


def described(folder, architecture, config, old, dtype, extra, saving):
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**copy.deepcopy(config)))
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    saved, files = json.loads((folder / "config.json").read_text()), {}
    for path in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            files[path.name] = {name: file.get_slice(name).get_shape() for name in names} | extra
    config = config | {key: saved[key] for key in ("architectures", "model_type")} if old else saved
    return {"config": config, "dtype": dtype, "files": files}


def results(folder, architecture, generates):
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).eval()
    inputs = {name: torch.tensor(x).long() for name, x in stored.texts().items()}
    if architecture != "BertForQuestionAnswering":
        del inputs["token_type_ids"]
    outputs = model(**inputs)
    names = outputs.keys() & {"logits", "start_logits", "end_logits", "last_hidden_state"}
    found = {name: stored.at_real_tokens(outputs[name]) for name in sorted(names)}
    if generates:
        prompts = {name: x[:, : stored.PROMPT] for name, x in inputs.items()}
        tokens = model.generate(**prompts, do_sample=False, max_new_tokens=stored.LENGTH - stored.PROMPT)
        found["generated"] = tokens.numpy().astype(np.int32)
    return found


@torch.no_grad()
def main():
    lines, outputs = [], {}
    for name, (architecture, config, old, dtype, generates, extra, saving) in WANTED.items():
        with tempfile.TemporaryDirectory() as folder:
            own = described(Path(folder, "saved"), architecture, config, old, dtype, extra, saving)
            found = results(stored.write(Path(folder, "drawn"), own), architecture, generates)
        lines.append(f"{json.dumps(name)}:{json.dumps(own, separators=(',', ':'))}")
        outputs |= {f"{name}/{output}": values for output, values in found.items()}
    stored.CASES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(stored.OUTPUTS, **outputs)


if __name__ == "__main__":
    main()
