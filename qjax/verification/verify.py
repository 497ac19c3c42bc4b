"""`verify`: runs an exported file in its real runtime, beside the integer model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from qjax.batching.rows import Arrays
from qjax.batching.sequences import batches_for
from qjax.errors import QjaxError, unknown
from qjax.files import checked_file
from qjax.formats import load
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.targets import RUNTIMES
from qjax.targets.sessions import Session, recoded
from qjax.verification.replay import distances, first_fault

# Without data: about this many random input values, in 8 to 256 rows.
_RANDOM_VALUES = 2**19


@dataclass(frozen=True)
class Verification:
    """How the outputs of a runtime compare with the integer model's.

    Attributes:
        mismatches, compared: the number of output values that differ, beyond `rounded`, and that of all.
        largest_difference: in steps of the output's grid; for an output that is not quantized, in its values.
        first_difference: the earliest tensor that differs, in the first batch with a mismatch.
        float_nodes: the nodes that the runtime computes in float.
        rounded: the number of output values that differ only because those nodes round otherwise than ours.
            From the first batch with a fault on, every difference is a mismatch.
        with_options: the mismatches under options of the runtime that would change its arithmetic.
        cautions: which edges have another scale or zero point than the model's, and why the file may give
            other values on another processor.
    """

    runtime: str
    mismatches: int
    compared: int
    largest_difference: float
    first_difference: str | None
    float_nodes: tuple[str, ...]
    rounded: int = 0
    with_options: Mapping[str, int] = field(default_factory=dict, hash=False)
    cautions: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.runtime}: {self.mismatches:,} mismatches in {self.compared:,} output values."]
        if self.rounded:
            lines.append(f"{self.rounded:,} values differ only by the rounding of float nodes.")
        if self.largest_difference:
            lines.append(f"Largest difference: {self.largest_difference:g}.")
        if self.mismatches:
            lines.append(f"First tensor that differs: {self.first_difference}.")
        lines += [f"With {options}: {count:,} mismatches." for options, count in self.with_options.items()]
        return "\n".join(
            [*lines, *self.cautions, f"Nodes left in float: {', '.join(self.float_nodes) or 'none'}."]
        )


def verify(path: str | os.PathLike[str], data: Any = None, model: IntegerModel | None = None) -> Verification:
    """Runs an .onnx file in ONNX Runtime, or a .tflite file in LiteRT, and compares every output value.

    The file is judged as it runs with ONNX Runtime's default options.

    Args:
        data: real-valued inputs, in any form that `quantize` takes. By default, seeded random ones.
        model: the integer model that the file should equal. By default, the file itself, imported.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in RUNTIMES:
        raise unknown(f"format to verify {str(path)!r} in:", suffix, sorted(RUNTIMES))
    file = checked_file(path, "model")
    if model is None and not isinstance(model := imported(file), IntegerModel):
        raise QjaxError(
            f"{file} loads as a float model, and verify compares a file with an IntegerModel. "
            "As `model`, give the result of qjax.lower that it was saved from."
        )
    if not isinstance(model, IntegerModel):
        raise QjaxError(
            f"verify compares {file} with an IntegerModel, but has a {type(model).__name__}. "
            "Give the result of qjax.lower that the file was saved from, or leave `model` out."
        )
    batches = batches_for(model, _random_inputs(model) if data is None else data, "data")
    if model.plan.target.runtime is RUNTIMES[suffix]:  # only then does the rewrite change no value
        model = on_plain_grids(model)
    session: Session = resolve_name(RUNTIMES[suffix].session)(file)
    if len(session.input_dtypes) != len(model.inputs):
        raise QjaxError(f"{file} is not this model's file: it has {len(session.input_dtypes)} inputs.")

    misdeclared, qparams = _misdeclared(session, model), model.qparams
    edge = next(iter(misdeclared), None)
    tally = _Tally(session, model, file, edge)
    others = {key: _Tally(other, model, file, edge) for key, other in session.alternatives().items()}
    for batch in track(batches, "Verifying", batches.count):
        fed, codes = [], {}
        for spec, dtype in zip(model.graph.inputs, session.input_dtypes, strict=True):
            x = batch.inputs[spec.name]
            if dtype.kind == "f":  # the model gets what the file does, which in float16 is rounded
                x = np.asarray(x, dtype).astype(spec.dtype)
            codes[spec.name] = np.asarray(qparams[spec.name].quantize(x) if spec.name in qparams else x)
            is_codes = spec.name in qparams and dtype.kind != "f"
            fed.append(recoded(codes[spec.name], dtype) if is_codes else np.asarray(x, dtype))
        ours = model.run_codes(codes)
        for each in (tally, *others.values()):
            each.add(fed, codes, ours if isinstance(ours, tuple) else (ours,), batch.size)
    return Verification(
        session.name,
        tally.mismatches,
        tally.compared,
        tally.largest,
        tally.first,
        tuple(session.float_nodes),
        tally.rounded,
        {key: other.mismatches for key, other in others.items()},
        (*misdeclared.values(), *session.cautions()),
    )


