"""Single kernels. Weights are arguments, not constants."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import time_in_turn

import qjax
from contests import Contest, Ratio, peers
from qjax.kernels.conv import conv_float, conv_int8
from qjax.kernels.dot import matmul

SAME_3X3 = {"strides": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}


def bind(kernel: Callable[..., jax.Array], dtype: type, *shapes: tuple[int, ...]) -> Callable[[], jax.Array]:
    """The compiled kernel on random operands of these shapes."""
    rng = np.random.default_rng(0)
    return partial(jax.jit(kernel), *(jnp.asarray(rng.integers(-128, 128, shape), dtype) for shape in shapes))


def xla_depthwise(x: jax.Array, w: jax.Array) -> jax.Array:
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "preferred_element_type": jnp.int32}
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=x.shape[-1], **options)


def kernels() -> Iterator[Contest]:
    twice = [Ratio("float32", "int8", at_least=2)]
    shapes = ((1024, 1024), (1024, 1024))
    rivals = {"int8": bind(matmul, np.int8, *shapes), "float32": bind(matmul, np.float32, *shapes)}
    yield Contest("1024³ matmul", time_in_turn(rivals), twice)

    shapes = ((16, 28, 28, 128), (3, 3, 128, 128))
    rivals = {
        "int8": bind(partial(conv_int8, groups=1, pad_value=0, **SAME_3X3), np.int8, *shapes),
        "float32": bind(partial(conv_float, groups=1, **SAME_3X3), np.float32, *shapes),
    }
    yield Contest("3×3 convolution, 16×28×28×128", time_in_turn(rivals), twice)

    shapes = ((8, 56, 56, 144), (3, 3, 1, 144))
    rivals = {
        "int8": bind(partial(conv_int8, groups=144, pad_value=0, **SAME_3X3), np.int8, *shapes),
        "XLA grouped": bind(xla_depthwise, np.int8, *shapes),
    }
    yield Contest(
        "3×3 depthwise, 8×56×56×144", time_in_turn(rivals), [Ratio("XLA grouped", "int8", at_least=20)]
    )


def quantize() -> Iterator[Contest]:
    x = np.random.default_rng(0).standard_normal(2**24, np.float32)
    params = qjax.Scheme.parse("uint8").params(-3.0, 3.5)
    rivals = {
        "qjax": partial(params.quantize, jnp.asarray(x)),
        "ONNX Runtime": peers.quantize_linear(x, float(params.scale), int(params.zero_point)),
    }
    yield Contest("quantize 16M floats", time_in_turn(rivals), [Ratio("qjax", "ONNX Runtime", at_most=1.5)])
