"""Ranges without data, from one rule per op (the table of Arm NN's network quantizer)."""

import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase

import numpy as np

from qjax.errors import QjaxWarning, unknown
from qjax.graph.graph import Node
from qjax.graph.model import constant_values
from qjax.graph.op import DEFAULT_RANGE, OPS, Range, clip_range
from qjax.ranges.task import RangePass, Ranges, Task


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
            if key not in OPS and not any(fnmatchcase(name, key) or name == key for name in names):
                raise unknown("op kind or node in a static rule:", key, [*names, *OPS])
        constants = {name: np.asarray(value) for name, value in constant_values(task.model).items()}
        ranges = {
            name: (float(value.min()), float(value.max())) for name, value in constants.items() if value.size
        }
        guessed = [name for name in graph.input_names if name not in task.input_ranges]
        ranges |= {name: task.input_ranges.get(name, self.default) for name in graph.input_names}
        for node in graph.live_nodes:
            found = self._rule(node, [ranges.get(name, (0.0, 0.0)) for name in node.inputs])
            ranges[node.output] = self.default if found is None else found
            guessed += [node.output] * (found is None)
        if guessed := [name for name in guessed if name in task.schemes]:
            warnings.warn(
                f"No static rule gives a range for {guessed}, so each got the default {self.default}. "
                "Set input_ranges or a rule, or calibrate on data.",
                QjaxWarning,
                stacklevel=2,
            )
        return {name: bounds for name, bounds in ranges.items() if not graph.is_constant(name)}

    def _rule(self, node: Node, inputs: list[Range]) -> Range | None:
        keys = [
            key for key in self.rules if key not in OPS and (fnmatchcase(node.name, key) or node.name == key)
        ]
        rule = self.rules[keys[-1]] if keys else self.rules.get(node.op.kind, self.rules.get(node.name))
        if rule is not None:
            return rule(*inputs) if callable(rule) else rule
        return node.op.static_range(*inputs) if node.clip is None else clip_range(*node.clip)
