"""Mixed precision: the choices, what they cost, the best that fit a budget, and what each width loses."""

import itertools
import math
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse
from jax import Array, lax
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from qjax.errors import QjaxError
from qjax.graph.interpreter import interpret
from qjax.methods.blocks import layers
from qjax.methods.method import Method, Overrides
from qjax.programs import program
from qjax.promotion import lifted
from qjax.ranges.calibrated import MSE
from qjax.ranges.fisher import influence, mean_over_examples, random_batches
from qjax.ranges.search import best_for_weight
from qjax.ranges.statistics import collect
from qjax.ranges.task import Task
from qjax.readings import encoding
from qjax.readings.cost import Term, operation_terms
from qjax.readings.integer import IntegerModel, assemble
from qjax.readings.model import Model, constant_values
from qjax.readings.reading import Tensors, compute, over_batch
from qjax.readings.simulated import SimulatedModel, in_force
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.bitstream import packed_size
from qjax.training.descent import Descent, Point
from qjax.training.losses import objective
from qjax.training.settings import Learning

Width = Annotated[int, Field(ge=2, le=16)]

_FRACTIONS = np.geomspace(1, 0.15, 16)
# Against the logarithm of the loss, this holds the cost within a few per cent of the budget.
_PENALTY = 50.0


class Candidate(NamedTuple):
    """A uniform quantizer whose width is data, so that all widths share one compilation."""

    scale: Array
    lo: Array
    hi: Array

    @staticmethod
    def of(params: QuantParams) -> "Candidate":
        return Candidate(params.scale, *params.range)

    def error(self, x: Array) -> Array:
        scale, lo, hi = (lifted(part, x.ndim) for part in self)
        return jnp.round(jnp.clip(x, lo, hi) / scale) * scale - x


class Problem(NamedTuple):
    """The tensors whose width is open."""

    candidates: dict[str, Candidate]  # with a first axis over the widths
    terms: list[Term]
    budget: float  # what is left for the terms

    def cost(self, widths: Mapping[str, Any]) -> Any:
        return sum(rate * math.prod(widths[name] for name in tensors) for rate, tensors in self.terms)


class Budgeted(Method):
    """Chooses widths under a budget, and gives them as overrides. Subclasses say what each width loses.

    Attributes:
        bytes: A budget for `IntegerModel.nbytes`, under which only weights change width.
        bit_operations: A budget for a report's `bops`, under which the inputs of dense layers and
            convolutions change width too. Give either this or `bytes`.
        widths: The widths to choose among. A layer that `edge_bits` or an override gives a scheme keeps it.
    """

    allocates = True
    bytes: PositiveFloat | None = None
    bit_operations: PositiveFloat | None = None
    widths: tuple[Width, ...] = Field((2, 3, 4, 5, 6, 8), min_length=2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.bytes is None) == (self.bit_operations is None):
            raise QjaxError("Mixed precision takes one budget: either bytes or bit_operations.")
        if any(narrow >= wide for narrow, wide in itertools.pairwise(self.widths)):
            raise QjaxError(f"widths must ascend, as in [2, 4, 8], but got {list(self.widths)}.")
        return self

    def losses(self, task: Task, problem: Problem) -> dict[str, np.ndarray]:
        """For each open tensor, what the model loses at each width, in any one unit."""
        raise NotImplementedError

    def allocate(self, task: Task, settled: Container[tuple[str, str]]) -> Overrides:
        places = self._open_tensors(task, settled)
        terms, spent = _byte_terms(task, places) if self.bytes else _operation_terms(task, places)
        limit, unit = (self.bytes, "bytes") if self.bytes else (self.bit_operations, "bit-operations")
        assert limit is not None
        problem = Problem({}, terms, limit - spent)
        if (least := problem.cost(dict.fromkeys(places, self.widths[0]))) > problem.budget:
            raise QjaxError(
                f"A budget of {limit:.0f} {unit} is impossible. The smallest is {math.ceil(spent + least)}, "
                f"with {self.widths[0]} bits wherever edge_bits and overrides leave a choice."
            )
        problem = problem._replace(candidates={name: self._candidates(task, name) for name in places})
        losses = self.losses(task, problem)
        for name, loss in losses.items():
            if not np.isfinite(loss).all():
                raise QjaxError(
                    f"The sensitivity of {places[name][0]!r} is not finite. Check the data's scale."
                )
        overrides: Overrides = {}
        for name, width in solve(problem, losses, self.widths).items():
            node, field = places[name]
            scheme = _at_width(task.schemes[name], width)
            usual = scheme.granularity == ("channel" if field == "weights" else "tensor")
            overrides.setdefault(node, {})[field] = scheme.replace(granularity="auto") if usual else scheme
        return overrides

    def _open_tensors(self, task: Task, settled: Container[tuple[str, str]]) -> dict[str, tuple[str, str]]:
        """Each with the node and the field of the override that sets its scheme."""
        graph, places = task.model.graph, {}
        for layer in layers(graph):
            places[layer.inputs[1]] = layer.name, "weights"
            source = graph.producers.get(task.plan.grid(layer.inputs[0]))
            if self.bit_operations and source and source.op.kind != "requantize":
                places[source.output] = source.name, "activations"
        places = {
            name: place
            for name, place in places.items()
            if place not in settled and name in task.schemes and task.schemes[name].uniform
        }
        if not places:
            raise QjaxError(
                "Mixed precision has no choice: every layer is in float, a codebook, overridden or an edge."
            )
        return places

    def _candidates(self, task: Task, name: str) -> Candidate:
        """For each width, the range with the least squared error."""
        found = []
        for scheme in (_at_width(task.schemes[name], width) for width in self.widths):
            if name in task.weights:
                tried = scheme.params(*(np.multiply.outer(_FRACTIONS, end) for end in task.extremes(name)))
                found.append(_best(task.schemes[name], Candidate.of(tried), task.weights[name]))
            else:
                seen = collect(task, histograms=True)[name]
                params = scheme.params(*(MSE().bounds(scheme, seen) if seen.bins()[2].size else (0, 0)))
                found.append(Candidate.of(params))
        return jax.tree.map(lambda *parts: jnp.stack(parts), *found)


