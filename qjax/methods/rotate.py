"""Hadamard rotations."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from qjax.errors import QjaxError, warn
from qjax.graph.attention import attentions
from qjax.graph.deferred import Stored, derived, loaded
from qjax.graph.graph import Node, claim_name
from qjax.graph.target import Target
from qjax.methods.channels import is_dense_layer, readers, scaling_node
from qjax.methods.method import Method
from qjax.methods.smooth import balancing_scale
from qjax.methods.spaces import rotated, streams, value_heads
from qjax.ops.hadamard import Hadamard
from qjax.passes.tidy import rebuild
from qjax.programs import program
from qjax.ranges.statistics import channel_extremes
from qjax.ranges.task import Task
from qjax.readings.model import Model, infer_specs
from qjax.readings.place import Settings

_BALANCE = ":balance"
_SIGNS = np.array([-1, 1], np.float32)


class Rotate(Method):
    """Spreads outliers over all channels: `x·W = (x·H)·(Hᵀ·W)`, for a Hadamard matrix H.

    A residual stream under RMS norms, and the values of attention, turn with the weights and cost nothing. A
    head that was tied to the embedding gets a weight of its own. On the generic target, any other dense layer
    with a quantized input gets a node "NAME:rotate", as do the queries and keys of a quantized attention.

    It follows QuaRot (Ashkboos et al. 2024, arXiv 2404.00456).

    Attributes:
        online: Whether to add the nodes "NAME:rotate".
        alpha: Before such a node, a layer's input is smoothed with this `alpha` of `Smooth`, in a node
            "NAME:balance". That tames the few tokens whose values are far larger than all others'. With None,
            the method needs no data.
    """

    name = "rotate"

    online: bool = True
    alpha: float | None = Field(default=0.5, ge=0, le=1)

    def restructure(self, model: Model, settings: Mapping[str, Settings], target: Target) -> Model:
        residual, random = streams(model), np.random.default_rng(0)
        spaces = [*residual, *value_heads(model)]
        turns = (partial(_turned, random.choice(_SIGNS, (1, space.width))) for space in spaces)
        turned = rotated(model, list(zip(spaces, turns, strict=True)))
        if self.online and target.unrestricted:
            turned = self._with_nodes(turned, settings, {n.name for x in residual for n, _ in x.readers})
        if not spaces and len(turned.graph.nodes) == len(model.graph.nodes):
            raise QjaxError(
                f"{self.name} finds nothing to rotate: no residual stream under RMS norms, no attention, and "
                "no dense layer with a quantized input on the generic target. Remove it from methods."
            )
        norms = (node for node in model.graph.live_nodes if node.op.kind == "rms_norm")
        if not residual and (norm := next(norms, None)):
            warn(
                f"{self.name} cannot fuse a rotation into the stream that {norm.name!r} reads. Only layers "
                "may write and read such a stream, and its norms must have plain weights and no bias."
            )
        return turned

    def _with_nodes(self, model: Model, settings: Mapping[str, Settings], done: set[str]) -> Model:
        graph, specs, taken = model.graph, infer_specs(model), model.graph.names()
        products = {attention.scores.name for attention in attentions(graph)}
        nodes: list[Node] = []
        changed: Stored = {}
        turned: dict[tuple[str, int, bool], str] = {}

        def turn(x: str, axis: int, balanced: bool = False) -> str:
            if (key := (x, axis, balanced)) not in turned:
                label, width = graph.producers[x].name if x in graph.producers else x, specs[x].shape[axis]
                if balanced:
                    node, vectors = scaling_node(claim_name(label + _BALANCE, taken), x, width, taken)
                    nodes.append(node)
                    changed.update(vectors)
                name = turned[key] = claim_name(f"{label}:rotate", taken)
                nodes.append(Node(name, Hadamard(width, axis), (nodes[-1].output if balanced else x,), name))
            return turned[key]

        for node in graph.nodes:
            own = settings.get(node.name)
            rounds = own and (own.cache or own.reads or (own.activations and not own.skipped))
            if rounds and node.name in products:
                node = node.replace(inputs=(turn(node.inputs[0], -1), turn(node.inputs[1], -2)))
            elif rounds and node.name not in done and is_dense_layer(model, node):
                x, weight = node.inputs[:2]
                changed[weight] = derived(_rows_turned, model.stored[weight], by_column=True)
                node = node.replace(inputs=(turn(x, -1, self.alpha is not None), *node.inputs[1:]))
            nodes.append(node)
        origins = tuple(origin for origin in graph.origins if origin.tensor not in changed)
        return rebuild(Model(graph.replace(origins=origins), model.stored), nodes, changed)

    def rewrite(self, task: Task) -> Model:
        graph, stored = task.model.graph, dict(task.model.stored)
        found = [node for node in graph.live_nodes if node.op.kind == "batch_norm" and _BALANCE in node.name]
        if self.alpha is None or not found:
            return task.model
        seen = channel_extremes(task, tuple(node.output for node in found))
        for node in found:
            layers = [*readers(graph, node.output, lambda own: own.op.kind in ("hadamard", "requantize"))]
            weights = [layer.inputs[1] for layer in layers if layer and is_dense_layer(task.model, layer)]
            if len(weights) < len(layers):  # `smooth` has put a node of its own there
                continue
            rows = np.max([_reach_of_rows(loaded(stored[name])) for name in weights], axis=0)
            scale = balancing_scale(seen[node.output].lo, seen[node.output].hi, rows, self.alpha)
            stored[node.inputs[1]] = stored[node.inputs[1]] / scale
            for name in weights:
                stored[name] = derived(partial(_rows_scaled, scale), stored[name], by_column=True)
        return Model(graph, stored)


@program
def _turned(signs: Array, x: Array) -> Array:
    return Hadamard(x.shape[-1]).apply(x * signs)


@program
def _rows_turned(weight: Array) -> Array:
    return Hadamard(len(weight), 0).apply(weight)


def _rows_turned_back(weight: Array) -> Array:
    return jax.linear_transpose(_rows_turned, weight)(weight)[0]


@program
def _reach_of_rows(weight: Array) -> Array:
    return jnp.abs(_rows_turned_back(weight)).max(axis=1)


@program
def _rows_scaled(scale: Array, weight: Array) -> Array:
    """A weight that was turned, as if its rows had been scaled before."""
    return _rows_turned(_rows_turned_back(weight) * scale[:, None])
