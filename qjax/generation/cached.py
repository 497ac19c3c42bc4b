"""Runs any reading on its newest tokens, with the keys and values of the earlier ones in buffers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.generation.layout import Layout, NoCache, Place
from qjax.graph.graph import Node
from qjax.graph.interpreter import Hook, interpret
from qjax.programs import program
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model, constant_values
from qjax.readings.reading import Reading, Tensors
from qjax.readings.simulated import Rules, SimulatedModel, _Simulation
from qjax.schemes.packed import Packed, unpacked

Held = dict[str, Any]  # tensors as a reading holds them: floats, codes, or both
# One call makes up to so many tokens in all, since handing a small model to XLA takes a fifth of a step.
_TOKENS_A_CALL = 16


class Scores(NamedTuple):
    """`[batch, vocabulary]` twice: as the model stores them, and as real values."""

    stored: Any
    real: Any


class Machine(NamedTuple):
    """A reading, taken apart so that it can run one node at a time."""

    constants: Held
    hold: Callable[[str, Array], Any]
    hook: Hook
    scores: Callable[[str, Any], Scores]

    @staticmethod
    def of(model: Reading) -> "Machine":
        if isinstance(model, IntegerModel):
            return Machine(
                model.weights,
                model._encode,
                model.execute_node,
                lambda name, x: Scores(x, model.real_values({name: x})[name]),
            )
        if isinstance(model, SimulatedModel):
            run = _Simulation(model, None, Rules(), False)
            return Machine(run.known, run.both, run.step, lambda _, x: Scores(x.stored, x.value))
        assert isinstance(model, Model)
        return Machine(constant_values(model), lambda _, x: x, Node.apply, lambda _, x: Scores(x, x))

    def run(self, nodes: tuple[Node, ...], inputs: Tensors) -> Held:
        held = {name: self.hold(name, x) for name, x in inputs.items()}
        return interpret(nodes, self.constants | held, self.hook)


@program(static=("nodes", "names"))
def held_tensors(model: Reading, nodes: tuple[Node, ...], names: tuple[str, ...], inputs: Tensors) -> Held:
    tensors = Machine.of(model).run(nodes, inputs)
    return {name: tensors[name] for name in names}


def fixed_tensors(model: Reading, layout: Layout, inputs: Tensors, prompt: int) -> Held:
    """The masks, and all else that the steps read beside weights. The masks are checked to be causal."""
    read = {name for step in layout.steps for name in step.node.inputs if not model.graph.is_constant(name)}
    names = (read - layout.rows.keys()) | {name for name, _, _ in layout.masks}
    fixed = held_tensors(model, layout.fixed, tuple(sorted(names)), inputs)
    for name, keys, rows in layout.masks:
        if not _is_causal(np.asarray(jax.tree.leaves(fixed[name])[0]), keys, rows, layout.length, prompt):
            raise NoCache(f"the mask {name!r} is not causal")
    return fixed


def _is_causal(mask: np.ndarray, keys: int, rows: Place, length: int, prompt: int) -> bool:
    """A row that keeps no key averages them all. Padding may do that, since no other row looks at it."""
    mask = mask.reshape((1,) * max(-keys - mask.ndim, -rows.axis - mask.ndim) + mask.shape) != 0
    if mask.shape[keys] != length or mask.shape[rows.axis] == 1:
        return False
    mask = np.moveaxis(mask, (rows.axis, keys), (-2, -1))
    mask = mask.reshape(-1, length, mask.shape[-2] // (rows.outer * length), length).swapaxes(1, 2)
    empty = ~mask.any(-1)
    return not (np.triu(mask, 1).any() or (empty & mask.any(-2)).any() or empty[..., prompt - 1 :].any())


@program(static="layout", donated="cache")
def advance(
    model: Reading, layout: Layout, fixed: Held, cache: Held, ids: Array, start: Array
) -> tuple[Scores, Held]:
    """The scores after the last of `ids [batch, new]`, which stand from `start` on; and the cache with them.

    The cache has a buffer for each product of attention, or is empty at first.
    """
    machine, new, cache = Machine.of(model), ids.shape[1], dict(cache)
    tensors = machine.constants | fixed | {layout.ids: machine.hold(layout.ids, ids)}

    def count(name: str) -> int:
        return new if name in layout.remembered or name == layout.ids else 1

    def rows(name: str, place: Place, wanted: int) -> Any:
        if name in layout.rows:
            return _take(tensors[name], place, count(name), count(name) - wanted, wanted)
        return _take(tensors[name], place, layout.length, start + new - wanted, wanted)

    for node, places, cached in layout.steps:
        wanted = count(node.output)
        inputs = {x: rows(x, places[x], wanted) if x in places else tensors[x] for x in node.inputs}
        if cached:
            write = partial(_write, layout.rows[cached], layout.length, new, start)
            before = [cache[node.name]] if node.name in cache else []
            inputs[cached] = cache[node.name] = jax.tree.map(write, tensors[cached], *before)
        with jax.named_scope(node.name):
            tensors[node.output] = machine.hook(layout.for_rows(node, wanted), inputs)
    return _column(machine.scores(layout.output, tensors[layout.output]), -1), cache


@program(static="layout", donated="cache")
def follow(
    model: Reading,
    layout: Layout,
    fixed: Held,
    cache: Held,
    ids: Array,
    start: Array,
    most: int,
    stops: Array,
) -> tuple[Array, Scores, Held]:
    """Advances by `ids [batch, 1]`, and then by each most likely token, until a row chooses a stop.

    `stops [vocabulary]` is true at those tokens.
    Returns the number of steps, from 1 to `most`; scores that begin with theirs on a new axis; the cache.
    """
    room = max(_TOKENS_A_CALL // len(ids), 1)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, scores, cache, tokens = state
        newest, cache = advance(model, layout, fixed, cache, tokens.astype(ids.dtype), start + done)
        scores = jax.tree.map(lambda earlier, x: earlier.at[done].set(x), scores, newest)
        return done + 1, scores, cache, newest.real.argmax(-1, keepdims=True).astype(jnp.int32)

    def goes_on(state: tuple[Any, ...]) -> Array:
        done, *_, tokens = state
        return (done == 0) | (done < jnp.minimum(most, room)) & ~stops[tokens].any()

    specs, _ = advance.eval_shape(model, layout, fixed, cache, ids, start)
    empty = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), specs)
    return lax.while_loop(goes_on, step, (jnp.int32(0), empty, cache, ids.astype(jnp.int32)))[:3]


@program(static="output")
def scores_at(model: Reading, output: str, inputs: Tensors, position: Array) -> Scores:
    """With no cache."""
    machine = Machine.of(model)
    return _column(machine.scores(output, machine.run(model.graph.live_nodes, inputs)[output]), position)


def _column(scores: Scores, position: Array | int) -> Scores:
    return Scores(*(x[:, position] for x in scores))


def _take(held: Any, place: Place, length: int, start: Array | int, count: int) -> Any:
    def take(x: Array | Packed) -> Array:
        rows = unpacked(x).reshape(place.blocks(x.shape), length, -1)
        return lax.dynamic_slice_in_dim(rows, start, count, 1).reshape(place.resized(x.shape, length, count))

    return held if count == length else jax.tree.map(take, held, is_leaf=lambda x: isinstance(x, Packed))


def _write(
    place: Place, length: int, count: int, start: Array, x: Array, buffer: Array | None = None
) -> Array:
    shape, blocks = place.resized(x.shape, count, length), place.blocks(x.shape)
    rows = (jnp.zeros(shape, x.dtype) if buffer is None else buffer).reshape(blocks, length, -1)
    return lax.dynamic_update_slice_in_dim(rows, x.reshape(blocks, count, -1), start, 1).reshape(shape)


def check_prefixes(short: Mapping[str, Any], full: Mapping[str, Any]) -> None:
    """Fixed tensors stand for those of a shorter text only if they begin with them."""
    for name in short:
        for part, whole in zip(
            *(jax.tree.leaves(jax.device_get(x[name])) for x in (short, full)), strict=True
        ):
            start = whole[tuple(map(slice, part.shape))]
            if start.shape != part.shape or not np.allclose(start, part, atol=1e-6, equal_nan=True):
                raise NoCache(f"{name!r} changes with the length of the text")
