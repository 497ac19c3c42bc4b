"""What ONNX Runtime's CPU kernels compute, op by op.

The order of operations is that of its source (microsoft/onnxruntime, MIT licence: `core/mlas/lib` and
`contrib_ops/cpu/quantization`) as compiled for x86-64 with FMA.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.target import Codes, Constants, IntegerForm, Operand, Site
from qjax.kernels.windows import pad_spatial, tap_offsets, window_starts
from qjax.promotion import same_rank
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.schemes.rounding import divide_wide
from qjax.targets.onnxruntime.float32 import fused_multiply_add, nearest, over, ratio, single, times, wide

_LARGEST_FLOAT = np.finfo(np.float32).max


def byte_shift(scheme: Scheme) -> int:
    """What is added to an activation's codes in the file: the runtime only fuses uint8 ones."""
    return 128 if scheme.signed else 0


class Scaled(IntegerForm):
    """A kernel that is given the scales themselves."""

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        scales = [jnp.float32(1) if operand.params is None else operand.params.scale for operand in operands]
        return {"scales": jnp.stack(scales), "output_scale": output.scale}

    def dequantize(self, constants: Constants, index: int, codes: Codes) -> Array:
        return times(codes.steps, constants["scales"][index])

    def quantize(self, constants: Constants, x: Array) -> Array:
        return nearest(over(x, constants["output_scale"])) + constants["zero_point"]


class ThroughFloat(Scaled):
    """Dequantizes, applies an op that rounds at most once, and quantizes: IEEE 754 fixes every bit."""

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        values = (
            codes.values if scheme is None else self.dequantize(constants, index, codes)
            for index, (scheme, codes) in enumerate(zip(site.inputs, inputs, strict=True))
        )
        return self.quantize(constants, single(site.op.apply(*values)))


class KeptOrThroughFloat(ThroughFloat):
    """For an op that only moves codes in some of its modes."""

    def keeps_params(self, op: Any) -> bool:
        return op.keeps_params(op)

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return {} if self.keeps_params(site.op) else super().prepare(site, operands, output)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        form = site.op.execute if self.keeps_params(site.op) else self.compute
        return form(site, constants, *inputs)

    def compute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return super().execute(site, constants, *inputs)


def is_wide(site: Site) -> bool:
    return any(scheme and scheme.bits > 8 for scheme in (*site.inputs, site.output))


@dataclasses.dataclass(frozen=True)
class FusedOnBytes(IntegerForm):
    """The runtime fuses an op with its quantizers only if all are bytes. Else it runs them in turn."""

    fused: IntegerForm

    def chosen(self, site: Site) -> IntegerForm:
        return ThroughFloat() if is_wide(site) else self.fused

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return self.chosen(site).prepare(site, operands, output)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return self.chosen(site).execute(site, constants, *inputs)


class Resize(KeptOrThroughFloat):
    """Bilinear resizing is a float kernel: four products of two weights and a pixel, added row by row."""

    def supports(self, site: Site) -> bool:
        op = site.op
        return site.output is not None and (op.mode == "nearest" or len(op.sizes or op.scales) == 2)

    def compute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x = self.dequantize(constants, 0, inputs[0])
        positions = dict(dataclasses.replace(site.op, reciprocal=False).positions(x.shape[1:3]))
        if site.op.output_sizes(x.shape[1:3]) == x.shape[1:3]:  # the runtime then ignores the scales
            return self.quantize(constants, x)
        rows, columns = (_taps(positions.get(i, np.arange(x.shape[i])), x.shape[i]) for i in (1, 2))
        total = wide(0)
        for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
            weight = np.outer(row_weight, column_weight)[..., None]
            total = single(total + times(weight, x[:, row][:, :, column]))
        return self.quantize(constants, total)


