"""The pattern of inference batch normalization, in whichever order its arithmetic is written."""

import math

import numpy as np

from qjax.graph.graph import Node
from qjax.ops.arithmetic import Add, Divide, Multiply, Power, Subtract
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.movement import Broadcast, Reshape, Transpose
from qjax.passes.recognise.matching import Matcher

Factor = tuple[str, int]  # a constant tensor and its exponent, 1 or -1

# The most that a batch norm is written with: gamma and the deviation, each perhaps with a scalar.
_MAX_SCALINGS = 4


def batch_norm(m: Matcher, node: Node) -> str | None:
    """`(x - mean) * scale + beta` or `x * scale + (beta - mean * scale)`.

    `scale` is a product of constants, of which one is `1 / sqrt(variance + epsilon)` and the rest are gamma.
    """
    x, beta, mean = node.output, None, None
    constants: list[str] = []
    if type(node.op) is Add and (pair := m.with_constant(node)):
        x, beta = pair
        constants.append(beta)
    factors: list[Factor] = []
    for _ in range(_MAX_SCALINGS):
        step = m.made_by(x, Multiply, Divide)
        pair = m.with_constant(step) if step else None
        if not pair or (isinstance(step.op, Divide) and pair != step.inputs):
            break
        x = pair[0]
        constants.append(pair[1])
        factors += _factors(m, pair[1], -1 if isinstance(step.op, Divide) else 1)
    deviations = [(factor, found) for factor in factors if (found := _variance(m, factor))]
    if len(deviations) != 1:
        return None
    deviation, (variance, epsilon) = deviations[0]
    if (centring := m.made_by(x, Subtract)) and m.with_constant(centring) == centring.inputs:
        x, mean = centring.inputs
        constants.append(mean)
    elif beta is not None:
        beta, mean = _split_offset(m, beta, factors)
    axis = _channel_axis(m, x, constants)
    if axis is None or m.shape(x) != m.shape(node.output):
        return None

    channels, rank = m.shape(x)[axis], len(m.shape(x))
    factors.remove(deviation)
    parts = [part for part in (beta, mean, variance, *(name for name, _ in factors)) if part is not None]
    if any(m.specs[part].size not in (1, channels) for part in parts):
        return None
    vectors = [as_vector(m, part, channels) for part in (beta, mean, variance)]
    gamma = vector_product(m, factors, channels)
    if axis == rank - 1:
        return m.add(BatchNorm(epsilon), x, gamma, *vectors)
    order = (*(other for other in range(rank) if other != axis), axis)
    y = m.add(BatchNorm(epsilon), m.add(Transpose(order), x), gamma, *vectors)
    return m.add(Transpose(tuple(np.argsort(order).tolist())), y)


def _factors(m: Matcher, tensor: str, exponent: int) -> list[Factor]:
    """A constant as a product of the constants that it was computed from."""
    tensor = m.behind_views(tensor)[0]
    if node := m.made_by(tensor, Multiply, Divide):
        second = -exponent if isinstance(node.op, Divide) else exponent
        return _factors(m, node.inputs[0], exponent) + _factors(m, node.inputs[1], second)
    if inverse := m.argument_of(tensor, "pow", -1):
        return _factors(m, inverse, -exponent)
    return [] if not m.shape(tensor) and m.scalar(tensor) == 1 else [(tensor, exponent)]


def _variance(m: Matcher, factor: Factor) -> tuple[str, float] | None:
    """`variance` and `epsilon`, if the factor is `(variance + epsilon) ** -0.5`."""
    tensor, exponent = factor
    root = m.argument_of(tensor, "rsqrt" if exponent == 1 else "sqrt")
    if (power := m.made_by(tensor, Power)) and m.scalar(power.inputs[1]) == -0.5 * exponent:
        root = power.inputs[0]
    if root is None or not m.shape(root):
        return None
    if total := m.made_by(m.behind_views(root)[0], Add):
        for variance, small in (total.inputs, total.inputs[::-1]):
            if (epsilon := m.scalar(small)) is not None:
                return variance, float(str(np.float32(epsilon)))  # 1e-5 as it was typed
    return root, 0.0


def _split_offset(m: Matcher, offset: str, factors: list[Factor]) -> tuple[str, str | None]:
    """`beta` and `mean`, if the offset is `beta - mean * scale`; else the offset and None."""
    if difference := m.made_by(m.behind_views(offset)[0], Subtract):
        found = _factors(m, difference.inputs[1], 1)
        means = [name for name, exponent in found if exponent == 1 and (name, 1) not in factors]
        if len(means) == 1 and sorted(found) == sorted([*factors, (means[0], 1)]):
            return difference.inputs[0], means[0]
    return offset, None


def _channel_axis(m: Matcher, x: str, constants: list[str]) -> int | None:
    """The one axis of `x` along which the constants vary."""
    shape = m.shape(x)
    varying = {
        len(shape) - len(m.shape(name)) + axis
        for name in constants
        for axis, size in enumerate(m.shape(name))
        if size != 1
    }
    candidates = varying or {axis for axis, size in enumerate(shape) if size == 1}
    return max(candidates) if candidates and len(varying) <= 1 else None


def as_vector(m: Matcher, tensor: str | None, channels: int) -> str:
    """A constant as `[channels]`, by way of no more views than it needs. None is zeros."""
    if tensor is None:
        return m.constant(np.zeros(channels))
    source = m.behind_views(tensor)[0]
    tensor = source if math.prod(m.shape(source)) == max(m.shape(source), default=1) else tensor
    if len(m.shape(tensor)) != 1:
        tensor = m.add(Reshape((-1,)), tensor)
    return tensor if m.shape(tensor) == (channels,) else m.add(Broadcast((channels,)), tensor)


def vector_product(m: Matcher, factors: list[Factor], channels: int) -> str:
    factors = sorted(factors, key=lambda factor: -factor[1])
    leads = bool(factors) and factors[0][1] == 1
    product = as_vector(m, factors.pop(0)[0], channels) if leads else m.constant(np.ones(channels))
    for name, exponent in factors:
        product = m.add(Multiply() if exponent == 1 else Divide(), product, as_vector(m, name, channels))
    return product
