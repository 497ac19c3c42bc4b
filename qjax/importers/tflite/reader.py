"""Reads a `.tflite` file as a float `Model` or, if its activations are quantized, an `IntegerModel`."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Input
from qjax.importers.canonical import canonicalize
from qjax.importers.context import check_operators
from qjax.importers.inputs import UNPINNED, Pinning, converted
from qjax.importers.tflite import detection, layers, movement, recurrent
from qjax.importers.tflite.context import RUN_OUTSIDE, Sources, TfliteContext, declared_inputs
from qjax.importers.tflite.read_float import with_real_biases, with_saturation
from qjax.importers.tflite.read_integer import integer_model, is_quantized, join_lookups
from qjax.passes.pinning import refuse_constants
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.targets.litert.file.edges import fold_edges
from qjax.targets.litert.file.flatbuffer import Subgraph, parse
from qjax.targets.litert.file.guards import fold_guards

CONVERTERS = layers.CONVERTERS | movement.CONVERTERS | recurrent.CONVERTERS | detection.CONVERTERS
# A file stores 1 on a free axis, which is too small for most windows.
_EXAMPLE_LENGTHS = (256,)


def read(
    path: Path, as_float: bool = False, signature: str | None = None, pinning: Pinning = UNPINNED
) -> Model | IntegerModel:
    """The model in a file. Narrow weights of float kernels are dequantized."""
    subgraph = fold_guards(parse(path, signature))
    if signature is None and subgraph.other_signatures:
        warnings.warn(
            f"Only the first subgraph of {path} is read, and an export will lack its other signatures: "
            f"{', '.join(map(repr, subgraph.other_signatures))}. Choose the one to read with signature=.",
            QjaxWarning,
            stacklevel=3,
        )
    try:
        _check_operators(subgraph)
        subgraph = recurrent.with_state_edges(subgraph)
        if not is_quantized(subgraph):
            return canonicalize(_convert(subgraph, pinning, on_codes=False)[0])
        subgraph = join_lookups(fold_edges(subgraph))
        if as_float:
            return canonicalize(
                with_saturation(*_convert(with_real_biases(subgraph), pinning, on_codes=False))
            )
        refuse_constants(pinning.constants)
        return integer_model(*_convert(subgraph, pinning, on_codes=True), subgraph)
    except QjaxError as error:
        raise QjaxError(f"Cannot import {path}: {error}") from error


def _check_operators(subgraph: Subgraph) -> None:
    """Other subgraphs run only for another signature, or for an operator that is refused itself."""
    nodes = [(op.code, repr(op.outputs[0].name) if op.outputs else "no output") for op in subgraph.operators]
    if any(code not in CONVERTERS for code, _ in nodes):
        advice = f"Nodes are named by their outputs. {RUN_OUTSIDE}"
        check_operators([*nodes, *subgraph.other_operators], CONVERTERS, advice)


def _convert(subgraph: Subgraph, pinning: Pinning, on_codes: bool) -> tuple[Model, Sources]:
    """Some files declare a free axis and then reshape to a constant. Those keep their stored shapes."""

    def convert(inputs: Sequence[Input], constants: Mapping[str, np.ndarray]) -> tuple[Model, Sources]:
        return TfliteContext(subgraph, on_codes).convert(CONVERTERS, inputs, constants)

    declared = declared_inputs(subgraph)
    try:
        return converted(declared, pinning, convert, _EXAMPLE_LENGTHS)
    except QjaxError:
        stored = [spec.replace(sizes=spec.example) for spec in declared]
        if stored != declared:
            with suppress(QjaxError):
                return converted(stored, pinning, convert, _EXAMPLE_LENGTHS)
        raise
