"""Makes an `IntegerModel` of a quantized file's graph on real values, with the file's own quantizers."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from qjax.graph.graph import Node, claim_name
from qjax.graph.op import Role
from qjax.graph.target import Target
from qjax.programs import program
from qjax.readings import encoding
from qjax.readings.integer import IntegerModel, assemble
from qjax.readings.layout import laid_out
from qjax.readings.lowering import accumulator_bounds
from qjax.readings.model import Model, constant_values
from qjax.readings.plan import Plan, make_plan
from qjax.schemes import QuantParams

_encode_constants = program(encoding.encode_constants, static="plan")


class Placer:
    """A format's subclass says, in the first four methods, how its file quantizes each tensor."""

    def __init__(self, model: Model) -> None:
        self.graph, self.values = model.graph, constant_values(model)
        self.qparams: dict[str, QuantParams] = {}  # of the tensors that have their own
        self.weights: dict[str, Any] = {}  # each constant as the integer model holds it
        self._shared: dict[str, str] = {}  # the tensors that take another's parameters
        self._copies = {name: name for name in self.graph.outputs if name in self.values}  # and of what
        self._taken = self.graph.names()

    def activation(self, tensor: str) -> QuantParams | None:
        """The parameters of a computed tensor, or of a constant that is read as one."""
        raise NotImplementedError

    def weight(self, layer: Node) -> QuantParams | None:
        raise NotImplementedError

    def bias(self, tensor: str, unit: jax.Array) -> np.ndarray | None:
        """The file's integers, which floats cannot hold. None has the real values rounded to `unit`."""
        raise NotImplementedError

    def keeps_params(self, node: Node) -> bool:
        return node.op.keeps_params(node.op)

    def place(self, nodes: Iterable[Node]) -> None:
        """Puts the quantizers on the nodes that run on data, which become the graph."""
        for name in self.graph.input_names:
            self._own(name, self.activation(name))
        self.graph = self.graph.replace([*map(self._placed, nodes)], origins=())

    def plan(self, target: Target) -> Plan:
        schemes = {name: params.scheme for name, params in self.qparams.items()}
        return make_plan(Model(self.graph, self._floats()), target, schemes, self._shared)

    def assemble(self, plan: Plan, wraps: bool) -> IntegerModel:
        """With `wraps`, a sum that outgrows the target's accumulator wraps around. Otherwise it widens."""
        qparams = self.qparams = self.qparams | {name: self.qparams[own] for name, own in plan.shared.items()}
        weights = _encode_constants(plan, qparams, self._floats(), {})
        for node, op in encoding.biased_nodes(plan):
            unit = op.unit(plan.site(node), encoding.operands(plan, node, qparams, weights))
            if (steps := self.bias(self._copies[node.inputs[2]], unit)) is not None:
                weights[node.inputs[2]] = steps
        self.weights = jax.device_put(weights)
        widths = {name: bits for name, (_, bits) in accumulator_bounds(plan, qparams, self.weights).items()}
        for node in (node for node in self.graph.nodes if wraps and node.name in widths):
            widths[node.name] = min(widths[node.name], plan.target.accumulator_bits(plan.site(node)))
        return laid_out(assemble(plan.replace(accumulator_bits=widths), qparams, self.weights))

    def _floats(self) -> dict[str, Any]:
        return {name: self.values[original] for name, original in self._copies.items()}

    def _own(self, tensor: str, params: QuantParams | None) -> None:
        if params is not None:
            self.qparams[tensor] = params

    def _placed(self, node: Node) -> Node:
        inputs = tuple(self._operand(node, index) for index in range(len(node.inputs)))
        self._copies |= {name: name for name in node.reads[len(inputs) :] if name in self.values}
        params, owner = self.activation(node.output), self._shared.get(inputs[0], inputs[0]) if inputs else ""
        if owner in self.qparams and self.keeps_params(node) and _same(params, self.qparams[owner]):
            self._shared[node.output] = owner
        else:
            self._own(node.output, params)
        return node.replace(inputs=inputs)

    def _operand(self, node: Node, index: int) -> str:
        """Each use of a constant has a copy, since it is stored as that use's kernel takes it."""
        original, role = node.inputs[index], node.op.role(index)
        if original not in self.values:
            return original
        name = claim_name(original, self._taken) if original in self._copies else original
        self._copies[name] = original
        if role in (Role.WEIGHT, Role.ACTIVATION):
            self._own(name, self.weight(node) if role is Role.WEIGHT else self.activation(original))
        return name


def _same(a: QuantParams | None, b: QuantParams) -> bool:
    return a is not None and a.scheme == b.scheme and all(map(np.array_equal, *map(jax.tree.leaves, (a, b))))
