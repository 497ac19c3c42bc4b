"""The suite refuses silent promotion. Models that stand for users' code, and Flax and Optax, rely on it."""

from contextlib import contextmanager

import jax


@contextmanager
def default_promotion():
    """Also a decorator. It is for such code alone: qjax itself must not run inside it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def loose(function):
    return default_promotion()(function)
