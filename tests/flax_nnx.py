"""Flax's NNX uses private parts of JAX, so it may not import under a JAX that is newer than Flax is."""

import pytest


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
