"""Counts compilations, whether XLA or a cache on disk answers them."""

from contextlib import contextmanager

import jax


@contextmanager
def compilations():
    """Yields a list that gets the name of each function compiled in the block."""
    names = []

    def note(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
