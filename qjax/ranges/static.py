"""Ranges without data, from one rule per op (the table of Arm NN's network quantizer)."""

import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from qjax.errors import QjaxWarning, unknown
from qjax.graph.graph import Node
from qjax.graph.interpreter import interpret
from qjax.graph.op import DEFAULT_RANGE, OPS, ForwardingOp, Range, clip_range
from qjax.ops.requantize import Requantize
from qjax.ranges.task import RangePass, Ranges, Task
from qjax.readings.model import constant_values


class Static(RangePass):
    """Each op's fixed guess, or a function of its inputs' ranges.

    Attributes:
        rules: replacements, by op kind or by glob on node names: a range, or a function from the inputs'
            ranges to one. A glob wins over a kind.
        default: the range of an input that has none, and of an op with no rule. Each use is reported.
    """

    name = "static"

    rules: dict[str, Range | Callable[..., Range | None]] = {}  # noqa: RUF012
    default: Range = DEFAULT_RANGE

    def __call__(self, task: Task) -> Ranges:
        graph = task.model.graph
        names = [node.name for node in graph.live_nodes]
        for key in self.rules:
            if key not in OPS and not any(matches(name, key) for name in names):
                raise unknown("op kind or node in a static rule:", key, [*names, *OPS])
        return follow_rule(task, self._rule, self.default)

    def _rule(self, node: Node, inputs: list[Range]) -> Range | None:
        keys = [key for key in self.rules if key not in OPS and matches(node.name, key)]
        rule = self.rules[keys[-1]] if keys else self.rules.get(node.op.kind, self.rules.get(node.name))
        if rule is not None:
            return rule(*inputs) if callable(rule) else rule
        return node.op.static_range(*inputs) if node.clip is None else clip_range(*node.clip)


def matches(name: str, glob: str) -> bool:
    """A name also matches itself, though it may hold a glob's brackets."""
    return name == glob or fnmatchcase(name, glob)


def follow_rule(task: Task, rule: Callable[[Node, list[Range]], Range | None], default: Range) -> Ranges:
    """Applies a rule to each node in turn, and reports every quantizer that had to take the default."""
    graph = task.model.graph
    constants = {name: np.asarray(value) for name, value in constant_values(task.model).items()}
    extremes = {name: (float(x.min()), float(x.max())) for name, x in constants.items() if x.size}
    given = {name: task.pins.get(name) for name in graph.input_names}

    def or_default(found: Range | None) -> Range:
        return default if found is None else found

    def apply(node: Node, known: Mapping[str, Range | None]) -> Range | None:
        found = rule(node, [or_default(known.get(name, (0.0, 0.0))) for name in node.inputs])
        return task.pins.get(node.output, found)

    ranges = interpret(graph.live_nodes, extremes | given, apply)
    guessed = [name for name in graph.input_names if ranges[name] is None]
    for node in graph.live_nodes:
        # A float tensor's guess first matters where it is passed on to a quantizer.
        passed_on = isinstance(node.op, ForwardingOp | Requantize) and not task.plan.scheme(node.inputs[0])
        guessed += [node.output] * (ranges[node.output] is None or (passed_on and node.inputs[0] in guessed))
    if guessed := [name for name in guessed if name in task.schemes]:
        warnings.warn(
            f"No static rule gives a range for {guessed}, so each got the default {default}. "
            "Set input_ranges or a rule, or calibrate on data.",
            QjaxWarning,
            stacklevel=3,
        )
    return {name: or_default(ranges[name]) for name in graph.activations}
