"""Which stored weights stand behind a layer, and which of them no optimizer may move."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from qjax.errors import unknown
from qjax.graph.graph import Graph, Node


def matches(name: str, glob: str) -> bool:
    """A name also matches itself, though it may hold a glob's brackets."""
    return name == glob or fnmatchcase(name, glob)


def sources(graph: Graph, tensors: Iterable[str]) -> set[str]:
    """The stored weights that the constants among these tensors are made of."""
    return {
        source
        for name in filter(graph.is_constant, tensors)
        for source in (sources(graph, graph.producers[name].inputs) if name in graph.producers else [name])
    }


def batch_norms(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.kind == "batch_norm"]


def statistics(graph: Graph) -> set[str]:
    """The batch norms' means and variances. They are measured, and descent would make a variance negative."""
    return sources(graph, (name for node in batch_norms(graph) for name in node.inputs[3:]))


def untrained(graph: Graph) -> set[str]:
    """The statistics, and the weights that are only read through `stop_gradient`."""
    stops = (node.inputs[0] for node in graph.constant_nodes if node.op.kind == "stop_gradient")
    return statistics(graph) | {
        name
        for name in stops
        if name not in graph.producers and all(n.op.kind == "stop_gradient" for n in graph.consumers(name))
    }


def frozen_by(graph: Graph, globs: Iterable[str], strict: bool = True) -> set[str]:
    """The weights that match by their name, their path or their layer. If `strict`, each glob must."""
    owned = [(node.name, name) for node in graph.live_nodes for name in sorted(sources(graph, node.inputs))]
    owned += [(name, name) for _, name in owned] + [(origin.leaf, origin.tensor) for origin in graph.origins]
    frozen = set()
    for glob in globs:
        found = {weight for name, weight in owned if matches(name, glob)}
        if strict and not found:
            raise unknown("layer or weight in freeze:", glob, dict(owned))
        frozen |= found
    return frozen
