"""Where TFLite Micro's arithmetic is not that of LiteRT's reference kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from qjax.graph.target import Codes, Constants, Operand, Rescaler, Site
from qjax.schemes import QuantParams, Scheme
from qjax.targets.litert import forms, softmax
from qjax.targets.litert.constraints import is_16_bit
from qjax.targets.litert.rescalers import RoundingTwice, ShortMultiplier
from qjax.targets.litert_micro.spelling import spell
from qjax.targets.litert_micro.tables import tabulate


class _OfDense(RoundingTwice):
    """A weight's only scale is multiplied by the input's in float32."""

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants:
        x, weight = scales
        return super().prepare([x * weight] if weight.size == 1 else scales, output_scale)


class _OfWideDense(_OfDense, ShortMultiplier):
    pass


def dense_rescaler(site: Site) -> Rescaler:
    """Dense layers round as convolutions do."""
    return _OfWideDense() if is_16_bit(site) else _OfDense()


class AveragePool(forms.AveragePool):
    """There is no uint8 kernel, so unsigned codes are averaged as the signed ones that they travel as."""

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        x, offset = inputs[0], 0 if site.scheme(0).signed else 128
        signed = Codes(x.values.astype("int32") - offset, x.zero_point - offset)
        return super().execute(site, constants, signed) + offset


class Resize(forms.Resize):
    """Bilinear interpolation has no 16-bit kernel."""

    def supports(self, site: Site) -> bool:
        return site.output is not None and (site.op.mode == "nearest" or not is_16_bit(site))


class Softmax(softmax.Softmax):
    table_type = np.float32


class Activation(forms.Activation):
    """Still one table, whose entries are what a few of the runtime's operators compute."""

    def supports(self, site: Site) -> bool:
        return site.output is not None and spell(site.op, is_16_bit(site)) is not None

    def fixed_output(self, op: Any, scheme: Scheme) -> tuple[float, int] | None:
        if forms.only_function(op) in ("sigmoid", "tanh") and scheme.qmax == 2**15 - 1 and scheme.symmetric:
            return 2.0**-15, 0
        return super().fixed_output(op, scheme)

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        program = spell(site.op, is_16_bit(site))
        assert program is not None
        return tabulate(program, operands[0].params, output)
