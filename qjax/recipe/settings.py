"""Applies a recipe to a graph: the schemes of each node, from the defaults, the edges and the overrides."""

import dataclasses
from collections.abc import Mapping
from itertools import product
from typing import Any

from qjax.analysis.edges import edge_nodes
from qjax.analysis.whole_numbers import PERIODIC, ROUNDING, detection_tail, kept_exact
from qjax.errors import QjaxError, unknown
from qjax.graph.attention import cached_operands
from qjax.graph.graph import Graph, Node
from qjax.graph.loops import fed_back
from qjax.graph.masks import mask_logic
from qjax.graph.op import ForwardingOp, WeightedOp
from qjax.graph.weights import matches
from qjax.methods.channels import readers
from qjax.ranges import Static
from qjax.readings.model import Model, infer_specs
from qjax.readings.place import Settings
from qjax.readings.plan import Plan
from qjax.recipe.recipe import Recipe
from qjax.recipe.select import kinds_of
from qjax.recipe.tables import with_tables
from qjax.schemes import Scheme
from qjax.targets import get_target


def matching(pattern: str, graph: Graph) -> set[str]:
    """The node and input names that a glob matches. Matching none is an error."""
    names = [*(node.name for node in graph.live_nodes), *graph.input_names]
    if found := {name for name in names if matches(name, pattern)}:
        return found
    raise unknown("node (after folding and fusion) in overrides:", pattern, names)


def _overridden(recipe: Recipe, graph: Graph) -> dict[str, dict[str, Any]]:
    """The fields that overrides give each node and input. Later ones win."""
    fields: dict[str, dict[str, Any]] = {}
    for pattern, override in recipe.overrides.items():
        for name in matching(pattern, graph):
            fields[name] = fields.get(name, {}) | override.changed_fields()
    # A carry or a state input has the scheme of what is fed back, so that is where its own must be set.
    for tensor, source in (dict(graph.state) | fed_back(graph.nodes)).items():
        own, fed = (graph.producers[x].name if x in graph.producers else x for x in (tensor, source))
        if "activations" in fields.get(own, {}):
            fields[fed] = {"activations": fields[own]["activations"]} | fields.get(fed, {})
    return with_tables(fields, recipe, graph)


