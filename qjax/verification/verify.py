"""`verify`: runs an exported file in its real runtime, beside the integer model."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from qjax.batching.rows import Arrays
from qjax.batching.sequences import batches_for
from qjax.errors import QjaxError, unknown
from qjax.files import checked_file, format_suffix
from qjax.formats import load
from qjax.graph.graph import Graph
from qjax.progress import track
from qjax.readings.integer import IntegerModel
from qjax.targets import RUNTIMES, runtime_for
from qjax.targets.free_axes import with_example_batch
from qjax.targets.plain_grids import on_plain_grids
from qjax.targets.sessions import Session, recoded
from qjax.verification.replay import distances, first_fault

# Without data: about this many random input values, in 8 to 256 rows.
_RANDOM_VALUES = 2**19
# A whole number counts as so many values, since a token may become thousands of logits.
_TOKEN_VALUES = 64


@dataclass(frozen=True)
class Verification:
    """How the outputs of a runtime compare with the integer model's, as `verify` returns it.

    Attributes:
        runtime: The runtime's name and version.
        mismatches: The number of output values that differ, beyond those in `rounded`.
        compared: The number of all output values.
        largest_difference: In steps of the output's grid, or in its values if it is not quantized.
        first_difference: The earliest tensor that differs in the first batch with a mismatch, or None.
        float_nodes: The nodes that the runtime computes in float.
        rounded: The number of output values that differ only because those nodes round otherwise than ours.
            From the first batch with a fault on, every difference is a mismatch.
        with_options: The mismatches under each option of the runtime that would change its arithmetic.
        cautions: Which edges have another scale or zero point than the model's, and why the file may give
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
    """Runs an exported file in its real runtime, and compares every output value with an integer model's.

    An .onnx file runs in ONNX Runtime with its default options, and a .qonnx file in qonnx's executor. A
    .tflite file runs in LiteRT, or in TFLite Micro if it has the target "litert-micro". Of a .gguf file the
    weights are compared, and no data is needed.

    Args:
        path: The exported file.
        data: Real-valued inputs, in any form that `quantize` takes. By default they are seeded and random.
        model: The integer model that the file should equal. By default it is the file itself, imported.

    Returns:
        The count of mismatches, and where the first arises.
    """
    suffix = format_suffix(path)
    if suffix not in RUNTIMES:
        raise unknown(f"format to verify {str(path)!r} in:", suffix, sorted(RUNTIMES))
    file = checked_file(path, "model")
    if RUNTIMES[suffix].session is None:
        return resolve_name(f"qjax.verification{suffix}:verify")(file, data, model)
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
    given = None if data is None else batches_for(model, data, "data")
    runtime = runtime_for(suffix, model)
    if model.plan.target.runtime is runtime:  # only then does the rewrite change no value
        model = on_plain_grids(model)
    session: Session = resolve_name(str(runtime.session))(file)
    if len(session.input_dtypes) != len(model.inputs):
        raise QjaxError(f"{file} is not this model's file: it has {len(session.input_dtypes)} inputs.")

    misdeclared, qparams = _misdeclared(session, model), model.qparams
    edge = next(iter(misdeclared), None)
    tally = _Tally(session, model, file, edge)
    others = {key: _Tally(other, model, file, edge) for key, other in session.alternatives().items()}
    if given is None:
        batches: Any = _random_batches(model, session)
    else:
        batches = ((batch.inputs, batch.size) for batch in given)
    tracked = track(batches, "Verifying", len(batches) if given is None else given.count)
    for inputs, size in (part for batch in tracked for part in _parts(model.graph, session, *batch)):
        _check_sizes(file, session, inputs)
        fed, codes = [], {}
        for spec, dtype in zip(model.graph.inputs, session.input_dtypes, strict=True):
            x = inputs[spec.name]
            if dtype.kind == "f":  # the model gets what the file does, which in float16 is rounded
                x = np.asarray(x, dtype).astype(spec.dtype)
            codes[spec.name] = np.asarray(qparams[spec.name].quantize(x) if spec.name in qparams else x)
            is_codes = spec.name in qparams and dtype.kind != "f"
            fed.append(recoded(codes[spec.name], dtype) if is_codes else np.asarray(x, dtype))
        ours = model.run_codes(codes)
        for each in (tally, *others.values()):
            each.add(fed, codes, ours if isinstance(ours, tuple) else (ours,), size)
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
    if format_suffix(file) != ".onnx":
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


