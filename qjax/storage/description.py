"""A graph or a plan as plain JSON values, and back. docs/file-format.md specifies them.

Strings, numbers, booleans and None stand for themselves, and a list is a tuple. Anything else is an object
whose one key says what it is.
"""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import qjax.graph.loops
import qjax.ops  # noqa: F401  (importing it fills OPS)
from qjax.errors import QjaxError
from qjax.graph.graph import Constraint, Graph, Input, Node, Origin, first_axis_if_batch
from qjax.graph.interface import Interface, Port
from qjax.graph.op import OPS, Op
from qjax.graph.size import Size
from qjax.graph.target import Target
from qjax.limits import check_nodes
from qjax.readings.plan import Plan
from qjax.schemes import Scheme
from qjax.schemes.rounding import Thresholds
from qjax.targets import TARGETS, get_target

_RECORDS: dict[str, Any] = {
    "constraint": Constraint,
    "graph": Graph,
    "input": Input,
    "interface": Interface,
    "node": Node,
    "origin": Origin,
    "plan": Plan,
    "port": Port,
    "scheme": Scheme,
    "size": Size,
    "thresholds": Thresholds,
}
# Fields that are written only where they are used, so that other models' files stay as they were.
_OPTIONAL = {Scheme: ("group_columns", "scale_format", "outer_format", "outer_groups", "mirrored", "offset")}
_TAGS = {record: tag for tag, record in _RECORDS.items()}


def describe(value: Any) -> Any:
    """`value` in strict JSON. Whatever holds code is refused by name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, frozenset):
        return {"set": sorted(value)}
    if isinstance(value, Mapping):
        return {"map": {str(key): describe(item) for key, item in value.items()}}
    if isinstance(value, Target):
        return {"target": _target_name(value)}
    if isinstance(value, Op):
        return {"op": {"kind": value.kind, **_fields(value)}}
    if isinstance(value, Graph):
        _refuse_code(value)
    if type(value) not in _TAGS:
        raise QjaxError(f"A file cannot hold the {type(value).__name__} {value!r:.80}.")
    return {_TAGS[type(value)]: _fields(value)}


def from_description(description: Any) -> Any:
    """The value that `describe` gave this for. It builds our own records and nothing else."""
    if isinstance(description, list):
        return tuple(from_description(item) for item in description)
    if not isinstance(description, dict):
        return description
    ((tag, content),) = description.items()
    if tag == "float":
        return float(content)
    if tag == "bytes":
        return base64.b64decode(content, validate=True)
    if tag == "set":
        return frozenset(content)
    if tag == "target":
        return get_target(content)
    if tag == "graph":
        check_nodes(len(content["nodes"]))
    fields = {key: from_description(item) for key, item in content.items()}
    if tag == "map":
        return fields
    if tag == "input" and "shape" in fields:  # format 1, which has None on free axes
        fields["sizes"] = fields.pop("shape")
    if tag == "graph" and "output_axes" not in fields:  # format 1, which names no batch axes
        inputs = fields["inputs"]
        fields["inputs"] = tuple(first_axis_if_batch(spec, inputs[:1]) for spec in inputs)
    if tag != "op":
        return _RECORDS[tag](**fields)
    kind = fields.pop("kind")
    if kind not in OPS or not _is_storable(OPS[kind]):
        raise QjaxError(f"this version of qjax has no op {kind!r} to load")
    return OPS[kind](**fields)


def _fields(record: Any) -> dict[str, Any]:
    return {
        field.name: describe(getattr(record, field.name))
        for field in dataclasses.fields(record)
        if field.name not in _OPTIONAL.get(type(record), ()) or getattr(record, field.name) != field.default
    }


def _is_storable(op: type[Op]) -> bool:
    return op.__module__.startswith("qjax.") and op.kind not in ("opaque", "custom_gradient")


def _refuse_code(graph: Graph) -> None:
    refused = [
        f"{node.name!r} ({getattr(node.op, 'primitive', type(node.op).__name__)})"
        for node in graph.nodes
        if not _is_storable(type(node.op))
    ]
    if refused:
        raise QjaxError(
            f"A file holds no code, and these nodes are opaque or ops of your own: {', '.join(refused)}. "
            "Write them with ops that qjax knows, or leave them out of the model."
        )


def _target_name(target: Target) -> str:
    if TARGETS.get(target.name) is not target:
        raise QjaxError(
            f"A file holds no code, and the target {target.name!r} is your own. "
            f"Quantize for one of these: {', '.join(TARGETS)}."
        )
    return target.name
