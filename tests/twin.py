"""The generic target's arithmetic in plain NumPy and Python integers, as docs/concepts.md states it.

It takes float weights and scales from a simulated model, and shares no arithmetic with the package.
"""

import math

import numpy as np

FUNCTIONS = {
    "clip": np.clip,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "leaky_relu": lambda x, slope: np.where(x >= 0, x, x * slope),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def whole(x):
    """Python integers, which cannot overflow."""
    return np.asarray(x).astype(np.int64).astype(object)


def rounded(floor, rest, half, rounding):
    """`floor + rest / (2 * half)` rounded, for `0 <= rest < 2 * half`."""
    tie = {"half_even": floor % 2 == 1, "half_away": floor >= 0, "half_up": True}
    if rounding == "floor":
        return floor
    if rounding == "toward_zero":
        return floor + ((floor < 0) & (rest > 0))
    return floor + ((rest > half) | ((rest == half) & tie.get(rounding, tie["half_even"])))


def round_float(x, rounding):
    x = np.clip(np.asarray(x, np.float64), -(2.0**60), 2.0**60)
    return whole(rounded(np.floor(x), x - np.floor(x), 0.5, rounding))


def round_fraction(numerator, denominator, rounding):
    return rounded(numerator // denominator, 2 * (numerator % denominator), denominator, rounding)


def fixed_point(real, largest=None):
    """Multipliers, and the powers of two that they are divided by."""
    shift = np.clip(31 - np.frexp(np.abs(real) if largest is None else largest)[1], 1, 62)
    return np.clip(round_float(np.ldexp(real, shift), "half_away"), 1 - 2**31, 2**31 - 1), 2 ** whole(shift)


def windows(x, window, strides, dilation, padding, fill):
    """Yields each tap's position and the inputs that it sees."""
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    if padding == "SAME":
        totals = [
            max((-(-n // s) - 1) * s + r - n, 0) for n, s, r in zip(x.shape[1:3], strides, reach, strict=True)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    x = np.pad(x, [(0, 0), *([(0, 0)] * 2 if padding == "VALID" else padding), (0, 0)], constant_values=fill)
    for i, j in np.ndindex(*window):
        rows = np.arange(0, x.shape[1] - reach[0] + 1, strides[0]) + i * dilation[0]
        columns = np.arange(0, x.shape[2] - reach[1] + 1, strides[1]) + j * dilation[1]
        yield (i, j), x[:, rows][:, :, columns]


class Twin:
    def __init__(self, sim):
        self.graph, self.qparams = sim.graph, sim.qparams
        self.floats = {name: np.asarray(value) for name, value in sim.params["weights"].items()}

    def run(self, inputs):
        """The codes of every tensor."""
        self.codes = {name: self.quantize(name, x) for name, x in inputs.items()}
        for node in self.graph.nodes:
            self.node, self.rounding = node, self.qparams[node.output].scheme.rounding
            steps = getattr(self, node.op.kind)(node.op, *node.inputs)
            lo, hi = self.quantize(node.output, np.float32(node.clip or (-np.inf, np.inf)))
            self.codes[node.output] = np.clip(steps + self.zero(node.output), lo, hi)
        return {name: codes.astype(np.int64) for name, codes in self.codes.items()}

    def parameter(self, name, field):
        value, size = np.asarray(getattr(self.qparams[name], field)), self.qparams[name].scheme.group_size
        return np.repeat(value, size, axis=0)[: self.floats[name].shape[-2]] if size else value

    def scale(self, name):
        return self.parameter(name, "scale").astype(np.float64)

    def zero(self, name):
        return whole(self.parameter(name, "zero_point"))

    def quantize(self, name, x):
        scheme = self.qparams[name].scheme
        with np.errstate(over="ignore"):
            scaled = x.astype(np.float32) / self.parameter(name, "scale")
        return np.clip(round_float(scaled, scheme.rounding) + self.zero(name), scheme.qmin, scheme.qmax)

    def steps(self, name):
        codes = self.codes[name] if name in self.codes else self.quantize(name, self.floats[name])
        return codes - self.zero(name)

    def rescale(self, total, unit):
        multiplier, divisor = fixed_point(unit / self.scale(self.node.output))
        return round_fraction(total * multiplier, divisor, self.rounding)

    def product(self, linear, x, w, bias):
        weights, unit = self.steps(w), self.scale(w)
        if self.qparams[w].scheme.group_size:
            scales = self.parameter(w, "scale")
            weights = weights * round_float((scales / scales.max(0)).astype(np.float64) * 32767, "half_even")
            unit = (scales.max(0) / np.float32(32767)).astype(np.float64)
        unit = unit * self.scale(x)
        offset = 0 if bias is None else round_float(self.floats[bias] / unit, "half_even")
        return self.rescale(linear(self.steps(x), weights) + offset, unit)

    def dense(self, op, x, w, bias=None):
        return self.product(np.dot, x, w, bias)

    def conv(self, op, x, w, bias=None):
        def linear(x, w):
            (gap, _), (batch, height, width, channels) = op.input_dilation, x.shape
            spread = np.zeros((batch, (height - 1) * gap + 1, (width - 1) * gap + 1, channels), object)
            spread[:, ::gap, ::gap] = x
            total = 0
            for tap, seen in windows(spread, w.shape[:2], op.strides, op.dilation, op.padding, 0):
                pairs = zip(
                    np.split(whole(seen), op.groups, -1), np.split(w[tap], op.groups, -1), strict=True
                )
                total = total + np.concatenate([np.dot(a, b) for a, b in pairs], -1)
            return total

        return self.product(linear, x, w, bias)

    def add(self, op, a, b, sign=1):
        ratios = np.array([self.scale(a), sign * self.scale(b)]) / self.scale(self.node.output)
        (first, second), divisor = fixed_point(ratios, np.abs(ratios).max())
        return round_fraction(self.steps(a) * first + self.steps(b) * second, divisor, self.rounding)

    def subtract(self, op, a, b):
        return self.add(op, a, b, sign=-1)

    def multiply(self, op, a, b):
        return self.rescale(self.steps(a) * self.steps(b), self.scale(a) * self.scale(b))

    def concat(self, op, *parts):
        return np.concatenate([self.rescale(self.steps(part), self.scale(part)) for part in parts], op.axis)

    def batch_norm(self, op, x, *vectors):
        gamma, beta, mean, variance = (self.floats[name].astype(np.float64) for name in vectors)
        factor, step = gamma / np.sqrt(variance + op.epsilon), self.parameter(self.node.output, "scale")
        slope, offset = (
            np.float64(np.float32(v) / step) for v in (factor * self.scale(x), beta - mean * factor)
        )
        multiplier, divisor = fixed_point(slope, np.maximum(np.abs(slope), np.abs(offset) / 2**24))
        total = self.steps(x) * multiplier + round_float(offset * divisor.astype(np.float64), "half_even")
        return round_fraction(total, divisor, self.rounding)

    def elementwise(self, op, x):
        ((function, _, *constants),) = op.steps
        real = self.steps(x).astype(np.float32) * self.parameter(x, "scale")
        output = self.node.output
        return self.quantize(output, FUNCTIONS[function](real.astype(np.float64), *constants)) - self.zero(
            output
        )

    def softmax(self, op, x):
        distance = (self.steps(x).max(-1, keepdims=True) - self.steps(x)).astype(np.float64)
        low, high = (
            round_float(np.exp(-part * self.scale(x)).astype(np.float32) * 2.0**30, "half_even")
            for part in (distance % 256, distance - distance % 256)
        )
        powers = round_fraction(low * high, 2**30, "half_up")
        reciprocal = 2**62 // powers.sum(-1, keepdims=True)
        return self.rescale(round_fraction(powers * reciprocal, 2**32, "half_up"), 2.0**-30)

    def average(self, x, total, count):
        mean = total * 2**14 // count
        return self.rescale(mean | whole(total * 2**14 % count != 0), self.scale(x) * 2.0**-14)

    def mean(self, op, x):
        return self.average(x, self.steps(x).sum(op.axes), math.prod(self.steps(x).shape[a] for a in op.axes))

    def taps(self, op, x, fill):
        return [whole(seen) for _, seen in windows(x, op.window, op.strides, (1, 1), op.padding, fill)]

    def average_pool(self, op, x):
        steps = self.steps(x)
        return self.average(x, sum(self.taps(op, steps, 0)), sum(self.taps(op, np.ones_like(steps), 0)))

    def max_pool(self, op, x):
        return np.max(self.taps(op, self.steps(x), -(2**20)), axis=0)

    def pad(self, op, x):
        return whole(np.pad(self.steps(x), op.widths))

    def reshape(self, op, x):
        return self.steps(x).reshape(op.shape)

    def transpose(self, op, x):
        return self.steps(x).transpose(op.permutation)
