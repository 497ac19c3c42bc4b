"""Our files in the real llama.cpp, whose programs are found on the PATH."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import tokenizers

import qjax
from tests.conftest import skip_outside_ci
from tests.formats.gguf.checkpoints import PRE_TOKENIZERS, TEXT, write_checkpoint, write_tokenizer

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
CASES = {
    "llama3": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "odd-yarn": {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2}, "tie_word_embeddings": False},
    "mixtral-linear": {"family": "Mixtral", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2-yarn": {"family": "Qwen2", "rope_scaling": YARN | {"attention_factor": 1.3}},
    "qwen3": {"family": "Qwen3"},
}


def run(program, file, *arguments):
    if not shutil.which(program):
        skip_outside_ci(f"needs {program} of llama.cpp on the PATH")
    done = subprocess.run([program, "-m", file, *arguments], capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout


def error_in_llama_cpp(model, folder):
    """In the logits after the last token, as a share of their spread."""
    qjax.save(model, file := folder / "m.gguf")
    exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1", "--no-warmup"
    run("llama-debug", file, *exact, "-p", TEXT, "--save-logits", "--logits-output-dir", folder)
    ids = np.fromfile(folder / "llamacpp-m-tokens.bin", np.int32)[None]
    ours = np.asarray(model(ids, np.ones_like(ids)))[0, -1]
    return np.std(np.fromfile(folder / "llamacpp-m.bin", np.float32) - ours) / np.std(ours)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_our_logits(case, tmp_path):
    assert error_in_llama_cpp(qjax.load(write_checkpoint(tmp_path, **CASES[case])), tmp_path) < 3e-3


@pytest.mark.parametrize("kind", PRE_TOKENIZERS)
def test_it_gives_the_tokens_of_the_library(kind, tmp_path):
    folder = write_tokenizer(write_checkpoint(tmp_path), kind)
    qjax.save(qjax.load(folder), file := tmp_path / "m.gguf")
    text = f" {TEXT}</s>né 東京 <tool>\tthe end  "
    ids = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile().encode(text).ids
    assert json.loads(run("llama-tokenize", file, "--ids", "--no-escape", "-p", text)) == list(ids)
