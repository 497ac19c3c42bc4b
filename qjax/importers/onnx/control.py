"""Converters for the operators that hold a graph: If and Scan."""

from typing import Any

from qjax.importers import operators
from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.values import Unsupported, Value, listed, refuse_if
from qjax.ops.movement import Gather


@converts("If")
def branch(g: OnnxContext, condition: Value, *, then_branch: Any, else_branch: Any) -> list[Value]:
    if not condition.constant:
        values, shapes = g.dependencies(condition)
        causes = [f"the value of {name!r}" for name in values] + [f"the shape of {name!r}" for name in shapes]
        options = ["constants="] * bool(values) + ["shapes="] * bool(shapes)
        raise Unsupported(
            f"the condition depends on {' and '.join(causes) or 'the step of a loop'}, but must be known on "
            "import" + f". Pass {' and '.join(options)} to decide it" * bool(options)
        )
    (holds,) = listed(condition, "a condition")
    return g.subgraph(then_branch if holds else else_branch)


@converts("Scan")
def scan(
    g: OnnxContext,
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    directions: list[int] | None = None,
) -> list[Value]:
    refuse_if(g.opset < 9, "the withdrawn definition before opset 9")
    initial, given = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]

    def each(values: Any, axes: list[int] | None, backwards: list[int] | None) -> Any:
        if not {*(backwards or ())} <= {0, 1}:
            raise ValueError(f"its directions are {backwards}, and each must be 0 or 1")
        return zip(values, axes or [0] * len(values), backwards or [0] * len(values), strict=True)

    series = [
        (operators.reverse(g, x, [axis] * backwards), x.axis(axis))
        for x, axis, backwards in each(given, scan_input_axes, scan_input_directions)
    ]
    if len({x.shape[axis] for x, axis in series}) > 1:
        raise ValueError("its sequences differ in length")

    def step(index: Value, *state: Value) -> list[Value]:
        return g.subgraph(body, *state, *(g.add(Gather(axis), x, index) for x, axis in series))

    results = g.loop(g.sizes(series[0][0])[series[0][1]], initial, step)
    final = results[: len(initial)]
    for y, axis, backwards in each(results[len(initial) :], scan_output_axes, scan_output_directions):
        order = [*range(1, y.rank)]
        order.insert(y.axis(axis), 0)
        final.append(g.transpose(operators.reverse(g, y, [0] * backwards), order))
    return final
