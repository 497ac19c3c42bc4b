"""A small text transformer in plain JAX, for the tests of masks, padding and smoothing."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

import qjax
from tests.loose import loose

WIDTH, HEADS, VOCABULARY = 16, 2, 20
PAD = 0


@loose
def norm(p, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * p["gamma"] + p["beta"]


@loose
def encoder(p, input_ids, attention_mask):
    x = p["tokens"][input_ids]
    y = norm(p["norm"], x)
    q, k, v = ((y @ p[name]).reshape(*x.shape[:2], HEADS, -1) for name in ("query", "key", "value"))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) + (1.0 - attention_mask[:, None, None]) * -1e9
    x = x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ p["out"]
    x = norm(p["after"], x)
    x = x + jax.nn.gelu(x @ p["expand"]) @ p["contract"]
    return x[:, 0] @ p["head"]


@cache
def text_model(outlier=1.0):
    """The padding token's vector is far larger than any other. `outlier` scales one channel of each norm."""
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(("query", "key", "value", "out", "expand", "contract", "head"), (WIDTH, WIDTH))
    params = {name: rng.normal(0, 0.25, shape).astype(np.float32) for name, shape in shapes.items()}
    params["tokens"] = rng.normal(size=(VOCABULARY, WIDTH)).astype(np.float32)
    params["tokens"][PAD] = 40 * np.eye(WIDTH)[3]
    for name in ("norm", "after"):
        params[name] = {"gamma": np.ones(WIDTH, np.float32), "beta": rng.normal(0, 0.1, WIDTH).astype("f")}
        params[name]["gamma"][1] = outlier
    for name in ("query", "key", "value", "expand", "head"):
        params[name][1] /= outlier
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.int32)
    return qjax.trace(encoder, params, example, example)


def sentences(count=32, length=8, shortest=3, padded_to=None, seed=0):
    rng = np.random.default_rng(seed)
    ids, lengths = rng.integers(1, VOCABULARY, (count, length)), rng.integers(shortest, length + 1, count)
    ids = np.pad(ids, ((0, 0), (0, (padded_to or length) - length)))
    mask = np.arange(ids.shape[1]) < lengths[:, None]
    return {"input_ids": np.where(mask, ids, PAD).astype(np.int32), "attention_mask": mask.astype(np.int32)}
