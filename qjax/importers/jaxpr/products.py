"""Rules for matrix products, convolutions and pooling. Each is brought to the layout that its op takes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax.graph.jax_dims import JaxDim
from qjax.importers.jaxpr.writer import Writer, is_floating, output_shape, rule
from qjax.ops.arithmetic import Multiply
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.ops.pooling import AveragePool, MaxPool
from qjax.ops.window import spans

Axes = Sequence[int]


@rule("dot_general")
def _dot(w: Writer, equation: Any, a: str, b: str) -> str | None:
    if not all(map(is_floating, equation.invars)):
        return None
    (a_summed, b_summed), (a_batch, b_batch) = equation.params["dimension_numbers"]
    if not a_batch and w.is_constant(b):
        return _dense(w, a, b, a_summed, b_summed)
    if not a_batch and w.is_constant(a):
        y = _dense(w, b, a, b_summed, a_summed)
        return w.transpose(y, np.roll(range(len(w.shapes[y])), len(w.shapes[a]) - len(a_summed)).tolist())
    each = [[axis] for axis in a_batch], [[axis] for axis in b_batch]
    a = _group(w, a, [*each[0], _others(w, a, (*a_batch, *a_summed)), a_summed])
    b = _group(w, b, [*each[1], b_summed, _others(w, b, (*b_batch, *b_summed))])
    y = w.add(MatMul(), a, b, shape=(*w.shapes[a][:-1], w.shapes[b][-1]))
    return w.reshape(y, output_shape(equation))


def _dense(w: Writer, x: str, weight: str, x_summed: Axes, weight_summed: Axes) -> str:
    """The product, with the remaining axes of `x` before those of the weight."""
    pairs = sorted(zip(x_summed, weight_summed, strict=True))  # so that the weight is transposed, and not x
    channel_axes = _others(w, weight, weight_summed)
    channels = [w.shapes[weight][axis] for axis in channel_axes]
    x = _group(w, x, [*([axis] for axis in _others(w, x, x_summed)), [pair[0] for pair in pairs]])
    weight = _group(w, weight, [[pair[1] for pair in pairs], channel_axes])
    y = w.add(Dense(), x, weight, shape=(*w.shapes[x][:-1], math.prod(channels)))
    return w.reshape(y, (*w.shapes[x][:-1], *channels))


def _others(w: Writer, tensor: str, axes: Axes) -> list[int]:
    return [axis for axis in range(len(w.shapes[tensor])) if axis not in axes]


def _group(w: Writer, tensor: str, groups: Sequence[Axes]) -> str:
    """The tensor with each group of its axes merged into one."""
    shape = [math.prod(w.shapes[tensor][axis] for axis in group) for group in groups]
    return w.reshape(w.transpose(tensor, [axis for group in groups for axis in group]), shape)


@rule("conv_general_dilated")
def _conv(w: Writer, equation: Any, x: str, weight: str) -> str | None:
    params = equation.params
    if (
        params["batch_group_count"] != 1
        or not is_floating(equation.invars[0])
        or not params["window_strides"]
    ):
        return None
    x_axes, weight_axes, y_axes = params["dimension_numbers"]
    x = w.transpose(x, _channels_last(x_axes))
    weight = w.transpose(weight, (*weight_axes[2:], weight_axes[1], weight_axes[0]))
    fields = ("window_strides", "padding", "rhs_dilation", "feature_group_count", "lhs_dilation")
    order = _channels_last(y_axes)
    shape = [output_shape(equation)[axis] for axis in order]
    op = Conv(*w.sizes([params[field] for field in fields]))
    reach = spans(w.shapes[weight][:-2], params["rhs_dilation"])
    named = _named_padding(
        params["padding"], spans(w.shapes[x][1:-1], params["lhs_dilation"]), reach, op.strides
    )
    y = w.add(dataclasses.replace(op, padding=named or op.padding), x, weight, shape=shape)
    return w.transpose(y, np.argsort(order).tolist())


def _named_padding(
    pads: Sequence[Any], sizes: Sequence[JaxDim], reach: Sequence[int], strides: Axes
) -> str | None:
    """The name of a padding that varies with free sizes. JAX keeps a formula, which no runtime takes."""
    pairs = [tuple(pair) for pair in pads]
    varies = any(jax.export.is_symbolic_dim(pad) for pair in pairs for pad in pair)
    names = ("SAME", "SAME_LOWER") if varies else ()
    return next(
        (name for name in names if pairs == jax.lax.padtype_to_pads(sizes, reach, strides, name)), None
    )


def _channels_last(axes: Axes) -> tuple[int, ...]:
    """`(batch, channel, *spatial)` as `(batch, *spatial, channel)`."""
    return (axes[0], *axes[2:], axes[1])


@rule("reduce_window_max", "reduce_window_sum", broadcasting=True)
def _pool(w: Writer, equation: Any, x: str) -> str | None:
    params, shape = equation.params, equation.invars[0].aval.shape
    if any(gap != 1 for gap in params["base_dilation"]) or not is_floating(equation.invars[0]):
        return None
    fields = [
        params[field] for field in ("window_dimensions", "window_strides", "padding", "window_dilation")
    ]
    idle = [axis for axis, entries in enumerate(zip(*fields, strict=True)) if entries[:3] == (1, 1, (0, 0))]
    if len(idle) == len(shape):
        return x
    # Idle axes are not broadcast, so that the pooled ones by which an average is divided are a constant.
    stored = w.aligned_shape(x, len(shape))
    x = w.expand(x, [stored[axis] if axis in idle else size for axis, size in enumerate(shape)])
    pooled = [stored[axis] if axis in idle else size for axis, size in enumerate(output_shape(equation))]

    # The outermost idle axes serve as batch and channels. `vmap` leaves further ones of size 1 behind.
    batch, channels = idle[:1], idle[1:][-1:]
    inner = [axis for axis in range(len(shape)) if axis not in batch + channels]
    spatial = [axis for axis in inner if axis not in idle or shape[axis] != 1]
    order = batch + inner + channels

    def pool_shape(sizes: Sequence[JaxDim]) -> list[JaxDim]:
        return [
            math.prod(sizes[axis] for axis in group) for group in (batch, *([a] for a in spatial), channels)
        ]

    window, strides, padding, dilation = w.sizes([[field[axis] for axis in spatial] for field in fields])
    pads, sizes = ([field[axis] for axis in spatial] for field in (params["padding"], shape))
    padding = _named_padding(pads, sizes, spans(window, dilation), strides) or padding
    geometry = window, strides, padding, None if set(dilation) == {1} else dilation
    sums = equation.primitive.name == "reduce_window_sum"
    op = AveragePool(*geometry, count_padding=set(padding) != {(0, 0)}) if sums else MaxPool(*geometry)
    y = w.add(op, w.reshape(w.transpose(x, order), pool_shape(w.shapes[x])), shape=pool_shape(pooled))
    y = w.transpose(w.reshape(y, [pooled[axis] for axis in order]), np.argsort(order).tolist())
    return w.add_broadcasting(Multiply(), y, w.constant(float(math.prod(window)))) if sums else y
