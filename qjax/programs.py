"""`program`: `jax.jit` whose executables are shared between recipes, and dropped when they are long unused.

JAX keeps thousands of executables. Each holds memory, and three memory mappings for every loop in it, and XLA
crashes at Linux's limit of 65,530 mappings a process. So each program gets a `jit` of its own, which takes
its traces and its machine code with it when it goes. The user's own functions are not touched.
"""

import gc
import inspect
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper, wraps
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# The number of programs that are kept: of those that were run, and of those traced as a part of another.
KEPT = 256
MAX_MAPPINGS = 32_000
_MAPPINGS = Path("/proc/self/maps")
# Mappings take long to count. They are counted whenever programs with so many arrays in all have been added.
_COUNT_EVERY = 100
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
# With arguments of so few values, a program that runs once spends far longer in the compiler than running.
SMALL = 2**17

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()

_kept: dict[bool, OrderedDict[Hashable, Any]] = {False: OrderedDict(), True: OrderedDict()}
_lock = threading.RLock()
_uncounted = 0


class StaticNeeded(Exception):
    """Raised while tracing, by code that must know what was passed as data to share a program."""


def as_data(value: Any) -> Any:
    """The form of an argument in which what varies in a sweep is data, if it has one."""
    return value._as_data() if hasattr(value, "_as_data") else value


class Program:
    """A function that is compiled for each structure and each set of shapes of its arguments.

    Args:
        static, donated: the names of arguments, as for `jax.jit`.
        shared: tries the arguments `as_data` first. Parameters in the result then have a stand-in scheme.
        quick: with fewer values than this in the arguments, the machine code is not optimized. That halves
            the time to compile, but floats may differ in the last bit, so no model may depend on them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static: Sequence[str] | str = (),
        donated: Sequence[str] | str = (),
        shared: bool = False,
        quick: float = 0,
    ) -> None:
        update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._static, self._donated = (
            [i for i, name in enumerate(self._signature.parameters) if name in names]
            for names in ((own,) if isinstance(own, str) else own for own in (static, donated))
        )
        self._shared, self._quick = shared, quick

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        traced = get_opaque_trace_state() != _UNTRACED
        if self._shared and not traced:
            general = tuple(map(as_data, args))
            if (entry := self._entry(general, traced)).is_possible:
                try:
                    return entry.jitted(*general)
                except StaticNeeded:
                    entry.is_possible = False
        return self._entry(args, traced).jitted(*args)

    def eval_shape(self, *args: Any) -> Any:
        return self._entry(args, True).jitted.eval_shape(*args)

    def lower(self, *args: Any) -> Any:
        return self._entry(args, True).jitted.lower(*args)

    def _entry(self, args: Sequence[Any], traced: bool) -> "_Entry":
        # The key only groups executables, since `jit` tells arguments apart itself. So a quantized model,
        # which takes long to flatten, goes by its plan.
        dynamic = [x for i, x in enumerate(args) if i not in self._static]
        plans = tuple(x.plan for x in dynamic if hasattr(x, "plan"))
        others, structure = jax.tree.flatten([type(x) if hasattr(x, "plan") else x for x in dynamic])
        shapes = tuple(getattr(leaf, "shape", leaf if isinstance(leaf, type) else None) for leaf in others)
        key = self, plans, structure, shapes, *(args[i] for i in self._static)
        kept = _kept[traced]
        with _lock:
            if (entry := kept.get(key)) is None:
                sizes = [math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(dynamic)]
                _make_room(kept, 0 if traced else len(sizes))
                is_quick = not traced and sum(sizes) < self._quick
                entry = kept[key] = _Entry(key, self._jit(_QUICK if is_quick else None))
            kept.move_to_end(entry.key)
        return entry

    def _jit(self, options: dict[str, Any] | None) -> Any:
        own = wraps(self._function)(lambda *args: self._function(*args))  # JAX's caches go by this object
        return jax.jit(
            own, static_argnums=self._static, donate_argnums=self._donated, compiler_options=options
        )


class _Entry:
    def __init__(self, key: Hashable, jitted: Any) -> None:
        self.key, self.jitted, self.is_possible = key, jitted, True


def program(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Makes a `Program`, as a decorator with or without settings."""
    return partial(Program, **settings) if function is None else Program(function, **settings)


def mappings() -> int:
    """How many memory mappings this process has; 0 where the system does not say."""
    try:
        return _MAPPINGS.read_bytes().count(b"\n")
    except OSError:
        return 0


def _make_room(kept: OrderedDict[Hashable, Any], arrays: int) -> None:
    global _uncounted
    while len(kept) >= KEPT:
        kept.popitem(last=False)
    _uncounted += arrays
    if _uncounted < _COUNT_EVERY:
        return
    _uncounted = 0
    while any(_kept.values()) and mappings() > MAX_MAPPINGS:
        for own in _kept.values():
            for _ in range(-(-len(own) // 8)):
                own.popitem(last=False)
        gc.collect()
