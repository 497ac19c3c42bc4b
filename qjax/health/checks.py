"""What counts as ruined. docs/recipes.md gives these thresholds in words."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qjax.graph.batch_forms import Arrays
from qjax.graph.graph import Graph, Node
from qjax.graph.model import Model, infer_specs, is_float
from qjax.graph.plan import Plan
from qjax.graph.simulated import SimulatedModel
from qjax.ops.requantize import Concat
from qjax.ops.softmax import LogSoftmax
from qjax.passes.cautions import bounds
from qjax.passes.fills import losing_fills
from qjax.passes.output_kinds import SATURATED, kind_of, squashing
from qjax.passes.whole_numbers import kept_exact

# The SQNR in dB below which the signal is lost, by the recipe's narrowest width. Healthy 4-bit models lie
# around 10 dB, where an 8-bit one has gone wrong.
_LOST_BELOW = {8: 12.0, 7: 10.0, 6: 7.0, 5: 4.0, 4: 2.0}
_FEW_CODES = 16
# An output with more channels is an embedding, of which some are always quiet.
_MAX_COLUMNS = 128
# Logits above this are the ones that a threshold can turn on.
_DECIDING = -2.0


class Check(NamedTuple):
    """A score in dB of the watched tensors. It fails below `least`, and a repair should reach `good`."""

    problem: str  # may hold {score}
    score: Callable[[Arrays], float]
    least: float
    good: float
    logits: str | None = None  # an output that behaves as if it held logits


def watched_tensors(sim: SimulatedModel) -> tuple[str, ...]:
    """All that `checks` reads."""
    names = [name for _, *tensors in _answers(sim) for name in tensors]
    joins = filter(None, (_concat(sim.plan, name) for name in names))
    return tuple(dict.fromkeys([*names, *(name for node in joins for name in (*node.inputs, node.output))]))


def checks(sim: SimulatedModel, floats: Arrays) -> Iterator[Check]:
    """The checks that apply to a model whose watched tensors have these values in float."""
    plan = sim.plan
    for output, answer, signal in _answers(sim):
        if not np.isfinite(floats[signal]).any():
            continue
        scheme = plan.scheme(answer)
        fine = scheme and scheme.uniform and scheme.bits >= 8 and scheme.granularity == "tensor"
        collapses = list(_collapses(sim, output, answer, floats)) if fine else []
        yield from collapses
        yield _signal(sim, output, answer, signal, floats[signal], any(check.logits for check in collapses))


def _answers(sim: SimulatedModel) -> Iterator[tuple[str, str, str]]:
    """Each output, the real values that decide it, and those before any sigmoid or softmax.

    Indices change for good on a near tie, so they are judged by the values that were ranked.
    """
    graph, model = sim.graph, Model(sim.graph, sim.params["weights"])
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


def _signal(
    sim: SimulatedModel, output: str, answer: str, tensor: str, exact: np.ndarray, like_logits: bool
) -> Check:
    plan, last = sim.plan, squashing(sim.graph, answer)
    axis = getattr(last.op, "axis", None) if last and tensor != answer else None
    is_logit = like_logits or tensor != answer or sim.graph.kind_of(answer) == "logits"
    limits = (-np.inf, np.inf)
    fills = {fill.tensor for fill in losing_fills(Model(sim.graph, sim.original_weights or {}))}
    # What was cut off on purpose is not missed, unless it is everything.
    if plan.scheme(tensor) and plan.owner(tensor) in plan.pinned | fills:
        limits = bounds(sim.params["ranges"][plan.owner(tensor)])
        limits = limits if np.ptp(np.clip(exact, *limits)) else (-np.inf, np.inf)
    elif is_logit and axis is None and (tensor != answer or _is_lone(exact)):
        limits = (-SATURATED, SATURATED)

    def seen(x: np.ndarray) -> np.ndarray:
        x = np.where(np.isfinite(exact), np.clip(x, *limits), 0)
        return x if axis is None else x - x.mean(axis, keepdims=True)  # a softmax ignores a shift

    wanted = seen(exact)
    power = _power(wanted - wanted.mean() * (wanted.size >= 8))
    power = max(power, 1.0) if is_logit else power  # a small error in a small logit changes little
    schemes = (*plan.schemes.values(), *plan.dynamic.values())
    bits = min(scheme.bits if scheme.uniform else 4 for scheme in schemes)
    least = _LOST_BELOW[int(np.clip(bits, 4, 8))]
    return Check(
        f"The output {output!r} has lost its signal: its SQNR against the float model is {{score}} dB",
        lambda found: _decibels(power, _power(seen(found[tensor]) - wanted)) if power else np.inf,
        least,
        max(least + 8, 15),
    )


def _collapses(sim: SimulatedModel, output: str, answer: str, floats: Arrays) -> Iterator[Check]:
    """Ways for the values that matter to share a few codes, though the output as a whole looks right."""
    graph, params = sim.graph, sim.params["ranges"][sim.plan.owner(answer)]
    step, exact, kind = float(params.scale), floats[answer], kind_of(sim.graph, answer)
    if not np.isfinite(exact).all():
        return
    last, steps = squashing(graph, answer), f"since one step is {step:.3g}"
    lowest, highest = bounds(params)
    top = max(float(exact.max()), -np.inf if params.scheme.symmetric else highest)
    if kind != "probabilities" and not (last and isinstance(last.op, LogSoftmax)):
        if -SATURATED < top < _FEW_CODES * step and lowest < -2 * SATURATED:
            where = exact >= min(_DECIDING, np.quantile(exact, 0.999))
            yield Check(
                f"The highest values of the output {output!r} fall on a few codes, {steps}",
                lambda found: _decibels(1, _power((found[answer] - exact)[where])),
                least=12,
                good=23,
                logits=output if answer == output and _is_lone(exact) else None,
            )
        if exact.ndim and len(exact) >= 4 and 0 < _power(exact - exact.mean(0)) < (step / 2) ** 2:
            yield _spread(f"The output {output!r} hardly varies any more, {steps}", answer, exact, 0)
    if kind and not _is_lone(exact):
        axis = getattr(last.op, "axis", -1) if last and last.output == answer else -1
        if np.median(np.ptp(exact, axis)) < 3 * step < 3 * np.ptp(exact) + 1 and np.ptp(exact, axis).any():
            yield _spread(
                f"The classes of the output {output!r} share a few codes, {steps}", answer, exact, axis
            )
    elif kind == "probabilities" and np.ptp(exact) > 0 and exact.max() < 3 * step:
        yield _spread(f"The output {output!r} falls on a few codes, {steps}", answer, exact, None)
    if kind is None and not last:
        yield from _narrow_parts(sim.plan, output, answer, floats, step)


def _spread(problem: str, tensor: str, exact: np.ndarray, axis: int | None) -> Check:
    """How well the differences along an axis survive."""

    def centred(x: np.ndarray) -> np.ndarray:
        return x - x.mean(axis, keepdims=True)

    power = _power(centred(exact))
    return Check(problem, lambda found: _decibels(power, _power(centred(found[tensor] - exact))), 6, 18)


def _narrow_parts(plan: Plan, output: str, answer: str, floats: Arrays, step: float) -> Iterator[Check]:
    """Parts of an output in a much smaller unit than the rest, such as scores beside coordinates."""
    tensor, groups = answer, []
    if join := _concat(plan, answer):
        tensor, axis = join.output, join.op.axis % floats[join.output].ndim  # type: ignore[attr-defined]
        ends = np.cumsum([floats[name].shape[axis] for name in join.inputs])
        groups.append(
            {
                repr(name): (*(slice(None),) * axis, slice(end - floats[name].shape[axis], end))
                for name, end in zip(join.inputs, ends, strict=True)
                if not plan.graph.is_constant(name)
            }
        )
    exact = floats[tensor]
    for axis in {1, exact.ndim - 1} if exact.ndim > 1 else ():
        columns = range(exact.shape[axis]) if exact.shape[axis] <= _MAX_COLUMNS else ()
        groups.append({f"entry {i} of axis {axis}": (*(slice(None),) * axis, i) for i in columns})
    for parts in groups:
        spans = {name: float(np.ptp(exact[part])) for name, part in parts.items() if exact[part].size >= 16}
        limit = min(_FEW_CODES * step, max(spans.values(), default=0) / _FEW_CODES)
        # A channel behind a ReLU that rarely fires is narrow too, but holds little to lose.
        narrow = [n for n, span in spans.items() if 0 < span < limit and (exact[parts[n]] != 0).mean() > 0.9]
        if narrow:
            name = max(narrow, key=spans.__getitem__)
            part, span = parts[name], spans[name]
            yield Check(
                f"In the output {output!r}, {name} keeps {int(span / step) + 1} codes: it spans {span:.3g}, "
                f"and one step is {step:.3g}",
                lambda found, part=part, span=span: _decibels(  # type: ignore[misc]
                    span**2 / 12, _power(found[tensor][part] - exact[part])
                ),
                least=20 * np.log10(_FEW_CODES),
                good=32,
            )
            return


def _concat(plan: Plan, tensor: str) -> Node | None:
    graph: Graph = plan.graph
    node = graph.producers.get(plan.owner(tensor))
    return node if node and isinstance(node.op, Concat) else None


def _is_lone(scores: np.ndarray) -> bool:
    return scores.ndim < 2 or scores.shape[-1] == 1


def _power(x: np.ndarray) -> float:
    return float(np.square(x, dtype=np.float64).mean())


def _decibels(signal: float, noise: float) -> float:
    """NaN, as from the logarithm of a value that was rounded to zero, is the worst there is."""
    return np.inf if noise == 0 else 10 * np.log10(signal / noise) if np.isfinite(noise) else -np.inf
