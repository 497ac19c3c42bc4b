"""The names of a model's classes. They travel with its graph, so that data can be labelled as it was."""

import json
import re
from typing import Any

from qjax.errors import QjaxError
from qjax.formats.hub.checkpoint import Checkpoint
from qjax.graph.graph import Graph
from qjax.graph.interface import Interface, Port
from qjax.graph.model import Model

ClassNames = dict[int, str]

_FORMAT, _KEY = "hub", "id2label"


def read_labels(checkpoint: Checkpoint) -> ClassNames:
    """`id2label` goes first, as in transformers, where `label2id` is often left stale. Then timm's names."""
    config = checkpoint.optional_json("config.json")
    try:
        stated = (
            config.get("id2label"),
            {index: name for name, index in (config.get("label2id") or {}).items()},
            config.get("label_names"),
            (config.get("pretrained_cfg") or {}).get("label_names"),
            config.get("labels") if "architecture" in config else None,
        )
        found = [_by_index(names) for names in stated if names]
    except (AttributeError, TypeError, ValueError) as error:
        raise QjaxError(
            f"The labels in the config of {checkpoint.name} must pair names with whole numbers: {error}."
        ) from error
    return min(found, key=are_placeholders, default={})


def are_placeholders(names: ClassNames) -> bool:
    """Whether these are what transformers writes for classes that were never named."""
    return all(re.fullmatch(r"LABEL_\d+", name) for name in names.values())


def with_labels(model: Model, names: ClassNames) -> Model:
    if are_placeholders(names):
        return model
    graph = model.graph
    inputs = tuple(Port(spec.name, spec.dtype) for spec in graph.inputs)
    outputs = tuple(Port(name, "float32") for name in graph.outputs)
    interface = Interface(_FORMAT, inputs, outputs, metadata=((_KEY, json.dumps(names)),))
    return Model(graph.replace(interface=interface), model.params)


def labels_of(graph: Graph) -> ClassNames:
    """What `with_labels` left in a graph."""
    if graph.interface is None or graph.interface.format != _FORMAT:
        return {}
    return _by_index(json.loads(dict(graph.interface.metadata)[_KEY]))


def _by_index(names: Any) -> ClassNames:
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    return {int(index): str(name) for index, name in pairs}
