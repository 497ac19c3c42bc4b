"""What counts as ruined. docs/recipes.md gives these thresholds in words."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qjax.analysis.decibels import decibels
from qjax.analysis.output_kinds import SATURATED, kind_of, squashing
from qjax.analysis.whole_numbers import kept_exact
from qjax.batching.rows import Arrays, batch_first, example_axis
from qjax.graph.graph import Graph, Node
from qjax.graph.loops import enclosing_loops
from qjax.graph.op import Range
from qjax.ops.requantize import Concat
from qjax.passes.fills import losing_fills
from qjax.readings.model import Model, infer_specs, is_float
from qjax.readings.simulated import SimulatedModel, unquantized
from qjax.schemes.params import bounds

# The SQNR in dB below which the signal is lost, by the recipe's narrowest width. Healthy 4-bit models lie
# around 10 dB, where an 8-bit one has gone wrong.
_LOST_BELOW = {8: 12.0, 7: 10.0, 6: 7.0, 5: 4.0, 4: 2.0}
_FEW_CODES = 16
_MAX_COLUMNS = 1024
_GAP = 4
# Logits above this are the ones that a threshold can turn on.
_DECIDING = -2.0


class Check(NamedTuple):
    """A score in dB of the watched tensors. It fails below `least`, and a repair should reach `good`."""

    problem: str  # may hold {score}
    score: Callable[[Arrays], float]
    least: float
    good: float
    pin: tuple[str, Range] | None = None  # a tensor's range that any repair should include


def watched_tensors(sim: SimulatedModel) -> tuple[str, ...]:
    """All that `checks` reads."""
    names = [name for _, *tensors in _answers(sim) for name in tensors]
    joins = filter(None, (_concat(sim.graph, name) for name in names))
    return tuple(dict.fromkeys([*names, *(name for node in joins for name in (*node.inputs, node.output))]))


def checks(sim: SimulatedModel, floats: Arrays, bits: int) -> Iterator[Check]:
    """The checks for a model whose watched tensors have these values in float, by its narrowest width."""
    for output, answer, signal in _answers(sim):
        if not np.isfinite(floats[signal]).any():
            continue
        if np.isfinite(floats[signal]).all():
            yield from _highest_values(sim, output, answer, signal, floats[signal], bits)
            if not _without_tail(sim, answer, signal, floats[signal]):
                yield from _collapses(sim, output, answer, floats)
        yield _signal(sim, output, answer, signal, floats[signal], bits)


def _answers(sim: SimulatedModel) -> Iterator[tuple[str, str, str]]:
    """Each output, the real values that decide it, and those before any sigmoid or softmax.

    Indices change for good on a near tie, so they are judged by the values that were ranked.
    """
    graph, model = sim.graph, unquantized(sim)
    specs = infer_specs(model)
    whole = kept_exact(model, specs)
    for output in graph.outputs:
        waiting, seen = [output], {output}
        for name in waiting:
            node = graph.producers.get(name)
            if graph.is_constant(name):
                continue
            if is_float(specs[name]) and name not in whole:
                last = squashing(graph, name)
                yield output, name, last.inputs[0] if last and len(last.inputs) == 1 else name
            elif node:
                waiting += [earlier for earlier in node.inputs if earlier not in seen]
                seen.update(node.inputs)


def _is_thresholded(sim: SimulatedModel, answer: str, tensor: str, exact: np.ndarray) -> bool:
    """Whether each value is known to be a logit on its own, as those before a sigmoid are."""
    last, declared = squashing(sim.graph, answer), sim.graph.kind_of(answer) == "logits"
    return bool(last and last.op.pointwise) or (declared and _is_lone(exact, example_axis(sim, answer)))


def _signal(
    sim: SimulatedModel, output: str, answer: str, tensor: str, exact: np.ndarray, bits: int
) -> Check:
    plan, last = sim.plan, squashing(sim.graph, answer)
    axis = getattr(last.op, "axis", None) if last and tensor != answer else None
    if axis is not None and axis >= 0:  # behind the axes of steps
        axis += len(enclosing_loops(sim.graph.nodes).get(tensor, ()))
    is_logit = tensor != answer or sim.graph.kind_of(answer) == "logits"
    is_thresholded = _is_thresholded(sim, answer, tensor, exact)
    limits = (-SATURATED, SATURATED) if is_thresholded else (-np.inf, np.inf)
    limits = _without_tail(sim, answer, tensor, exact) or limits
    fills = {fill.tensor for fill in losing_fills(Model(sim.graph, sim.original_weights or {}))}
    if plan.scheme(tensor) and plan.owner(tensor) in plan.pinned | fills and not sim.graph.kind_of(tensor):
        # What was cut off on purpose is not missed, unless it is everything, or the highest values by far.
        lo, hi = bounds(sim.stored["ranges"][plan.owner(tensor)])
        cut = lo, hi if plan.owner(tensor) in fills or exact.max() - hi < 4 * (hi - lo) else np.inf
        limits = cut if np.ptp(np.clip(exact, *cut)) else limits

    def seen(x: np.ndarray, less: Any = 0) -> np.ndarray:
        x = np.asarray(np.clip(x, *limits))  # The only copy, since a decoder's logits are large.
        x[~np.isfinite(exact)] = 0
        if axis is not None:
            x -= x.mean(axis, keepdims=True)  # a softmax ignores a shift
        return np.subtract(x, less, out=x)

    wanted = seen(exact)
    power = _power(wanted - wanted.mean() * (wanted.size >= 8))
    power = max(power, 1.0) if is_logit else power  # a small error in a small logit changes little
    least = _LOST_BELOW[int(np.clip(bits, 4, 8))]
    return Check(
        f"The output {output!r} has lost its signal: its SQNR against the float model is {{score}} dB",
        lambda found: decibels(power, _power(seen(found[tensor], wanted))) if power else np.inf,
        least,
        max(least + 8, 15),
    )


def _highest_values(
    sim: SimulatedModel, output: str, answer: str, tensor: str, exact: np.ndarray, bits: int
) -> Iterator[Check]:
    """A detector's few logits near zero are its answer, and weigh nothing beside those of the background."""
    where, pin = exact >= min(_DECIDING, np.quantile(exact, 0.999)), None
    known, least = _is_thresholded(sim, answer, tensor, exact) and bits >= 8, 8
    problem = f"The logits that decide the output {output!r} are off by more than 0.4"
    if kept := _without_tail(sim, answer, tensor, exact):
        since = _since(_step(sim, tensor) or 0)
        problem = f"The highest values of the output {output!r} fall on a few codes, {since}"
        known, least, pin = True, 12, (tensor, kept)

    def error(found: Arrays) -> np.ndarray:
        ours, theirs = (np.clip(x[where], -SATURATED / 2, SATURATED / 2) for x in (found[tensor], exact))
        return ours - theirs

    if known:
        yield Check(problem, lambda found: decibels(1, _power(error(found))), least, good=23, pin=pin)


