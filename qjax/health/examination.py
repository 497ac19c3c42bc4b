"""Compares a quantized model with float on a sample and, if it is ruined, searches for the cause."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from qjax.batching.batches import Batches
from qjax.batching.masked_tokens import find_padding
from qjax.batching.rows import Arrays, example_axis
from qjax.errors import QjaxError
from qjax.graph.deferred import any_deferred
from qjax.graph.op import Range
from qjax.health.checks import checks, watched_tensors
from qjax.health.probe import Choice, Probe
from qjax.health.remedies import Changes, changed, leaves_float, remedies, spelled
from qjax.ranges import Propagate, Static
from qjax.ranges.known import pinned_by, with_tied
from qjax.ranges.task import Task
from qjax.readings.plan import Plan
from qjax.readings.simulated import SimulatedModel
from qjax.recipe import Recipe
from qjax.schemes.params import bounds

_EXAMPLES = 32
_ON_A_SAMPLE = ", on a sample of the "
_PARTLY = "This change to the recipe repairs most of it there"
# Harm that is spread over more layers than this calls for a change to all of them.
_FEW_LAYERS = 4
# Where no change reaches the mark, a cheaper one is preferred if it comes within this many dB of the best.
_AS_GOOD = 2.0


def examine(
    sim: SimulatedModel, recipe: Recipe, prepare: Callable[[Recipe], Task], data: Batches, seen: bool = True
) -> str | None:
    """What is wrong with a model on this data, which layer does it and what helps; or None.

    `prepare` places the quantizers of another recipe. `seen` is whether the model was calibrated on the data.
    """
    if not (sim.plan.schemes or sim.plan.by_token):
        return None
    count = min(data.batch_size, _EXAMPLES)
    if any_deferred(sim.stored["weights"]):  # two sets of outputs would otherwise set the peak of memory
        count = max(count // 2, 1)
    probe = Probe(sim, data.sample(count).inputs, watched_tensors(sim))
    schemes = {**sim.plan.schemes, **sim.plan.token_schemes}
    widths = {name: scheme.bits if scheme.uniform else 4 for name, scheme in schemes.items()}
    bits, narrow = min(widths.values()), {name for name, width in widths.items() if width < 8}
    # Few bits are expected to cost signal, and must not hide what the wide tensors or unfit data cost.
    judged_as = max(bits, 7) if not seen and _has_unfit_input(probe) else bits
    rounds: list[tuple[set[str], int]] = [(set(), judged_as)]
    learns = any(hasattr(part, "scale_rate") for part in (recipe.train, recipe.ranges, *recipe.methods))
    # Weights that were fitted to the noise of the narrow tensors cannot be judged without that noise.
    if any(getattr(method, "refit", False) for method in recipe.methods):
        narrow |= set(filter(sim.graph.is_constant, widths))
    if bits < 8 and len(narrow) < len(widths) and not learns:
        rounds.append((narrow, 8))
    with np.errstate(all="ignore"):
        floats = probe.run(Choice({}))
        for left_out, width in rounds:
            examination = _Examination(sim, probe, floats, left_out, width)
            if examination.failed:
                examination.leave_out_padding()
            if examination.failed:
                return examination.report(recipe, prepare, data.what, seen)
    return None


def _has_unfit_input(probe: Probe) -> bool:
    own = probe.whole.params
    spans = {name: (x.min(initial=0), x.max(initial=0)) for name, x in probe.inputs.items() if name in own}
    return any(_misfits(bounds(own[name]), span) for name, span in spans.items())


def _misfits(grid: Range, data: Range) -> bool:
    return not 1 / 6 < (data[1] - data[0]) / (grid[1] - grid[0]) < 3


def is_ruin(warning: str) -> bool:
    """Whether `examine` gave this message."""
    return _ON_A_SAMPLE in warning


class _Examination:
    """Judges the model with all its quantizers but those `left_out`, as one whose narrowest has `bits`."""

    def __init__(
        self, sim: SimulatedModel, probe: Probe, floats: Arrays, left_out: set[str], bits: int
    ) -> None:
        self.sim, self.probe, self.floats, self.left_out, self.bits = sim, probe, floats, left_out, bits
        self.layers = _layers(sim.plan)
        self.padding: np.ndarray | None = None
        self._judge()

    def leave_out_padding(self) -> None:
        """Ranges ignore padded tokens, so those may be anything. Finding them costs a compilation."""
        self.padding = find_padding(self.probe.reference, self.probe.inputs)
        if self.padding is not None:
            self._judge()

    def report(self, recipe: Recipe, prepare: Callable[[Recipe], Task], what: str, seen: bool) -> str:
        check, score = self.failed[0]
        culprit = self._first_to_fail(set(), lambda found: check.score(found) < check.least)
        kind = "input" if culprit in self.sim.inputs else "layer"
        cause = f"It goes wrong at the {kind} {culprit!r}{self._misfit(culprit)}."
        if check.pin:
            cause += f" Values below {check.pin[1][0]:g} may be cut off only if they are logits."
        advice = self._advice(recipe, prepare, culprit, None if seen else what)
        problem = check.problem.replace("{score}", f"{score:.1f}")
        return f"{problem}{_ON_A_SAMPLE}{what}. {cause} {advice}"

    def _judge(self) -> None:
        self.checks = list(checks(self.sim, self._unpadded(self.floats), self.bits))
        found = self._run(self.probe.whole)
        self.failed = [(check, score) for check in self.checks if (score := check.score(found)) < check.least]

    def _run(self, choice: Choice) -> Arrays:
        params = {name: own for name, own in choice.params.items() if name not in self.left_out}
        return self._unpadded(self.probe.run(Choice(params, choice.dynamic - self.left_out)))

    def _unpadded(self, found: Arrays) -> Arrays:
        padding = self.padding
        if padding is None or padding.all():
            return found
        by_token = (
            n for n, x in found.items() if x.shape[:2] == padding.shape and example_axis(self.sim, n) == 0
        )
        return found | {name: found[name][~padding] for name in by_token}

    def _margin(self, found: Arrays) -> float:
        """By how many dB the failed checks are repaired. Minus infinity if any check fails."""
        if any(check.score(found) < check.least for check in self.checks):
            return -np.inf
        return min(check.score(found) - check.good for check, _ in self.failed)

    def _only(self, layers: list[str]) -> Choice:
        whole, tensors = self.probe.whole, {name for layer in layers for name in self.layers[layer]}
        return Choice(
            {n: p for n, p in whole.params.items() if n in tensors}, whole.dynamic.intersection(layers)
        )

    def _first_to_fail(self, spared: set[str], fails: Callable[[Arrays], bool]) -> str:
        """The layer at which the model fails, when layers are quantized one by one from the inputs on."""
        layers = [layer for layer in self.layers if layer not in spared]
        places = range(len(layers) - 1)
        first = bisect.bisect(places, False, key=lambda i: fails(self._run(self._only(layers[: i + 1]))))
        return layers[first]

    def _few_to_blame(self, culprit: str) -> list[str]:
        """The layers without whose rounding the model is repaired, if they are few."""
        spared = {culprit}
        while self._margin(self._run(self._only([name for name in self.layers if name not in spared]))) < 0:
            if len(spared) >= min(_FEW_LAYERS, len(self.layers)):
                return []
            spared.add(self._first_to_fail(spared, lambda found: self._margin(found) < 0))
        return [layer for layer in self.layers if layer in spared]

    def _misfit(self, layer: str) -> str:
        for name in self.layers[layer]:
            if name in self.probe.extremes:
                (lo, hi), (least, most) = bounds(self.probe.whole.params[name]), self.probe.extremes[name]
                if _misfits((lo, hi), (least, most)):
                    spans = f"{least:.3g} to {most:.3g}"
                    return f", whose range is {lo:.3g} to {hi:.3g} where the data spans {spans}"
        return ""

    def _advice(
        self, recipe: Recipe, prepare: Callable[[Recipe], Task], culprit: str, unseen: str | None
    ) -> str:
        guessed = isinstance(recipe.ranges, Static | Propagate)
        if unseen and not guessed and self._trial(prepare(recipe), recalibrate=True) > -np.inf:
            return (
                f"The {unseen} is unlike the calibration data. Calibrating on data like it repairs this: "
                "check that both are preprocessed alike."
            )
        tried: list[tuple[Changes, float]] = []
        for changes in self._changes(recipe, culprit, guessed):
            with suppress(QjaxError):  # the target cannot run it
                task = prepare(changed(recipe, changes))
                tried.append((changes, self._trial(task, recalibrate=guessed and "ranges" in changes)))
                if tried[-1][1] >= 0:
                    break
        best = min(max((margin for _, margin in tried), default=-np.inf), _AS_GOOD)
        if best == -np.inf:
            return "No wider scheme repairs it. qjax.diagnose shows the error at each layer."
        changes = tried[-1][0] if tried[-1][1] >= 0 else next(c for c, m in tried if m >= best - _AS_GOOD)
        if best >= 0:
            return f"This change to the recipe repairs it there: {spelled(changes)}"
        if recipe.methods or not recipe.weights or changes.get("weights") == "int16":
            return f"{_PARTLY}: {spelled(changes)}"
        changes = changes | {"methods": ["gptq"]}  # what is left is the weights' error
        return f"{_PARTLY}, and adds gptq for the rest: {spelled(changes)}"

    def _changes(self, recipe: Recipe, culprit: str, guessed: bool) -> Iterator[Changes]:
        for field in ("input_ranges", "tensor_ranges"):
            for given in getattr(recipe, field):
                held = set(self.layers[culprit]).intersection(pinned_by(self.sim.plan, given))
                for name in held.intersection(self.probe.extremes):
                    yield {field: {given: [float(f"{bound:.3g}") for bound in self.probe.extremes[name]]}}
        # One far background logit in the calibration data can leave even 16 bits too coarse.
        pins = {check.pin[0]: list(check.pin[1]) for check, _ in self.failed if check.pin}
        start: Changes = {"tensor_ranges": pins} if pins else {}
        if pins:
            yield start
        if recipe.ranges != changed(recipe, {"ranges": "minmax"}).ranges:
            yield start | {"ranges": "minmax"}
        measured: Changes = {"ranges": "minmax"} if guessed else {}
        for rest in remedies(recipe, self.sim.plan, self._few_to_blame(culprit)):
            yield ({} if leaves_float(rest) else start) | measured | rest

    def _trial(self, task: Task, recalibrate: bool) -> float:
        """The margin with the quantizers of another plan, each at its place in this one."""
        graph, own = task.model.graph, self.probe.whole.params

        def place(name: str) -> str:
            while name not in self.sim.graph.tensors and name in graph.producers:
                name = graph.producers[name].inputs[0]
            return self.sim.plan.owner(name)

        def span(name: str) -> Range:
            least, most = self.probe.extremes.get(name, (0.0, 0.0))
            lo, hi = (least, most) if recalibrate or name not in own else bounds(own[name])
            return min(lo, least), max(hi, most)

        weights = self.probe.reference.stored
        task = task.replace(model=task.model.replace(params={**task.model.stored, **weights}))
        chosen = task.simulate({name: span(place(name)) for name in task.activations}).params["ranges"]
        params = {}
        for name, found in sorted(chosen.items(), key=lambda item: -item[1].scheme.bits):
            at = place(name)
            same = at in own and own[at].scheme == found.scheme and graph.is_constant(name)
            params[at] = own[at] if same else found
        dynamic = (
            name for name, how in task.plan.by_token.items() if self.sim.plan.by_token.get(name) == how
        )
        return self._margin(self._run(Choice(params, frozenset(dynamic))))


def _layers(plan: Plan) -> dict[str, list[str]]:
    """By the name that an override would use, the tensors that each input and node has rounded."""
    graph = plan.graph
    layers = {name: [name] for name in graph.input_names}
    for node in graph.live_nodes:
        readers = graph.consumers(node.output)
        layer = readers[0].name if node.name.endswith((":quantize", ":initial")) and readers else node.name
        layers.setdefault(layer, []).extend([*filter(graph.is_constant, node.inputs), node.output])
    rounded = with_tied(plan, {layer: [n for n in own if n in plan.schemes] for layer, own in layers.items()})
    return {layer: names for layer, names in rounded.items() if names or layer in plan.by_token}
