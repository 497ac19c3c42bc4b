"""What sets other processors apart from the CPU: they are checked before use, and get none of its tuning."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pkgutil import resolve_name
from typing import Any

import jax
from jax import lax
from jax.extend.backend import backends

from qjax.errors import QjaxError

_USE_THE_CPU = (
    "Run on the CPU: pass --device cpu, or set the environment variable JAX_PLATFORMS=cpu before "
    "Python imports JAX."
)

# By checked device, the primitives that are wrong there.
_faults: dict[Any, list[str]] = {}
_thread = threading.local()


@jax.jit
def cpu_barrier(x: Any) -> Any:
    """`x`, behind an `optimization_barrier` on the CPU alone. No result may depend on it."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


@cache
def accelerators() -> tuple[Any, ...]:
    """This process's devices other than CPUs."""
    return tuple(d for backend in backends().values() for d in backend.local_devices() if d.platform != "cpu")


def check_devices(*trees: Any) -> None:
    """Raises unless each accelerator that may compute on these arrays, or is among them, gives known answers.

    A device is checked once in a process.
    """
    if not accelerators() or getattr(_thread, "is_checking", False):
        return
    devices = _in_use(jax.tree.leaves(trees))
    if unchecked := [device for device in devices if device not in _faults]:
        # A new thread is outside the caller's `jit` or `grad`, and has none of its settings.
        with ThreadPoolExecutor(len(unchecked)) as pool:
            _faults.update(zip(unchecked, pool.map(_find_faults, unchecked), strict=True))
    for device in devices:
        if faults := _faults[device]:
            more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise QjaxError(
                f"{_name(device)} gives wrong answers for: {'; '.join(faults[:3])}{more}. {_USE_THE_CPU}"
            )


def _in_use(leaves: Iterable[Any]) -> list[Any]:
    default = jax.config.jax_default_device
    used = {default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]}
    traced = False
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


def _find_faults(device: Any) -> list[str]:
    # The check runs nearly all the layers that ask for it.
    wrong_primitives = resolve_name("qjax.device_check:wrong_primitives")
    _thread.is_checking = True
    try:
        return wrong_primitives(device)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0][:300].rstrip(".")
        raise QjaxError(f"{_name(device)} cannot run qjax's primitives ({cause}). {_USE_THE_CPU}") from error


def _name(device: Any) -> str:
    return f"The device {device} ({device.device_kind}, JAX {jax.__version__})"
