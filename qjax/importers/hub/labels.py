"""The names of a model's classes. They travel with its graph, so that data can be labelled as it was."""

import json
import re
from contextlib import suppress
from typing import Any

from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.interface import Interface, Port
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.readings.model import Model
from qjax.targets.exporting import LABELS_KEY

ClassNames = dict[int, str]

_MALFORMED = (AttributeError, TypeError, ValueError)


def read_labels(checkpoint: Checkpoint) -> ClassNames:
    """`id2label` goes first, as in transformers, where `label2id` is often left stale. Then timm's names."""
    config = checkpoint.optional_json("config.json")
    by_name, timm = config.get("label2id"), config.get("pretrained_cfg")
    stated = (
        config.get("id2label"),
        {str(index): name for name, index in by_name.items()} if isinstance(by_name, dict) else None,
        config.get("label_names"),
        timm.get("label_names") if isinstance(timm, dict) else None,
        config.get("labels") if "architecture" in config else None,
    )
    found = []
    for names in filter(None, stated):
        with suppress(*_MALFORMED):
            found.append(_by_index(names))
    return min(found, key=are_placeholders, default={})


def are_placeholders(names: ClassNames) -> bool:
    """Whether these are what transformers writes for classes that were never named."""
    return all(re.fullmatch(r"LABEL_\d+", name) for name in names.values())


def with_labels(model: Model, names: ClassNames) -> Model:
    return model if are_placeholders(names) else with_metadata(model, (LABELS_KEY, json.dumps(names)))


def with_metadata(model: Model, *entries: tuple[str, str | bytes]) -> Model:
    graph = model.graph
    inputs = tuple(Port(spec.name, spec.dtype) for spec in graph.inputs)
    outputs = tuple(Port(name, "float32") for name in graph.outputs)
    earlier = graph.interface.metadata if graph.interface else ()
    interface = Interface("hub", inputs, outputs, metadata=(*earlier, *entries))
    return Model(graph.replace(interface=interface), model.stored)


def labels_of(graph: Graph) -> ClassNames:
    """What `with_labels` left in a graph, or in the one that its file was exported from."""
    entries = dict(graph.interface.metadata if graph.interface else ())
    try:
        return _by_index(json.loads(entries.get(LABELS_KEY, "{}")))
    except _MALFORMED as error:
        raise QjaxError(
            f"The model's metadata {LABELS_KEY!r} must pair whole numbers with names. Remove that entry."
        ) from error


def _by_index(names: Any) -> ClassNames:
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    return {int(index): str(name) for index, name in pairs}
