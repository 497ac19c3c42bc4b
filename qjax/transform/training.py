"""`Training`: the user's module, optimizer and loop, with a recipe's quantizers on its products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.devices import check_devices, cpu_barrier
from qjax.errors import QjaxError
from qjax.graph.weights import frozen_by, statistics
from qjax.importers.jaxpr.weights import weight_positions
from qjax.pipeline import prepare
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel
from qjax.recipe import Recipe
from qjax.schemes import Scheme
from qjax.schemes.estimators import straight_through
from qjax.training.backward import other_axes, regrouped
from qjax.training.rules import carrying
from qjax.training.schedules import value_at
from qjax.training.settings import Train
from qjax.training.variables import Offsets, range_offsets
from qjax.transform.calls import traced_call
from qjax.transform.handover import hand_over
from qjax.transform.products import Interpreter, Product, Value
from qjax.transform.quantizers import Bounds, Quantizers, State
from qjax.transform.sites import Matcher, Quantizer, find_sites


class Training:
    """Makes a training function quantization-aware, and its result an exact integer model.

    Args:
        model: the network in inference mode, from `qjax.trace`. The recipe is applied to it, which says
            what each layer's weight and input are rounded to. Its weights do not matter yet.
        recipe: a narrow scheme for `activations` is that of what the layers read; all else keeps 8 bits.
            Of the options in `train`, those about the loop and the optimizer are left to the caller.
        seed: fixes stochastic rounding.
    """

    def __init__(self, model: Model, recipe: Recipe | None = None, seed: int = 0) -> None:
        recipe = Recipe() if recipe is None else recipe
        prepare(model, recipe, seed)  # which checks all three
        if recipe.methods:
            raise QjaxError("Methods change weights after training, and would undo it. Remove them here.")
        self._settings, self._seed = recipe.train or Train(), seed
        self._recipe = _narrow_where_read(recipe).replace(train=None)
        self._sites = find_sites(prepare(model, self._recipe))
        self._quantizers = {own.name: own for site in self._sites for own in (site.x, site.w) if own}
        self._fixed = _fixed_leaves(model, self._settings)

    def init(self, fn: Callable[..., Any], params: Any, *args: Any, **kwargs: Any) -> tuple[Offsets, State]:
        """The ranges, for the optimizer, and the state, from one call of `fn(params, *args, **kwargs)`."""
        state = State(jnp.int32(0), {}, jnp.full(2, -1, jnp.int32))
        quantizers = Quantizers(self._settings, {"scales": {}, "zero_points": {}}, state)
        seen = self._call(fn, (params, args, kwargs), quantizers, starting=True)[1]
        if broken := [name for name in self._quantizers if not np.isfinite(seen[name]).all()]:
            raise QjaxError(f"On these inputs, {broken[0]!r} is not finite before any training.")
        kept = (own for own in self._quantizers.values() if quantizers.rule(own) != "derived")
        state = state._replace(bounds={own.name: seen[own.name] for own in kept})
        learned = (own for own in self._quantizers.values() if quantizers.rule(own) == "learned")
        return range_offsets({own.name: own.scheme.params(*seen[own.name]) for own in learned}), state

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., tuple[Any, State]]:
        """From `fn(params, *args)` to `quantized(params, ranges, state, *args)`, which returns a state too.

        It is differentiable in `params` and `ranges`. To keep moving averages as they are, drop that state.
        """

        def quantized(
            params: Any, ranges: Offsets, state: State, /, *args: Any, **kwargs: Any
        ) -> tuple[Any, State]:
            quantizers = self._at(ranges, state)
            outputs, seen = self._call(fn, (params, args, kwargs), quantizers)
            return outputs, self._advanced(quantizers, seen)

        return quantized

    def trainable(self, params: Any) -> Any:
        """A pytree like `params`, false at batch norms' statistics and frozen weights, for `optax.masked`."""
        leaves, tree = jax.tree.flatten(params)
        free = {position for name, position in weight_positions(params).items() if name not in self._fixed}
        return jax.tree.unflatten(tree, [position in free for position in range(len(leaves))])

    def check(self, state: State) -> None:
        """Raises if training has diverged, naming the step and the first tensor that was not finite."""
        step, index = np.asarray(state.fault).reshape(-1, 2).max(axis=0)
        if step >= 0:
            name = [*map(repr, self._quantizers), "the function's output"][index]
            raise QjaxError(
                f"Training diverged at step {step}: {name} is not finite. Lower the learning rate."
            )

    def finish(self, model: Model, ranges: Offsets, state: State, calibration: Any = None) -> SimulatedModel:
        """The simulation of the trained network, with the learned ranges and the same weight codes.

        Args:
            model: the trained network, traced in inference mode as before.
            calibration: data for the tensors that no product reads, such as the operands of a residual sum.
        """
        quantizers = self._at(ranges, state)
        self.check(state)
        narrowest = min((own.scheme.bits for own in self._quantizers.values()), default=16)
        if (widths := self._settings.widths) is not None and (
            bits := value_at(widths, state.step)
        ) > narrowest:
            raise QjaxError(
                f"At step {state.step}, the schedule of widths is still at {bits:g} bits, and the integer "
                f"model would have {narrowest}. Train on, or let the schedule end sooner."
            )
        sim = hand_over(model, self._recipe, self._sites, quantizers, calibration, self._seed)
        return carrying(sim, self._settings)

    def _at(self, ranges: Offsets, state: State) -> Quantizers:
        if not isinstance(state, State) or not isinstance(ranges, dict):
            raise QjaxError("Pass the ranges and then the state, as Training.init returned them.")
        check_devices(ranges, state)
        return Quantizers(self._settings, ranges, state)

    def _call(
        self, fn: Any, given: Any, quantizers: Quantizers, starting: bool = False
    ) -> tuple[Any, dict[str, Bounds]]:
        """The outputs, and by quantizer the extremes that it saw; or, when `starting`, its first bounds."""
        call = traced_call(fn, *given)
        match, paths = (
            Matcher(self._sites),
            {position: name for name, position in weight_positions(given[0]).items()},
        )

        def run(arrays: list[Any]) -> tuple[list[Any], dict[str, Bounds]]:
            inputs = [
                Value(lax.stop_gradient(x) if paths[i] in self._fixed else x, leaves=frozenset([paths[i]]))
                if i in paths
                else Value(x, live=i >= call.parameters and not _is_key(x))
                for i, x in zip(call.positions, arrays, strict=True)
            ]
            key = jax.random.fold_in(jax.random.key(self._seed), quantizers.state.step)
            interpreter = Interpreter(partial(self._product, match, quantizers, starting), key)
            return [y.array for y in interpreter.run(call.jaxpr, inputs)], interpreter.seen

        results, seen = (jax.jit(run) if starting else run)(call.arrays)
        if match.missed:
            raise QjaxError(
                f"The function never runs the layers {match.missed!r:.200} where they can be quantized. It "
                "must take the pytree that the model was traced with, and a layer cannot be reached inside a "
                "while_loop, a shard_map or a function with a derivative rule of its own."
            )
        outputs = call.finish(results, write_back=not starting)
        floats = [
            y
            for y in jax.tree.leaves(outputs)
            if isinstance(y, Array) and jnp.issubdtype(y.dtype, jnp.floating)
        ]
        total = sum((lax.stop_gradient(y).astype(jnp.float32).sum() for y in floats), jnp.float32(0))
        return outputs, seen | {"": (total, total)}

    def _product(
        self, match: Matcher, quantizers: Quantizers, starting: bool, product: Product, key: Array
    ) -> Any:
        if (site := match(product)) is None:
            return product.finish(product.function(product.x.array, product.w.array)), {}
        layout, keys, seen = product.layout, jax.random.split(key, 3), {}

        def laid_out(
            own: Quantizer, function: Callable[[Array], Array], x: Array, summed: tuple[int, ...]
        ) -> Array:
            """A function of an operand in the layout that its scheme's channels and groups refer to."""
            if own.is_weight:
                return layout.as_stored(function, x)
            return (
                function(x)
                if own.scheme.granularity == "tensor"
                else regrouped(function, x, [other_axes(x, summed), summed])
            )

        def operand(
            own: Quantizer | None, value: Value, summed: tuple[int, ...], key: Array
        ) -> Callable[[], Array]:
            """Looks at an operand, and returns the function that rounds it."""
            if own is None:
                return lambda: value.array
            x = _computed_once(
                jnp.asarray(value.array if value.master is None else value.master, jnp.float32)
            )

            def look(x: Array) -> Array:
                rule, bounds = quantizers.rule(own), (0.0, 0.0)
                if rule != "derived" and (starting or rule == "average"):
                    bounds = quantizers.start(own, x) if starting else own.scheme.observe(x)
                # XLA's minimum may drop a NaN; a sum never does.
                seen[own.name] = bounds[0] + 0 * x.sum(), bounds[1] + 0 * x.sum()
                return x

            laid_out(own, look, lax.stop_gradient(x), summed)
            rounded = partial(quantizers.round, own, key=key, bounds=seen[own.name] if starting else None)
            return lambda: _computed_once(laid_out(own, rounded, x, summed)).astype(value.array.dtype)

        x = operand(site.x, product.x, layout.x_summed, keys[0])
        w = operand(site.w, product.w, layout.w_summed, keys[1])()
        function = self._settings.gradients.product(
            product.function, layout, (bool(site.x), bool(site.w)), keys[2]
        )
        # The backward pass rounds the input again, so that a step keeps no more in memory than a float one.
        return product.finish(jax.checkpoint(lambda: function(x(), w))()), seen

    def _advanced(self, quantizers: Quantizers, seen: dict[str, Bounds]) -> State:
        state, momentum = quantizers.state, self._settings.momentum
        averages = {
            name: jax.tree.map(
                lambda old, new: momentum * old + (1 - momentum) * new, state.bounds[name], seen[name]
            )
            for name, own in self._quantizers.items()
            if quantizers.rule(own) == "average"
        }
        broken = jnp.stack(
            [~jnp.isfinite(seen[name][1] - seen[name][0]).all() for name in (*self._quantizers, "")]
        )
        fault = jnp.stack([state.step, jnp.argmax(broken).astype(jnp.int32)])
        is_first = broken.any() & (state.fault[0] < 0)
        return State(state.step + 1, state.bounds | averages, jnp.where(is_first, fault, state.fault))


@jax.jit  # without it, JAX fails on a NumPy array that `vmap` has mapped
def _computed_once(x: Array) -> Array:
    """XLA would compute it anew in each loop that reads it, such as a transpose."""
    return straight_through(cpu_barrier(lax.stop_gradient(x)), x)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (x.dtype == jnp.uint32 and x.shape[-1:] == (2,))


def _narrow_where_read(recipe: Recipe) -> Recipe:
    """Only what products read is rounded in training, so only that can be narrow afterwards."""
    scheme = recipe.activations
    if not isinstance(scheme, Scheme) or scheme.bits >= 8 or scheme.dynamic:
        return recipe
    reads = scheme if recipe.product_inputs == "auto" else recipe.product_inputs
    return recipe.replace(activations="auto", product_inputs=reads)


def _fixed_leaves(model: Model, settings: Train) -> frozenset[str]:
    """The paths of the batch norms' statistics, and of all that `freeze` matches by path or by layer."""
    fixed = statistics(model.graph) | frozen_by(model.graph, settings.freeze)
    return frozenset(origin.leaf for origin in model.graph.origins if origin.tensor in fixed)
