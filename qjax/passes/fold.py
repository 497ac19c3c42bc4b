"""Folds batch norm, and any other per-channel scale and shift, into the product before it."""

from collections.abc import Mapping

import jax
import numpy as np

from qjax.analysis.derivatives import frozen_weights, ruled_constants
from qjax.graph.graph import Node, claim_name
from qjax.graph.op import Op, WeightedOp
from qjax.ops.arithmetic import Multiply
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.elementwise import Elementwise
from qjax.ops.gradients import StopGradient
from qjax.passes.tidy import is_channel_vector, rebuild
from qjax.readings.model import Model, infer_specs, stored_constants

Affine = tuple[np.ndarray, np.ndarray]


def fold_batch_norm(model: Model) -> Model:
    """`a * (x·W + b) + c` becomes `x·(a * W) + (a * b + c)` (Jacob et al. 2018, arXiv 1712.05877).

    Changed weights get new names, since they are no longer the user's. A tied weight is never scaled.
    What was frozen stays so, and a weight that is computed from latent ones is scaled by a node.
    """
    graph, specs = model.graph, infer_specs(model)
    constants = stored_constants(model)
    folded: dict[str, np.ndarray] = {}
    nodes: dict[str, Node] = {}
    ruled, frozen, taken = ruled_constants(graph), set(frozen_weights(model)), graph.names()

    def derived(op: Op, wanted: str, inputs: tuple[str, ...], value: np.ndarray) -> str:
        name = claim_name(wanted, taken)
        nodes[name], constants[name] = Node(name, op, inputs, name), value.astype(np.float32)
        ruled.add(name)
        return name

    def store(product: Node, role: str, value: np.ndarray, freeze: bool) -> str:
        wanted = f"{product.name}:folded_{role}"
        name = wanted if wanted in product.inputs else claim_name(wanted, taken)
        folded[name] = constants[name] = value.astype(np.float32)
        if freeze:
            frozen.add(name := derived(StopGradient(), f"{name}:frozen", (name,), value))
        return name

    for node in graph.nodes:
        live = [name for name in node.reads if not graph.is_constant(name)]
        product = nodes.get(live[0]) if len(live) == 1 and graph.uses(live[0]) == 1 else None
        foldable = product and isinstance(product.op, WeightedOp) and product.clip is None
        affine = _as_affine(node, constants, specs[live[0]].shape) if foldable else None
        if product and affine and all(name in constants for name in product.inputs[1:]):
            weight, *bias = product.inputs[1:]
            factor, shift = (
                np.broadcast_to(part.reshape(-1), constants[weight].shape[-1:]) for part in affine
            )
            stored = weight in folded or weight in model.stored or weight in ruled
            if (stored and graph.uses(weight) <= 1) or (factor == 1).all():
                terms = [*bias, *filter(graph.is_constant, node.inputs[:3])] or [weight]
                shift = shift + (factor * np.asarray(constants[bias[0]]) if bias else 0)
                shifted, scaled = (
                    store(product, "bias", shift, ruled.issuperset(terms)),
                    np.asarray(constants[weight]) * factor,
                )
                if (factor != 1).any() and weight in ruled - frozen:
                    factors = weight, store(product, "factor", factor, freeze=True)
                    weight = derived(Multiply(), f"{product.name}:folded_weight", factors, scaled)
                elif (factor != 1).any():
                    weight = store(product, "weight", scaled, weight in frozen)
                inputs = (product.inputs[0], weight, shifted)
                node = product.replace(inputs=inputs, output=node.output, clip=node.clip)
        nodes[node.output] = node
    return rebuild(model, nodes.values(), jax.device_put(folded))


def _as_affine(node: Node, constants: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> Affine | None:
    """The node as `factor * x + shift` along the last axis of its one live input, if it is that."""
    if not all(is_channel_vector(constants[name].shape, shape) for name in node.inputs if name in constants):
        return None
    known = [np.asarray(constants[name], np.float64) for name in node.inputs if name in constants]
    if isinstance(node.op, Elementwise):
        return _linear_chain(node.op)
    if len(known) != len(node.inputs) - 1:
        return None
    first_is_live, one = node.inputs[0] not in constants, np.ones(1)
    if isinstance(node.op, BatchNorm) and first_is_live:
        gamma, beta, mean, variance = known
        with jax.enable_x64(True):
            factor = np.asarray(node.op.factor(gamma, variance))  # type: ignore[arg-type]
        return factor, beta - mean * factor
    match node.op.kind:
        case "add":
            return one, known[0]
        case "subtract":
            return (one, -known[0]) if first_is_live else (-one, known[0])
        case "multiply":
            return known[0], 0 * one
        case "divide" if first_is_live and known[0].all():
            return 1 / known[0], 0 * one
    return None


def _linear_chain(op: Elementwise) -> Affine | None:
    for function, *operands in op.steps:
        tensors = [isinstance(operand, str) for operand in operands]
        scaling = (function == "mul" and sum(tensors) == 1) or (
            function == "div" and tensors == [True, False]
        )
        if not scaling and function not in ("add", "sub", "neg"):
            return None
    with jax.enable_x64(True):
        at_zero, at_one = np.asarray(op.apply(jax.numpy.arange(2.0)))
    return np.array([at_one - at_zero]), np.array([at_zero])