def _without_tail(sim: SimulatedModel, answer: str, tensor: str, exact: np.ndarray) -> Range | None:
    """The range that matters, if the highest values lie near zero and a negative tail sets the step."""
    step = _step(sim, tensor)
    if not step or step < 0.5 or tensor != answer:
        return None
    params = sim.stored["ranges"][sim.plan.owner(tensor)]
    top = max(exact.max(), 0 if params.scheme.symmetric else bounds(params)[1]) or exact.max()
    has_tail = -step < top < _FEW_CODES * step and bounds(params)[0] < -2 * SATURATED
    return (-SATURATED, max(SATURATED, float(np.ceil(exact.max())))) if has_tail else None


def _step(sim: SimulatedModel, tensor: str) -> float | None:
    """That of a tensor on one even grid of 8 bits or more. A narrower one has few codes by design."""
    scheme = sim.plan.scheme(tensor)
    fine = scheme and scheme.uniform and scheme.bits >= 8 and scheme.granularity == "tensor"
    return float(sim.stored["ranges"][sim.plan.owner(tensor)].scale) if fine else None


def _since(step: float) -> str:
    return f"since one step is {step:.3g}"


def _collapses(sim: SimulatedModel, output: str, answer: str, floats: Arrays) -> Iterator[Check]:
    """Ways for the values that matter to share a few codes, though the output as a whole looks right."""
    if (step := _step(sim, answer)) is None or not np.isfinite(exact := floats[answer]).all():
        return
    kind, last, since = kind_of(sim.graph, answer), squashing(sim.graph, answer), _since(step)
    # Behind a sigmoid each value stands alone: a map that is zero everywhere has no classes to tell apart.
    competes = not last.op.pointwise if last else sim.graph.kind_of(answer)
    batch = example_axis(sim, answer)
    if kind and competes and not _is_lone(exact, batch):
        axis = -2 if batch == exact.ndim - 1 else -1
        axis = getattr(last.op, "axis", axis) if last and last.output == answer else axis
        if 0 < np.median(np.ptp(exact, axis)) < 3 * step:
            yield _spread(
                f"The classes of the output {output!r} share a few codes, {since}", answer, exact, axis
            )
    elif kind == "probabilities":
        if np.ptp(exact) and exact.max() < 3 * step:
            yield _spread(f"The output {output!r} falls on a few codes, {since}", answer, exact, None)
    elif not last:
        rows = batch_first(exact, batch)
        if len(rows) >= 4 and 0 < _power(rows - rows.mean(0)) < (step / 2) ** 2:
            yield _spread(f"The output {output!r} hardly varies any more, {since}", answer, exact, batch)
        yield from _narrow_part(sim, output, answer, floats)


