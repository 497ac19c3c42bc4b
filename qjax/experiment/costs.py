"""The columns of a row that say what its model costs to store and to run."""

import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from qjax.errors import QjaxError, QjaxWarning
from qjax.formats import save
from qjax.readings.cost import multiply_adds
from qjax.readings.integer import IntegerModel
from qjax.readings.memory import activation_bytes


def running_costs(integer: IntegerModel) -> dict[str, int]:
    return {"activation_bytes": activation_bytes(integer), "macs": multiply_adds(integer)}


def file_cost(integer: IntegerModel, written: Mapping[str, Path]) -> dict[str, int | str]:
    """The size of the file that the model's target exports or, if it cannot, of our own.

    `written` has the files that exist already, by suffix. Any other is written only to be measured.
    """
    runtime = integer.plan.target.runtime
    for suffix in (*([runtime.suffix] if runtime else ()), ".safetensors"):
        # Nobody asked for this file, so what is wrong with it is no fault of the row.
        quiet = warnings.catch_warnings(action="ignore", category=QjaxWarning)
        with tempfile.TemporaryDirectory() as folder, quiet, suppress(QjaxError):
            file = written.get(suffix, Path(folder, f"model{suffix}"))
            if suffix not in written:
                save(integer, file)
            return {"file_bytes": file.stat().st_size, "file_format": suffix[1:]}
    return {}
