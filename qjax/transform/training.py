"""`Training`: the user's module, optimizer and loop, with a recipe's quantizers on its products."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.devices import check_devices, cpu_barrier
from qjax.errors import QjaxError, warn
from qjax.graph.weights import matches
from qjax.importers.jaxpr.weights import weight_positions
from qjax.pipeline import prepare
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel
from qjax.recipe import Recipe
from qjax.recipe.checks import leftover_weights
from qjax.schemes import Scheme
from qjax.schemes.estimators import straight_through
from qjax.training.backward import other_axes, regrouped
from qjax.training.rules import carrying
from qjax.training.schedules import value_at
from qjax.training.settings import Train
from qjax.training.variables import Offsets, range_offsets
from qjax.transform.calls import traced_call
from qjax.transform.checks import check_codes_stay, check_recipe, fixed_leaves, untrained_narrow
from qjax.transform.handover import hand_over
from qjax.transform.products import Interpreter, Product, Value
from qjax.transform.quantizers import Bounds, Quantizers, TrainingState
from qjax.transform.sites import Matcher, Quantizer, find_sites


class Training:
    """Makes a training function of your own quantization-aware, and its result an exact integer model.

    Args:
        model: The network in inference mode, from `trace`. The recipe is applied to it, which says what each
            layer's weight and input are rounded to. Its weights do not matter yet.
        recipe: A narrow scheme for `activations` is that of what the layers read, and all else keeps 8 bits.
            Of the options in `train`, those about the loop and the optimizer are left to the caller.
        seed: Fixes stochastic rounding.
    """

    def __init__(self, model: Model, recipe: Recipe | None = None, seed: int = 0) -> None:
        recipe = Recipe() if recipe is None else recipe
        prepare(model, recipe, seed)  # which checks all three
        check_recipe(recipe)
        self._settings, self._seed = recipe.train or Train(), seed
        self._recipe = _narrow_where_read(recipe).replace(train=None)
        task = prepare(model, self._recipe)
        self._sites = find_sites(task)
        check_codes_stay(task, self._sites)
        self._quantizers = {own.name: own for site in self._sites for own in (site.x, site.w) if own}
        self._leaves = {origin.leaf for origin in model.graph.origins}
        self._fixed = fixed_leaves(model.graph, self._settings.freeze)
        floats = leftover_weights(self._recipe, task.model, task.plan)
        for message in filter(None, (floats, untrained_narrow(task, self._sites))):
            warn(message)

    def init(
        self, fn: Callable[..., Any], params: Any, *args: Any, **kwargs: Any
    ) -> tuple[Offsets, TrainingState]:
        """Finds the first ranges, from one call of `fn(params, *args, **kwargs)`.

        Args:
            fn: The training function.
            params: The pytree that the model was traced with.
            *args: The function's other arguments, among them a batch of examples.
            **kwargs: Its arguments by name.

        Returns:
            The pair `(ranges, state)`. The ranges are a pytree of arrays for your optimizer to learn. No
            optimizer should see the state.
        """
        state = TrainingState(jnp.int32(0), {}, jnp.full(2, -1, jnp.int32))
        quantizers = Quantizers(self._settings, {"scales": {}, "zero_points": {}}, state)
        seen = self._call(fn, (params, args, kwargs), quantizers, starting=True)[1]
        if broken := [name for name in self._quantizers if not np.isfinite(seen[name]).all()]:
            raise QjaxError(f"On these inputs, {broken[0]!r} is not finite before any training.")
        kept = (own for own in self._quantizers.values() if quantizers.rule(own) != "derived")
        state = state._replace(bounds={own.name: seen[own.name] for own in kept})
        learned = self._learned(quantizers)
        return range_offsets({own.name: own.scheme.params(*seen[own.name]) for own in learned}), state

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., tuple[Any, TrainingState]]:
        """Rounds the operands of a function's matrix products and convolutions.

        Args:
            fn: A function `fn(params, *args, **kwargs)`, for training or for evaluation.

        Returns:
            A function `quantized(params, ranges, state, *args, **kwargs)`, which gives the pair of `fn`'s
            result and the next state. It is differentiable in `params` and `ranges`. To keep moving averages
            as they are, drop that state.
        """

        def quantized(
            params: Any, ranges: Offsets, state: TrainingState, /, *args: Any, **kwargs: Any
        ) -> tuple[Any, TrainingState]:
            quantizers = self._at(ranges, state)
            outputs, seen = self._call(fn, (params, args, kwargs), quantizers)
            return outputs, self._advanced(quantizers, seen)

        return quantized

    def trainable(self, params: Any) -> Any:
        """Says which parameters an optimizer should change, for `optax.masked`.

        Args:
            params: The pytree that the model was traced with.

        Returns:
            A pytree of the same structure, which is false at batch norms' statistics and at frozen weights.
        """
        leaves, tree = jax.tree.flatten(params)
        positions = weight_positions(params)
        if self._fixed and self._leaves.isdisjoint(positions):
            raise QjaxError(
                f"This pytree has none of the model's paths, such as {min(self._leaves)!r}. Pass the one "
                "that was traced, and take the part of the mask that you need."
            )
        free = {position for name, position in positions.items() if not self._is_fixed(name)}
        return jax.tree.unflatten(tree, [position in free for position in range(len(leaves))])

    def check(self, state: TrainingState) -> None:
        """Stops a run that has diverged. It waits for the device.

        Args:
            state: The latest state.

        Raises:
            QjaxError: If a value was not finite. It names the step and the first such tensor or range.
        """
        # Under `vmap` there is one for each run.
        if faults := [fault for fault in np.asarray(state.fault).reshape(-1, 2).tolist() if fault[0] >= 0]:
            step, index = min(faults)
            names = (what for name in self._quantizers for what in (repr(name), f"the range of {name!r}"))
            raise _diverged(step, [*names, "the function's output"][index])

    def finish(
        self, model: Model, ranges: Offsets, state: TrainingState, calibration: Any = None
    ) -> SimulatedModel:
        """Hands the trained network over to a simulation, with the learned ranges and the same weight codes.

        Args:
            model: The trained network, traced in inference mode as before.
            ranges: The ranges as your optimizer left them.
            state: The latest state.
            calibration: Data for the tensors that no product reads, such as the operands of a residual sum.

        Returns:
            The simulation, which `lower` turns into an integer model.
        """
        quantizers = self._at(ranges, state)
        self.check(state)
        for name in self._quantizers:  # no call has seen the last update
            if not _is_finite_range(ranges, name):
                raise _diverged(int(state.step), f"the range of {name!r}")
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

    def _at(self, ranges: Offsets, state: TrainingState) -> Quantizers:
        if not isinstance(state, TrainingState) or not isinstance(ranges, dict):
            raise QjaxError("Pass the ranges and then the state, as Training.init returned them.")
        check_devices(ranges, state)
        quantizers = Quantizers(self._settings, ranges, state)
        # A range that is missing would stay at its start, and one too many would never be used.
        if {*ranges.get("scales", [""])} != {own.name for own in self._learned(quantizers)}:
            raise QjaxError("These are not the ranges of this Training. Pass those that its init returned.")
        return quantizers

    def _is_fixed(self, path: str) -> bool:
        """A parameter that tracing computed into another has no place in the graph, but has its path."""
        return path in self._fixed or any(matches(path, glob) for glob in self._settings.freeze)

    def _learned(self, quantizers: Quantizers) -> list[Quantizer]:
        """A frozen weight's range stays where it started, and so its codes do."""
        frozen = {site.w for site in self._sites if site.leaves and site.leaves <= self._fixed}
        return [
            own
            for own in self._quantizers.values()
            if quantizers.rule(own) == "learned" and own not in frozen
        ]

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
                Value(lax.stop_gradient(x) if self._is_fixed(paths[i]) else x, leaves=frozenset([paths[i]]))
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
                "must take the pytree that the model was traced with, and then the examples. A layer cannot "
                "be reached inside a while_loop, a shard_map or a function with a derivative rule of its own."
            )
        if match.surplus:
            raise QjaxError(
                f"The function has more products of two activations than the model, so {match.surplus[0]!r} "
                "cannot be told from the others. Compute a loss or a teacher outside the wrapped function."
            )
        outputs = call.finish(results, write_back=not starting)
        floats = [
            y
            for y in jax.tree.leaves(outputs)
            if isinstance(y, Array) and jnp.issubdtype(y.dtype, jnp.floating)
        ]
        # Minus infinity is what masked logits are made of.
        sound = jnp.array([(y.astype(jnp.float32) < jnp.inf).all() for y in floats], bool).all()
        total = jnp.where(sound, jnp.float32(0), jnp.nan)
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
                rule = quantizers.rule(own)
                bounds: tuple[Any, Any] = 0.0, 0.0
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

    def _advanced(self, quantizers: Quantizers, seen: dict[str, Bounds]) -> TrainingState:
        state, momentum = quantizers.state, self._settings.momentum
        averages = {
            name: jax.tree.map(
                lambda old, new: momentum * old + (1 - momentum) * new, state.bounds[name], seen[name]
            )
            for name, own in self._quantizers.items()
            if quantizers.rule(own) == "average"
        }
        finite = {name: jnp.isfinite(hi - lo).all() for name, (lo, hi) in seen.items()}
        pairs = ((finite[name], _is_finite_range(quantizers.offsets, name)) for name in self._quantizers)
        broken = ~jnp.stack([*chain(*pairs), finite[""]])
        fault = jnp.stack([state.step, jnp.argmax(broken).astype(jnp.int32)])
        is_first = broken.any() & (state.fault[0] < 0)
        return TrainingState(state.step + 1, state.bounds | averages, jnp.where(is_first, fault, state.fault))


def _diverged(step: int, what: str) -> QjaxError:
    return QjaxError(f"Training diverged at step {step}: {what} is not finite. Lower the learning rate.")


def _is_finite_range(ranges: Offsets, name: str) -> Array:
    scale, zero_point = (ranges[kind].get(name, 0.0) for kind in ("scales", "zero_points"))
    return jnp.isfinite(jnp.exp(scale)).all() & jnp.isfinite(zero_point).all()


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
