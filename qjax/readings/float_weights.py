"""The weights that a plan leaves in float."""

from collections.abc import Mapping
from typing import Any

from qjax.graph.graph import Node
from qjax.graph.op import Role
from qjax.readings.model import is_float
from qjax.readings.plan import Plan


def float_weights(plan: Plan, constants: Mapping[str, Any]) -> dict[str, Node]:
    """Each matrix, kernel or table without a scheme, and a node that reads it. Vectors do not count."""
    return {
        name: node
        for node in plan.graph.live_nodes
        for index, name in enumerate(node.inputs)
        if plan.graph.is_constant(name) and not plan.scheme(name) and is_float(constants[name])
        if node.op.role(index) is Role.WEIGHT
        or (node.op.role(index) is Role.ACTIVATION and sum(size > 1 for size in constants[name].shape) > 1)
    }
