"""Finds the sets of tensors whose channels can be rescaled without changing what a model computes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from qjax.graph.graph import Graph, Node
from qjax.graph.loops import Scan, Steps
from qjax.graph.op import is_scale_free
from qjax.methods.blocks import is_layer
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
