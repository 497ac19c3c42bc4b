"""Finds the tensors whose channels can be rescaled without changing what a model computes, and does so."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from jax import Array

from qjax.graph.deferred import derived
from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.loops import Scan, Steps
from qjax.graph.op import is_scale_free
from qjax.methods.blocks import is_layer
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.layer_norm import LayerNorm
from qjax.readings.model import Model, infer_specs


@dataclass
class Link:
    """Tensors between layers: dividing a channel in all `producers` divides it in each of them.

    Channel c lies at every index of the last axis that is c modulo `channels`, as after flattening.
    """

    channels: int
    tensors: list[str] = field(default_factory=list)
    producers: list[Node] = field(default_factory=list)
    between: list[Node] = field(default_factory=list)
    consumers: list[Node] = field(default_factory=list)
    closed: bool = True  # nothing else makes or reads these tensors


def find_links(model: Model, pinned: frozenset[str] = frozenset()) -> list[Link]:
    """Every link that can be rescaled, from a pair of layers to a whole residual stream.

    A tensor whose range is `pinned` has to keep its scale, and so has one that is fed back.
    """
    graph, specs = model.graph, infer_specs(model)
    links: dict[str, Link] = {}
    loops = {node.output for node in graph.live_nodes if isinstance(node.op, Steps | Scan)}
    for node in graph.live_nodes:
        data = [name for name in node.inputs if name not in loops]
        read = [links[name] for name in node.inputs if name in links]
        own_weights = all(is_own(model, name) for name in node.inputs[1:])
        if is_layer(graph, node) and own_weights and pinned.isdisjoint(node.inputs[1:]):
            for link in read:
                link.consumers.append(node)
            link = Link(specs[node.output].shape[-1], producers=[node])
        elif (
            len(read) == len(data)
            and len({link.channels for link in read}) == 1
            and node.sized_op(specs).commutes_with_scaling(*(specs[name].shape for name in node.inputs))
        ):
            link = read[0]
            for name in data[1:]:
                _merge(links, link, links[name])
            link.between.append(node)
        else:
            for link in read:
                link.closed = False
            continue
        link.tensors.append(node.output)
        link.closed &= node.output not in (*graph.outputs, *pinned) and is_scale_free(node.clip)
        links[node.output] = link
    return list({id(link): link for link in links.values() if link.closed and link.consumers}.values())


def _merge(links: dict[str, Link], link: Link, other: Link) -> None:
    if other is not link:
        link.tensors += other.tensors
        link.producers += other.producers
        link.between += other.between
        link.consumers += other.consumers
        link.closed &= other.closed
        links |= dict.fromkeys(other.tensors, link)


def is_own(model: Model, weight: str) -> bool:
    """Whether a tensor is a stored weight with one use, so that changing it changes no other node."""
    return weight in model.stored and model.graph.uses(weight) == 1


def readers(graph: Graph, tensor: str, through: Callable[[Node], bool]) -> Iterator[Node | None]:
    """The nodes that read a tensor's values, past those that it goes `through`. None is a model's output."""
    if tensor in graph.outputs:
        yield None
    for node in (node for node in graph.consumers(tensor) if tensor in node.inputs):
        yield from readers(graph, node.output, through) if through(node) else [node]


def is_dense_layer(model: Model, node: Node) -> bool:
    """Whether it is one whose weight can be changed."""
    reads_data = node.op.kind == "dense" and not model.graph.is_constant(node.inputs[0])
    return reads_data and is_own(model, node.inputs[1])


def dense_readers(model: Model, tensor: str) -> list[Node]:
    """The dense layers that read a tensor, if nothing else does."""
    found = list(readers(model.graph, tensor, lambda reader: reader.op.kind == "requantize"))
    layers = [reader for reader in found if reader and is_dense_layer(model, reader)]
    return layers if layers == found else []


def norm_vectors(model: Model, node: Node) -> tuple[str, ...]:
    """A norm's gamma and beta, if dividing them divides its result."""
    fits = isinstance(node.op, LayerNorm | BatchNorm) and node.clip in (None, (0, np.inf))
    return node.inputs[1:3] if fits and all(is_own(model, name) for name in node.inputs[1:3]) else ()


def scalable_by(model: Model, tensor: str) -> tuple[str, ...]:
    """Weights whose last axes divide a tensor's channels, and no other tensor's: a norm's or a layer's."""
    graph = model.graph
    if (node := graph.producers.get(tensor)) is None or not is_scale_free(node.clip):
        return ()
    if is_dense_layer(model, node) and all(is_own(model, name) for name in node.inputs[2:]):
        return node.inputs[1:]
    if node.op.kind != "multiply":
        return norm_vectors(model, node)
    specs = infer_specs(model)
    whole = (name for name in node.inputs if specs[name].shape[-1:] == specs[tensor].shape[-1:])
    return next(filter(None, (scalable_by(model, name) for name in whole if graph.uses(name) == 1)), ())


def with_scales_moved(
    model: Model, scale: np.ndarray, sources: Sequence[str], weights: Sequence[str]
) -> Model:
    """The channels of `sources` divided by `scale`, and the rows of `weights` multiplied by it."""
    stored = {name: derived(partial(_divided, scale), model.stored[name]) for name in sources}
    stored |= {
        name: derived(partial(_multiplied, scale), model.stored[name], by_column=True) for name in weights
    }
    origins = tuple(origin for origin in model.graph.origins if origin.tensor not in stored)
    return Model(model.graph.replace(origins=origins), model.stored | stored)


# In NumPy, since JAX would compile a program for each shape.
def _divided(scale: np.ndarray, weight: Array) -> Array:
    return jax.device_put(np.asarray(weight) / scale)


def _multiplied(scale: np.ndarray, weight: Array) -> Array:
    return jax.device_put(np.asarray(weight) * scale[:, None])


def scaling_node(name: str, x: str, width: int, taken: set[str]) -> tuple[Node, dict[str, Array]]:
    """A node that passes `x` on until its gamma is changed, and its vectors."""
    start = {"gamma": 1, "beta": 0, "mean": 0, "variance": 1}
    vectors = {
        claim_name(f"{name}.{part}", taken): np.full(width, v, np.float32) for part, v in start.items()
    }
    return Node(name, BatchNorm(0.0), (x, *vectors), name), jax.device_put(vectors)
