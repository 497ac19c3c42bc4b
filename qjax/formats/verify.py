"""`verify`: runs an exported file in its real runtime, beside the integer model."""

import importlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from qjax.errors import QjaxError, unknown
from qjax.files import checked_file
from qjax.formats.files import load
from qjax.graph.batches import Arrays, Batches
from qjax.graph.integer import IntegerModel
from qjax.progress import track

# Modules under qjax.formats that define `Session(path)`, a `Runtime`.
_RUNTIMES = {".onnx": "onnx.runtime", ".tflite": "tflite.runtime"}

# Without data: about this many random input values, in 8 to 256 rows.
_RANDOM_VALUES = 2**19


class Runtime(Protocol):
    """A file, opened in its runtime. Inputs and outputs go by position, in batches of any size."""

    name: str  # with its version
    input_dtypes: Sequence[np.dtype]
    float_nodes: Sequence[str]  # what the runtime computes in float, beside quantizing and dequantizing

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The outputs of the file as it is."""

    def capture(self, inputs: Sequence[np.ndarray]) -> Arrays:
        """The codes of inner tensors by name. It may change how the file runs, so it only locates a fault."""


@dataclass(frozen=True)
class Verification:
    """How the outputs of a runtime compare with the integer model's.

    Attributes:
        mismatches, compared: the number of output values that differ, and that of all.
        largest_difference: in steps of the output's grid; for an output that is not quantized, in its values.
        first_difference: the earliest tensor that differs, in the first batch with a mismatch.
        float_nodes: the nodes that the runtime computes in float.
    """

    runtime: str
    mismatches: int
    compared: int
    largest_difference: float
    first_difference: str | None
    float_nodes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{self.runtime}: {self.mismatches:,} mismatches in {self.compared:,} output values."]
        if self.mismatches:
            lines.append(f"Largest difference: {self.largest_difference:g}.")
            lines.append(f"First tensor that differs: {self.first_difference}.")
        return "\n".join([*lines, f"Nodes left in float: {', '.join(self.float_nodes) or 'none'}."])


def verify(path: str | os.PathLike[str], data: Any = None, model: IntegerModel | None = None) -> Verification:
    """Runs an .onnx file in ONNX Runtime, or a .tflite file in LiteRT, and compares every output value.

    Args:
        data: real-valued inputs, in any form that `quantize` takes. By default, seeded random ones.
        model: the integer model that the file should equal. By default, the file itself, imported.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in _RUNTIMES:
        raise unknown(f"format to verify {str(path)!r} in:", suffix, _RUNTIMES)
    file = checked_file(path, "model")
    model = load(file) if model is None else model
    if not isinstance(model, IntegerModel):
        raise QjaxError(
            f"verify compares {file} with an IntegerModel, but has a {type(model).__name__}. "
            "Verify a file that was saved from qjax.lower's result. As `model`, give that, or qjax.load it."
        )
    batches = Batches.of(model.graph, _random_inputs(model) if data is None else data, "data")
    runtime: Runtime = importlib.import_module(f"qjax.formats.{_RUNTIMES[suffix]}").Session(file)
    if len(runtime.input_dtypes) != len(model.inputs):
        raise QjaxError(f"{file} is not this model's file: it has {len(runtime.input_dtypes)} inputs.")

    qparams = model.qparams
    mismatches, compared, largest, first = 0, 0, 0.0, None
    for batch in track(batches, "Verifying", batches.count):
        codes = {
            name: qparams[name].quantize(x) if name in qparams else x for name, x in batch.inputs.items()
        }
        fed = [
            np.asarray(batch.inputs[name] if dtype.kind == "f" else codes[name], dtype)
            for name, dtype in zip(model.inputs, runtime.input_dtypes, strict=True)
        ]
        rows = len(fed[0])
        for name, differences in _differences(model, codes, runtime.run(fed), file):
            if differences.ndim and len(differences) % rows == 0:  # leave out the rows that pad the batch
                differences = differences[: len(differences) // rows * batch.size]
            compared += differences.size
            if differences.any():
                mismatches += int(np.count_nonzero(differences))
                largest = max(largest, float(differences.max()))
                first = first or _first_difference(model, codes, runtime.capture(fed)) or name
    return Verification(runtime.name, mismatches, compared, largest, first, tuple(runtime.float_nodes))


def _random_inputs(model: IntegerModel) -> Arrays:
    """Uniform over the range of a quantized input, normal for a float one, and 0 or 1 for any other."""
    generator, qparams = np.random.default_rng(0), model.qparams
    per_row = sum(int(np.prod(spec.example[1:])) for spec in model.graph.inputs)
    rows = int(np.clip(_RANDOM_VALUES // per_row, 8, 256))
    inputs = {}
    for spec in model.graph.inputs:
        shape = (rows, *spec.example[1:])
        values: np.ndarray
        if spec.name in qparams:
            values = generator.uniform(*qparams[spec.name].range, shape)
        else:
            values = (
                generator.normal(size=shape) if spec.dtype == "float32" else generator.integers(0, 2, shape)
            )
        inputs[spec.name] = values.astype(spec.dtype)
    return inputs


def _differences(
    model: IntegerModel, codes: dict[str, Any], theirs: Sequence[np.ndarray], file: Path
) -> Iterator[tuple[str, np.ndarray]]:
    """How far each value of each output is from ours. Only equal values are 0 apart."""
    ours, qparams = model.run_codes(codes), model.qparams
    ours = ours if isinstance(ours, tuple) else (ours,)
    shapes = [[output.shape for output in outputs] for outputs in (theirs, ours)]
    if shapes[0] != shapes[1]:
        raise QjaxError(f"{file} is not this model's file: its outputs are {shapes[0]}, not {shapes[1]}.")
    for name, our, their in zip(model.outputs, ours, theirs, strict=True):
        step = np.ones(())
        if name in qparams and their.dtype.kind == "f":
            our, step = qparams[name].dequantize(our), np.asarray(qparams[name].scale)
        our, their = np.asarray(our, np.float64), their.astype(np.float64)
        equal = (our == their) | (np.isnan(our) & np.isnan(their))
        with np.errstate(invalid="ignore"):
            yield name, np.where(equal, 0, np.nan_to_num(np.abs(our - their) / step, nan=np.inf))


def _first_difference(model: IntegerModel, codes: dict[str, Any], theirs: Arrays) -> str | None:
    ours = model.capture_codes(codes)
    names = (name for name in ours if name in theirs and model.plan.scheme(name))
    return next((name for name in names if not _same_codes(np.asarray(ours[name]), theirs[name])), None)


def _same_codes(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A file may hold a tensor with its axes in another order, and signed codes in an unsigned type."""
    if ours.ndim != theirs.ndim:
        return True  # nothing is known
    shifted = ours.astype(np.int64) - np.iinfo(ours.dtype).min + np.iinfo(theirs.dtype).min
    return any(
        np.array_equal(candidate.transpose(order), theirs)
        for order in itertools.permutations(range(ours.ndim))
        for candidate in (ours, shifted)
    )