def imported(file: Path) -> Any:
    """The model to compare a file with. Unlike `load`, it keeps the codes of any ONNX file's weights."""
    if file.suffix.lower() != ".onnx":
        return load(file)
    return resolve_name("qjax.importers.onnx.reader:read_codes")(checked_file(file, "model"))


def _misdeclared(session: Session, model: IntegerModel) -> dict[str, str]:
    """The edges whose codes mean other values in the file than in the model, with a sentence on each."""
    found, qparams = {}, model.qparams
    for name, theirs in zip((*model.inputs, *model.outputs), session.grids(), strict=False):
        if theirs is None or name not in qparams:
            continue
        params = qparams[name]
        zero_point = recoded(np.asarray(params.zero_point).astype(params.scheme.dtype), theirs.dtype)
        same_scale = np.all(np.float32(theirs.scale) == np.asarray(params.scale))
        if not same_scale or np.any(theirs.zero_point != zero_point):
            found[name] = (
                f"The file gives {name!r} the scale {theirs.scale:.9g} and the zero point "
                f"{theirs.zero_point}, but the model has {params.scale} and {zero_point}."
            )
    return found


def _random_inputs(model: IntegerModel) -> Arrays:
    """Uniform over the range of a quantized input, normal for a float one, and 0 or 1 for any other."""
    generator, qparams = np.random.default_rng(0), model.qparams
    per_row = sum(int(np.prod(spec.example[1:])) for spec in model.graph.inputs)
    rows = int(np.clip(_RANDOM_VALUES // per_row, 8, 256))
    inputs = {}
    for spec in model.graph.inputs:
        shape = (rows, *spec.example[1:])
        if spec.name in qparams:
            inputs[spec.name] = generator.uniform(*qparams[spec.name].range, shape).astype(spec.dtype)
        elif spec.dtype == "float32":
            inputs[spec.name] = generator.normal(size=shape).astype(spec.dtype)
        else:
            inputs[spec.name] = generator.integers(0, 2, shape).astype(spec.dtype)
    return inputs


class _Tally:
    """The differences between one session's outputs and ours, over all batches."""

    def __init__(self, session: Session, model: IntegerModel, file: Path, misdeclared: str | None) -> None:
        """With a `misdeclared` edge, equal codes are not equal values, so every output is a mismatch."""
        self.session, self.model, self.file, self.misdeclared = session, model, file, misdeclared
        self.mismatches = self.rounded = self.compared = 0
        self.largest = 0.0
        self.first = misdeclared

    def add(self, fed: Sequence[np.ndarray], codes: Arrays, ours: Sequence[Any], size: int) -> None:
        """Counts the first `size` rows of a batch. The rest only pad it."""
        theirs, rows, differing = self.session.run(fed), len(fed[0]), 0
        shapes = [[output.shape for output in outputs] for outputs in (theirs, ours)]
        if shapes[0] != shapes[1]:
            raise QjaxError(
                f"{self.file} is not this model's file: its outputs are {shapes[0]}, not {shapes[1]}."
            )
        first = None
        for name, our, their in zip(self.model.outputs, ours, theirs, strict=True):
            differences = distances(self.model, name, our, our, their)
            if differences.ndim and len(differences) % rows == 0:
                differences = differences[: len(differences) // rows * size]
            self.compared += differences.size
            if differences.any():
                differing, first = differing + int(np.count_nonzero(differences)), first or name
                self.largest = max(self.largest, float(differences.max()))
        if differing and self.first is None:
            fault = first_fault(self.model, codes, self.session.capture(fed), theirs)
            if fault is None and self.session.float_nodes:
                self.rounded += differing
                return
            self.first = fault or first
        self.mismatches = self.compared if self.misdeclared else self.mismatches + differing