def node_settings(recipe: Recipe, model: Model) -> tuple[dict[str, Settings], dict[str, Settings]]:
    """The settings of each node, and of each input."""
    graph, target = model.graph, get_target(recipe.target)
    for name in recipe.input_ranges:
        if name not in graph.input_names:
            raise unknown("input in input_ranges:", name, graph.input_names)
    edge_weights, edge_outputs = edge_nodes(graph, target)
    overridden = _overridden(recipe, graph)

    specs, logic = infer_specs(model), mask_logic(graph)
    operands = cached_operands(graph, specs)
    cached = {n.name: n.inputs[operands[n.name].side] for n in graph.live_nodes if n.name in operands}
    _check_cache(recipe, graph, cached)

    def settings(name: str, output_at_edge: bool, node: Node | None = None) -> Settings:
        own = overridden.get(name, {})
        weight_rank = specs[node.inputs[1]].ndim if node and isinstance(node.op, WeightedOp) else 0

        def scheme(field: str, auto: Scheme | None, at_edge: bool) -> Scheme | None:
            choice = own.get(field, getattr(recipe, field))
            chosen = auto if choice == "auto" else choice
            if choice == "weights":
                chosen = weights and weights.replace(granularity="tensor", group_size=None)
            chosen = chosen and chosen.for_rank(weight_rank if field == "weights" else 0)
            return widened(chosen, recipe.edge_bits) if at_edge and field not in own else chosen

        weights = scheme("weights", target.weights, name in edge_weights)
        activations = scheme(
            "activations", None if target.weights_only else target.activations, output_at_edge
        )
        reads = scheme("product_inputs", None, name in edge_weights)
        if activations and activations.dynamic:
            activations, reads = None, reads or activations
        activations, reads = (found and target.adapt(found) for found in (activations, reads))
        reads = reads if node and _takes(reads, node, graph) else None
        static_reads = reads if reads and not reads.dynamic else None
        cache = scheme("cache", None, False) if name in cached else None
        like = static_reads or activations
        wider = widened(like, 8)
        wider = target.adapt(wider) if wider and like and not like.uniform else wider
        constants = scheme("constants", wider, False)
        # What only products read is made in their scheme. A float op's result is quantized after it.
        if (activations or static_reads or not node) and "activations" not in own:
            activations = (
                _read_by_products(node.output if node else name, graph, nodes, cached) or activations
            )
        return Settings(
            weights=weights,
            activations=activations,
            constants=constants,
            parameters=None if own.get("constants", recipe.constants) == "auto" else constants,
            reads=reads,
            cache=cache and target.adapt(cache),
            requantize="activations" in own,
        )

    whole, tail = kept_exact(model, specs, _ordinary_functions(recipe)), detection_tail(graph)
    nodes: dict[str, Settings] = {}
    # Backwards, because a skipped node's output is quantized only if something wants it so.
    for node in reversed(graph.live_nodes):
        own = settings(node.name, node.name in edge_outputs, node)
        own = dataclasses.replace(own, keep_params=not kinds_of(node).isdisjoint(recipe.keep_input_range))
        asked_for = any(overridden.get(node.name, {}).get(field) for field in ("weights", "activations"))
        if node.output in logic:
            own = Settings(weights=None, activations=None, constants=None, skipped="it computes a mask")
        elif node.output in tail and not asked_for:
            own = Settings(None, None, None, skipped="it post-processes detections")
        elif node.output in whole and not asked_for:
            own = _whole_numbers(node, own, whole)
        elif not asked_for and (reason := recipe.select.objection(node, graph, specs)):
            activations = own.activations if _wanted_as_codes(node, graph, nodes, recipe) else None
            own = Settings(
                weights=None, activations=activations, constants=None, cache=own.cache, skipped=reason
            )
        nodes[node.name] = own
    inputs = {name: settings(name, True) for name in graph.input_names}
    if not recipe.preserve_type:
        inputs = {name: dataclasses.replace(own, requantize=True) for name, own in inputs.items()}
    exact = (name for name in inputs if name in logic or (name in whole and name not in overridden))
    return nodes, inputs | dict.fromkeys(exact, Settings(None, None, None))


def _check_cache(recipe: Recipe, graph: Graph, cached: Mapping[str, str]) -> None:
    target = get_target(recipe.target)
    choices = [(None, recipe.cache), *((pattern, own.cache) for pattern, own in recipe.overrides.items())]
    for pattern, scheme in choices:
        if not isinstance(scheme, Scheme):
            continue
        if not cached:
            raise QjaxError(
                "The recipe has a scheme for the cache, but the model has no attention. Remove it."
            )
        if pattern and matching(pattern, graph).isdisjoint(cached):
            raise QjaxError(
                f"The override {pattern!r} has a scheme for the cache, but matches no product of attention, "
                f"such as {next(iter(cached))!r}."
            )
        if scheme.dynamic and not target.unrestricted:
            raise QjaxError(f"The {target.name} target has no {scheme.name} cache. Use target='generic'.")
        if not scheme.dynamic and scheme.granularity not in ("auto", "tensor"):
            raise QjaxError(f"A cache has scales per tensor, token or group, and cannot be {scheme.name}.")


def _ordinary_functions(recipe: Recipe) -> frozenset[str]:
    """In Arm NN's table of ranges a floor is an activation. And 16 bits hold a position well enough."""
    is_wide = isinstance(recipe.activations, Scheme) and recipe.activations.bits == 16
    return frozenset(
        [*(ROUNDING if isinstance(recipe.ranges, Static) else ()), *(PERIODIC if is_wide else ())]
    )


def _whole_numbers(node: Node, own: Settings, whole: set[str]) -> Settings:
    """A layer on activations keeps its weights' scheme, and only its result is not rounded."""
    if isinstance(node.op, WeightedOp) and node.inputs[0] not in whole:
        return dataclasses.replace(own, activations=None)
    return Settings(weights=None, activations=None, constants=None, skipped="it computes whole numbers")


