"""Runs the integer primitives on a device, and compares them with answers that NumPy gives on the host.

`qjax.devices` calls this before the first use of an accelerator, and before that of each fast form.
"""

from typing import Any

import jax
import numpy as np

from qjax.device_check import codes, layers
from qjax.device_check.probe import Probe


def all_probes() -> list[Probe]:
    """Later ones build on earlier ones, so the first that fails is nearest to the cause."""
    return [*codes.probes(), *layers.probes()]


def program(probes: list[Probe]) -> Any:
    """One compilation for them all. Their arguments are its own, so that XLA cannot fold them on the host."""
    return jax.jit(lambda arguments: [p.function(*own) for p, own in zip(probes, arguments, strict=True)])


def wrong_primitives(device: Any, probes: list[Probe] | None = None) -> list[str]:
    """The names of the probes whose result on the device is not the known one. By default all are run."""
    with jax.default_device(device), jax.transfer_guard("allow"), jax.debug_nans(False):
        probes = probes or all_probes()
        results = program(probes)([probe.place(*jax.device_put(probe.arguments, device)) for probe in probes])
        return [
            probe.name
            for probe, result in zip(probes, jax.device_get(results), strict=True)
            if not (np.abs(np.subtract(result, probe.answer, dtype=np.float64)) <= probe.tolerance).all()
        ]