def _taps(positions: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pixels before and after each position, with their float32 weights."""
    before = positions.astype(np.int32)
    after = np.minimum(before + 1, size - 1)
    return [
        (pixel, np.where(before == after, 0.5, np.abs(positions - other)).astype(np.float32))
        for pixel, other in ((before, after), (after, before))
    ]


@dataclasses.dataclass(frozen=True)
class OnBytes(Scaled):
    """A kernel that adds the zero point before it rounds, so it matters if int8 is `shifted` to uint8."""

    shifted: bool

    def shift(self, scheme: Scheme | None) -> int:
        return byte_shift(scheme) if scheme and self.shifted else 0

    def rounded(self, site: Site, constants: Constants, steps: Array) -> Array:
        shift = self.shift(site.output)
        return nearest(single(steps + wide(constants["zero_point"] + shift))) - shift


class Add(OnBytes):
    """QLinearAdd: `round(fma(a, ra, fma(b, rb, zy - fma(ra, za, rb * zb))))`, where `ra = sa / sy`."""

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        sa, sb, sy = map(self.shift, (*site.inputs, site.output))
        (a, b), (ra, rb) = inputs, over(constants["scales"], constants["output_scale"])
        zeros = fused_multiply_add(ra, a.zero_point + sa, times(rb, b.zero_point + sb))
        total = single(wide(constants["zero_point"] + sy) - zeros)
        total = fused_multiply_add(wide(b.values) + sb, rb, total)
        return nearest(fused_multiply_add(wide(a.values) + sa, ra, total)) - sy


class Multiply(OnBytes):
    """QLinearMul: `round((a - za) * (b - zb) * ((sa * sb) / sy) + zy)`, with no fused multiply-add."""

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return {"multiplier": ratio([operand.params.scale for operand in operands], output.scale)}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        a, b = same_rank(*(codes.steps for codes in inputs))
        return self.rounded(site, constants, times(a * b, constants["multiplier"]))


class Mean(Scaled):
    """QLinearGlobalAveragePool: `round(float32(sum(x - zx)) * (sx / (sy * n))) + zy`."""

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return _mean(constants, site.op.total(inputs[0].steps), site.op.terms(inputs[0].values.shape))


def _mean(constants: Constants, total: Array, count: int) -> Array:
    multiplier = over(constants["scales"][0], times(constants["output_scale"], count))
    return nearest(times(single(total), multiplier)) + constants["zero_point"]


class AveragePool(OnBytes):
    """QLinearAveragePool adds real values in float32, tap by tap, then takes `round(mean / sy + zy)`.

    A window that is the whole image goes to the global kernel.
    """

    def supports(self, site: Site) -> bool:
        return site.output is not None and set(site.op.gaps) == {1}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        op, shape = site.op, inputs[0].values.shape
        if op.window == shape[1:-1] and not np.any(op.pads(op.window, overhang=False)):
            total = inputs[0].steps.sum(range(1, len(shape) - 1), jnp.int32, keepdims=True)
            return _mean(constants, total, math.prod(op.window))
        x = pad_spatial(self.dequantize(constants, 0, inputs[0]).astype(jnp.float32), op.pads(shape[1:-1]))
        sizes = (shape[0], *window_starts(x, op.window, op.gaps), shape[-1])
        strided = tuple(slice(None, None, stride) for stride in (1, *op.strides))

        # A loop, since adding in any other order rounds otherwise.
        def add_tap(total: Array, start: Array) -> tuple[Array, None]:
            return total + lax.dynamic_slice(x, start, sizes)[strided], None

        starts = jnp.asarray([(0, *offset, 0) for offset in tap_offsets(op.window, op.gaps)], jnp.int32)
        total, _ = lax.scan(add_tap, jnp.zeros(sizes, jnp.float32)[strided], starts)
        return self.rounded(site, constants, over(over(total, op.count(shape)), constants["output_scale"]))


class Sum(IntegerForm):
    """`round(sum(x - zx) / (sy / sx)) + zy`. The file adds whole steps, which float32 does in any order."""

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return {"divisor": ratio([output.scale], operands[0].params.scale)}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        total = single(site.op.apply(inputs[0].steps))
        return nearest(over(total, constants["divisor"])) + constants["zero_point"]


class Softmax(Scaled):
    """QLinearSoftmax: `round(t * floor(1 / sy) / sum(t)) + zy`, with `t` from a float32 table of exp.

    The table is scaled up to near the largest float32, by an amount that depends on the row's length. The
    sum is taken in float32, from left to right, and the rest in float64.
    """

    def supports(self, site: Site) -> bool:
        return site.output is not None and len(site.inputs) == 1

    def fixed_output(self, op: Any, scheme: Scheme) -> tuple[float, int]:
        """The range 0 to 1, with a scale whose reciprocal the kernel's truncation leaves alone."""
        zero_point = scaling.centre(scheme) if scheme.symmetric else scheme.qmin
        return 2.0 ** -math.ceil(math.log2(scheme.qmax - zero_point + 1)), zero_point

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x = jnp.moveaxis(inputs[0].values.astype(jnp.int32), site.op.axis, 0)
        scale = wide(constants["scales"][0])
        headroom = max(0.0, float(np.float32(math.log(_LARGEST_FLOAT / np.float32(len(x))))) - 5)
        table = lax.exp((headroom / scale - lax.iota(jnp.float64, 256)) * scale).astype(jnp.float32)
        powers = jnp.take(lax.optimization_barrier(table), x.max(axis=0, keepdims=True) - x, mode="clip")
        total, _ = lax.scan(lambda total, row: (total + row, None), jnp.zeros_like(powers[0]), powers)
        steps = divide_wide(wide(powers) * lax.floor(over(1, constants["output_scale"])), total)
        return jnp.moveaxis(nearest(steps) + constants["zero_point"], 0, site.op.axis)
