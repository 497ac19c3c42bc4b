"""A small byte-level transformer, trained in float and with int8 and FP8 products in both passes.

    python experiments/gradient_formats.py [FOLDER] [--steps N]

FOLDER, by default $QJAX_DATA, holds wikitext2/wiki.valid.raw, to train on, and wiki.test.raw, which is held
out. Every run has the same initial weights and batches. It fails unless each ends within 2% of float's loss.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import qjax

WIDTH, HEADS, DEPTH, LENGTH, BATCH, RATE = 64, 4, 2, 64, 16, 0.005


def recipe(weights: str, reads: str, gradients: str) -> qjax.Recipe:
    train = {"input_gradients": gradients, "weight_gradients": gradients}
    return qjax.Recipe(weights=weights, activations=None, product_inputs=reads, train=train)


RECIPES = {
    "float": None,
    "int8": recipe("int8", "int8-asym", "int8"),
    "fp8": recipe("fp8-e4m3", "fp8-e4m3", "fp8-e5m2"),
}


def init(seed: int) -> Any:
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int, spread: float | None = None) -> np.ndarray:
        return rng.normal(0, spread or 0.5 / np.sqrt(rows), (rows, columns)).astype(np.float32)

    shapes = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    return {
        "bytes": matrix(256, WIDTH, 0.2),
        "places": matrix(LENGTH, WIDTH, 0.2),
        "blocks": [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(DEPTH)],
        "head": matrix(WIDTH, 256),
    }


def transformer(params: Any, ids: jax.Array) -> jax.Array:
    x = jnp.asarray(params["bytes"])[ids] + params["places"]
    for block in params["blocks"]:
        normed = jax.nn.standardize(x)
        q, k, v = (
            (normed @ block[name]).reshape(-1, LENGTH, HEADS, WIDTH // HEADS).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = jnp.where(np.tri(LENGTH, dtype=bool), q @ k.swapaxes(2, 3) * (WIDTH // HEADS) ** -0.5, -1e9)
        x += (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ block["out"]
        x += jax.nn.relu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    return jax.nn.standardize(x) @ params["head"]


def windows(file: Path, count: int, seed: int) -> np.ndarray:
    """`[count, BATCH, LENGTH + 1]` bytes, from random places."""
    text = np.frombuffer(file.read_bytes(), np.uint8)
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(count, BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def held_out_loss(recipe: qjax.Recipe | None, train: np.ndarray, test: np.ndarray, seed: int) -> float:
    params, example = init(seed), train[0, :, :-1]
    training = recipe and qjax.Training(qjax.trace(transformer, params, example), recipe, seed)
    ranges, state = training.init(transformer, params, example) if training else (None, None)
    forward = training.wrap(transformer) if training else lambda p, _, __, ids: (transformer(p, ids), None)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, RATE, len(train) // 10, len(train)), b2=0.99)

    @jax.jit
    def loss(variables: Any, state: Any, text: jax.Array) -> tuple[jax.Array, Any]:
        logits, state = forward(*variables, state, text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean(), state

    @jax.jit
    def step(variables: Any, moments: Any, state: Any, text: jax.Array) -> tuple[Any, Any, Any]:
        gradients, state = jax.grad(loss, has_aux=True)(variables, state, text)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(variables, updates), moments, state

    variables = params, ranges
    moments = optimizer.init(variables)
    for text in train:
        variables, moments, state = step(variables, moments, state, text)
    if training:
        training.check(state)
    return float(np.mean([loss(variables, state, text)[0] for text in test]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("QJAX_DATA", "."))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    train = windows(options.folder / "wikitext2/wiki.valid.raw", options.steps, options.seed)
    test = windows(options.folder / "wikitext2/wiki.test.raw", min(options.steps, 100), 0)
    losses: dict[str, float] = {}
    for name, own in RECIPES.items():
        started = time.perf_counter()
        losses[name] = held_out_loss(own, train, test, options.seed)
        change, seconds = losses[name] / losses["float"] - 1, time.perf_counter() - started
        print(
            f"{name}: {losses[name]:.4f} nats a byte, {change:+.2%} of float, in {seconds:.0f} s", flush=True
        )
    if missed := [name for name, loss in losses.items() if not loss <= 1.02 * losses["float"]]:
        sys.exit(f"More than 2% above float: {', '.join(missed)}")


if __name__ == "__main__":
    main()
