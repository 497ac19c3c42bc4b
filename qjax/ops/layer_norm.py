"""Layer and RMS normalization over the last axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from qjax.devices import cpu_barrier
from qjax.errors import QjaxError
from qjax.graph.op import NormalizingOp, Role
from qjax.graph.target import Codes, Constants, Operand, Site, with_zero_point
from qjax.kernels import affine, fixed_point
from qjax.promotion import same_rank
from qjax.schemes import QuantParams
from qjax.schemes.rounding import divide_wide, round_values

# With 16-bit codes, width² times the variance then stays below 2^60.
MAX_WIDTH = 2**14
# A normalized value is at most sqrt(MAX_WIDTH), and so takes 30 bits.
_FRACTION_BITS = 23
_NEWTON_STEPS = 5


@dataclass(frozen=True)
class LayerNorm(NormalizingOp):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta` (Ba et al. 2016, arXiv 1607.06450).

    Inputs: `x [..., n], gamma [n], beta [n]`. In integers, with exact sums over the row's steps q, the
    normalized value is `(n·q - Σq) / sqrt(n·Σq² - (Σq)² + n²·epsilon / scale²)`. The square root is an
    integer Newton iteration, as in I-BERT (Kim et al. 2021, arXiv 2101.01321).
    """

    kind = "layer_norm"
    roles = (Role.ACTIVATION, Role.PARAMETER, Role.PARAMETER)
    centred: ClassVar[bool] = True

    epsilon: float = 1e-5

    def apply(self, x: Array, gamma: Array, beta: Array) -> Array:
        x, gamma, beta = same_rank(x, gamma, beta)
        if self.centred:
            x = x - x.mean(-1, keepdims=True)
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * gamma + beta

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        gamma, beta = (operand.real_values.astype(jnp.float64) for operand in operands[1:])
        if len(gamma) > MAX_WIDTH:
            raise QjaxError(
                f"{site.name!r} normalizes {len(gamma)} values; the limit in integers is {MAX_WIDTH}. "
                f"Leave it in float with select: {{skip: [{self.kind}]}}."
            )
        variance_unit = jnp.square(operands[0].params.scale.astype(jnp.float64))
        epsilon = divide_wide(jnp.float64(self.epsilon * len(gamma) ** 2), variance_unit)
        epsilon = jnp.clip(round_values(epsilon, "half_even"), 1, 2.0**61).astype(jnp.int64)
        constants = affine.prepare(gamma * 2.0**-_FRACTION_BITS, beta, output.scale)
        return constants | {"epsilon": fixed_point.split_words(epsilon)}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        steps = inputs[0].steps.astype(jnp.int64)
        width = steps.shape[-1]
        total = steps.sum(-1, keepdims=True) if self.centred else 0
        spread = width * (steps * steps).sum(-1, keepdims=True) - total * total
        reciprocal, shift = _inverse_root(spread + fixed_point.join_words(constants["epsilon"]))
        normalized = fixed_point.shift_right(
            (width * steps - total) * reciprocal, shift - _FRACTION_BITS, "half_up"
        )
        return with_zero_point(affine.apply(normalized, constants, site.rounding), constants)


@dataclass(frozen=True)
class RMSNorm(LayerNorm):
    """`x / sqrt(mean(x²) + epsilon) * gamma + beta` (Zhang and Sennrich 2019, arXiv 1910.07467)."""

    kind = "rms_norm"
    centred: ClassVar[bool] = False


def _inverse_root(x: Array) -> tuple[Array, Array]:
    """A 31-bit multiplier and a shift with `1 / sqrt(x) ≈ multiplier / 2^shift`, for int64 x in [1, 2^62)."""
    half_shift = (lax.clz(x) - 2) >> 1
    scaled = x << (2 * half_shift)  # from 2^60 to 2^62
    root = jnp.full_like(x, 3 << 29)
    for _ in range(_NEWTON_STEPS):
        root = (root + lax.div(scaled, root)) >> 1
    # The barrier keeps the divisions to one a row; XLA would repeat them for each value.
    return cpu_barrier((lax.div(jnp.full_like(x, 1 << 61), root), 61 - half_shift))
