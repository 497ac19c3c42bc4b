"""The values and grids of a model's tensors, and the ways to bring a result to its grid."""

import base64

import numpy as np

from tests.twin.numbers import fixed_point, round_float, round_fraction, whole


class Tensors:
    """Subclasses have a method for each op kind, which gives the result's steps from its zero point."""

    def __init__(self, sim, stored=()):
        self.qparams = sim.qparams
        self.stored = {name: np.asarray(value) for name, value in dict(stored).items()}
        self.constants = {name: np.asarray(value) for name, value in sim.params["weights"].items()}
        for node in sim.graph.constant_nodes:
            if node.op.kind == "literal":
                values = np.frombuffer(base64.b64decode(node.op.data), node.op.dtype)
                self.constants[node.output] = values.reshape(node.op.shape)
            else:
                assert node.op.kind == "identity"
                self.constants[node.output] = self.constants[node.inputs[0]]

    def run(self, node):
        """The node's output as an integer model stores it: codes, or else indices or floats."""
        self.output = node.output
        result = getattr(self, node.op.kind)(node.op, *node.inputs)
        if node.output not in self.qparams:
            return np.clip(result, *np.float32(node.clip)) if node.clip else result
        lo, hi = self.quantize(node.output, np.float32(node.clip or (-np.inf, np.inf)))
        return np.clip(result + self.zero(node.output), lo, hi).astype(np.int64)

    def parameter(self, name, field):
        value, size = np.asarray(getattr(self.qparams[name], field)), self.qparams[name].scheme.group_size
        return np.repeat(value, size, axis=0)[: self.constants[name].shape[-2]] if size else value

    def scale(self, name):
        return self.parameter(name, "scale").astype(np.float64)

    def zero(self, name):
        return whole(self.parameter(name, "zero_point"))

    def quantize(self, name, x):
        scheme = self.qparams[name].scheme
        with np.errstate(over="ignore"):
            scaled = np.where(np.isnan(x), 0, x).astype(np.float32) / self.parameter(name, "scale")
        return np.clip(round_float(scaled, scheme.rounding) + self.zero(name), scheme.qmin, scheme.qmax)

    def plain(self, name):
        """A tensor that is not quantized: a mask, indices, a bias or a norm's vector."""
        assert name not in self.qparams
        return self.stored[name] if name in self.stored else self.constants[name]

    def steps(self, name):
        codes = self.stored[name] if name in self.stored else self.quantize(name, self.constants[name])
        return whole(codes) - self.zero(name)

    def real(self, name):
        return self.steps(name).astype(np.float32) * self.parameter(name, "scale")

    def rounded(self, numerator, denominator):
        return round_fraction(numerator, denominator, self.qparams[self.output].scheme.rounding)

    def from_real(self, x):
        return self.quantize(self.output, x) - self.zero(self.output)

    def rescale(self, total, unit):
        """The output's steps for a whole number of `unit`s; or its floats, if it is not quantized."""
        if self.output not in self.qparams:
            return total.astype(np.float32) * np.float32(unit)
        multiplier, divisor = fixed_point(unit / self.scale(self.output))
        return self.rounded(total * multiplier, divisor)

    def rescaled(self, name):
        """In the output's steps. Where an op keeps its input's scale, as it should, nothing changes."""
        return self.rescale(self.steps(name), self.scale(name))

    def affine(self, total, slope, offset):
        """`total * slope + offset`, with a multiplier and an offset for each channel."""
        step = self.parameter(self.output, "scale")
        slope, offset = (np.float64(np.float32(real) / step) for real in (slope, offset))
        multiplier, divisor = fixed_point(slope, np.maximum(np.abs(slope), np.abs(offset) / 2**24))
        offset = round_float(offset * divisor.astype(np.float64), "half_even")
        return self.rounded(total * multiplier + offset, divisor)
