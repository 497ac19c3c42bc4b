"""Lays embedding tables out as weights, so that they take any scheme for weights."""

import dataclasses
from collections.abc import Collection

from qjax.graph.graph import Node, claim_name
from qjax.ops.lookup import Lookup
from qjax.ops.movement import Transpose
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model

_SWAP = Transpose((1, 0))


def embeddings_to_lookups(model: Model, names: Collection[str]) -> Model:
    """Each of these `Embedding` nodes becomes a `Lookup`, whose table is the very weight of a tied head."""
    for table in dict.fromkeys(node.inputs[0] for node in model.graph.live_nodes if node.name in names):
        model = _with_lookups(model, table, names)
    return model


def _with_lookups(model: Model, table: str, names: Collection[str]) -> Model:
    graph, taken = model.graph, model.graph.names()
    if table in model.stored and table not in graph.outputs:
        # The weight keeps its name, and any other reader gets the rows back.
        rows, weight = claim_name(f"{table}:rows", taken), model.stored[table]
        origins = tuple(
            dataclasses.replace(x, views=(*x.views, (_SWAP, weight.shape))) if x.tensor == table else x
            for x in graph.origins
        )
        nodes = [Node(rows, _SWAP, (table,), rows), *(node.renamed({table: rows}) for node in graph.nodes)]
        graph = graph.replace(nodes, origins=origins)
        model, table = Model(graph, model.stored | {table: weight.T}), rows

    nodes, source = list(graph.nodes), graph.producers.get(table)
    if source and _swaps(source):
        columns = source.inputs[0]
    else:
        columns = claim_name(f"{table}:columns", taken)
        nodes.insert(nodes.index(source) + 1 if source else 0, Node(columns, _SWAP, (table,), columns))
    heads = {node.output: columns for node in graph.consumers(table) if _swaps(node)}

    def rewritten(node: Node) -> Node:
        if node.name in names and node.inputs[0] == table:
            return node.replace(op=Lookup(), inputs=(columns, node.inputs[1]))
        return node if node.output in heads else node.renamed(heads)

    return rebuild(model, map(rewritten, nodes))


def _swaps(node: Node) -> bool:
    return node.op == _SWAP and node.clip is None