def _takes(scheme: Scheme | None, node: Node, graph: Graph) -> bool:
    """Whether the node is a product that can read its inputs in this scheme."""
    if scheme and scheme.dynamic:
        return node.op.kind == "dense" and all(map(graph.is_constant, node.inputs[1:]))
    return isinstance(node.op, WeightedOp) or node.op.kind == "matmul"


def _read_by_products(
    tensor: str, graph: Graph, later: dict[str, Settings], cached: Mapping[str, str]
) -> Scheme | None:
    """The one scheme, if any, in which all of a tensor's readers want it, through ops that only move it."""

    def moves(node: Node) -> bool:
        keeps = isinstance(node.op, ForwardingOp) and node.op.keeps_params(node.op)
        return keeps and node.name in later and not later[node.name].skipped

    def is_moved(name: str) -> bool:
        while name != tensor and name in graph.producers and moves(graph.producers[name]):
            name = graph.producers[name].inputs[0]
        return name == tensor

    def read_as(node: Node) -> set[Scheme | None]:
        own = later[node.name]
        if own.cache:  # a fused layer makes the queries too
            return {own.cache if x == cached[node.name] else own.reads for x in node.inputs if is_moved(x)}
        return {own.reads if own.weights or node.op.kind == "matmul" else None}

    wanted = {own for node in readers(graph, tensor, moves) for own in (read_as(node) if node else [None])}
    scheme = wanted.pop() if len(wanted) == 1 else None
    return None if scheme is None or scheme.dynamic else scheme


def _wanted_as_codes(node: Node, graph: Graph, later: dict[str, Settings], recipe: Recipe) -> bool:
    if node.output in graph.outputs and not recipe.preserve_type:
        return True
    return any(not later[reader.name].skipped for reader in graph.consumers(node.output))


def settled_schemes(recipe: Recipe, model: Model) -> set[tuple[str, str]]:
    """Each node and field that `edge_bits` or an override decides, which mixed precision leaves alone."""
    weights, outputs = edge_nodes(model.graph, get_target(recipe.target)) if recipe.edge_bits else ((), ())
    settled = {*product(weights, ["weights"]), *product(outputs, ["activations"])}
    for name, fields in _overridden(recipe, model.graph).items():
        settled.update(product([name], fields))
    return settled


def accumulator_limits(recipe: Recipe, model: Model, plan: Plan) -> dict[str, int]:
    """The limit of each layer that has an integer accumulator. `model` is the one before placement."""
    limits = {node.name: recipe.accumulator_bits for node in plan.graph.live_nodes}
    for pattern, override in recipe.overrides.items():
        if "accumulator_bits" in override.model_fields_set:
            limits |= dict.fromkeys(matching(pattern, model.graph), override.accumulator_bits)
    layers = [
        n for n in plan.graph.live_nodes if isinstance(n.op, WeightedOp) and n.name in plan.integer_nodes
    ]
    found = {node.name: bits for node in layers if (bits := limits[node.name])}
    if any(limits.values()) and not found:
        raise QjaxError(
            "accumulator_bits needs a dense layer or convolution with integer weights and inputs."
        )
    for node in (node for node in layers if node.name in found):
        site = plan.site(node)
        # One product of the largest input and the smallest weight has to fit. Groups add a 15-bit multiplier.
        least = site.scheme(0).bits + 1 + (15 if site.scheme(1).group_size else 0)
        if found[node.name] < least:
            raise QjaxError(
                f"accumulator_bits={found[node.name]} would leave {node.name!r} no weights: with "
                f"{site.scheme(0).name} inputs and {site.scheme(1).name} weights it needs at least {least}."
            )
    return found


def widened(scheme: Scheme | None, bits: int | None) -> Scheme | None:
    """With at least this many bits. A codebook, limits or a scale rule give way to a plain grid."""
    if scheme is None or bits is None or scheme.bits >= bits:
        return scheme
    if not scheme.uniform or scheme.mirrored:
        plain = Scheme(bits, narrow=True, granularity=scheme.granularity, group_size=scheme.group_size)
        # So every 4-bit type of ggml widens to its Q8_0.
        halves = "float16" in (scheme.scale_format, scheme.outer_format)
        return plain.replace(group_columns=scheme.group_columns, scale_format="float16" if halves else None)
    return scheme.replace(bits=bits, limits=None, scale_rule=None)
