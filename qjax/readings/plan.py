"""`Plan`: a graph with its quantizers placed. The static half of a simulated or an integer model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from qjax import devices
from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node, by_fields
from qjax.graph.masks import mask_logic
from qjax.graph.op import Role, WeightedOp
from qjax.graph.target import Site, Target
from qjax.ops.tokens import RoundTokens
from qjax.readings.model import Model, infer_specs, is_float
from qjax.schemes import Scheme
from qjax.schemes.storage_class import storage_class
from qjax.schemes.views import View, is_whole, making, moving, reading

# A bias is rounded to the accumulator's unit, and with weights of ±1 a sum spans only a few of those. So such
# weights count as multiples up to this, which is the most that x86 multiplies by bytes without saturating.
_WEIGHT_REACH = 64


@dataclass(frozen=True)
class Plan:
    """Which tensors are quantized and how, and which nodes therefore run on codes.

    Attributes:
        schemes: the tensors that have a scale and zero point of their own, weights included.
        shared: tensors that take another's, each with that owner.
        tied: tensors in `schemes` that take a later one's parameters, since that one is fed back into them.
        integer_nodes: the names of the nodes that run in their integer form.
        float_ops: the other nodes that touch real values, each with the reason.
        pinned: tensors whose range the user gave, so that training leaves it alone.
        accumulator_bits: the width that `lower` proved for each weighted node.
        accumulator_limits: the width that the recipe allows a weighted node, if it sets one.
        dynamic: the dense layers that quantize their input on each call, each with that scheme.
        exact: whether the simulation runs the integer forms, or the textbook float ops.
        preserve_type: whether the integer model takes and returns floats, or codes.
        train: the options of `Train` that a simulation's derivatives follow, unless they are the defaults.
    """

    graph: Graph
    target: Target
    schemes: Mapping[str, Scheme]
    shared: Mapping[str, str]
    integer_nodes: frozenset[str] = frozenset()
    float_ops: Mapping[str, str] = field(default_factory=dict)
    pinned: frozenset[str] = frozenset()
    accumulator_bits: Mapping[str, int] = field(default_factory=dict)
    exact: bool = True
    preserve_type: bool = True
    accumulator_limits: Mapping[str, int] = field(default_factory=dict)
    dynamic: Mapping[str, Scheme] = field(default_factory=dict)
    tied: Mapping[str, str] = field(default_factory=dict)
    train: Any = None

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return by_fields(self)

    @cached_property
    def _hash(self) -> int:
        return hash((self.graph, self.target, frozenset(self.schemes.items()), self.exact))

    @cached_property
    def by_token(self) -> dict[str, RoundTokens]:
        """Every node that rounds its first input on each call, with how: `dynamic` layers and caches."""
        caches = {node.name: node.op for node in self.graph.live_nodes if isinstance(node.op, RoundTokens)}
        return {name: RoundTokens(scheme) for name, scheme in self.dynamic.items()} | caches

    @property
    def token_schemes(self) -> dict[str, Scheme]:
        return {name: rounding.scheme for name, rounding in self.by_token.items()}

    def owner(self, tensor: str) -> str:
        return self.shared.get(tensor, tensor)

    def grid(self, tensor: str) -> str:
        """The tensor whose range decides this one's: its owner, or what is fed back into that."""
        return self.tied.get(self.owner(tensor), self.owner(tensor))

    def scheme(self, tensor: str) -> Scheme | None:
        return self.schemes.get(self.owner(tensor))

    @cached_property
    def views(self) -> dict[str, View]:
        """The plain grid that integer forms read a tensor in `schemes` on, where that is not its own."""
        biased = {
            node.inputs[1]
            for node in self.graph.live_nodes
            if isinstance(node.op, WeightedOp) and node.inputs[2:] and self.scheme(node.inputs[0])
            if node.name not in self.accumulator_limits and self.graph.is_constant(node.inputs[1])
        }
        views = {}
        for name, scheme in self.schemes.items():
            reach = _WEIGHT_REACH if name in biased and not scheme.group_size else 1
            fits = scheme.granularity == "tensor" or self.graph.is_constant(name)
            if fits and (view := reading(scheme, self.target.activations.rounding, reach)):
                views[name] = view
        return views

    def read_as(self, tensor: str) -> View | None:
        return self.views.get(self.owner(tensor))

    def made_as(self, tensor: str) -> View | None:
        """The plain grid that a tensor is rounded to on the way to its own codes, if it needs one."""
        if self.read_as(tensor) is None or self.graph.is_constant(tensor):
            return None
        scheme, rounding = self.schemes[self.owner(tensor)], self.target.activations.rounding
        node = self.graph.producers.get(tensor)
        if node and tensor in self.shared and self.target.form(node.op).keeps_params(node.op):
            return moving(scheme, rounding)
        return making(scheme, rounding, 16 if self.target.unrestricted else 8)

    def fixed_output(self, node: Node) -> tuple[float, int] | None:
        """The scale and zero point that the target prescribes for a node's output, if any."""
        scheme = None if node.output in self.views else self.schemes.get(node.output)
        return self.target.form(node.op).fixed_output(node.op, scheme) if scheme else None

    def site(self, node: Node, tensors: Mapping[str, Any] | None = None) -> Site:
        """The static facts about a node. Given the tensors so far, its op has concrete sizes."""

        def seen(tensor: str, view: View | None) -> Scheme | None:
            return view.scheme if view else self.scheme(tensor)

        return Site(
            name=node.name,
            op=node.op if tensors is None else node.sized_op(tensors),
            inputs=tuple(seen(name, self.read_as(name)) for name in node.inputs),
            constant=tuple(map(self.graph.is_constant, node.inputs)),
            output=seen(node.output, self.made_as(node.output)),
            clip=node.clip,
            target=self.target,
            accumulator_bits=self.accumulator_bits.get(node.name),
        )

    def _as_data(self) -> "Plan":
        return self._by_storage

    @cached_property
    def _by_storage(self) -> "Plan":
        """The plan that stands for this one at any width of its constants."""
        schemes = {
            name: storage_class(scheme) if self.graph.is_constant(name) else scheme
            for name, scheme in self.schemes.items()
        }
        # A CPU's kernels only ask whether a sum fits 32 bits.
        widths = self.accumulator_bits if devices.accelerators() else by_width(self).accumulator_bits
        return _interned(self.replace(schemes=schemes, accumulator_bits=widths))

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)


