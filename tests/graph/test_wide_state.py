"""State that accumulates gets 16 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.pipeline import prepare

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 4)).astype("float32")
W = RANDOM.normal(0, 0.5, (4, 4)).astype("float32")


def streaming(update):
    def step(w, x, h):
        h = update(x @ w, h)
        return {"y": jnp.tanh(h) @ w, "next": h}

    return qjax.trace(step, W, X, np.zeros_like(X)).with_state({"h": "next"})


def gated(x, h):
    keep = jax.nn.sigmoid(x + 6)
    return keep * h + (1 - keep) * jnp.tanh(x + 1)


def bits(model, **fields):
    return prepare(model, qjax.Recipe(**fields)).plan.scheme("h").bits


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (gated, 16),
        (lambda x, h: 0.9 * h + x, 16),
        (lambda x, h: jnp.tanh(x + h), 8),
        (lambda x, h: jnp.concatenate([h[:, 1:], x[:, :1]], 1), 8),
    ],
)
def test_only_state_that_adds_up_is_wide(update, expected):
    assert bits(streaming(update)) == expected


def test_the_recipe_has_the_last_word():
    model = streaming(gated)
    assert bits(model, state=None) == 8 and bits(model, state="int12") == 12
    assert bits(model, activations="uint4") == 4
    assert bits(model, overrides={"h": {"activations": "uint8"}}) == 8
    with pytest.raises(qjax.QjaxError, match="uint16"):
        bits(model, state="uint16", target="litert")


def test_a_long_memory_survives():
    model, sequences = streaming(gated), RANDOM.normal(size=(4, 300, 4)).astype("float32")
    wide, narrow = (qjax.quantize(model, qjax.Recipe(state=state), sequences) for state in ("auto", None))
    exact = np.asarray(model.stream(sequences))
    errors = [np.abs(qjax.lower(sim).stream(sequences) - exact).mean() for sim in (wide, narrow)]
    assert errors[0] < 0.01 and errors[1] > 5 * errors[0]
