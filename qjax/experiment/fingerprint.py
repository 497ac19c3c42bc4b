"""Hashes of all that a row depends on, so that a stale one is never taken for current."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

import qjax
from qjax.readings.model import Model
from qjax.readings.reading import compute

_PACKAGE = Path(__file__).parents[1]


def of_values(*values: Any) -> str:
    """The order of a mapping's keys counts, since that of overrides does."""
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:24]


def of_files(files: Iterable[Path]) -> str:
    digests = []
    for file in files:
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return of_values(digests)


def of_code(part: str = ".") -> str:
    """The versions, the source of a part of qjax, and the precision that its float products run at."""
    return of_values(_of_source(part), jax.config.jax_default_matmul_precision)


@cache
def _of_source(part: str) -> str:
    """A checkout changes without a new version."""
    return of_values(qjax.__version__, jax.__version__, of_files(sorted((_PACKAGE / part).rglob("*.py"))))


def of_model(model: Model) -> str:
    graph = model.graph
    parts = [re.sub(r" at 0x[0-9a-f]+", "", repr((graph.inputs, graph.nodes, graph.outputs, graph.state)))]
    if any(node.op.kind == "opaque" for node in graph.nodes):  # only the program shows what these compute
        inputs = {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in graph.inputs}
        parts.append(compute.lower(model, inputs, model.outputs).as_text())
    for name, weight in sorted(model.stored.items()):
        parts += [name, repr(weight.shape), hashlib.sha256(np.asarray(weight).tobytes()).hexdigest()]
    return of_values(parts)
