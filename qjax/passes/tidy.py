"""The clean-up that every importer ends with. It changes no value that the model computes."""

import dataclasses
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from qjax.analysis.derivatives import frozen_weights
from qjax.graph.graph import Node, unique_name
from qjax.graph.op import WeightedOp
from qjax.ops.arithmetic import Add
from qjax.ops.discrete import Literal
from qjax.ops.gradients import GradientOp
from qjax.ops.movement import Identity, Reshape, Transpose
from qjax.passes.chains import merge_chains
from qjax.readings.model import Model, infer_specs, is_float

_VIEWS = (Identity, Reshape, Transpose)


def tidy(model: Model) -> Model:
    """Drops what is unused, folds constants, attaches biases and joins elementwise chains."""
    for rewrite in (prune, drop_identities, fold_constants, attach_biases, join_elementwise):
        model = rewrite(model)
    return model


def rebuild(model: Model, nodes: Iterable[Node], params: Mapping[str, jax.Array] | None = None) -> Model:
    """The model with other nodes and further weights, less whatever the outputs no longer need."""
    needed, kept = set(model.outputs), []
    for node in reversed(list(nodes)):
        if node.output in needed:
            needed.update(node.reads)
            kept.append(node)
    weights = {name: value for name, value in {**model.stored, **(params or {})}.items() if name in needed}
    origins = tuple(origin for origin in model.graph.origins if origin.tensor in weights)
    return Model(model.graph.replace(reversed(kept), origins=origins), weights)


def prune(model: Model) -> Model:
    return rebuild(model, model.graph.nodes)


def drop_identities(model: Model) -> Model:
    """Removes identities. Where one names an output, its producer takes over that name."""
    names: dict[str, str] = {}
    nodes = []
    for node in (node.renamed(names) for node in model.graph.nodes):
        if isinstance(node.op, Identity) and node.clip is None and node.output not in model.outputs:
            names[node.output] = node.inputs[0]
        else:
            nodes.append(node)
    produced = {node.output for node in nodes if not isinstance(node.op, Identity)} - set(model.outputs)
    names = {
        node.inputs[0]: node.output
        for node in nodes
        if isinstance(node.op, Identity) and node.clip is None and node.inputs[0] in produced
    }
    renamed = (node.renamed(names) for node in nodes)
    return rebuild(model, (node for node in renamed if node.inputs != (node.output,)))


def fold_constants(model: Model) -> Model:
    """Computes nodes that depend on no input. Views of a tied weight stay, so that it stays one weight."""
    graph, params = model.graph, dict(model.params)
    origins = {origin.tensor: origin for origin in graph.origins}
    values: dict[str, jax.Array] = dict(params)
    names: dict[str, str] = {}
    nodes, latent, behind = [], _latent(model), frozen_weights(model)
    for original in graph.nodes:
        node = original.renamed(names)
        if not graph.is_constant(original.output):
            nodes.append(node)
            continue
        value = values[node.output] = node.apply(values)
        source = node.inputs[0] if isinstance(node.op, _VIEWS) and is_float(value) else None
        weight = behind.get(source, source) if source else None
        if source is not None and (graph.uses(original.inputs[0]) > 1 or weight not in params):
            nodes.append(node)
        elif source is not None and weight is not None and node.output not in graph.outputs:
            # The weight keeps its name, and remembers how to get back to the user's layout.
            if weight in origins:
                views = (*origins[weight].views, (node.op, params[weight].shape))
                origins[weight] = dataclasses.replace(origins[weight], views=views)
            params[weight] = values[weight] = values[source] = value
            names[node.output] = source
        elif original.output in latent:
            nodes.append(node)
        else:
            params[node.output] = value
    return rebuild(Model(graph.replace(origins=tuple(origins.values())), params), nodes)


def _latent(model: Model) -> set[str]:
    """The constants between the user's weights and their uses, where a gradient op lies on the way.

    Folded, they would be trained as weights of their own: ±1, say, in place of the weights behind a sign.
    """
    graph = model.graph
    derived = {origin.tensor for origin in graph.origins}
    latent: set[str] = set()
    for node in graph.constant_nodes:
        if derived.intersection(node.inputs):
            derived.add(node.output)
            if isinstance(node.op, GradientOp) or latent.intersection(node.inputs):
                latent.add(node.output)
    for node in reversed(graph.nodes):
        if node.output in latent or isinstance(node.op, GradientOp):
            latent |= derived.intersection(node.inputs)
    return latent


def embed_indices(model: Model) -> Model:
    """Moves the constants that are not floats out of the weights and into the graph."""
    whole = {name: np.asarray(value) for name, value in model.stored.items() if not is_float(value)}
    names = {node.name for node in model.graph.nodes}
    literals = [Node(unique_name(name, names), Literal.of(value), (), name) for name, value in whole.items()]
    floats = {name: value for name, value in model.stored.items() if name not in whole}
    return rebuild(Model(model.graph, floats), [*literals, *model.graph.nodes])


def join_elementwise(model: Model) -> Model:
    return rebuild(model, merge_chains(model))


def is_channel_vector(shape: tuple[int, ...], of: tuple[int, ...]) -> bool:
    """Whether a constant varies at most along the last axis of a tensor, and adds no axis to it."""
    return (
        len(shape) <= len(of)
        and int(np.prod(shape)) == (shape or (1,))[-1]
        and (shape or (1,))[-1] in (1, of[-1])
    )


def attach_biases(model: Model) -> Model:
    """Makes a constant that is added to a product's channels its bias."""
    graph, specs = model.graph, infer_specs(model)
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for first, second in (node.inputs, node.inputs[::-1]) if type(node.op) is Add else ():
            product = nodes.get(first)
            if (
                product is None
                or not isinstance(product.op, WeightedOp)
                or len(product.inputs) == 3
                or product.clip
            ):
                continue
            shape, channels = specs[second].shape, specs[first].shape[-1]
            fits = is_channel_vector(shape, specs[first].shape) and specs[second].size == channels
            if fits and graph.is_constant(second) and graph.uses(first) == 1:
                if len(shape) != 1:
                    flat = f"{node.output}:bias"
                    nodes[flat], second = (
                        Node(f"{node.name}:bias", Reshape((channels,)), (second,), flat),
                        flat,
                    )
                node = product.replace(inputs=(*product.inputs, second), output=node.output, clip=node.clip)
                break
        nodes[node.output] = node
    return fold_constants(rebuild(model, nodes.values()))