@lru_cache(maxsize=16)
def _interned(plan: Plan) -> Plan:
    """The first of equal plans, so that a call finds its program without comparing graphs."""
    return plan


def by_width(plan: Plan) -> Plan:
    """The plan with each accumulator as wide as the type that holds it."""
    widths = {name: 32 if bits <= 32 else 64 for name, bits in plan.accumulator_bits.items()}
    return plan.replace(accumulator_bits=widths)


def make_plan(
    model: Model,
    target: Target,
    schemes: Mapping[str, Scheme],
    shared: Mapping[str, str],
    skipped: Mapping[str, str] | None = None,
    dynamic: Mapping[str, Scheme] | None = None,
) -> Plan:
    """Decides which nodes run on codes, and refuses what the target cannot run.

    Each quantized constant and each bias must have a single use. `skipped` gives the reason for nodes that
    are to stay in float.
    """
    plan = Plan(model.graph, target, dict(schemes), dict(shared), dynamic=dict(dynamic or {}))
    real = {name for name, spec in infer_specs(model).items() if is_float(spec)}
    integer_nodes, float_ops = set(), {}
    for node in model.graph.live_nodes:
        read = (name for index, name in enumerate(node.inputs) if node.op.role(index) is not Role.PASSIVE)
        if not real.intersection((*read, node.output)) or _reads_float_mask(model.graph, node, real):
            continue
        site = plan.site(node)
        if scheme := plan.dynamic.get(node.name):
            float_ops[node.name] = _why_dynamic(node, scheme, site)
            continue
        if objection := _objection(plan, node, site):
            raise QjaxError(f"The {target.name} target cannot run {node.name!r}: {objection}")
        reason = (skipped or {}).get(node.name) or _why_float(node, site, real)
        source = model.graph.producers.get(node.inputs[0]) if node.op.kind == "requantize" else None
        if reason is None:
            integer_nodes.add(node.name)
        elif source is None or source.name not in float_ops:  # quantizing a float op's result is part of it
            float_ops[node.name] = reason
    return plan.replace(integer_nodes=frozenset(integer_nodes), float_ops=float_ops)


