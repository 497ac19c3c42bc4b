"""What the writers of a runtime's file share."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning, unknown
from qjax.files import atomic_write
from qjax.graph.graph import Graph, Node
from qjax.graph.interface import OUTPUT_KINDS, Interface
from qjax.graph.op import WeightedOp
from qjax.graph.target import Target
from qjax.ops.movement import Identity
from qjax.ops.weighted import bias_integers
from qjax.readings import encoding
from qjax.readings.integer import IntegerModel
from qjax.schemes import QuantParams

_EDGES = ("float", "integer")
# The entry of a file's metadata that holds what the user declared its outputs to be, as a JSON list.
_KINDS_KEY = "qjax.output_kinds"
# The one with the names of the classes by index, as a JSON object. It means the same in every format.
LABELS_KEY = "qjax.id2label"


def has_float_edges(model: Any, path: Path, edges: str | None) -> bool:
    """Checks what `save` was given. By default a file takes and returns what the model does."""
    if not isinstance(model, IntegerModel):
        raise QjaxError(
            f"A {path.suffix} file holds the IntegerModel from qjax.lower, not a {type(model).__name__}. "
            "Save other models as .safetensors."
        )
    for name, scheme in model.plan.dynamic.items():
        raise QjaxError(
            f"A {path.suffix} file cannot hold the {scheme.name} scales that {name!r} finds on each call. "
            "Save the model as .safetensors, or use one scale per tensor."
        )
    if edges is not None and edges not in _EDGES:
        raise unknown("edges", edges, _EDGES)
    return model.plan.preserve_type if edges is None else edges == "float"


def export(
    model: IntegerModel, path: Path, target: Target, runtime: str, content: Callable[[], bytes]
) -> None:
    """Writes the bytes that `content` makes for a runtime, which has the arithmetic of `target`."""
    try:
        made = content()
    except QjaxError as error:
        raise QjaxError(f"Cannot write {path}: {error}") from error
    if model.plan.target is not target:
        warnings.warn(
            f"This model has the arithmetic of the {model.plan.target.name} target, so the bits that "
            f'{runtime} computes from {path} may differ. Quantize with target="{target.name}" to fix it.',
            QjaxWarning,
            stacklevel=4,
        )
    with atomic_write(path) as temporary:
        temporary.write_bytes(made)


def file_metadata(graph: Graph, file_format: str) -> list[tuple[str, str | bytes]]:
    """The entries that an export carries: its source's if that had this format, the classes and the kinds."""
    interface = graph.interface
    entries = list(interface.metadata if interface else ())
    if interface and interface.format != file_format:
        entries = [entry for entry in entries if entry[0] == LABELS_KEY]
    return [*entries, (_KINDS_KEY, json.dumps(graph.output_kinds))] if any(graph.output_kinds) else entries


def with_interface(graph: Graph, interface: Interface) -> Graph:
    """An imported graph with how its file is called, and the kinds that `file_metadata` left there."""
    try:
        kinds = tuple(json.loads(dict(interface.metadata).get(_KINDS_KEY, "[]")))
        fit = len(kinds) in (0, len(graph.outputs)) and set(kinds) <= {None, *OUTPUT_KINDS}
    except (ValueError, TypeError):
        fit = False
    if not fit:
        raise QjaxError(f"its metadata {_KINDS_KEY!r} does not fit its outputs. Remove that entry.")
    metadata = tuple(entry for entry in interface.metadata if entry[0] != _KINDS_KEY)
    return graph.replace(interface=dataclasses.replace(interface, metadata=metadata), output_kinds=kinds)


def passed_input(model: IntegerModel, output: str) -> int | None:
    """The place of the input that an output only repeats, unrounded. A file need not narrow it on the way."""
    name = output
    while (node := model.graph.producers.get(name)) and isinstance(node.op, Identity) and not node.clip:
        name = node.inputs[0]
    is_rounded = model.plan.scheme(name) or model.plan.scheme(output)
    return model.inputs.index(name) if name in model.inputs and not is_rounded else None


def constant_specs(model: IntegerModel) -> dict[str, Any]:
    """The shape and type that each constant has in the float form of the graph."""
    specs = {
        name: jax.ShapeDtypeStruct(value.shape, np.float32 if model.plan.scheme(name) else value.dtype)
        for name, value in model.weights.items()
    }
    for node, _ in encoding.biased_nodes(model.plan):
        specs[node.inputs[2]] = jax.ShapeDtypeStruct(specs[node.inputs[2]].shape[:1], np.float32)
    return specs


def bias_steps(model: IntegerModel, bias: str) -> np.ndarray:
    """The bias of an integer layer, as int32 or int64 `[channels]`."""
    with jax.enable_x64(True):
        return np.asarray(bias_integers(model.weights[bias]))


def bias_unit(model: IntegerModel, node: Node, qparams: Mapping[str, QuantParams]) -> np.ndarray:
    """What one step of an integer layer's bias is worth."""
    assert isinstance(node.op, WeightedOp)
    return np.asarray(node.op.unit(model.plan.site(node), encoding.operands(node, qparams, model.weights)))
