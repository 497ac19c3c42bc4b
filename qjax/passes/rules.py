"""Takes a user's derivative rules out of a model while ranges and methods work on it, and puts them back.

The rules say how the model is to be trained. How much an error matters follows from its values alone.
"""

import dataclasses
from collections.abc import Mapping

from qjax.analysis.derivatives import frozen_constants, frozen_weights, has_rule, passes_a_step
from qjax.graph.graph import Graph, Node, claim_name
from qjax.ops.gradients import StopGradient
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model


def without_rules(model: Model) -> Model:
    """The same tensors with true derivatives, and each frozen weight stored under the name it is read by.

    A rule that bridges a step stays, since without it nothing before the step would seem to matter.
    """
    graph, behind = model.graph, frozen_weights(model)
    if not any(map(has_rule, graph.nodes)):
        return model
    names = {weight: name for name, weight in behind.items()}

    def plain(node: Node) -> Node:
        stays = graph.is_constant(node.output) or not has_rule(node) or passes_a_step(graph, node)
        return node if stays else node.forward_only()

    nodes = (plain(node) for node in graph.nodes if node.output not in behind)
    params = {names.get(name, name): value for name, value in model.params.items()}
    return Model(_with_origins_renamed(graph.replace(nodes), names), params)


def with_rules(model: Model, original: Model) -> Model:
    """A model that was made from `without_rules(original)`, with those rules. What was frozen is so again."""
    graph, behind = original.graph, frozen_weights(original)
    if not any(map(has_rule, graph.nodes)):
        return model
    frozen, taken = frozen_constants(graph), graph.names() | model.graph.names()
    params, nodes = original.params | model.params, []
    for node in graph.constant_nodes:
        if node.output not in model.params:
            nodes.append(node)
        elif node.output in frozen:
            weight = behind.get(node.output) or claim_name(f"{node.output}:stored", taken)
            params[weight] = params.pop(node.output)
            nodes.append(Node(node.name, StopGradient(), (weight,), node.output))
    nodes += [node for node in model.graph.constant_nodes if node.output not in graph.producers]
    ruled = {node.output: node for node in graph.live_nodes if has_rule(node)}
    nodes += [ruled.get(node.output, node) for node in model.graph.live_nodes]
    return rebuild(Model(_with_origins_renamed(model.graph, behind), params), nodes)


def _with_origins_renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    origins = (dataclasses.replace(x, tensor=names.get(x.tensor, x.tensor)) for x in graph.origins)
    return graph.replace(origins=tuple(origins))
