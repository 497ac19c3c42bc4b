"""Rules for `scan` and `cond`, which write the jaxprs inside them through the walker."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from qjax.graph.loops import Carry, Last, Scan, Stacked, Steps
from qjax.importers.jaxpr.calls import body_and_constants, scan_operands
from qjax.importers.jaxpr.movement import stack, take_one
from qjax.importers.jaxpr.writer import Writer, is_floating
from qjax.ops.discrete import Compare
from qjax.ops.movement import Gather
from qjax.ops.requantize import Where

# A deeper stack of layers, counting those of the scans around it, is a loop that looks its weights up.
MAX_STACKED_LAYERS = 256


class Walks(Protocol):
    w: Writer
    repeats: int  # how often the scans around have been unrolled

    def walk(self, jaxpr: Any, inputs: Sequence[str]) -> list[str]: ...

    def expanded(self, tensors: Sequence[str], variables: Sequence[Any]) -> list[str]: ...


def branch(walker: Walks, equation: Any, inputs: list[str]) -> list[str] | None:
    """The branch that a constant selects. Of `lax.platform_dependent`, the default one.

    Where a setting decides, and not the data, all branches are written, so that pinning it can pick one.
    """
    w, (index, *operands) = walker.w, inputs
    branches, platforms = equation.params["branches"], equation.params.get("branches_platforms")
    if platforms and None in platforms:
        return walker.walk(branches[platforms.index(None)], operands)
    if w.is_constant(index):
        return walker.walk(branches[int(w.value(index).clip(0, len(branches) - 1))], operands)
    if not w.is_setting(index):
        return None
    chosen = walker.walk(branches[0], operands)
    for number, other in enumerate(branches[1:], 1):
        taken = w.add_broadcasting(Compare("ge"), index, w.size_value(number))
        pairs = zip(walker.walk(other, operands), chosen, strict=True)
        chosen = [new if new == old else w.add_broadcasting(Where(), taken, new, old) for new, old in pairs]
    return chosen


def scan(walker: Walks, equation: Any, inputs: list[str]) -> list[str] | None:
    """A loop. But a stack of layers is unrolled, so that each has a name and scales of its own."""
    w, length = walker.w, equation.params["length"]
    if length == 0 or all(map(w.is_constant, inputs)):
        return None
    (fixed, *given), (_, *variables) = (
        scan_operands(equation, inputs),
        scan_operands(equation, equation.invars),
    )
    initial, series = map(walker.expanded, given, variables)
    has_layers = any(
        w.is_constant(name) and is_floating(variable) and variable.aval.ndim > 2
        for name, variable in zip(series, variables[1], strict=True)
    )
    short = not jax.export.is_symbolic_dim(length) and length * walker.repeats <= MAX_STACKED_LAYERS
    write = _unrolled if has_layers and short else _loop
    return write(walker, equation, fixed, initial, series)


def _step(walker: Walks, equation: Any, inputs: Sequence[str]) -> list[str]:
    jaxpr = equation.params["jaxpr"]
    return walker.expanded(walker.walk(jaxpr, inputs), body_and_constants(jaxpr)[0].outvars)


def _loop(walker: Walks, equation: Any, fixed: list[str], initial: list[str], series: list[str]) -> list[str]:
    w, length = walker.w, equation.params["length"]
    index = w.add(Steps(w.sizes(length), bool(equation.params["reverse"])), *w.loops[-1:], shape=())
    carries = [w.add(Carry(), x, index, shape=w.shapes[x]) for x in initial]
    entries = [w.add(Gather(0), x, index, shape=w.shapes[x][1:]) for x in series]
    w.loops.append(index)
    outputs = _step(walker, equation, [*fixed, *carries, *entries])
    w.loops.pop()
    nexts, results = outputs[: len(carries)], outputs[len(carries) :]
    pairs = (name for pair in zip(carries, nexts, strict=True) for name in pair)
    done = w.add(Scan(w.sizes(length)), index, *pairs, shape=(length,))
    return [
        *(w.add(Last(), x, done, shape=w.shapes[x]) for x in nexts),
        *(w.add(Stacked(), y, done, shape=(length, *w.shapes[y])) for y in results),
    ]


def _unrolled(
    walker: Walks, equation: Any, fixed: list[str], carry: list[str], series: list[str]
) -> list[str]:
    w, length = walker.w, equation.params["length"]
    results, scope, repeats = {}, w.scope, walker.repeats
    walker.repeats *= length
    for step in reversed(range(length)) if equation.params["reverse"] else range(length):
        w.scope = (*scope, f"step_{step}")
        outputs = _step(walker, equation, [*fixed, *carry, *(take_one(w, x, 0, step) for x in series)])
        carry, results[step] = outputs[: len(carry)], outputs[len(carry) :]
    w.scope, walker.repeats = scope, repeats
    columns = zip(*(results[step] for step in range(length)), strict=True)
    return [*carry, *(stack(w, list(column), 0) for column in columns)]
