"""What is known of ranges before any pass has run. It wins over whatever a pass finds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qjax.analysis.output_kinds import SATURATED, squashing
from qjax.errors import QjaxError, unknown
from qjax.graph.op import ForwardingOp, Range
from qjax.ops.elementwise import Elementwise
from qjax.ops.requantize import Concat, Requantize
from qjax.passes.fills import losing_fills
from qjax.readings.model import Model, infer_specs
from qjax.readings.plan import Plan
from qjax.schemes import QuantParams
from qjax.schemes.params import bounds


def pinned_ranges(plan: Plan, given: Mapping[str, Range]) -> dict[str, Range]:
    """The user's ranges by the tensors that own them. A node's name stands for its output."""
    graph = plan.graph
    pins: dict[str, Range] = {}
    probabilities = {name: (0.0, 1.0) for name in graph.outputs if graph.kind_of(name) == "probabilities"}
    for name, pair in given.items():
        if not (owners := pinned_by(plan, name)):
            raise QjaxError(f"tensor_ranges pins {name!r}, which this recipe does not quantize. Remove it.")
        for owner in owners:
            if _is_prescribed(plan, owner):
                raise QjaxError(
                    f"The {plan.target.name} target prescribes the range of {name!r}. "
                    "Remove it from tensor_ranges, or use target='generic'."
                )
            if pins.setdefault(owner, pair) != pair:
                raise QjaxError(
                    f"{name!r} shares the range of {owner!r}, which is pinned to {pins[owner]} already. "
                    "Pin one of the two."
                )
    owned = {name: pair for name, pair in probabilities.items() if name in plan.schemes}
    return {name: pair for name, pair in owned.items() if not _is_prescribed(plan, name)} | pins


def pinned_by(plan: Plan, given: str) -> list[str]:
    """What a pin on this name holds. Of a tensor that is only quantized where it is read, the copies."""
    outputs = {node.name: node.output for node in plan.graph.live_nodes}
    if (tensor := given if given in plan.graph.tensors else outputs.get(given)) is None:
        raise unknown("tensor (after folding and fusion) in tensor_ranges:", given, plan.schemes)
    if plan.scheme(tensor):
        return [plan.grid(tensor)]
    copies = (
        node.output for node in plan.graph.consumers(tensor) if node.op.kind in ("requantize", "identity")
    )
    return [plan.grid(name) for name in copies if name in plan.schemes]


def _is_prescribed(plan: Plan, tensor: str) -> bool:
    node = plan.graph.producers.get(tensor)
    return bool(node and plan.fixed_output(node))


def fed_back_ranges(plan: Plan, found: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor that is fed back gives its grid to what takes it in, so that grid has to hold both."""
    ranges = {source: found[source] for source in plan.tied.values()}
    for name, source in plan.tied.items():
        (lo, hi), (low, high) = (
            x.range if isinstance(x, QuantParams) else x for x in (ranges[source], found[name])
        )
        if source not in plan.pinned and np.any(np.less(low, lo) | np.greater(high, hi)):
            ranges[source] = np.minimum(lo, low), np.maximum(hi, high)
    return ranges


def with_tied(plan: Plan, layers: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Each layer's tensors, with those that are tied moved to the layer that decides their grid."""
    return {
        layer: [name for name in names if name not in plan.tied]
        + [name for name, source in plan.tied.items() if source in names]
        for layer, names in layers.items()
    }


def with_what_is_known(
    model: Model, plan: Plan, found: Mapping[str, QuantParams], given: Mapping[str, Any]
) -> tuple[dict[str, QuantParams], dict[str, np.float32]]:
    """The parameters without the parts of ranges that cannot matter, and the fills as they then are.

    `given` has the ranges that the parameters came from. A symmetric grid no longer shows both ends.
    """
    params, weights = dict(found), {}

    def narrow(tensor: str, lo: float, hi: float) -> None:
        if tensor not in plan.pinned:
            params[tensor] = plan.schemes[tensor].params(lo, hi)

    for tensor, limits in _limits(model, plan, found):
        for name in _made_for(plan, tensor):
            span = bounds(found[name]) if isinstance(given[name], QuantParams) else given[name]
            if (np.clip(span, *limits) != span).any():
                narrow(name, *np.clip(span, *limits))
    for fill in losing_fills(model):
        if not all(_has_one_range(plan, name) for name in (plan.owner(fill.source), fill.tensor)):
            continue
        lo, hi = bounds(params[plan.owner(fill.source)])
        if lo <= fill.value <= hi or (fill.value < 0) != (fill.value < lo):  # it does not lose after all
            continue
        margin = (hi - lo) / 16 * fill.ranked
        lo, hi = (lo - margin, hi) if fill.value < 0 else (lo, hi + margin)
        narrow(fill.tensor, lo, hi)
        if fill.constant in params:
            weights[fill.constant] = np.float32(lo if fill.value < 0 else hi)
            params[fill.constant] = plan.schemes[fill.constant].params(lo, hi)
    return params, weights


def _limits(model: Model, plan: Plan, params: Mapping[str, QuantParams]) -> Iterator[tuple[str, Range]]:
    """Tensors, each with bounds beyond which its values make no difference to its reader."""
    graph = plan.graph
    yield from ((name, bounds(params[name])) for name in sorted(plan.pinned) if name in params)
    for node in graph.live_nodes:
        is_copy = node.name.endswith(":quantize") and plan.scheme(node.inputs[0])
        if (
            is_copy and graph.uses(node.output) == 1
        ):  # of a wide state, which may lie far beyond a tanh's bend
            readers = graph.consumers(node.output)
            yield from ((node.output, _bend(n.op)) for n in readers if isinstance(n.op, Elementwise))
    for output in graph.outputs:
        last = squashing(graph, output)
        if last and isinstance(last.op, Elementwise) and graph.uses(last.inputs[0]) == 1:
            yield last.inputs[0], (-SATURATED, SATURATED)
        elif graph.kind_of(output) == "logits" and graph.uses(output) == 1 and plan.scheme(output):
            shape = infer_specs(model)[output].shape
            # Among several classes only differences count, so no bound holds for all rows.
            if len(shape) < 2 or shape[-1] == 1:
                yield output, (-SATURATED, np.inf)


def _bend(function: Elementwise) -> Range:
    """Beyond these bounds, a function that levels off at both ends moves by less than half an 8-bit step."""
    x = np.concatenate([[-1e6], np.linspace(-16, 16, 1025), [1e6]])
    y = function.sample(x)
    if not np.isfinite(y).all():
        return -np.inf, np.inf
    left, right = (np.flatnonzero(np.abs(y - end) > np.ptp(y) / 512) for end in (y[0], y[-1]))
    levels_off = left.size and right.size and left[0] > 1 and right[-1] < len(x) - 2
    return (min(x[left[0] - 1], 0), max(x[right[-1] + 1], 0)) if levels_off else (-np.inf, np.inf)


def _made_for(plan: Plan, tensor: str) -> Iterator[str]:
    """A tensor and those that are only moved or joined into it, as far as they own one range each."""
    graph = plan.graph
    if _has_one_range(plan, tensor) and not graph.is_constant(tensor):
        yield tensor
    if (node := graph.producers.get(tensor)) and isinstance(node.op, ForwardingOp | Concat | Requantize):
        for name in node.inputs if isinstance(node.op, Concat) else node.inputs[:1]:
            yield from _made_for(plan, name) if graph.uses(name) == 1 else ()


def _has_one_range(plan: Plan, tensor: str) -> bool:
    return tensor in plan.schemes and plan.schemes[tensor].granularity == "tensor"
