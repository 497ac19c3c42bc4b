"""The way from the user's pytree to named weights, and back."""

import warnings
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph.graph import Origin, unique_name
from qjax.ops.movement import Identity, Slice
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel


def weight_positions(params: Any) -> dict[str, int]:
    """For each float array of a pytree, its path, such as "block/conv/kernel", and its index as a leaf."""
    positions: dict[str, int] = {}
    for position, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating):
            if len(path) > 1 and path[-1] == GetAttrKey("value"):  # Flax wraps each array in a variable
                path = path[:-1]
            positions[unique_name(keystr(path, simple=True, separator="/") or "params", positions)] = position
    return positions


def split_stacked_weights(model: Model) -> Model:
    """Makes a weight of each part of an array that is only read in slices, as the layers of a scan are."""
    graph, params, origins, parts = model.graph, {}, [], {}
    for origin in graph.origins:
        readers, whole = graph.consumers(origin.tensor), model.params[origin.tensor]
        if not readers or not all(isinstance(n.op, Slice) and graph.is_constant(n.output) for n in readers):
            continue
        array, reads = np.asarray(whole), np.zeros(whole.shape, np.int32)
        for node in readers:
            node.op.apply(reads)[...] += 1
        if reads.max() > 1:  # overlapping parts would no longer be tied
            continue
        for index, node in enumerate(readers):
            name = f"{origin.tensor}:{index}"
            params[name], parts[node.output] = jnp.asarray(node.op.apply(array)), name
            origins.append(Origin(name, origin.leaf, ((node.op, whole.shape),)))
    nodes = (
        n.replace(op=Identity(), inputs=(parts[n.output],)) if n.output in parts else n for n in graph.nodes
    )
    return rebuild(Model(graph.replace(origins=(*graph.origins, *origins)), model.params), nodes, params)


def read_back(model: Model | SimulatedModel, params: Any) -> Any:
    """Puts a model's weights back into the pytree that was traced.

    A leaf that the model no longer holds as it was, such as a kernel with a batch norm folded into it, comes
    back as given. One warning lists those leaves.

    Args:
        model: A float or simulated model that came from `trace`.
        params: The pytree that was given to `trace`.

    Returns:
        A pytree like `params`, with the model's weights in their original layout and type.
    """
    if not isinstance(model, Model | SimulatedModel):
        raise QjaxError(f"read_back takes a Model or a SimulatedModel, but got a {type(model).__name__}.")
    weights = model.params["weights"] if isinstance(model, SimulatedModel) else model.params
    leaves = jax.tree.leaves(params)
    positions = weight_positions(params)
    by_leaf = defaultdict(list)
    for origin in model.graph.origins:
        if origin.leaf not in positions:
            raise QjaxError(
                f"The pytree has no float array at {origin.leaf!r}. Pass the one that was traced."
            )
        if origin.tensor in weights:
            by_leaf[origin.leaf].append(origin)
    missing = []
    for name, position in positions.items():
        leaves[position], complete = _restore(leaves[position], by_leaf[name], weights)
        missing += [] if complete else [name]
    if missing:
        message = f"Values that were folded away or are unused come back as given: {', '.join(missing)}."
        warnings.warn(message, QjaxWarning, stacklevel=2)
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def _restore(leaf: Any, origins: list[Origin], weights: Any) -> tuple[Any, bool]:
    """The leaf with its weights' values, and whether they fill it.

    Each value's position goes through the views that its weight took, which shows where it belongs.
    """
    values, filled = np.array(leaf, order="C"), 0
    for origin in origins:
        expected = origin.views[0][1] if origin.views else weights[origin.tensor].shape
        if values.shape != tuple(expected):
            raise QjaxError(f"{origin.leaf!r} has the shape {values.shape}, but was traced with {expected}.")
        positions: Any = np.arange(values.size).reshape(expected)
        for op, _ in origin.views:
            positions = op.apply(positions)
        values.reshape(-1)[positions] = np.asarray(weights[origin.tensor]).astype(values.dtype)
        filled += positions.size
    return values if isinstance(leaf, np.ndarray) else jnp.asarray(values), filled == values.size
