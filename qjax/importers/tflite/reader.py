"""Reads a `.tflite` file as a float `Model` or, if its activations are quantized, an `IntegerModel`."""

import dataclasses
import warnings
from collections import defaultdict
from pathlib import Path

from qjax.errors import QjaxError, QjaxWarning
from qjax.importers.tflite import read_layers, read_movement
from qjax.importers.tflite.importer import Importer
from qjax.importers.tflite.read_float import with_real_biases, with_saturation
from qjax.importers.tflite.read_integer import integer_model, is_quantized, join_lookups
from qjax.passes.free_batch import free_batch
from qjax.passes.tidy import prune, tidy
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.targets.exporting import with_interface
from qjax.targets.litert.file.edges import fold_edges
from qjax.targets.litert.file.flatbuffer import Subgraph, parse
from qjax.targets.litert.file.guards import fold_guards

CONVERTERS = read_layers.CONVERTERS | read_movement.CONVERTERS
_NAMES_SHOWN = 5


def read(path: Path, as_float: bool = False, signature: str | None = None) -> Model | IntegerModel:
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
        if not is_quantized(subgraph):
            return free_batch(tidy(_convert_freely(subgraph, on_codes=False)[0]))
        subgraph = join_lookups(fold_edges(subgraph))
        if as_float:
            model, importer = _convert_freely(with_real_biases(subgraph), on_codes=False)
            return free_batch(tidy(with_saturation(model, importer.sources)))
        model, importer = _convert_freely(subgraph, on_codes=True)
        return integer_model(free_batch(prune(model)), importer.sources, subgraph)
    except QjaxError as error:
        raise QjaxError(f"Cannot import {path}: {error}") from error


def _check_operators(subgraph: Subgraph) -> None:
    missing = defaultdict(list)
    for operator in subgraph.operators:
        if operator.code not in CONVERTERS:
            missing[operator.code].append(repr(operator.outputs[0].name) if operator.outputs else "no output")
    if missing:
        lines = (
            f"\n  {code}: {', '.join(names[:_NAMES_SHOWN])}"
            + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")
            for code, names in missing.items()
        )
        raise QjaxError(
            "it has operators that qjax does not support. Convert the model without them, and run that part "
            f"outside it. Each is listed with its nodes, named by their outputs:{''.join(lines)}"
        )


def _convert_freely(subgraph: Subgraph, on_codes: bool) -> tuple[Model, Importer]:
    """Some files declare a free axis and then reshape to a constant. Those keep their stored shapes."""
    if any(tensor.free for tensor in subgraph.inputs):
        try:
            return _convert(subgraph, Importer(free_axes=True, on_codes=on_codes))
        except QjaxError:
            pass
    return _convert(subgraph, Importer(free_axes=False, on_codes=on_codes))


def _convert(subgraph: Subgraph, graph: Importer) -> tuple[Model, Importer]:
    for tensor in subgraph.inputs:
        graph.add_input(tensor)
    for index, operator in enumerate(subgraph.operators):
        where = f"operator {index} ({operator.code}, writing {[tensor.name for tensor in operator.outputs]})"
        try:
            inputs = [graph.resolved(tensor) for tensor in operator.inputs]
            CONVERTERS[operator.code](graph, dataclasses.replace(operator, inputs=inputs))
        except QjaxError as error:
            raise QjaxError(f"{where}: {error}") from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise QjaxError(f"{where} is malformed ({error!r}). Convert the model again.") from error
    outputs = [graph.name(graph.resolved(tensor)) for tensor in subgraph.outputs]
    model = graph.builder.build(*outputs)
    assert subgraph.interface is not None
    return Model(with_interface(model.graph, subgraph.interface), model.params), graph
