"""The changes to a recipe that may repair a model, the cheapest first."""

from collections.abc import Iterator, Sequence
from typing import Any

from qjax.graph.loops import Scan, fed_back
from qjax.graph.op import Role
from qjax.readings.plan import Plan
from qjax.recipe import Recipe

Changes = dict[str, Any]


def remedies(recipe: Recipe, plan: Plan, layers: Sequence[str]) -> Iterator[Changes]:
    """Fields of a recipe. `layers` are the few nodes or inputs that do all the harm, if there are such."""
    graph = plan.graph
    weights = {
        name
        for node in graph.live_nodes
        for i, name in enumerate(node.inputs)
        if node.op.role(i) is Role.WEIGHT
    }
    live = [
        *plan.token_schemes.values(),
        *(s for name, s in plan.schemes.items() if not graph.is_constant(name)),
    ]
    coarse = any(
        scheme.bits < 8 or not scheme.uniform or scheme.granularity == "tensor"
        for name, scheme in plan.schemes.items()
        if name in weights
    )
    narrow = any(scheme.bits < 8 or not scheme.uniform for scheme in live)

    def activations(scheme: str | None) -> Changes:
        fields = ["activations"] * (recipe.activations is not None or scheme is None)
        return dict.fromkeys(fields + ["product_inputs"] * (recipe.product_inputs != "auto"), scheme)

    finer: Changes = {"weights": "int8"} if coarse else {}
    wider = [activations(scheme) for scheme in [plan.target.activations.name] * narrow + ["int16"] if live]
    options = [*wider[:1], finer, *(changes | finer for changes in wider)]
    options = [changes for index, changes in enumerate(options) if changes and changes not in options[:index]]
    if layers:
        yield from ({"overrides": dict.fromkeys(layers, changes)} for changes in options)
    yield from options
    yield from (changes | {"weights": "int16"} for changes in wider[-1:])
    if layers:
        # A reader would quantize what arrives in float.
        in_float = dict.fromkeys([*layers, *_readers(plan, layers)], activations(None))
        yield {"overrides": in_float}
        yield {"overrides": in_float | dict.fromkeys(layers, activations(None) | {"weights": None})}
    yield activations(None) | finer


def leaves_float(changes: Changes) -> bool:
    """Whether some activations are no longer rounded, and so can have no range."""
    return any(
        fields.get("activations", "") is None for fields in (changes, *changes.get("overrides", {}).values())
    )


def changed(recipe: Recipe, changes: Changes) -> Recipe:
    """The recipe with these fields. Entries are added to its mappings, where later ones win."""
    merged = {}
    for field, value in changes.items():
        own = recipe.to_config().get(field)
        if isinstance(own, dict) and isinstance(value, dict):
            value = {
                key: own[key] | x if key in own and field == "overrides" else x for key, x in value.items()
            }
            value = {key: x for key, x in own.items() if key not in value} | value
        merged[field] = value
    return recipe.replace(**merged)


def spelled(changes: Changes) -> str:
    return ", ".join(f"{field}={value!r}" for field, value in changes.items())


def _readers(plan: Plan, layers: Sequence[str]) -> Iterator[str]:
    graph = plan.graph
    waiting = [*layers, *(node.output for node in graph.live_nodes if node.name in layers)]
    fed = dict(graph.state) | fed_back(graph.nodes)
    for tensor in waiting:
        waiting += [name for name, source in fed.items() if source == tensor and name not in waiting]
        for node in graph.consumers(tensor):
            if tensor not in node.inputs or isinstance(node.op, Scan):
                continue
            if node.output in plan.shared or node.op.kind == "requantize":
                waiting.append(node.output)
            else:
                yield node.name
