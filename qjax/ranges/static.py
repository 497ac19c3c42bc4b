"""Ranges without data, from one rule per op (the table of Arm NN's network quantizer)."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from qjax.errors import QjaxWarning, unknown
from qjax.graph.graph import Node
from qjax.graph.loops import Carry, Loop, schedule
from qjax.graph.op import DEFAULT_RANGE, OPS, ForwardingOp, Range, clip_range
from qjax.graph.weights import matches
from qjax.ops.requantize import Requantize, union
from qjax.ranges.task import RangePass, Ranges, Task
from qjax.readings.model import constant_values

# What is fed back has settled once a round widens its range by less than this share.
_SETTLED = 1e-4
_MAX_ROUNDS = 128


class Static(RangePass):
    """Ranges without data, as in Arm NN: each op's fixed guess, or a function of its inputs' ranges.

    Attributes:
        rules: Replacements, by op kind or by glob on node names. Each is a range, or a function from the
            inputs' ranges to one. A glob wins over a kind.
        default: The range of an input that has none, and of an op with no rule. Each use is reported.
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


def follow_rule(task: Task, rule: Callable[[Node, list[Range]], Range | None], default: Range) -> Ranges:
    """Applies a rule to each node in turn, and reports every quantizer that had to take the default.

    A state starts as zeros, and a carry as its first value.
    """
    graph = task.model.graph
    constants = {name: np.asarray(value) for name, value in constant_values(task.model).items()}
    extremes = {name: (float(x.min()), float(x.max())) for name, x in constants.items() if x.size}
    state = {name: output for name, output in graph.state if name not in task.pins}
    ranges: dict[str, Range | None] = {name: task.pins.get(name) for name in graph.input_names}
    ranges |= extremes
    unsettled: set[str] = set()

    def or_default(found: Range | None) -> Range:
        return default if found is None else found

    def known(name: str) -> Range:
        return or_default(ranges.get(name, (0.0, 0.0)))

    @cache
    def apply(node: Node, *inputs: Range) -> Range | None:
        return task.pins.get(node.output, rule(node, list(inputs)))

    def walk(items: list[Node | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                starts = {carry: known(graph.producers[carry].inputs[0]) for carry in item.nexts}
                walk([item.steps])
                settle(item.body, starts, item.nexts, getattr(item.steps.op, "length", None))
                walk([item.scan, *item.exits])
            elif not isinstance(item.op, Carry):
                ranges[item.output] = apply(item, *(tuple(known(name)) for name in item.inputs))

    def settle(body: list[Node | Loop], held: dict[str, Range], nexts: Mapping[str, str], steps: Any) -> None:
        """Widens each range that is `held` by what is fed back, for all the steps or until none grows."""
        finite = isinstance(steps, int) and steps <= _MAX_ROUNDS
        for _ in range(max(steps, 1) if finite else _MAX_ROUNDS):
            ranges.update(held)
            walk(body)
            wider = {name: union([held[name], known(nexts[name])]) for name in held}
            growing = {name for name in held if not np.allclose(wider[name], held[name], _SETTLED, 0)}
            if not growing:
                return
            held = wider
        unsettled.update(() if finite else growing)

    settle(schedule(graph.live_nodes), dict.fromkeys(state, (0.0, 0.0)), state, None)
    if names := sorted(filter(task.plan.scheme, unsettled)):
        warnings.warn(
            f"The ranges of {names} still grow after being fed back {_MAX_ROUNDS} times, so longer runs may "
            "clip. Pin them with tensor_ranges, or calibrate on data.",
            QjaxWarning,
            stacklevel=3,
        )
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
