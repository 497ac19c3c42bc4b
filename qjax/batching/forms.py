"""The forms that one batch may be given in, read as checked arrays by input name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph
from qjax.readings.reading import check_shape, check_whole, real_array

LABEL = "label"

Arrays = dict[str, np.ndarray]


def is_one_batch(graph: Graph, source: Any, what: str) -> bool:
    if not isinstance(source, tuple):
        return isinstance(source, Mapping) or hasattr(source, "__array__")
    if not _is_positional(source):
        return _is_labelled_dict(source)
    inputs = len(graph.inputs)
    if inputs == 1 and len(source) == 2 and np.shape(source[0])[1:] == np.shape(source[1])[1:]:
        raise QjaxError(
            f"The {what} is a pair of like arrays: inputs and labels, or two batches? "
            "Pass {'x': x, 'label': y}, or a list of batches."
        )
    return len(source) in (inputs, inputs + 1)


def named_arrays(graph: Graph, batch: Any, what: str, where: str) -> Arrays:
    """The batch by input name, with its shapes checked."""
    names = graph.input_names
    if _is_positional(batch):
        batch = dict(zip((*names, LABEL), batch, strict=False))
    elif _is_labelled_dict(batch):
        batch = {**batch[0], LABEL: batch[1]}
    elif not isinstance(batch, Mapping):
        batch = {names[0]: batch}
    aliases = {"x": names[0]} if len(names) == 1 and names[0] not in batch else {}
    aliases |= {} if "y" in names else {"y": LABEL}
    arrays = {}
    for given, value in batch.items():
        if (key := aliases.get(given, given)) not in (*names, LABEL):
            raise unknown(f"input in the {what}:", key, (*names, LABEL))
        arrays[key] = real_array(value, f"{key!r} in the {what}{where}")
        if arrays[key].ndim == 0:
            raise QjaxError(f"{key!r} in the {what}{where} must be an array with one row an example.")
    for spec in graph.inputs:
        if spec.name not in arrays:
            raise QjaxError(
                f"The {what} lacks the input {spec.name!r}{where}. The model takes {list(names)}."
                + (" A file's y is read as labels, unless you pass inputs=model." if spec.name == "y" else "")
            )
        check_shape(spec, arrays[spec.name].shape, f" in the {what}{where}", any_batch=True)
        check_whole(spec, arrays[spec.name])
    if len(lengths := {key: len(array) for key, array in arrays.items()}) and len(set(lengths.values())) > 1:
        raise QjaxError(f"The arrays of the {what}{where} differ in length: {lengths}.")
    return arrays


def _is_positional(batch: Any) -> bool:
    """`(*inputs, labels)`, where the labels may be a plain list."""
    if not isinstance(batch, tuple | list) or not batch:
        return False
    arrays = batch[:-1] if len(batch) > 1 and isinstance(batch[-1], list) else batch
    return all(hasattr(item, "__array__") for item in arrays)


def _is_labelled_dict(batch: Any) -> bool:
    """`(inputs by name, labels)`."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return is_pair and isinstance(batch[0], Mapping) and not isinstance(batch[1], Mapping)