def _spread(problem: str, tensor: str, exact: np.ndarray, axis: int | None) -> Check:
    """How well the differences along an axis survive."""

    def centred(x: np.ndarray) -> np.ndarray:
        return x - x.mean(axis, keepdims=True)

    power = _power(centred(exact))
    return Check(problem, lambda found: decibels(power, _power(centred(found[tensor] - exact))), 6, 18)


def _narrow_part(sim: SimulatedModel, output: str, answer: str, floats: Arrays) -> Iterator[Check]:
    """A part of an output in a much smaller unit than the rest, such as scores beside coordinates."""
    join = _concat(sim.graph, answer)
    tensor = join.output if join else answer
    exact, step = floats[tensor], _step(sim, tensor) or 0
    groups = [_operands(sim.graph, join, floats)] if join else _columns(exact, example_axis(sim, tensor))
    for parts in groups:
        spans = {name: float(np.ptp(exact[part])) for name, part in parts.items() if exact[part].size >= 8}
        limit = min(_FEW_CODES * step, max(spans.values(), default=0) / _FEW_CODES)
        if not (narrow := [name for name, span in spans.items() if 0 < span < limit]):
            continue
        name = max(narrow, key=spans.__getitem__)
        part, span = parts[name], spans[name]
        # Columns in one unit vary in their spans too, but with no gap among them.
        if join or min(other for other in spans.values() if other >= limit) > _GAP * span:
            yield Check(
                f"In the output {output!r}, {name} keeps {int(span / step) + 1} codes: it spans {span:.3g}, "
                f"and one step is {step:.3g}",
                partial(_levels, tensor, part, exact[part]),
                least=20 * np.log10(_FEW_CODES),
                good=32,
            )
            return


def _levels(tensor: str, part: Any, exact: np.ndarray, found: Arrays) -> float:
    """How many levels of a part can be told apart, in dB."""
    return decibels(np.ptp(exact) ** 2 / 12, _power(found[tensor][part] - exact))


def _operands(graph: Graph, join: Node, floats: Arrays) -> dict[str, Any]:
    axis = join.op.axis % floats[join.output].ndim  # type: ignore[attr-defined]
    ends = np.cumsum([floats[name].shape[axis] for name in join.inputs])
    return {
        repr(name): (*(slice(None),) * axis, slice(end - floats[name].shape[axis], end))
        for name, end in zip(join.inputs, ends, strict=True)
        if not graph.is_constant(name)
    }


def _columns(exact: np.ndarray, batch: int | None) -> Iterator[dict[str, Any]]:
    """Along each axis that may hold channels. One behind a ReLU that rarely fires has little to lose."""
    axes = [axis for axis in range(exact.ndim) if axis != batch]
    for axis in sorted({axes[0], axes[-1]}) if exact.ndim > 1 else ():
        if exact.shape[axis] <= _MAX_COLUMNS:
            parts: dict[str, Any] = {
                f"entry {i} of axis {axis}": (*(slice(None),) * axis, i) for i in range(exact.shape[axis])
            }
            yield {name: part for name, part in parts.items() if (exact[part] != 0).mean() > 0.9}


def _concat(graph: Graph, tensor: str) -> Node | None:
    """The join that a tensor comes from, through views and functions of it alone."""
    node = graph.producers.get(tensor)
    while node and not isinstance(node.op, Concat):
        live = [name for name in node.inputs if not graph.is_constant(name)]
        passes_on = len(live) == 1 and (node.op.pointwise or node.op.kind in ("reshape", "transpose"))
        node = graph.producers.get(live[0]) if passes_on else None
    return node


def _is_lone(scores: np.ndarray, batch: int | None) -> bool:
    scores = batch_first(scores, batch)
    return scores.ndim < 2 or scores.shape[-1] == 1


def _power(x: np.ndarray) -> float:
    """NaN, as from the logarithm of a value that was rounded to zero, is the worst noise there is."""
    flat = np.ravel(x)
    power = float(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size)
    return np.inf if np.isnan(power) else power