def has_integer_kernels(scheme: Scheme, role: Role = Role.ACTIVATION) -> bool:
    """Integer forms need whole multiples of a step, and only a weight may have more than one scale."""
    return is_whole(scheme) and (role is Role.WEIGHT or scheme.granularity == "tensor")


def multiplies_codes(tokens: Scheme, weights: Scheme | None) -> bool:
    """Whether a layer with dynamic scales has an integer product."""
    return all(scheme and is_whole(scheme) and not scheme.group_size for scheme in (tokens, weights))


def _objection(plan: Plan, node: Node, site: Site) -> str | None:
    """The target's, which only knows of plain grids."""
    output = plan.scheme(node.output)
    if output and plan.read_as(node.output):
        if not plan.made_as(node.output) and not plan.target.unrestricted:
            return f"its 8 bits cannot tell the thresholds of {output.name} apart. Use fewer levels."
        if site.form.keeps_params(node.op) and not node.op.keeps_params(node.op):
            return f"its {node.op.kind} cannot round to {output.name}. Give that scheme as product_inputs."
    if not (objection := plan.target.objection(site)):
        return None
    views = ((plan.scheme(name), plan.read_as(name)) for name in node.inputs)
    return objection + "".join(
        f" {own.name} is run as {view.scheme.name}." for own, view in views if own and view
    )


def _reads_float_mask(graph: Graph, node: Node, real: set[str]) -> bool:
    """A mask that arrives as floats is made boolean at the model's edge, as other inputs are quantized."""
    logic = mask_logic(graph)
    floats = [name for name in node.inputs if name in real and not graph.is_constant(name)]
    return node.output in logic and bool(floats) and logic.issuperset(floats)


def _why_dynamic(node: Node, scheme: Scheme, site: Site) -> str:
    if not site.target.unrestricted:
        raise QjaxError(
            f"The {site.target.name} target cannot run {node.name!r}: it has no {scheme.name} activations. "
            "Use one scale per tensor, or target='generic'."
        )
    if multiplies_codes(scheme, site.inputs[1]):
        return "its product is in integers, but its scales are found and applied in float"
    return f"{scheme.name} times {site.inputs[1].name if site.inputs[1] else 'float'} has no integer kernels"


def _why_float(node: Node, site: Site, real: set[str]) -> str | None:
    with_output = dataclasses.replace(site, output=site.output or site.target.activations)
    if not site.target.lists(node.op) and node.op.supports(with_output):
        return f"{node.op.kind} has no integer form in the {site.target.name} target"
    if not site.form.supports(with_output):
        return f"{node.op.kind} has no integer form"
    for index, (name, scheme) in enumerate(zip(node.inputs, site.inputs, strict=True)):
        role = node.op.role(index)
        if (
            name not in real
            or role is Role.PASSIVE
            or (role in (Role.BIAS, Role.PARAMETER) and site.constant[index])
        ):
            continue
        if scheme is None:
            return f"its input {name!r} is not quantized"
        if not has_integer_kernels(scheme, role):
            return f"{scheme.name} has no integer kernels"
    if site.output is not None and not has_integer_kernels(site.output):
        return f"{site.output.name} has no integer kernels"
    if site.output is not None and reading(site.output):
        return f"16 bits cannot tell the thresholds of {site.output.name} apart"
    return None if site.form.supports(site) else "its output is not quantized"
