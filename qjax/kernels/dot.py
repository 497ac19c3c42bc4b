"""Exact products of signed bytes, accumulated in int32, and the precision of float products.

XLA's fast CPU path takes only int8 × int8: callers shift unsigned codes by 128 and split wider ones.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from qjax.kernels.windows import Padding

# JAX's name for bfloat16 operands. Its "bfloat16" is only the device's fastest precision: TF32 on a GPU.
BFLOAT16 = "BF16_BF16_F32"


def accumulator_dtype(x: jax.Array) -> DTypeLike:
    """The type in which products of `x` are summed: int32 for integers, and a float's own."""
    return jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) else x.dtype


def full_precision(x: jax.Array) -> str:
    """The `precision` that loses nothing. Left open, it could be TF32 or bfloat16, even for integers."""
    return "default" if jnp.issubdtype(x.dtype, jnp.integer) else "highest"


def chosen_precision(x: jax.Array) -> str:
    """Full precision, unless `x` is float and the user has set `jax.default_matmul_precision`."""
    chosen = jax.config.jax_default_matmul_precision
    return chosen if chosen and jnp.issubdtype(x.dtype, jnp.floating) else full_precision(x)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.matmul` of two int8 or two float arrays, with nothing lost to a narrow type."""
    return jnp.matmul(a, b, precision=full_precision(a), preferred_element_type=accumulator_dtype(a))


def xla_conv(
    x: jax.Array,
    w: jax.Array,
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: Padding | None = None,
) -> jax.Array:
    """XLA's own convolution of `x` [N, *spatial, C] with `w` [*window, C // groups, O]."""
    if x.ndim == 3:  # XLA's fast int8 path needs two spatial axes, as does cuDNN
        padding = padding and ((0, 0), *padding)
        return xla_conv(x[:, None], w[None], (1, *strides), (1, *dilation), padding)[:, 0]
    axes, dtype, precision = "HWD"[: x.ndim - 2], accumulator_dtype(x), chosen_precision(x)
    if precision == BFLOAT16:  # JAX applies that to matrix products alone
        x, w, precision = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), "default"
    return lax.conv_general_dilated(
        x,
        w,
        strides,
        padding or "VALID",
        rhs_dilation=dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1] // w.shape[-2],
        precision=precision,
        preferred_element_type=accumulator_dtype(x),
    ).astype(dtype)
