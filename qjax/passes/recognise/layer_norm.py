"""The pattern of layer and RMS normalization.

Libraries spell the variance in many ways, so a candidate is found by its shape and confirmed by running it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import WeightedOp
from qjax.graph.size import Size
from qjax.ops.arithmetic import Add, Divide, Multiply, Subtract
from qjax.ops.gradients import GradientOp
from qjax.ops.layer_norm import MAX_WIDTH, LayerNorm, RMSNorm
from qjax.ops.pooling import Reduction
from qjax.passes.recognise.matching import Matcher
from qjax.passes.recognise.normalisation import Factor, as_vector, vector_product
from qjax.passes.tidy import is_channel_vector
from qjax.readings.model import is_float

# More nodes than any spelling of a norm has.
_MAX_NODES = 32
_MAX_FACTORS = 6


def layer_norm(m: Matcher, node: Node) -> str | None:
    """`(x - mean) * inverse deviation * gamma + beta`. The factors come in any order; some may be missing."""
    product, beta = node.output, None
    if type(node.op) is Add and (pair := m.with_constant(node)):
        product, beta = pair
    factors = _factors(m, product, 1)
    live, gammas = _live_and_constant(m, factors)
    shape = m.shape(node.output)
    if len(live) != 2 or not _fits(m, node.output, gammas, beta):
        return None
    for (centred, exponent), spread in (live, live[::-1]):
        difference = m.made_by(centred, Subtract)
        for x in (*(difference.inputs[:1] if difference else ()), centred) if exponent == 1 else ():
            if m.shape(x) == shape and (op := _confirmed(m, x, [centred], spread, lambda a, b: a * b)):
                return m.add(op, x, vector_product(m, gammas, shape[-1]), as_vector(m, beta, shape[-1]))
    return None


def layer_norm_with_shift(m: Matcher, node: Node) -> str | None:
    """`x * s + (beta - mean * s)`, where `s` is the inverse deviation times gamma, as Keras writes it."""
    for scaled, shift in (node.inputs, node.inputs[::-1]) if type(node.op) is Add else ():
        product, sum_ = m.made_by(scaled, Multiply), m.made_by(shift, Add, Subtract)
        beta = pair[1] if sum_ and (pair := m.with_constant(sum_)) else None
        for x, scale in (product.inputs, product.inputs[::-1]) if product else ():
            live, gammas = _live_and_constant(m, _factors(m, scale, 1))
            shape = m.shape(node.output)
            if len(live) != 1 or m.shape(x) != shape or not _fits(m, node.output, gammas, beta):
                continue
            gamma = math.prod(np.float32(m.value(name)).ravel() ** exponent for name, exponent in gammas)
            affine = gamma, m.value(beta).ravel() if beta else 0
            if op := _confirmed(m, x, [scaled, shift], live[0], lambda a, b, _: a + b, affine):
                return m.add(op, x, vector_product(m, gammas, shape[-1]), as_vector(m, beta, shape[-1]))
    return None


def _live_and_constant(m: Matcher, factors: list[Factor]) -> tuple[list[Factor], list[Factor]]:
    live = [factor for factor in factors if not m.graph.is_constant(factor[0])]
    return live, [factor for factor in factors if factor not in live]


def _fits(m: Matcher, result: str, gammas: list[Factor], beta: str | None) -> bool:
    shape, vectors = m.shape(result), [*(name for name, _ in gammas), *([beta] if beta else [])]
    is_row = bool(shape) and 1 < shape[-1] <= MAX_WIDTH and is_float(m.specs[result])
    return is_row and all(is_channel_vector(m.shape(name), shape) for name in vectors)


def _factors(m: Matcher, tensor: str, exponent: int, depth: int = 0) -> list[Factor]:
    """A tensor as a product. One that is read elsewhere too, as a norm's own input is, stays whole."""
    node = m.made_by(tensor, Multiply, Divide)
    if (
        not node
        or m.graph.is_constant(tensor)
        or depth >= _MAX_FACTORS
        or (depth and m.graph.uses(tensor) > 1)
    ):
        return [(tensor, exponent)]
    second = -exponent if isinstance(node.op, Divide) else exponent
    return _factors(m, node.inputs[0], exponent, depth + 1) + _factors(m, node.inputs[1], second, depth + 1)


def _between(m: Matcher, x: str, results: list[str]) -> list[Node] | None:
    """The few nodes that compute these tensors from `x` and constants alone, if there are such."""
    found: dict[str, Node] = {}
    waiting = list(results)
    while waiting:
        name = waiting.pop()
        if name == x or name in found or m.graph.is_constant(name):
            continue
        node = m.graph.producers.get(name)
        if node is None or isinstance(node.op, WeightedOp | GradientOp) or len(found) == _MAX_NODES:
            return None
        found[name] = node
        waiting += node.inputs
    return list(found.values())


def _confirmed(
    m: Matcher, x: str, parts: list[str], spread: Factor, join: Callable[..., Any], affine: Any = (1, 0)
) -> LayerNorm | None:
    """The norm with this gamma and beta that `join(*parts, spread)` equals on large and on tiny values."""
    nodes = _between(m, x, [*parts, spread[0]])
    if (
        not nodes
        or not any(isinstance(node.op, Reduction) for node in nodes)
        or isinstance(m.sizes[x][-1], Size)
    ):
        return None

    @jax.jit
    def run(probe: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = {x: probe}

        def value(name: str) -> jax.Array:
            if name not in values and not m.graph.is_constant(name):
                node = m.graph.producers[name]
                values[name] = node.clipped(node.sized_op(m.specs).apply(*map(value, node.inputs)))
            return values[name] if name in values else jax.numpy.asarray(constants[name])

        inverse_deviation = value(spread[0]) ** spread[1]
        return join(*map(value, parts), inverse_deviation), inverse_deviation

    constants = {name: m.value(name) for node in nodes for name in node.inputs if m.graph.is_constant(name)}
    at_zero = float(np.max(run(np.zeros(m.shape(x), np.float32))[1]))
    if not at_zero > 0:
        return None
    epsilon = float(f"{at_zero**-2:.5g}")  # as it was typed
    # A ramp gives each row a variance that cancellation cannot spoil.
    rows = np.random.default_rng(0).uniform(0, 1, m.shape(x)) + np.linspace(-2, 3, m.shape(x)[-1])
    probes = [(rows * size).astype(np.float32) for size in (30.0, 1.0, epsilon**0.5 or 1e-3)]
    results = [np.asarray(run(probe)[0]) for probe in probes]
    tolerance = 2e-5 * np.abs(affine[0]).max()
    for op in (LayerNorm(epsilon), RMSNorm(epsilon)):
        plain = (np.asarray(jax.jit(op.apply)(probe, np.float32(1), np.float32(0))) for probe in probes)
        expected = (y * affine[0] + affine[1] for y in plain)
        if all(np.allclose(a, b, rtol=2e-5, atol=tolerance) for a, b in zip(results, expected, strict=True)):
            return op
    return None
