"""What sets other processors apart from the CPU: they are checked before use, and get none of its tuning."""

from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name
from typing import Any

import jax
from jax import lax
from jax.extend.backend import backends

from qjax.errors import QjaxError, warn

_USE_THE_CPU = (
    "Run on the CPU: pass --device cpu, or set the environment variable JAX_PLATFORMS=cpu before "
    "Python imports JAX."
)

# By checked device, the primitives that are wrong there.
_faults: dict[Any, list[str]] = {}
# By device, fast form and shapes, what is wrong there, or None.
_trials: dict[tuple[Any, ...], str | None] = {}
_is_unchecked = ContextVar("is_unchecked", default=False)


@jax.jit
def cpu_barrier(x: Any) -> Any:
    """`x`, behind an `optimization_barrier` on the CPU alone. No result may depend on it."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


@cache
def accelerators() -> tuple[Any, ...]:
    """This process's devices other than CPUs."""
    return tuple(d for backend in backends().values() for d in backend.local_devices() if d.platform != "cpu")


@contextmanager
def unchecked() -> Iterator[None]:
    """Starts no check and no trial: for these themselves, and for a program that is traced but never run."""
    token = _is_unchecked.set(True)
    try:
        yield
    finally:
        _is_unchecked.reset(token)


def check_devices(*trees: Any) -> None:
    """Raises unless each accelerator that may compute on these arrays, or is among them, gives known answers.

    A device is checked once in a process.
    """
    if not accelerators() or _is_unchecked.get():
        return
    devices = _in_use(jax.tree.leaves(trees))
    if new := [device for device in devices if device not in _faults]:
        # A new thread is outside the caller's `jit` or `grad`, and has none of its settings.
        with ThreadPoolExecutor(len(new)) as pool:
            _faults.update(zip(new, pool.map(_find_faults, new), strict=True))
    for device in devices:
        if faults := _faults[device]:
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise QjaxError(
                f"{_name(device)} gives wrong answers for: {'; '.join(faults[:3])}{more}. {_USE_THE_CPU}"
            )


def passes_trial(form: str, *shapes: Hashable) -> bool:
    """Whether a fast form of `device_check/trials.py` is right at these shapes on each kind of accelerator.

    It never is while the default device is a CPU. A form's first failure on a device gives a warning.
    """
    if not accelerators() or _is_unchecked.get() or not _in_use([]):
        return False
    for device in _in_use([], traced=True):
        if (key := (device, form, shapes)) not in _trials:
            is_first = not any(fault for other, fault in [*_trials.items()] if other[:2] == key[:2])
            with ThreadPoolExecutor(1) as pool:
                fault = _trials[key] = pool.submit(_try, *key).result()
            if fault and is_first:
                warn(
                    f"{_name(device)} {fault}. Wherever that form fails, qjax uses a slower one, "
                    "which gives the same results."
                )
        if _trials[key]:
            return False
    return True


@unchecked()
def _try(device: Any, form: str, shapes: tuple[Hashable, ...]) -> str | None:
    probe = resolve_name(f"qjax.device_check.trials:{form}")(*shapes)
    try:
        wrong = resolve_name("qjax.device_check:wrong_primitives")(device, [probe])
    except Exception as error:  # JAX refuses with errors of many types, and the plain form needs none of this
        return f"cannot run {probe.name} ({_cause(error)})"
    return f"gives wrong answers for {probe.name}" if wrong else None


def _in_use(leaves: Iterable[Any], traced: bool = False) -> list[Any]:
    default = jax.config.jax_default_device
    used = {default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]}
    for leaf in leaves:
        if isinstance(leaf, jax.core.Tracer):
            traced = True
        elif isinstance(leaf, jax.Array) and leaf.committed:
            used |= leaf.devices()
        elif isinstance(leaf, jax.Device):
            used.add(leaf)
    # A traced program may be compiled for any device, and those of one kind get the same machine code.
    for device in accelerators() if traced else ():
        if all(other.device_kind != device.device_kind for other in used.intersection(accelerators())):
            used.add(device)
    return [device for device in accelerators() if device in used]


@unchecked()
def _find_faults(device: Any) -> list[str]:
    # The check runs nearly all the layers that ask for it.
    wrong_primitives = resolve_name("qjax.device_check:wrong_primitives")
    try:
        return wrong_primitives(device)
    except jax.errors.JaxRuntimeError as error:
        raise QjaxError(
            f"{_name(device)} cannot run qjax's primitives ({_cause(error)}). {_USE_THE_CPU}"
        ) from error


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".")


def _name(device: Any) -> str:
    return f"The device {device} ({device.device_kind}, JAX {jax.__version__})"
