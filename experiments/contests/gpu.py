"""Timings on a GPU. `make gpu` checks that its results are right."""

import sys
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_in_turn

import qjax
from contests import Contest, Ratio
from contests.kernels import bind
from contests.networks import RESNET18, images, lowered
from qjax.kernels.dot import matmul


def gpu() -> Iterator[Contest]:
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU.")
    yield from on_default_device(matrix=8192, values=2**28, batch=64)


def on_default_device(matrix: int, values: int, batch: int) -> Iterator[Contest]:
    model = qjax.load(RESNET18)
    x = jnp.asarray(images(model, batch))
    rivals = {"int8": partial(lowered(model, np.asarray(x[:2])), x), "float": partial(model, x)}
    yield Contest(f"ResNet-18, batch {batch}", time_in_turn(rivals), [Ratio("float", "int8")])

    shapes = [(matrix, matrix)] * 2
    rivals = {"int8": bind(matmul, np.int8, *shapes), "bfloat16": bind(jnp.matmul, jnp.bfloat16, *shapes)}
    yield Contest(f"{matrix}³ matmul", time_in_turn(rivals), [Ratio("bfloat16", "int8", at_least=1.3)])

    x, params = jax.random.normal(jax.random.key(0), (values,)), qjax.Scheme.parse("uint8").params(-3.0, 3.5)
    seconds = time_in_turn({"quantize": partial(params.quantize, x), "copy": partial(jnp.copy, x)})
    moved = {"quantize": 5 * values, "copy": 8 * values}  # bytes read and written
    speeds = {name: moved[name] / 1e9 / seconds[name] for name in moved}
    yield Contest("bandwidth", speeds, [Ratio("quantize", "copy", at_least=0.7)], "GB/s")
