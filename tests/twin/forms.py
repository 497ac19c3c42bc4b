"""The integer form of each op, in a method that is named after its kind."""

import math

import numpy as np

from tests.twin.functions import evaluate
from tests.twin.geometry import along, nearest_pixels, resized_positions, spread_out, taps
from tests.twin.numbers import fixed_point, round_float, round_fraction, whole
from tests.twin.tensors import Tensors

BEYOND_ANY_CODE = 2**20


def to_odd(numerator, denominator):
    """The floored quotient, made odd if it is inexact, so that the next rounding meets no false tie."""
    return numerator // denominator | whole(numerator % denominator != 0)


def wrapped(indices, size):
    return np.clip(np.where(indices < 0, indices + size, indices), 0, size - 1)


def sine(angles):
    """With 14 fractional bits, of an angle in 2^32 parts of a turn. It is linear between 1,024 points."""
    point, share = angles // 2**22 % 1024, angles // 2**10 % 4096
    below, above = (
        round_float(np.sin(at.astype(float) * math.tau / 1024) * 2**14, "half_even")
        for at in (point, point + 1)
    )
    return round_fraction(below * (4096 - share) + above * share, 4096, "half_up")


class Twin(Tensors):
    # Products

    def product(self, linear, x, w, bias):
        weights, unit, scheme = self.steps(w), self.scale(w), self.qparams[w].scheme
        if scheme.group_size:
            scales = self.parameter(w, "scale")
            weights = weights * round_float((scales / scales.max(0)).astype(np.float64) * 32767, "half_even")
            unit = (scales.max(0) / np.float32(32767)).astype(np.float64)
        unit = unit * self.scale(x)
        ties = "half_away" if scheme.rounding == "half_away" else "half_even"
        offset = 0 if bias is None else round_float(self.plain(bias) / unit, ties)
        return self.rescale(linear(self.steps(x), weights) + offset, unit)

    def dense(self, op, x, w, bias=None):
        return self.product(np.dot, x, w, bias)

    def conv(self, op, x, w, bias=None):
        def linear(x, w):
            total = 0
            for tap, seen in taps(spread_out(x, op.input_dilation), w.shape[:-2], op, 0):
                pairs = zip(np.split(seen, op.groups, -1), np.split(w[tap], op.groups, -1), strict=True)
                total = total + np.concatenate([np.dot(a, b) for a, b in pairs], -1)
            return total

        return self.product(linear, x, w, bias)

    def matmul(self, op, a, b):
        return self.rescale(self.steps(a) @ self.steps(b), self.scale(a) * self.scale(b))

    # Arithmetic

    def add(self, op, a, b, sign=1):
        ratios = np.array([self.scale(a), sign * self.scale(b)]) / self.scale(self.output)
        (first, second), divisor = fixed_point(ratios, np.abs(ratios).max())
        return self.rounded(self.steps(a) * first + self.steps(b) * second, divisor)

    def subtract(self, op, a, b):
        return self.add(op, a, b, sign=-1)

    def multiply(self, op, a, b):
        return self.rescale(self.steps(a) * self.steps(b), self.scale(a) * self.scale(b))

    def divide(self, op, a, b):
        multiplier, divisor = fixed_point(self.scale(a) / (self.scale(b) * self.scale(self.output)))
        a, b = self.steps(a), self.steps(b)
        quotient = self.rounded(a * np.sign(b) * multiplier, np.maximum(abs(b), 1) * divisor)
        return np.where(b == 0, a * BEYOND_ANY_CODE, quotient)

    def prelu(self, op, x, slope):
        return np.where(self.steps(x) >= 0, self.rescaled(x), self.multiply(op, x, slope))

    def rotary(self, op, x, positions):
        turns = round_float(np.array(op.frequencies) / math.tau * 2**32, "half_even")
        angles = whole(self.plain(positions))[:, :, None, None] * turns
        cos, sin, (first, second) = sine(angles + 2**30), sine(angles), np.split(self.steps(x), 2, -1)
        total = np.concatenate([first * cos - second * sin, first * sin + second * cos], -1)
        return self.rescale(total, self.scale(x) * np.float32(op.factor) / 2**14)

    def elementwise(self, op, x):
        return self.from_real(evaluate(op.steps, self.real(x).astype(np.float64)))

    # Changes of scale

    def requantize(self, op, x):
        return self.rescaled(x)

    def cast(self, op, x):
        return self.rescale(whole(self.plain(x)), 1.0)

    def concat(self, op, *parts):
        return np.concatenate([self.rescaled(part) for part in parts], op.axis)

    def maximum(self, op, a, b):
        return np.maximum(self.rescaled(a), self.rescaled(b))

    def minimum(self, op, a, b):
        return np.minimum(self.rescaled(a), self.rescaled(b))

    def where(self, op, condition, a, b):
        return np.where(self.plain(condition), self.rescaled(a), self.rescaled(b))

    # Norms

    def vectors(self, names):
        return (np.float64(self.real(name) if name in self.qparams else self.plain(name)) for name in names)

    def batch_norm(self, op, x, *vectors):
        gamma, beta, mean, variance = self.vectors(vectors)
        factor = gamma / np.sqrt(variance + op.epsilon)
        return self.affine(self.steps(x), factor * self.scale(x), beta - mean * factor)

    def layer_norm(self, op, x, *vectors, centred=True):
        (gamma, beta), steps = self.vectors(vectors), self.steps(x)
        n, total = steps.shape[-1], steps.sum(-1, keepdims=True) * centred
        epsilon = max(round(float(n**2 * op.epsilon / self.scale(x) ** 2)), 1)
        variance = n * (steps**2).sum(-1, keepdims=True) - total**2 + epsilon

        def inverse_root(value):
            """As a fraction. The root is taken of the value times a power of 4, so that it has 31 bits."""
            shift = (62 - value.bit_length()) // 2
            return 2**61 // math.isqrt(value * 4**shift), 2 ** (61 - shift)

        multiplier, divisor = np.frompyfunc(inverse_root, 1, 2)(variance)
        normalized = round_fraction((n * steps - total) * multiplier * 2**23, divisor, "half_up")
        return self.affine(normalized, gamma / 2**23, beta)

    def rms_norm(self, op, x, *vectors):
        return self.layer_norm(op, x, *vectors, centred=False)

    def softmax(self, op, x, mask=None):
        return self.shares(op, x, True if mask is None else self.plain(mask))

    def top_softmax(self, op, x):
        kept = np.zeros(self.steps(x).shape, bool)
        np.put_along_axis(kept, self.ranked(-self.steps(x), op), True, op.axis)
        return self.shares(op, x, kept)

    def shares(self, op, x, kept):
        steps = self.steps(x)
        kept = np.broadcast_to(kept, steps.shape)
        highest = np.where(kept, steps, -BEYOND_ANY_CODE).max(op.axis, keepdims=True)
        distance = np.where(kept, highest - steps, 0).astype(np.float64)
        low, high = (
            round_float(np.exp(-part * self.scale(x)).astype(np.float32) * 2.0**30, "half_even")
            for part in (distance % 256, distance - distance % 256)
        )
        powers = np.where(kept, round_fraction(low * high, 2**30, "half_up"), 0)
        powers = np.where(kept.any(op.axis, keepdims=True), powers, 2**30)  # uniform, if none is kept
        reciprocal = 2**62 // powers.sum(op.axis, keepdims=True)
        return self.rescale(round_fraction(powers * reciprocal, 2**32, "half_up"), 2.0**-30)

    # Reductions and windows

    def average(self, x, total, count):
        return self.rescale(to_odd(total * 2**14, count), self.scale(x) / 2**14)

    def hadamard(self, op, x):
        matrix = np.sign(np.asarray(type(op)(op.width).apply(np.eye(op.width, dtype=np.float32)))).astype(int)
        sums = np.moveaxis(np.moveaxis(self.steps(x), op.axis, -1) @ matrix, -1, op.axis)
        return self.rescale(sums, self.scale(x) * float(np.float32(np.count_nonzero(matrix[0]) ** -0.5)))

    def mean(self, op, x):
        steps = self.steps(x)
        count = math.prod(steps.shape[axis] for axis in op.axes)
        return self.average(x, steps.sum(op.axes, keepdims=op.keepdims), count)

    def sum(self, op, x):
        return self.rescale(self.steps(x).sum(op.axes, keepdims=op.keepdims), self.scale(x))

    def reduce_max(self, op, x):
        return self.rescaled(x).max(op.axes, keepdims=op.keepdims)

    def reduce_min(self, op, x):
        return self.rescaled(x).min(op.axes, keepdims=op.keepdims)

    def average_pool(self, op, x):
        steps = self.steps(x)
        total = sum(seen for _, seen in taps(steps, op.window, op, 0))
        count = sum(seen for _, seen in taps(np.ones_like(steps), op.window, op, int(op.count_padding), 0))
        return self.average(x, total, np.maximum(count, 1))

    def max_pool(self, op, x):
        return np.max([seen for _, seen in taps(self.rescaled(x), op.window, op, -BEYOND_ANY_CODE)], axis=0)

    def resize(self, op, x):
        values = self.rescaled(x) if op.mode == "nearest" else self.steps(x) * 2**14
        for axis in range(1, values.ndim - 1):
            positions = resized_positions(op, axis - 1, values.shape[axis])
            if op.mode == "nearest":
                values = values.take(nearest_pixels(op, positions), axis)
                continue
            left, right = (values.take(side(positions).astype(int), axis) for side in (np.floor, np.ceil))
            weight = along(round_float(positions % 1 * 2**14, "half_even"), axis, values.ndim)
            values = to_odd(left * (2**14 - weight) + right * weight, 2**14)
        return values if op.mode == "nearest" else self.rescale(values, self.scale(x) / 2**14)

    # Indices

    def argmax(self, op, x):
        return (np.argmin if op.minimum else np.argmax)(self.steps(x), op.axis, keepdims=op.keepdims)

    def ranked(self, keys, op):
        return np.argsort(keys, op.axis, kind="stable").take(range(op.count), op.axis)

    def top_indices(self, op, x):
        return self.ranked(-self.steps(x) if op.largest else self.steps(x), op)

    def gather(self, op, x, indices):
        values = self.rescaled(x)
        return values.take(wrapped(self.plain(indices), values.shape[op.axis]), op.axis)

    def embedding(self, op, table, ids):
        return self.gather(op, table, ids)

    def lookup(self, op, table, ids):
        rows = self.rescaled(table).T
        return rows[wrapped(self.plain(ids), len(rows))]

    def gather_elements(self, op, x, indices):
        values = self.rescaled(x)
        return np.take_along_axis(values, wrapped(self.plain(indices), values.shape[op.axis]), op.axis)

    # Movement

    def identity(self, op, x):
        return self.rescaled(x)

    def reshape(self, op, x):
        return self.rescaled(x).reshape(op.shape)

    def transpose(self, op, x):
        return self.rescaled(x).transpose(op.permutation)

    def broadcast(self, op, x):
        return self.rescaled(x) + np.zeros(op.shape, object)

    def slice(self, op, x):
        return self.rescaled(x)[tuple(slice(*bounds) for bounds in op.bounds)]

    def pad(self, op, x):
        values = self.rescaled(x).astype(np.int64)
        if op.mode != "constant":
            return whole(np.pad(values, op.widths, op.mode))
        return whole(np.pad(values, op.widths, constant_values=self.from_real(np.float32([op.value]))[0]))
