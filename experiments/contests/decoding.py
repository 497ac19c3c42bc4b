"""Greedy decoding of a small language model, beside llama.cpp. Its `llama-bench` must be on the PATH."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import qjax
from contests import Contest, Ratio
from contests.peers import THREADS

MODEL = "hf:HuggingFaceTB/SmolLM2-135M"
TOKENS, ROUNDS = 63, 5


def seconds_a_token(model: qjax.Model | qjax.IntegerModel) -> float:
    start = time.perf_counter()
    qjax.generate(model, [1], TOKENS)
    return (time.perf_counter() - start) / TOKENS


def in_llama_cpp(file: Path) -> float:
    """It times the tokens alone, without loading the file or choosing them."""
    options = "-m", file, "-t", THREADS, "-p", 0, "-n", TOKENS, "-r", 1, "-o", "json"
    done = subprocess.run(["llama-bench", *map(str, options)], check=True, capture_output=True)
    return 1 / json.loads(done.stdout)[0]["avg_ts"]


def decoding() -> Iterator[Contest]:
    """Both run the same codes. They are rounded to the nearest, since values cost no time."""
    model = qjax.load(MODEL)
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe.preset("gguf-q4_0", methods=())))
    with tempfile.TemporaryDirectory() as folder:
        qjax.save(integer, file := Path(folder, "model.gguf"))
        rounds = [(*map(seconds_a_token, (integer, model)), in_llama_cpp(file)) for _ in range(ROUNDS + 1)]
    seconds = dict(zip(("4 bits", "float", "llama.cpp"), np.transpose(rounds[1:]), strict=True))
    ratios = [Ratio("float", "4 bits", at_least=2), Ratio("4 bits", "llama.cpp", at_most=2)]
    yield Contest("SmolLM2-135M, one token", seconds, ratios)