def _random_batches(model: IntegerModel, session: Session) -> list[tuple[Arrays, int]]:
    """Uniform over the range of a quantized input, normal for a float one, and 0 or 1 for any other."""
    generator, qparams = np.random.default_rng(0), model.qparams
    single = with_example_batch(model, 1).graph
    values = sum(
        math.prod(x.example) * (_TOKEN_VALUES if "int" in str(x.dtype) else 1) for x in single.inputs
    )
    per_row = max(values // _rows(single, {x.name: x.example for x in single.inputs}), 1)
    rows = int(np.clip(_RANDOM_VALUES // per_row, 8, 256))
    graph = with_example_batch(model, max(rows // 8, 2)).graph
    shapes = {spec.name: spec.example for spec in graph.inputs}
    for spec, declared in zip(graph.inputs, session.input_shapes, strict=True):
        if len(declared) == len(spec.shape):
            shapes[spec.name] = tuple(
                theirs if theirs and not spec.shape[axis] and axis != spec.batch_axis else ours
                for axis, (theirs, ours) in enumerate(zip(declared, spec.example, strict=True))
            )

    def drawn(name: str, dtype: str) -> np.ndarray:
        if name in qparams:
            return generator.uniform(*qparams[name].range, shapes[name]).astype(dtype)
        if dtype == "float32":
            return generator.normal(size=shapes[name]).astype(dtype)
        return generator.integers(0, 2, shapes[name]).astype(dtype)

    size = _rows(graph, shapes)
    return [({x.name: drawn(x.name, x.dtype) for x in graph.inputs}, size) for _ in range(-(-rows // size))]


def _rows(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> int:
    return max((shapes[x.name][x.batch_axis] for x in graph.inputs if x.batch_axis is not None), default=1)


def _parts(graph: Graph, session: Session, inputs: Arrays, size: int) -> Iterator[tuple[Arrays, int]]:
    """A batch in calls of the size that the file or the model fixes, each with its count of real rows."""
    axes = {spec.name: spec.batch_axis for spec in graph.inputs}
    pairs = zip(axes.values(), session.input_shapes, strict=True)
    fixed = (shape[axis] for axis, shape in pairs if axis is not None and axis < len(shape))
    step = next(filter(None, fixed), graph.fixed_batch)
    if not step:
        yield {name: inputs[name] for name in axes}, size
        return
    for start in range(0, size, step):
        rows = range(start, start + step)
        part = {
            name: inputs[name] if axis is None else np.take(inputs[name], rows, axis, mode="wrap")
            for name, axis in axes.items()
        }
        yield part, min(step, size - start)


def _check_sizes(file: Path, session: Session, inputs: Arrays) -> None:
    """LiteRT would resize an axis that the file has fixed, and then compute something else."""
    for (name, x), declared in zip(inputs.items(), session.input_shapes, strict=True):
        if any(size not in (None, given) for size, given in zip(declared, x.shape, strict=False)):
            raise QjaxError(
                f"{session.name} cannot run {file} on {name!r} of the shape {x.shape}: the file fixes it at "
                f"{declared}. Verify on data of that shape, or quantize again with other shapes=."
            )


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
        theirs, graph, differing = self.session.run(fed), self.model.graph, 0
        rows = _rows(graph, {name: x.shape for name, x in codes.items()})
        shapes = [[output.shape for output in outputs] for outputs in (theirs, ours)]
        if shapes[0] != shapes[1]:
            raise QjaxError(
                f"{self.file} is not this model's file: its outputs are {shapes[0]}, not {shapes[1]}."
            )
        first = None
        for name, our, their in zip(self.model.outputs, ours, theirs, strict=True):
            differences = distances(self.model, name, our, our, their)
            axis = graph.batch_axis(name)
            if size < rows and axis is not None and our.ndim and our.shape[axis] % rows == 0:
                differences = differences.take(range(our.shape[axis] // rows * size), axis)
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
