"""Which embedding tables a recipe treats as weights, and the scheme that a tied head shares with one."""

from collections.abc import Mapping
from typing import Any

from qjax.graph.graph import Graph
from qjax.graph.op import WeightedOp
from qjax.graph.weights import matches
from qjax.readings.model import Model, infer_specs
from qjax.recipe.recipe import Recipe
from qjax.schemes import Scheme

Fields = dict[str, dict[str, Any]]


def weighted_embeddings(recipe: Recipe, model: Model) -> set[str]:
    """The `Embedding` nodes that an override gives `weights`, or whose `constants` have groups.

    A glob that also matches a dense layer or a convolution is about those, and leaves the tables as they are.
    """
    graph, found = model.graph, set()
    layers = [node.name for node in graph.live_nodes if isinstance(node.op, WeightedOp)]
    for node in graph.live_nodes:
        if node.op.kind != "embedding" or not graph.is_constant(node.inputs[0]):
            continue
        given = {
            glob: own.changed_fields() for glob, own in recipe.overrides.items() if matches(node.name, glob)
        }
        fields = {field: value for own in given.values() for field, value in own.items()}
        globs = [glob for glob, own in given.items() if own.get("weights")]
        is_named = any(not any(matches(layer, glob) for layer in layers) for glob in globs)
        has_groups = _grouped(recipe, fields) and not recipe.select.objection(node, graph, infer_specs(model))
        if is_named or has_groups:
            found.add(node.name)
    return found


def with_tables(fields: Fields, recipe: Recipe, graph: Graph) -> Fields:
    """The overrides of each node, with what follows from them for the tables that are weights.

    Groups in `constants` are for the tables alone. A scheme for one reader of a table is also the others'.
    """
    lookups, fields = [node for node in graph.live_nodes if node.op.kind == "lookup"], dict(fields)
    for node in graph.live_nodes if lookups else ():
        if scheme := _grouped(recipe, own := fields.get(node.name, {})):
            table = {"weights": scheme} if node.op.kind == "lookup" else {}
            fields[node.name] = table | own | {"constants": "auto"}
    for lookup in lookups:
        readers = [node.name for node in graph.consumers(lookup.inputs[0])]
        given = [fields[name]["weights"] for name in readers if "weights" in fields.get(name, {})]
        fields |= {name: {"weights": given[0]} | fields.get(name, {}) for name in readers if given}
    return fields


def _grouped(recipe: Recipe, own: Mapping[str, Any]) -> Scheme | None:
    scheme = own.get("constants", recipe.constants)
    return scheme if isinstance(scheme, Scheme) and scheme.group_size else None
