"""Runs a sample through a model with any choice of its tensors rounded.

Each choice is data, so the float model, the quantized one and every trial share one small program. It is
textbook fake quantization, which is near enough to tell a ruined model and compiles far sooner than the
exact simulation.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax import programs, sharding
from qjax.batching.rows import Arrays
from qjax.graph.deferred import Deferred, any_deferred, derived
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import Hook, interpret
from qjax.graph.op import ForwardingOp, Range
from qjax.ops.tokens import RoundTokens
from qjax.readings.model import Model, stored_constants
from qjax.readings.reading import Tensors, over_batch
from qjax.readings.simulated import SimulatedModel
from qjax.readings.stepwise import activations, apply_alone, in_turn
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import decode, encode, fake_quantize, on_grid, plain_grid


class Choice(NamedTuple):
    """What is rounded: tensors by their parameters, and the inputs of these layers by token."""

    params: Mapping[str, QuantParams]
    dynamic: frozenset[str] = frozenset()


class _Program(NamedTuple):
    graph: Graph
    owners: tuple[tuple[str, str], ...]  # each activation that may be rounded, and whose grid it takes
    dynamic: tuple[tuple[str, RoundTokens], ...]
    watched: tuple[str, ...]


class Probe:
    """`whole` is the choice that the simulation makes, and `reference` the float model that it stands for."""

    def __init__(self, sim: SimulatedModel, inputs: Arrays, watched: tuple[str, ...]) -> None:
        plan, graph = sim.plan, sim.graph
        weights, original, ranges = sim.stored["weights"], sim.original_weights or {}, sim.stored["ranges"]
        if not any_deferred(weights | original):
            weights, original, ranges = sharding.gather((weights, original, ranges))
        self.plan, self.inputs, self.whole = plan, inputs, Choice(ranges, frozenset(plan.by_token))
        self.reference = Model(graph, weights | original)
        self._float, self._changed = (
            stored_constants(Model(graph, w)) for w in (weights | original, weights)
        )
        computed = [node.output for node in graph.live_nodes if not isinstance(node.op, ForwardingOp)]
        rounded = (name for name in graph.activations if name in plan.schemes or name in computed)
        owners = tuple((name, plan.owner(name)) for name in rounded if plan.scheme(name))
        self._program = _Program(graph, owners, tuple(plan.by_token.items()), watched)
        self._constants: dict[str, tuple[QuantParams, np.ndarray]] = {}

    def run(self, choice: Choice) -> Arrays:
        """The watched tensors."""
        graph, own = self.plan.graph, self.whole.params
        read = {name for node in graph.live_nodes for name in node.reads if graph.is_constant(name)}
        # Methods move a layer's bias along with its weights, so the two go together.
        as_given = {name for name in read & own.keys() if choice.params.get(name) is own[name]}
        moved = {name for node in graph.live_nodes if as_given & set(node.inputs) for name in node.inputs}
        constants = {name: self._constant(name, choice.params.get(name), name in moved) for name in read}
        live = {owner: own[owner] for _, owner in self._program.owners}
        grids = {name: _grid(choice.params.get(name), np.shape(p.scale)) for name, p in live.items()}
        codebooks = {
            name: (True, chosen)
            if (chosen := choice.params.get(name)) and chosen.scheme == params.scheme
            else (False, params)
            for name, params in live.items()
            if not params.scheme.uniform
        }
        by_token = {name: name in choice.dynamic for name in self.plan.by_token}
        run: Any = _run_in_turn if any_deferred(constants) else _run
        found = run(self._program, constants, _Rounding(grids, codebooks, by_token), self.inputs)
        return dict(zip(self._program.watched, map(np.asarray, found), strict=True))

    @cached_property
    def extremes(self) -> dict[str, Range]:
        """Of every activation in the float model."""
        names = tuple(self.plan.graph.activations)
        found = ((name, np.asarray(x)) for name, x in activations(self.reference, self.inputs, names))
        finite = ((name, x[np.isfinite(x)]) for name, x in found)
        return {name: (float(x.min(initial=0)), float(x.max(initial=0))) for name, x in finite}

    def _constant(self, name: str, params: QuantParams | None, moved: bool) -> Any:
        if isinstance(value := (self._changed if moved else self._float)[name], Deferred):
            return value if params is None else derived(partial(fake_quantize, params), value)
        value = np.asarray(value)
        if params is None:
            return value
        if self._constants.get(name, (None,))[0] is not params:
            # In NumPy where it can be, since JAX would compile a program for each shape.
            grid = (scaling.spread(params.scheme, part, value.shape) for part in _grid(params))
            rounded = (
                on_grid(np, value, *grid) if params.scheme.uniform else decode(params, encode(params, value))
            )
            self._constants[name] = params, np.asarray(rounded)
        return self._constants[name][1]


def _grid(params: QuantParams | None, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """The step, and the lowest and highest multiple of it. A step of 0 leaves values as they are."""
    if params is None or not params.scheme.uniform:
        return np.zeros((3, *(shape or ())), np.float32)
    return np.stack([np.broadcast_to(part, shape or part.shape) for part in plain_grid(params)])


class _Rounding(NamedTuple):
    """One choice for the activations, as data."""

    grids: Arrays
    codebooks: dict[str, tuple[bool, QuantParams]]
    by_token: dict[str, bool]

    def hooks(self, program: _Program, apply: Hook) -> tuple[Callable[[str, Array], Array], Hook]:
        """What rounds a tensor, and what runs a node."""
        owners, dynamic = dict(program.owners), dict(program.dynamic)

        def rounded(name: str, x: Array) -> Array:
            if name not in owners:
                return x
            if owners[name] in self.codebooks:
                chosen, params = self.codebooks[owners[name]]
                x = jnp.where(chosen, decode(params, encode(params, x)), x)
            return _round(x, self.grids[owners[name]])

        def step(node: Node, tensors: Mapping[str, Array]) -> Array:
            read = {name: tensors[name] for name in node.reads}
            if node.name in dynamic:
                x = read[node.inputs[0]]
                read[node.inputs[0]] = jnp.where(self.by_token[node.name], dynamic[node.name].rounded(x), x)
            return rounded(node.output, apply(node, read))

        return rounded, step


# It runs on a few examples, so compiling it would otherwise be most of its cost.
@programs.program(static="program", quick=np.inf)
def _run(program: _Program, constants: Tensors, rounding: _Rounding, inputs: Tensors) -> tuple[Array, ...]:
    rounded, step = rounding.hooks(program, Node.apply)

    def forward(inputs: Tensors) -> Tensors:
        tensors = constants | {name: rounded(name, x) for name, x in inputs.items()}
        return interpret(program.graph.live_nodes, tensors, step)

    return over_batch(program.graph, forward, inputs, program.watched)


def _run_in_turn(program: _Program, constants: Tensors, rounding: _Rounding, inputs: Any) -> list[Array]:
    rounded, step = rounding.hooks(program, apply_alone)
    given = constants | {name: rounded(name, x) for name, x in inputs.items()}
    found = dict(in_turn(program.graph, given, program.watched, step))
    return [found[name] for name in program.watched]


@jax.jit
def _round(x: Array, grid: Array) -> Array:
    step, lowest, highest = (lax.broadcast_to_rank(part, x.ndim) for part in grid)
    return jnp.where(step > 0, on_grid(jnp, jnp.where(jnp.isnan(x), 0, x), step, lowest, highest), x)
