"""`SimulatedModel`: the integer model's values with a float model's gradients."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.devices import check_devices, cpu_barrier
from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.loops import enclosing_loops
from qjax.graph.op import AccumulatingOp, ForwardingOp
from qjax.graph.shapes import Specs, specs_of
from qjax.promotion import lifted
from qjax.readings import encoding
from qjax.readings.dynamic import execute_dynamic, round_tokens
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.execute import execute_float, execute_integer
from qjax.readings.model import is_float
from qjax.readings.plan import Plan
from qjax.readings.reading import Reading, Tensors, bind, over_batch, unwrap
from qjax.schemes.estimators import Estimator, lsq, straight_through
from qjax.schemes.params import decode, decode_with_gradients, encode


@jax.tree_util.register_pytree_node_class
class SimulatedModel(Reading):
    """A quantized network that can be trained.

    `params` is `{"weights": {tensor: float array}, "ranges": {tensor: QuantParams}}`.
    `original_weights` are the float weights before any rounding method or training, which `diagnose` compares
    with. They are no part of the pytree, nor of a saved file.
    """

    def __init__(
        self, plan: Plan, params: Mapping[str, Any], original_weights: Tensors | None = None
    ) -> None:
        self.plan = plan
        self.params = dict(params)
        self.original_weights = original_weights

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def qparams(self) -> ParamsByTensor:
        """The scale and zero point in force for each quantized tensor."""
        check_devices(self)
        return _qparams(self)

    @property
    def constant_specs(self) -> Specs:
        return specs_of(self.params["weights"])

    def forward(self, inputs: Tensors) -> Tensors:
        return simulate(self, inputs)

    def apply(self, params: Mapping[str, Any], /, *args: Any, key: Array | None = None, **kwargs: Any) -> Any:
        """The outputs with other `params`; differentiable in weights and ranges.

        With a `key`, stochastic schemes round at random. Without, they round as the integer model does.
        """
        check_devices(params, args, kwargs)
        return unwrap(_apply(self.replace(params=params), bind(self.graph, args, kwargs), key))

    def replace(self, *, params: Mapping[str, Any]) -> "SimulatedModel":
        """The same plan with other weights and ranges."""
        structure: Any = jax.tree.structure(self.params)
        if not isinstance(params, Mapping) or jax.tree.structure(dict(params)) != structure:
            raise QjaxError("params must have the structure of sim.params: {'weights': ..., 'ranges': ...}.")
        return SimulatedModel(self.plan, params, self.original_weights)

    def __repr__(self) -> str:
        counts = f"{len(self.graph.live_nodes)} nodes, {len(self.plan.schemes)} quantizers"
        return (
            f"SimulatedModel({list(self.inputs)} -> {list(self.outputs)}, {counts}, {self.plan.target.name})"
        )

    def tree_flatten(self) -> tuple[tuple[Any, ...], Plan]:
        return (self.params,), self.plan

    @classmethod
    def tree_unflatten(cls, plan: Plan, children: tuple[Any, ...]) -> "SimulatedModel":
        return cls(plan, *children)


def in_force(sim: SimulatedModel) -> tuple[Tensors, ParamsByTensor]:
    """Every float constant, and the parameters in force; differentiable."""
    # A model that is closed over must not be constant-folded: that arithmetic differs in the last bit.
    params = lax.optimization_barrier(sim.params)
    with jax.default_matmul_precision("highest"):
        floats = interpret(sim.graph.constant_nodes, params["weights"])
    return floats, encoding.derive_qparams(sim.plan, params["ranges"], floats)


@jax.jit
def _qparams(sim: SimulatedModel) -> ParamsByTensor:
    return in_force(sim)[1]


@jax.jit
def _apply(sim: SimulatedModel, inputs: Tensors, key: Array | None) -> tuple[Array, ...]:
    return over_batch(sim.graph, partial(simulate, sim, key=key), inputs, sim.outputs)


def simulate(
    sim: SimulatedModel, inputs: Tensors, key: Array | None = None, estimator: Estimator = lsq
) -> Tensors:
    """Every tensor's real value: exactly the integer model's, with `estimator`'s gradients."""
    run = _Simulation(sim, key, estimator)
    tensors = run.known | {name: run.both(name, x) for name, x in inputs.items()}
    return {name: both.value for name, both in interpret(sim.graph.live_nodes, tensors, run.step).items()}


class _Both(NamedTuple):
    """A tensor twice: `stored` as the integer model has it, and its real `value` with gradients."""

    stored: Array
    value: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


class _Simulation:
    def __init__(self, sim: SimulatedModel, key: Array | None, estimator: Estimator) -> None:
        self.plan, self.estimator = sim.plan, estimator
        floats, self.qparams = in_force(sim)
        random = sorted(name for name, scheme in self.plan.schemes.items() if scheme.rounding == "stochastic")
        self.keys = {} if key is None else {name: jax.random.fold_in(key, i) for i, name in enumerate(random)}
        self.loops = enclosing_loops(sim.graph.nodes) if self.keys else {}
        self.stored = encoding.encode_constants(self.plan, self.qparams, floats, self.keys)
        self.zero_points = encoding.integer_zero_points(self.qparams)
        self.known = {name: _Both(self.stored.get(name, x), x) for name, x in floats.items()}
        for name in [name for name in self.stored if name in self.qparams]:
            self.known[name] = self.both(name, floats[name], self.stored[name])
        self.constants = encoding.derive_constants(self.plan, self.qparams, self.stored)

    def both(self, name: str, real: Array, codes: Array | None = None, step: Sequence[Array] = ()) -> _Both:
        """If the tensor is quantized, `codes` are its value and `real` carries the gradients."""
        if name not in self.qparams:
            return _Both(lax.stop_gradient(real), real)
        if codes is None:
            key = reduce(jax.random.fold_in, step, self.keys[name]) if name in self.keys else None
            own = self.qparams[name]
            codes = (
                encoding.encode_activation(self.plan, name, own, real)
                if key is None
                else encode(own, real, key)
            )
        # Without the barrier, XLA computes the codes anew in each loop of the backward pass.
        codes = cpu_barrier(codes)
        return _Both(codes, decode_with_gradients(self.qparams[name], codes, real, self.estimator))

    def dynamic(self, node: Node, values: Tensors, stored: Tensors) -> Array:
        x, weight = node.inputs[:2]
        real = node.apply(values | {x: round_tokens(self.plan.dynamic[node.name], values[x])})
        if not self.plan.exact:
            return real
        known = lax.stop_gradient((values, self.qparams.get(weight), stored[weight]))
        return straight_through(execute_dynamic(self.plan, node, *known), real)

    def step(self, node: Node, tensors: Mapping[str, _Both]) -> _Both:
        values = {name: tensors[name].value for name in node.reads}
        stored = {name: tensors[name].stored for name in node.reads}
        loops = self.loops[node.output] if node.output in self.keys else ()
        both = partial(self.both, node.output, step=[tensors[index].value for index in loops])
        if node.name in self.plan.dynamic:
            return both(self.dynamic(node, values, stored))
        if not self.plan.exact or node.name not in self.plan.integer_nodes:
            return both(execute_float(node, values))
        op = node.sized_op(values)
        real = op.surrogate(*(values[name] for name in node.inputs))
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
            return _Both(result, straight_through(exact, real))
        return both(real, None if node.output in self.keys else result)
