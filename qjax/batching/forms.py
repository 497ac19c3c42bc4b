"""The forms that one batch may be given in, read as checked rows."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from qjax.batching.rows import LABEL, Arrays, Rows, batch_axes, batch_first
from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Input
from qjax.readings.reading import check_shape, check_whole, real_array


def is_one_batch(graph: Graph, source: Any, what: str) -> bool:
    if not isinstance(source, tuple):
        return isinstance(source, Mapping | Rows) or _is_array(source)
    if not _is_positional(source):
        return _is_labelled_dict(source)
    inputs = len(graph.inputs)
    if inputs == 1 and len(source) == 2 and np.shape(source[0])[1:] == np.shape(source[1])[1:]:
        raise QjaxError(
            f"The {what} is a pair of like arrays: inputs and labels, or two batches? "
            "Pass {'x': x, 'label': y}, or a list of batches."
        )
    return len(source) in (inputs, inputs + 1)


def is_data_set(source: Any) -> bool:
    return hasattr(source, "take") and hasattr(source, "__len__") and not _is_array(source)


def read_rows(graph: Graph, batch: Any, what: str, where: str = "", stored: bool = False) -> Rows:
    """A batch in the model's layout or, if it is `stored` in a data set, with a row for each example."""
    if isinstance(batch, Rows):
        return batch
    arrays = named_arrays(graph, batch, what, where)
    rows = _as_rows(graph, arrays, f"the {what}{where}", stored)
    for spec in graph.inputs:
        check_whole(spec, arrays[spec.name])
    return rows


def attempt(graph: Graph, batch: Any, stored: bool = False) -> Rows | None:
    """`read_rows`, if the names and the shapes fit."""
    try:
        return _as_rows(graph, named_arrays(graph, batch, "", ""), "", stored)
    except QjaxError:
        return None


def check_layout(graph: Graph, first: Rows, count: int, stored: Arrays, what: str) -> None:
    """Refuses a data set that may as well be arrays in the model's layout, which hold other examples."""
    whole = {name: np.broadcast_to(0, (count, *x.shape[1:])) for name, x in stored.items()}
    for name, axis in batch_axes(graph).items():
        if axis and count > 1 and stored[name].ndim == first.arrays[name].ndim and attempt(graph, whole):
            raise QjaxError(
                f"{name!r} in the {what} has the shape {whole[name].shape}. Are its examples on axis 0, as "
                f"in a data set, or on axis {axis}, as in the model? Store each example as a batch of one, "
                f"with an axis {axis + 1} of length 1; or pass arrays in the model's layout, and no data set."
            )


def named_arrays(graph: Graph, batch: Any, what: str, where: str) -> Arrays:
    """The batch by input name, as it was given."""
    names = graph.input_names
    if _is_positional(batch):
        if len(batch) > len(names) + 1:
            raise QjaxError(f"The {what} has {len(batch)} arrays{where}, but the model takes {list(names)}.")
        batch = dict(zip((*names, LABEL), batch, strict=False))
    elif _is_labelled_dict(batch):
        batch = {**batch[0], LABEL: batch[1]}
    elif not isinstance(batch, Mapping):
        batch = dict.fromkeys(names[:1], batch)
    aliases = {"x": names[0]} if len(names) == 1 and names[0] not in batch else {}
    aliases |= {} if "y" in names else {"y": LABEL}
    arrays = {}
    for given, value in batch.items():
        if (key := aliases.get(given, given)) not in (*names, LABEL):
            raise unknown(f"input in the {what}:", key, (*names, LABEL))
        arrays[key] = real_array(value, f"{key!r} in the {what}{where}")
    for name in names:
        if name not in arrays:
            raise QjaxError(
                f"The {what} lacks the input {name!r}{where}. The model takes {list(names)}."
                + (" A file's y is read as labels, unless you pass inputs=model." if name == "y" else "")
            )
    return arrays


def _as_rows(graph: Graph, given: Arrays, origin: str, stored: bool) -> Rows:
    arrays = {spec.name: _input_rows(spec, given[spec.name], origin, stored) for spec in graph.inputs}
    for_all = {
        name
        for name, x in arrays.items()
        if graph.batch_axis(name) is None and len(x) == 1 and x.ndim > given[name].ndim
    }
    if LABEL in given:
        arrays[LABEL] = given[LABEL][None] if for_all == arrays.keys() and not stored else given[LABEL]
        if arrays[LABEL].ndim == 0:
            raise QjaxError(f"{LABEL!r} in {origin} must be an array with one row an example.")
    lengths = {name: len(x) for name, x in arrays.items() if name not in for_all}
    if len(set(lengths.values())) > 1:
        hint = " Labels have their examples on the first axis." * (
            LABEL in given and any(batch_axes(graph).values())
        )
        raise QjaxError(f"The arrays of {origin} differ in length: {lengths}.{hint}")
    return Rows(graph, {name: arrays[name] for name in given})


def _input_rows(spec: Input, x: np.ndarray, origin: str, stored: bool) -> np.ndarray:
    axis, rank = spec.batch_axis, len(spec.shape)
    if axis is None:
        if x.ndim == rank and spec.shape[:1] == (1,):  # its leading axis of 1 may hold the rows
            x = x[:, None]
        elif x.ndim != rank + 1 and not (stored and x.ndim):
            x = x[None]
        check_shape(spec, x.shape[1:], f" in {origin}")
        return x
    if x.ndim == 0:
        raise QjaxError(f"{spec.name!r} in {origin} must be an array with one row an example.")
    if stored and axis:
        x = x.squeeze(axis + 1) if x.ndim == rank + 1 and x.shape[axis + 1] == 1 else x
        called = np.moveaxis(x, 0, axis).shape if x.ndim == rank else x.shape
        check_shape(spec, called, f" in {origin}, whose first axis counts the examples", any_batch=True)
        return x
    check_shape(spec, x.shape, f" in {origin}", any_batch=True)
    return batch_first(x, axis)


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") or isinstance(item, Number)


def _is_positional(batch: Any) -> bool:
    """`(*inputs, labels)`, where the labels may be a plain list. A list of numbers is one array."""
    if not isinstance(batch, tuple | list) or not batch:
        return False
    arrays = batch[:-1] if len(batch) > 1 and isinstance(batch[-1], list) else batch
    numbers = isinstance(batch, list) and all(isinstance(item, Number) for item in arrays)
    return all(map(_is_array, arrays)) and not numbers


def _is_labelled_dict(batch: Any) -> bool:
    """`(inputs by name, labels)`."""
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    return is_pair and isinstance(batch[0], Mapping) and not isinstance(batch[1], Mapping)