@program(static="layout")
def _best(layout: Scheme, tried: Candidate, weight: Array) -> Candidate:
    """Of candidates with scales as `layout` has them, the best for each channel or group."""

    def spread(candidate: Candidate) -> Candidate:
        return Candidate(*(scaling.spread(layout, part, weight.shape) for part in candidate))

    return spread(best_for_weight(layout, tried, lambda own: spread(own).error(weight) ** 2))


def _at_width(scheme: Scheme, bits: int) -> Scheme:
    return scheme.replace(bits=bits, limits=None)


def _byte_terms(task: Task, places: Mapping[str, Any]) -> tuple[list[Term], float]:
    """The terms, and the bytes of all else. A weight is rounded up to eight codes, which fill whole bytes."""

    def lowered(sim: SimulatedModel) -> IntegerModel:
        floats, qparams = in_force(sim)
        return assemble(sim.plan, qparams, encoding.encode_constants(sim.plan, qparams, floats, {}))

    shapes = jax.eval_shape(lowered, task.simulate(dict.fromkeys(task.activations, (0.0, 1.0))))
    model = jax.tree.map(lambda spec: np.broadcast_to(np.zeros((), spec.dtype), spec.shape), shapes)
    terms = [Term(packed_size(task.weights[name].size, 1), (name,)) for name in places]
    return terms, model.nbytes - sum(map(model.weight_bytes, places))


def _operation_terms(task: Task, places: Mapping[str, Any]) -> tuple[list[Term], float]:
    terms = operation_terms(task.model, task.plan, places)
    return [term for term in terms if term.tensors], sum(rate for rate, tensors in terms if not tensors)


def solve(problem: Problem, losses: Mapping[str, np.ndarray], widths: tuple[int, ...]) -> dict[str, int]:
    """The widths with the least summed loss within the budget, as an integer program.

    Each tensor has a 0/1 variable for each width. Each term has one for each combination of its tensors'
    widths, whose marginals must equal those; that makes a product of widths linear.
    """
    columns: dict[Any, int] = {key: i for i, key in enumerate(itertools.product(losses, widths))}
    objective = np.concatenate([loss - loss.min() for loss in losses.values()])
    costs = [0.0] * len(columns)
    rows = [{columns[name, width]: 1 for width in widths} for name in losses]
    for rate, tensors in problem.terms:
        combinations = dict(enumerate(itertools.product(widths, repeat=len(tensors)), start=len(costs)))
        costs += [rate * math.prod(combination) for combination in combinations.values()]
        for (index, name), width in itertools.product(enumerate(tensors), widths):
            marginal = {column: 1 for column, chosen in combinations.items() if chosen[index] == width}
            rows.append(marginal | {columns[name, width]: -1})
    matrix = scipy.sparse.lil_array((len(rows), len(costs)))
    for index, row in enumerate(rows):
        matrix[index, list(row)] = list(row.values())
    sums = np.arange(len(rows)) < len(losses)
    # The solver's tolerances are absolute, and losses fall by orders of magnitude with the width.
    objective = (
        np.minimum(objective / np.median(objective[objective > 0]), 1e9) if objective.any() else objective
    )
    # They may also let a solution through that is a hair too dear. It is then solved with a margin.
    for margin in (0, 1e-6, 1e-4):
        result = scipy.optimize.milp(
            np.pad(objective, (0, len(costs) - len(objective))),
            integrality=np.arange(len(costs)) < len(columns),
            bounds=(0, 1),
            constraints=[(matrix.tocsr(), sums, sums), (np.array([costs]) / problem.budget, 0, 1 - margin)],
        )
        if result.x is not None:
            chosen = {name: width for (name, width), column in columns.items() if result.x[column] > 0.5}
            if problem.cost(chosen) <= problem.budget:
                return chosen
    return dict.fromkeys(losses, widths[0])


