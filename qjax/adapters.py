"""LoRA on a packed base."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.errors import QjaxError, unknown
from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.interpreter import interpret
from qjax.graph.op import WeightedOp
from qjax.graph.shapes import Specs
from qjax.graph.weights import matches
from qjax.ops.arithmetic import Add
from qjax.ops.dense import Dense
from qjax.passes.tidy import rebuild
from qjax.readings.encoding import integer_zero_points
from qjax.readings.integer import IntegerModel, pack_weights
from qjax.readings.lowering import check_finite
from qjax.readings.model import Model
from qjax.readings.reading import Reading, Tensors
from qjax.schemes import Scheme
from qjax.schemes.params import encode
from qjax.storage.dequantize import float_model


def lora(
    base: IntegerModel,
    layers: str | Iterable[str] = "*",
    rank: int = 8,
    alpha: float | None = None,
    seed: int = 0,
) -> "Adapted":
    """Puts low-rank adapters beside the layers of a weight-only integer model.

    Each such layer computes `layer(x) + (alpha / rank) · x · a · b`. This is LoRA (Hu et al. 2021, arXiv
    2106.09685) on a packed base, as in QLoRA (Dettmers et al. 2023, arXiv 2305.14314).

    Args:
        base: An integer model with float activations. Its codes never change.
        layers: Globs on the names of dense layers and of convolutions without groups.
        rank: The size of the axis between `a` and `b`.
        alpha: An adapter's result is multiplied by `alpha / rank`. It defaults to the rank.
        seed: Draws `a`. `b` starts at zero.

    Returns:
        A model that equals `base`, and whose only parameters are the adapters.
    """
    if not isinstance(base, IntegerModel):
        raise QjaxError(f"lora takes the IntegerModel from qjax.lower, not {type(base).__name__}.")
    graph, plan = base.graph, base.plan
    if rounded := [*plan.by_token, *(name for name in plan.schemes if not graph.is_constant(name))]:
        raise QjaxError(
            f"lora needs float activations, but {rounded[0]!r} is quantized. Quantize the base with "
            "activations=None, and the merged model as you like."
        )
    if not isinstance(rank, Integral) or rank < 1:
        raise QjaxError(f"rank must be a positive whole number, not {rank!r}.")
    if alpha is not None and not (isinstance(alpha, Real) and 0 < alpha < math.inf):
        raise QjaxError(f"alpha must be a positive number, not {alpha!r}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise QjaxError(f"seed must be a whole number from 0, not {seed!r}.")
    shapes = {
        node.name: base.weights[node.inputs[1]].shape
        for node in graph.live_nodes
        if isinstance(node.op, WeightedOp) and graph.is_constant(node.inputs[1])
        if getattr(node.op, "groups", 1) == 1
    }
    globs = (
        list(map(str, layers)) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )
    for glob in globs or [""]:
        if not any(matches(name, str(glob)) for name in shapes):
            raise unknown("layer that can take an adapter:", glob, shapes)
    rng, params = np.random.default_rng(seed), {}
    for name, (*inputs, outputs) in shapes.items():
        if any(matches(name, str(glob)) for glob in globs):
            a = rng.uniform(-1, 1, (*inputs, rank)) / math.sqrt(math.prod(inputs))
            params[name] = {"a": a.astype(np.float32), "b": np.zeros((rank, outputs), np.float32)}
    return Adapted(base, jax.device_put(params), 1.0 if alpha is None else float(alpha) / rank)


@jax.tree_util.register_pytree_node_class
class Adapted(Reading):
    """An integer model with low-rank adapters, as `lora` returns it.

    It is a pytree, and is called like any model.

    Attributes:
        base: The `IntegerModel` that it was made from.
        params: The adapters, as `{layer: {"a": [..., inputs, rank], "b": [rank, outputs]}}`.
    """

    def __init__(self, base: IntegerModel, params: Mapping[str, Tensors], factor: float) -> None:
        self.base, self.params, self.factor = base, dict(params), factor

    def apply(self, params: Mapping[str, Tensors], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model with other adapters, and is differentiable in them.

        Args:
            params: A pytree like `self.params`.
            *args: The inputs by position.
            **kwargs: The inputs by name.

        Returns:
            The output, or a tuple of several.
        """
        return self.replace(params=params)(*args, **kwargs)

    def replace(self, *, params: Mapping[str, Tensors]) -> "Adapted":
        """Gives the same base other adapters.

        Args:
            params: A pytree with the structure and the shapes of `self.params`.

        Returns:
            A new model.
        """
        shapes = partial(jax.tree.map, np.shape)
        if not isinstance(params, Mapping) or shapes(dict(params)) != shapes(self.params):
            raise QjaxError(f"params must have the structure and the shapes {shapes(self.params)!r:.200}.")
        return Adapted(self.base, params, self.factor)

    def lower(self, scheme: Scheme | str | None = None) -> IntegerModel:
        """Turns the adapters into side layers, and leaves the base's codes unchanged.

        Args:
            scheme: The scheme of the adapters' weights. With None they stay in float.

        Returns:
            An integer model, which can be saved.
        """
        check_finite(self.params, "The adapter of")
        model = self._beside()
        if scheme is None:
            return model
        scheme = Scheme.parse(scheme)
        if scheme.granularity == "token":
            raise QjaxError(f"An adapter is a weight, and cannot have the scheme {scheme.name}.")
        scheme = scheme.replace(granularity="channel") if scheme.granularity == "auto" else scheme
        floats = {name: w for name, w in model.weights.items() if name not in self.base.weights}
        qparams = {name: scheme.params(*scheme.observe(w)) for name, w in floats.items()}
        plan = model.plan.replace(schemes={**model.plan.schemes, **dict.fromkeys(floats, scheme)})
        return IntegerModel(
            plan,
            model.weights
            | pack_weights(plan, {name: encode(qparams[name], w) for name, w in floats.items()}),
            model.scales | {name: params.scale for name, params in qparams.items()},
            model.zero_points | integer_zero_points(qparams),
            model.constants,
        )

    def merge(self) -> Model:
        """Adds each adapter's product to the values of the base's codes.

        Returns:
            A float model, which can be quantized again.
        """
        check_finite(self.params, "The adapter of")
        model = float_model(self.base)
        taken, nodes, weights = model.graph.names(), [], {}
        for node in model.graph.nodes:
            if own := self.params.get(node.name):
                x, weight, *bias = node.inputs
                name = weight if model.graph.uses(weight) == 1 else claim_name(f"{weight}@{node.name}", taken)
                weights[name] = model.params[weight] + jnp.dot(
                    own["a"], own["b"] * self.factor, precision="highest"
                )
                node = node.replace(inputs=(x, name, *bias))
            nodes.append(node)
        return rebuild(model, nodes, weights)

    @cached_property
    def _layout(self) -> tuple[Graph, dict[str, tuple[str, str]]]:
        """The graph with side layers, and the names of each layer's two factors in it."""
        taken, nodes, factors = self.base.graph.names(), [], {}
        for node in self.base.graph.nodes:
            if node.name not in self.params:
                nodes.append(node)
                continue
            parts = ("lora_a", "lora_b", "base", "lora_down", "lora_up", "lora_sum")
            a, b, plain, down, up, total = (claim_name(f"{node.name}/{part}", taken) for part in parts)
            factors[node.name] = a, b
            nodes += [
                node.replace(output=plain, clip=None),
                Node(down, node.op, (node.inputs[0], a), down),
                Node(up, Dense(), (down, b), up),
                Node(total, Add(), (plain, up), node.output, node.clip),
            ]
        return self.base.graph.replace(nodes), factors

    def _beside(self) -> IntegerModel:
        base, (graph, factors), weights = self.base, self._layout, dict(self.base.weights)
        for layer, (a, b) in factors.items():
            own = {part: jnp.asarray(x, jnp.float32) for part, x in self.params[layer].items()}
            weights |= {a: own["a"], b: own["b"] * self.factor}
        before = set(base.nodes)
        added = {
            node.name: "it belongs to an adapter" for node in graph.live_nodes if node.name not in before
        }
        plan = base.plan.replace(graph=graph, float_ops={**base.plan.float_ops, **added})
        return IntegerModel(plan, weights, base.scales, base.zero_points, base.constants)

    @property
    def graph(self) -> Graph:
        return self._layout[0]

    @property
    def constant_specs(self) -> Specs:
        return self._beside().constant_specs

    def declare(self, output_kinds: Mapping[str, str] | str) -> "Adapted":
        return Adapted(self.base.declare(output_kinds), self.params, self.factor)

    def forward(self, inputs: Tensors) -> Tensors:
        model = self._beside()

        def step(node: Node, tensors: Mapping[str, Any]) -> Array:
            if not any(name in model.scales for name in node.inputs):
                return model.execute_node(node, tensors)
            # The backward pass keeps the codes and decodes them again. The barrier stops XLA from decoding
            # them ahead of time, or once for all the steps of a loop.
            run = jax.checkpoint(lambda read: model.execute_node(node, lax.optimization_barrier(read)))
            return run({name: tensors[name] for name in node.reads})

        return model.real_values(interpret(self.graph.live_nodes, model.weights | inputs, step))

    def __repr__(self) -> str:
        size = sum(x.size for x in jax.tree.leaves(self.params))
        return f"Adapted({self.base!r}, {len(self.params)} adapters, {size:,} parameters)"

    def tree_flatten(self) -> tuple[tuple[Any, ...], float]:
        return (self.base, self.params), self.factor

    @classmethod
    def tree_unflatten(cls, factor: float, children: tuple[Any, ...]) -> "Adapted":
        return cls(children[0], children[1], factor)
