"""`SimulatedModel`: the integer model's values with a float model's gradients."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax import sharding
from qjax.devices import check_devices, cpu_barrier
from qjax.errors import QjaxError
from qjax.graph.deferred import any_deferred, kept
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.loops import enclosing_loops
from qjax.graph.op import AccumulatingOp, ForwardingOp, WeightedOp
from qjax.graph.shapes import Specs, specs_of
from qjax.ops.dense import MatMul
from qjax.ops.tokens import RoundTokens
from qjax.programs import program
from qjax.promotion import lifted
from qjax.readings import encoding, streamed
from qjax.readings.dynamic import execute_dynamic
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.execute import execute_float, execute_integer
from qjax.readings.model import Model, apply_precisely, is_float, without_gradients
from qjax.readings.plan import Plan
from qjax.readings.reading import Reading, Tensors, bind, over_batch, unwrap
from qjax.readings.weight_only import execute_on_codes, weight_read_as_codes
from qjax.schemes import QuantParams
from qjax.schemes.estimators import Estimator, lsq, straight_through
from qjax.schemes.params import decode, encode, steps_of, steps_with_gradients
from qjax.schemes.widths import finer

Extremes = dict[str, tuple[Array, Array]]


class Rules(NamedTuple):
    """How a simulation is differentiated. The options of `Train` decide it, in `training/rules.py`.

    Attributes:
        frozen: the stored weights that get no gradient.
        ranges: by tensor, "learned", "derived", "average" or "fixed". Only the first kind gets gradients.
        product: stands in for a product's float form: `product(node, form, key, *inputs)`.
        bits: the least width of any quantizer. Only the float simulation can take one.
    """

    estimator: Estimator = lsq
    frozen: frozenset[str] = frozenset()
    ranges: Mapping[str, str] = MappingProxyType({})
    product: Callable[..., Array] | None = None
    bits: Array | float | None = None

    def ranges_that_are(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.ranges.items() if kind in kinds]

    @property
    def unlearned(self) -> set[str]:
        return set(self.ranges_that_are("derived", "average", "fixed"))


@jax.tree_util.register_pytree_node_class
class SimulatedModel(Reading):
    """A quantized network that can be trained, from `quantize`. It is called as every `Reading` is.

    Its values are exactly the integer model's, and its gradients are those of the float ops, with an
    estimator in place of each rounding.
    """

    def __init__(
        self, plan: Plan, params: Mapping[str, Any], original_weights: Tensors | None = None
    ) -> None:
        self.plan = plan
        self.stored = dict(params)  # some weights may still be on disk, or packed
        # The float weights before any rounding method or training. They are in no pytree and in no file.
        self.original_weights = original_weights
        self._seen: Extremes | None = None

    @property
    def params(self) -> dict[str, Any]:
        """`{"weights": {tensor: float array}, "ranges": {tensor: QuantParams}}`."""
        self.stored.update({part: kept(own) for part, own in self.stored.items() if part == "weights"})
        return self.stored

    @params.setter
    def params(self, params: dict[str, Any]) -> None:
        self.stored = params

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def qparams(self) -> ParamsByTensor:
        """The scale and zero point in force for each quantized tensor."""
        if any_deferred(self.stored["weights"]):
            return streamed.in_force(self.plan, self.stored["ranges"], unquantized(self))
        check_devices(self)
        return encoding.with_schemes(self.plan, _qparams(self))

    @property
    def constant_specs(self) -> Specs:
        return specs_of(self.stored["weights"])

    def forward(self, inputs: Tensors) -> Tensors:
        # Whoever moves the leaves of the model itself bypasses `replace`, so derived ranges have to learn.
        rules = self.rules()
        ranges = {name: kind for name, kind in rules.ranges.items() if kind != "derived"}
        return simulate(self, inputs, rules=rules._replace(ranges=ranges))

    def rules(self, step: Array | int = 0) -> Rules:
        return resolve_name("qjax.training.rules:rules_of")(self.plan, step)  # training lies above

    def apply(
        self,
        params: Mapping[str, Any],
        /,
        *args: Any,
        key: Array | None = None,
        estimator: Any = None,
        step: Array | int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs `replace(params=params)`, and is differentiable as the recipe's `train` options say.

        Args:
            params: A pytree like `self.params`.
            *args: The inputs by position.
            key: Makes stochastic schemes round at random, those of gradients too. Without it, they round to
                the nearest code, as the integer model does.
            estimator: Replaces the recipe's. It is a name, `{name: options}` or a function of a `Rounded`.
            step: The step for an estimator that follows a schedule. It defaults to 0, and may be traced.
            **kwargs: The inputs by name.

        Returns:
            The output, or a tuple of several.
        """
        check_devices(params, args, kwargs)
        options = {"estimator": estimator, "step": step}
        if not (args and isinstance(args[0], Mapping)):  # an input may have the name of an option
            kwargs |= {name: options.pop(name) for name in self.inputs[len(args) :] if name in options}
        sim, estimator, step = self.replace(params=params), options.get("estimator"), options.get("step")
        if estimator is not None:
            plan = resolve_name("qjax.training.rules:with_estimator")(self.plan, estimator)
            sim = SimulatedModel(plan, sim.params)
        return unwrap(_apply(sim, bind(self.graph, args, kwargs), key, 0 if step is None else step))

    def trainable(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Says which weights and ranges an optimizer should change. It serves as the `mask` of one.

        Args:
            params: A pytree like `self.params`.

        Returns:
            A pytree of the same structure, which is false where `apply` gives no gradient.
        """
        rules, (weights, ranges) = self.rules(), map(self._checked(params).get, ("weights", "ranges"))
        unlearned = rules.unlearned
        return {
            "weights": {name: is_float(w) and name not in rules.frozen for name, w in weights.items()},
            "ranges": {
                name: QuantParams.tree_unflatten(own.scheme, [name not in unlearned] * 2)
                for name, own in ranges.items()
            },
        }

    def replace(self, *, params: Mapping[str, Any]) -> "SimulatedModel":
        """Gives the same quantizers other weights and ranges.

        A derived range is found anew where the extremes of its weights are not this model's. Elsewhere it
        stays, since a search or a rounding method may have chosen it.

        Args:
            params: A pytree like `self.params`.

        Returns:
            A new simulation.
        """
        params = self._checked(params)
        if before := self._extremes():
            params["ranges"] = params["ranges"] | _derived(SimulatedModel(self.plan, params), before)
        return SimulatedModel(self.plan, params, self.original_weights)

    def _extremes(self) -> Extremes:
        """Found once and outside any trace: a loop need not hold these weights, and may donate them."""
        if self._seen is None:
            names = tuple(self.rules().ranges_that_are("derived"))
            if names and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
                return _observe(self, names)
            with jax.core.eval_context():
                self._seen = _observe(self, names) if names else {}
        return self._seen

    def _checked(self, params: Mapping[str, Any]) -> Any:
        structure: Any = jax.tree.structure(self.params)
        if not isinstance(params, Mapping) or jax.tree.structure(dict(params)) != structure:
            raise QjaxError("params must have the structure of sim.params: {'weights': ..., 'ranges': ...}.")
        return dict(params)

    def _with_graph(self, graph: Graph) -> "SimulatedModel":
        return SimulatedModel(self.plan.replace(graph=graph), self.stored, self.original_weights)

    def _as_data(self) -> "SimulatedModel":
        plan = self.plan._as_data()
        return SimulatedModel(plan, self.params | {"ranges": encoding.as_in(plan, self.params["ranges"])})

    def __repr__(self) -> str:
        counts = f"{len(self.graph.live_nodes)} nodes, {len(self.plan.schemes)} quantizers"
        return (
            f"SimulatedModel({list(self.inputs)} -> {list(self.outputs)}, {counts}, {self.plan.target.name})"
        )

    def tree_flatten(self) -> tuple[tuple[Any, ...], Plan]:
        return (self.stored | {"weights": kept(self.stored["weights"])},), self.plan

    @classmethod
    def tree_unflatten(cls, plan: Plan, children: tuple[Any, ...]) -> "SimulatedModel":
        return cls(plan, *children)


def unquantized(sim: SimulatedModel) -> Model:
    """Its graph and its weights, with no quantizer."""
    return Model(sim.graph, sim.stored["weights"])


def in_force(sim: SimulatedModel) -> tuple[Tensors, ParamsByTensor]:
    """Every float constant, and the parameters in force; differentiable."""
    # A model that is closed over must not be constant-folded: that arithmetic differs in the last bit.
    params = lax.optimization_barrier(sim.params)
    floats = _constants(sim.graph, params["weights"])
    return floats, encoding.derive_qparams(sim.plan, params["ranges"], floats)


def _constants(graph: Graph, weights: Tensors) -> Tensors:
    return interpret(graph.constant_nodes, weights, apply_precisely)


@program(shared=True)
def _qparams(sim: SimulatedModel) -> ParamsByTensor:
    return in_force(sim)[1]


@program(static="names", shared=True)
def _observe(sim: SimulatedModel, names: tuple[str, ...]) -> Extremes:
    weights = lax.optimization_barrier(lax.stop_gradient(sim.params["weights"]))
    floats = _constants(sim.graph, weights)
    return {name: sim.plan.schemes[name].observe(floats[name]) for name in names}


@program
def _derived(sim: SimulatedModel, before: Extremes) -> ParamsByTensor:
    ranges = {}
    for name, (lo, hi) in _observe(sim, tuple(before)).items():
        stays = partial(jnp.where, (lo == before[name][0]) & (hi == before[name][1]))
        given = sim.params["ranges"][name]
        ranges[name] = jax.tree.map(stays, given, given.scheme.params(lo, hi))
    return ranges


@program(shared=True)
def _apply(sim: SimulatedModel, inputs: Tensors, key: Array | None, step: Array | int) -> tuple[Array, ...]:
    return over_batch(sim.graph, partial(simulate, sim, key=key, rules=sim.rules(step)), inputs, sim.outputs)


def unrounded(tensor: str) -> str:
    """The name under which `simulate` gives a tensor as it reaches its quantizer."""
    return f"{tensor}:unrounded"


def simulate(
    sim: SimulatedModel,
    inputs: Tensors,
    key: Array | None = None,
    rules: Rules | None = None,
    watched: Collection[str] = (),
) -> Tensors:
    """Every tensor's real value: exactly the integer model's. Those `watched` also come `unrounded`."""
    run = _Simulation(sim, key, rules or Rules(), bool(watched))
    tensors = run.known | {name: run.both(name, x) for name, x in inputs.items()}
    tensors = interpret(sim.graph.live_nodes, tensors, run.step)
    values = {name: both.value for name, both in tensors.items()}
    return values | {unrounded(name): tensors[name].unrounded for name in watched}


class _Both(NamedTuple):
    """A tensor twice: `stored` as the integer model has it, and its real `value` with gradients."""

    stored: Array
    value: Array
    unrounded: Any  # None unless someone watches, since a loop would have to carry it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


class _Simulation:
    def __init__(self, sim: SimulatedModel, key: Array | None, rules: Rules, is_watched: bool) -> None:
        self.plan, self.rules, self.is_watched = sim.plan, rules, is_watched
        params = {
            "weights": without_gradients(sim.params["weights"], rules.frozen),
            "ranges": without_gradients(sim.params["ranges"], rules.unlearned),
        }
        floats, self.qparams = sharding.keep_whole(in_force(SimulatedModel(sim.plan, params)))
        random = sorted(name for name, scheme in self.plan.schemes.items() if scheme.rounding == "stochastic")
        self.products = [
            n.name for n in sim.graph.live_nodes if rules.product and isinstance(n.op, WeightedOp | MatMul)
        ]
        # A tensor's key goes by its name, and that of a product's backward pass by its node's in a tuple.
        users: list[Any] = [*random, *((name,) for name in self.products)]
        users += [
            (name, "tokens") for name, own in self.plan.token_schemes.items() if own.rounding == "stochastic"
        ]
        self.keys = {} if key is None else {user: jax.random.fold_in(key, i) for i, user in enumerate(users)}
        self.loops = enclosing_loops(sim.graph.nodes) if self.keys else {}
        self.stored = encoding.encode_constants(self.plan, self.qparams, floats, self.keys)
        self.zero_points = encoding.integer_zero_points(self.qparams)
        self.known = {name: self.pair(self.stored.get(name, x), x, x) for name, x in floats.items()}
        for name in [name for name in self.stored if name in self.qparams]:
            self.known[name] = self.both(name, floats[name], self.stored[name])
        self.constants = encoding.derive_constants(self.plan, self.qparams, self.stored)

    def pair(self, stored: Array, value: Array, real: Array) -> _Both:
        return _Both(stored, value, lax.stop_gradient(real) if self.is_watched else None)

    def key(self, user: Any, step: Sequence[Array]) -> Array | None:
        return reduce(jax.random.fold_in, step, self.keys[user]) if user in self.keys else None

    def both(self, name: str, real: Array, codes: Array | None = None, step: Sequence[Array] = ()) -> _Both:
        """If the tensor is quantized, `codes` are its value and `real` carries the gradients."""
        if (params := self.qparams.get(name)) is None:
            return self.pair(lax.stop_gradient(real), real, real)
        if codes is None and (key := self.key(name, step)) is not None:
            codes = encode(params, real, key)
        codes = encoding.encode_activation(self.plan, name, params, real) if codes is None else codes
        # Without the barrier, XLA computes the codes anew in each loop of the backward pass.
        codes = cpu_barrier(codes)
        steps = steps_of(params, codes)
        if self.rules.bits is not None:
            steps = finer(lax.stop_gradient(params), real, steps, self.rules.bits)
        # A range that follows the weights has nothing to learn from those beyond it, and they must stay free.
        clips = self.rules.ranges.get(name) != "derived"
        return self.pair(codes, steps_with_gradients(params, steps, real, self.rules.estimator, clips), real)

    def surrogate(self, node: Node, values: Tensors, step: Sequence[Array]) -> Array:
        form, inputs = node.sized_op(values).surrogate, (values[name] for name in node.inputs)
        if self.rules.product and node.name in self.products:
            return self.rules.product(node, form, self.key((node.name,), step), *inputs)
        return form(*inputs)

    def dynamic(self, node: Node, values: Tensors, stored: Tensors, step: Sequence[Array]) -> Array:
        x, key = node.inputs[0], self.key((node.name, "tokens"), step)
        tokens = self.plan.by_token[node.name].with_gradients(
            values[x], self.rules.bits, self.rules.estimator, key
        )
        real = node.clipped(self.surrogate(node, values | {x: tokens}, step))
        if not self.plan.exact or key is not None:  # the integer form does not round at random
            return real
        if isinstance(node.op, RoundTokens):
            return straight_through(execute_float(node, lax.stop_gradient(values)), real)
        weight = node.inputs[1]
        known = lax.stop_gradient((values, self.qparams.get(weight), stored[weight]))
        return straight_through(execute_dynamic(self.plan, node, *known), real)

    def step(self, node: Node, tensors: Mapping[str, _Both]) -> _Both:
        values = {name: tensors[name].value for name in node.reads}
        stored = {name: tensors[name].stored for name in node.reads}
        step = [tensors[index].value for index in self.loops.get(node.output, ()) if index in tensors]
        both = partial(self.both, node.output, step=step)
        if node.name in self.plan.by_token:
            return both(self.dynamic(node, values, stored, step))
        if not self.plan.exact or node.name not in self.plan.integer_nodes:
            result = execute_float(node, values)
            if self.rules.bits is None and (coded := weight_read_as_codes(self.plan, node, stored)):
                others = (values[name] for name in node.inputs if name != coded)
                weight = self.qparams[coded], self.zero_points.get(coded), stored[coded]
                fixed: Any = lax.stop_gradient((*weight, *others))
                result = straight_through(execute_on_codes(node, *fixed), result)
            # The value is at full precision, so a faster backward pass needs a product of its own.
            is_fast = jax.config.jax_default_matmul_precision and isinstance(node.op, WeightedOp | MatMul)
            if node.name in self.products or (is_fast and is_float(result)):
                result = straight_through(result, node.clipped(self.surrogate(node, values, step)))
            return both(result)

        op, real = node.sized_op(values), self.surrogate(node, values, step)
        with jax.enable_x64(True):
            result, accumulator = execute_integer(
                self.plan, node, self.constants[node.name], self.zero_points, stored
            )
            if accumulator is not None:
                accumulator = accumulator.astype(jnp.float32)
        if accumulator is not None and isinstance(op, AccumulatingOp):
            # The clip mask and the scale's gradient come from here, so the float product is never run.
            known = lax.stop_gradient(encoding.operands(self.plan, node, self.qparams, stored))
            unit = lifted(op.unit(self.plan.site(node), known), accumulator.ndim)
            real = straight_through(accumulator * unit, real)
        real = node.clipped(real)
        if node.output not in self.qparams:
            return both(straight_through(result, real) if is_float(result) else result)
        if isinstance(op, ForwardingOp) and node.output in self.plan.shared:
            result = cpu_barrier(result)
            exact = decode(lax.stop_gradient(self.qparams[node.output]), result)
            return self.pair(result, straight_through(exact, real), real)
        return both(real, None if node.output in self.keys else result)