class MixedPrecision(Budgeted):
    """Chooses each layer's width under a budget, by estimating from gradients what a width adds to the error.

    An error e in a tensor adds about `Σ H[i, i] · e[i]²` to the outputs' squared error, where H is the
    Gauss-Newton matrix. It follows HAWQ-V3 (Yao et al. 2021, arXiv 2011.10680).

    Attributes:
        samples: The number of calibration examples to measure on.
    """

    name = "mixed_precision"

    samples: PositiveInt = 256

    def losses(self, task: Task, problem: Problem) -> dict[str, np.ndarray]:
        return mean_over_examples(task, self.samples, partial(_measure, task.model, problem.candidates))


@program(static="outputs")
def _measure(
    model: Model, candidates: dict[str, Candidate], inputs: Tensors, key: Array, outputs: tuple[str, ...]
) -> Tensors:
    """The loss of each tensor at each width, from one batch."""

    def losses(name: str, values: Array, weights: Array) -> Array:
        return lax.map(lambda own: (weights * jnp.square(own.error(values))).sum(), candidates[name])

    return {
        name: losses(name, *pair) for name, pair in influence(model, candidates, inputs, key, outputs).items()
    }


class LearnedWidths(Budgeted):
    """Gives each tensor a real-valued width b, and descends on `log(loss) + penalty for the excess cost`.

    Each step quantizes all tensors at once, each at one of the two widths around its b, drawn at random. The
    gradient is that of a rounding error which halves with each bit. Unlike a sensitivity, this sees how
    errors interact. It follows Uhlich et al. 2020 (arXiv 1905.11452).

    Attributes:
        steps: The number of steps.
        batch_size: The number of examples in each step.
        width_rate: The learning rate, in bits. It falls to zero along a cosine.
    """

    name = "learned_widths"

    steps: PositiveInt = 200
    batch_size: PositiveInt = 16
    width_rate: PositiveFloat = 0.1

    def losses(self, task: Task, problem: Problem) -> dict[str, np.ndarray]:
        """At the optimum a last bit is worth what it costs, and each bit fewer quadruples a tensor's loss."""
        bits = self._learn(task, problem)
        prices = {name: problem.cost(bits | {name: 1}) - problem.cost(bits | {name: 0}) for name in bits}
        return {name: prices[name] * 4.0 ** (bits[name] - np.array(self.widths)) for name in bits}

    def _learn(self, task: Task, problem: Problem) -> dict[str, float]:
        outputs, distance = objective(task.model, task.data, Learning())
        optimizer = optax.adam(optax.cosine_decay_schedule(self.width_rate, self.steps))
        names, widths = list(problem.candidates), jnp.array(self.widths, jnp.float32)

        def loss(
            bits: Array, model: Model, candidates: dict[str, Candidate], inputs: Tensors, key: Array
        ) -> tuple[Array, None]:
            place = jnp.interp(lax.stop_gradient(bits), widths, jnp.arange(len(widths)))
            drawn = jnp.minimum(place + jax.random.uniform(key, place.shape), len(widths) - 1).astype(int)
            gains = 2 ** (lax.stop_gradient(bits) - bits)

            def quantized(name: str, x: Array) -> Array:
                if name not in candidates:
                    return x
                index = names.index(name)
                candidate = jax.tree.map(lambda part: part[drawn[index]], candidates[name])
                return x + gains[index] * lax.stop_gradient(candidate.error(x))

            found = over_batch(model.graph, partial(_run_changed, model, quantized), inputs, outputs)
            error = jnp.maximum(distance(found, compute(model, inputs, outputs), None), 1e-12)
            excess = problem.cost(dict(zip(names, bits, strict=True))) / problem.budget - 1
            return jnp.log(error) + _PENALTY * jnp.square(jnp.maximum(excess, 0)), None

        descent = Descent(loss, optimizer, lambda p: Point(p.variables.clip(widths[0], widths[-1]), p.state))
        even = np.linspace(self.widths[0], self.widths[-1], 64)
        affordable = even[problem.cost(dict.fromkeys(names, even)) <= problem.budget]
        start = descent.start(jnp.full(len(names), affordable[-1], jnp.float32))
        batches = random_batches(task, self.batch_size, self.steps, "Learning widths")
        end = descent.run(start, ((task.model, problem.candidates, *batch) for batch in batches))
        return dict(zip(names, end.variables.tolist(), strict=True))


def _run_changed(model: Model, change: Callable[[str, Array], Array], inputs: Tensors) -> Tensors:
    """The float model's tensors, with `change(name, value)` in place of each."""
    tensors = {name: change(name, x) for name, x in (constant_values(model) | inputs).items()}
    return interpret(model.graph.live_nodes, tensors, lambda node, own: change(node.output, node.apply(own)))
