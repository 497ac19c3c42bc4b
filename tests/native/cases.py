"""Seeded calls of the kernels, each with what XLA computes for it."""

import dataclasses
import math
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.graph.target import Codes, Site
from qjax.kernels import few_rows
from qjax.native import layers
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.schemes import Scheme
from qjax.schemes.packed import Packed
from qjax.targets import TARGETS

EXAMPLES = int(os.environ.get("QJAX_EXAMPLES", 30))
# Every rule, with each type of output. LiteRT's dense layers have a rule of their own.
OUTPUTS = [
    ("generic", "uint8"),
    ("litert", "int8-asym"),
    ("onnxruntime", "uint8"),
    ("generic", "int16/half_away"),
    ("generic", None),
    ("generic", "int4/half_up"),
    ("litert-micro", "int8-asym"),
]


class Case(NamedTuple):
    label: str
    operands: list
    expected: list


def random_layer(rng, kind):
    """An op with the shapes of its input and its weight."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    if kind == "dense":
        depth = pick(1, 3, 32, 67, 260)
        return Dense(), (*pick((), (1,), (7,), (3, 50)), depth), (depth, pick(1, 5, 16, 40, 64, 150))
    if kind == "matmul":
        batch, depth = pick((), (2,), (3, 4)), pick(1, 16, 67)
        return MatMul(), (*batch, pick(1, 9, 60), depth), (*batch, depth, pick(1, 24, 70))
    axes = pick(1, 2, 2, 2)
    window, strides, gaps = (
        tuple(pick(*sizes) for _ in range(axes)) for sizes in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    groups = {"plain": 1, "grouped": pick(2, 3), "depthwise": pick(2, 8, 19, 48)}[kind]
    depth, outputs = (1, 1) if kind == "depthwise" else (pick(1, 3, 4, 16, 33), pick(4, 8, 17, 48, 70))
    padding = pick("SAME", "SAME", "VALID", ((3, 0),) * axes, ((-1, 2),) * axes)
    op = Conv(strides, padding, gaps, groups, (pick(1, 1, 1, 1, 2),) * axes)
    return (
        op,
        (pick(1, 2, 5), *rng.integers(10, 24, axes).tolist(), depth * groups),
        (*window, depth, outputs * groups),
    )


def layer_case(rng, op, shape, weight_shape, target, output, worst=False):
    """In the `worst` case every product is at its limit, where one instruction for bytes would saturate."""
    scheme, weights = Scheme.parse(rng.choice(["uint8", "int8-asym"])), Scheme.parse("int8-full/channel")
    output, channels = output and Scheme.parse(output), weight_shape[-1]
    is_matmul = isinstance(op, MatMul)
    weights = Scheme.parse(rng.choice(["uint8", "int8-asym"])) if is_matmul else weights
    site = Site("layer", op, (scheme, weights), (False, True), output, None, TARGETS[target], 32)
    x = rng.integers(scheme.qmin, scheme.qmax + 1, shape).astype(scheme.dtype)
    w = rng.integers(weights.qmin, weights.qmax + 1, weight_shape).astype(weights.dtype)
    offset = rng.integers(-9999, 9999, channels).astype(np.int32)
    # From far too fine to far too coarse a grid. Powers of two make ties common.
    typical = -math.log2(w.size / channels) / 2 - (0 if output and output.bits > 8 else 7)
    powers = typical + rng.normal(0, rng.choice([1, 1, 12]), channels if worst or rng.random() < 0.8 else ())
    scale = np.float32(2 ** np.where(rng.random(powers.shape) < 0.4, np.round(powers), powers))
    if worst:
        x[:] = np.where(rng.random((len(x), *[1] * (x.ndim - 1))) < 0.7, scheme.qmax, scheme.qmin)
        w[:] = rng.choice([-128, 127], channels)
        offset = rng.choice([-1, 0, 1], channels).astype(np.int32) * np.int32(
            2**31 - 2**14 * w.size // channels - 1
        )
    zero_points = (
        rng.integers(scheme.qmin, scheme.qmax + 1),
        rng.integers(output.qmin, output.qmax) if output else 0,
    )
    limits = (output.qmin + int(rng.integers(3)), output.qmax) if output else (0, 0)

    @jax.jit
    def both(x, w, offset, scale, zero_points):
        with jax.enable_x64(True):
            constants = (
                site.rescaler.prepare([jnp.float32(1), scale], jnp.float32(1)) if output else {"unit": scale}
            )
            constants |= {"offset": offset, "zero_point": zero_points[1]}
            inputs = Codes(x, zero_points[0]), Codes(w, jnp.int32(weights.qmin + 77 if is_matmul else 0))
            sums = op.accumulate(site, constants, *inputs)
            y = op.finish(site, constants, sums)
            y = jnp.clip(y, *limits).astype(output.dtype) if output else y
            launch = layers.product(site, constants, inputs, limits, keeps_sums=True)
        return [launch.all_sizes(), *launch.operands], [y, sums]

    label = f"{op} {shape} {weight_shape} {target} {output and output.name}"
    return Case(label, *jax.device_get(both(x, w, offset, scale, np.int32(zero_points))))


def few_rows_case(rng, rows, shape, dtype, bits, group):
    lowest = -(2 ** (bits - 1)) if dtype == "int8" else 0
    codes = rng.integers(lowest, lowest + 2**bits, shape).astype(dtype)
    parameters = (-(-shape[0] // group), shape[1]) if group else (1, 1)
    scales, zero_points = rng.normal(size=parameters), rng.integers(lowest, lowest + 2**bits, parameters)

    @jax.jit
    def both(x, codes, scales, zero_points):
        weight = few_rows.GroupedCodes(
            Packed.of(codes, bits) if bits < 8 else codes, scales, zero_points, group or shape[0]
        )
        launch = layers.few_rows(x, weight)
        return [launch.all_sizes(), *launch.operands], [few_rows.product(x, weight)]

    x = np.float32(rng.normal(size=(rows, shape[0])) * 10 ** rng.normal(0, 2, shape[0]))
    label = f"{rows} rows, {shape} {dtype} of {bits} bits in groups of {group}"
    return Case(label, *jax.device_get(both(x, codes, np.float32(scales), zero_points.astype(dtype))))


def all_cases():
    rng, kinds = np.random.default_rng(0), ("plain", "dense", "depthwise", "grouped", "matmul")
    for index in range(EXAMPLES):
        yield layer_case(rng, *random_layer(rng, kinds[index % 5]), *OUTPUTS[index % len(OUTPUTS)])
    same = Conv(padding="SAME")
    for target, output in OUTPUTS[:3]:
        yield layer_case(rng, Dense(), (9, 2000), (2000, 260), target, output, worst=True)
    yield layer_case(
        rng, dataclasses.replace(same, groups=72), (4, 40, 9, 72), (3, 7, 1, 72), *OUTPUTS[1], worst=True
    )
    # Too large for one part, and for one worker's panels.
    yield layer_case(rng, same, (1, 50, 20, 1100), (1, 3, 1100, 200), *OUTPUTS[1], worst=True)
    yield few_rows_case(rng, 1, (128, 4200), "uint8", 4, 32)
    yield few_rows_case(rng, 3, (576, 70), "int8", 4, 128)
    yield few_rows_case(rng, 2, (72, 64), "int8", 8, None)
    yield few_rows_case(rng, 4, (96, 99), "uint8", 3, 16)
