"""Layers as pure functions over parameter pytrees.

`init_<layer>` makes a dict of arrays, and `<layer>(params, x)` applies it. Tensors are channels-last,
`[batch, *spatial, channels]`. Each layer runs the float form of the op that `qjax.trace` turns it into.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.errors import QjaxError, unknown
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.marked import apply_marked
from qjax.ops.pooling import AveragePool, MaxPool
from qjax.ops.softmax import Softmax
from qjax.ops.window import Padding, spans

__all__ = [
    "add",
    "avg_pool",
    "batch_norm",
    "batch_norm_train",
    "concat",
    "conv",
    "conv_transpose",
    "dense",
    "depthwise_conv",
    "elu",
    "flatten",
    "gelu",
    "global_avg_pool",
    "hard_sigmoid",
    "hard_swish",
    "init_batch_norm",
    "init_conv",
    "init_conv_transpose",
    "init_dense",
    "init_depthwise_conv",
    "leaky_relu",
    "max_pool",
    "multiply",
    "relu",
    "relu6",
    "reshape",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

Params = Mapping[str, Array]
Sizes = int | Sequence[int]  # one for all spatial axes, or one each
Pads = str | int | Sequence[int | tuple[int, int]]  # "SAME", "VALID", or the zeros on both sides of each axis


def init_dense(key: Array, inputs: int, outputs: int, *, bias: bool = True) -> dict[str, Array]:
    """Draws a dense layer's weight as in He et al. 2015 (arXiv 1502.01852). Its bias starts at zero.

    Args:
        key: A JAX random key.
        inputs: The number of input channels.
        outputs: The number of output channels.
        bias: Whether the layer has a bias.

    Returns:
        `{"weight": [inputs, outputs], "bias": [outputs]}`.
    """
    return _init_product(key, (inputs, outputs), bias)


def dense(params: Params, x: Array) -> Array:
    """`x @ weight + bias`.

    Args:
        params: As from `init_dense`.
        x: `[..., inputs]`.

    Returns:
        `[..., outputs]`.
    """
    return apply_marked(Dense(), x, *_weight_and_bias(params))


def init_conv(
    key: Array, inputs: int, outputs: int, window: Sizes = 3, *, groups: int = 1, bias: bool = True
) -> dict[str, Array]:
    """Draws a convolution's weight as `init_dense` does.

    Args:
        key: A JAX random key.
        inputs: The number of input channels.
        outputs: The number of output channels.
        window: The size on each spatial axis. A number gives two such axes, and `(3,)` gives one.
        groups: The number of groups that the channels are split into, each convolved by itself.
        bias: Whether the layer has a bias.

    Returns:
        `{"weight": [*window, inputs / groups, outputs], "bias": [outputs]}`.
    """
    if inputs % groups or outputs % groups:
        raise QjaxError(f"{inputs} inputs and {outputs} outputs cannot be split into {groups} groups.")
    window = (window, window) if isinstance(window, int) else window
    return _init_product(key, (*window, inputs // groups, outputs), bias)


def conv(
    params: Params,
    x: Array,
    *,
    stride: Sizes = 1,
    padding: Pads = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """The correlation of `x` with `weight`, plus `bias`.

    Args:
        params: As from `init_conv`.
        x: `[batch, *spatial, inputs]`.
        stride: The step between windows: one for all spatial axes, or one for each.
        padding: "SAME", "VALID", or the amount on each side: a number, or a number or `(before, after)` for
            each spatial axis.
        dilation: The spacing of a window's taps, likewise.
        groups: The number of groups that the channels are split into, each convolved by itself.

    Returns:
        `[batch, *new spatial, outputs]`.
    """
    _check_rank(params, x)
    op = Conv(_per_axis(stride, x), _padding(padding, x), _per_axis(dilation, x), groups)
    return apply_marked(op, x, *_weight_and_bias(params))


def init_depthwise_conv(
    key: Array, channels: int, window: Sizes = 3, *, multiplier: int = 1, bias: bool = True
) -> dict[str, Array]:
    """Draws a depthwise convolution's weight as `init_dense` does.

    Args:
        key: A JAX random key.
        channels: The number of channels.
        window: The size on each spatial axis. A number gives two such axes, and `(3,)` gives one.
        multiplier: The number of output channels for each input channel.
        bias: Whether the layer has a bias.

    Returns:
        `{"weight": [*window, 1, channels * multiplier], "bias": [channels * multiplier]}`.
    """
    return init_conv(key, channels, channels * multiplier, window, groups=channels, bias=bias)


def depthwise_conv(
    params: Params, x: Array, *, stride: Sizes = 1, padding: Pads = "SAME", dilation: Sizes = 1
) -> Array:
    """A convolution of each channel by itself.

    Args:
        params: As from `init_depthwise_conv`.
        x: `[batch, *spatial, channels]`.
        stride: The step between windows: one for all spatial axes, or one for each.
        padding: "SAME", "VALID", or the amount on each side: a number, or a number or `(before, after)` for
            each spatial axis.
        dilation: The spacing of a window's taps, likewise.

    Returns:
        `[batch, *new spatial, channels * multiplier]`.
    """
    return conv(params, x, stride=stride, padding=padding, dilation=dilation, groups=x.shape[-1])


def init_conv_transpose(
    key: Array, inputs: int, outputs: int, window: Sizes = 3, *, groups: int = 1, bias: bool = True
) -> dict[str, Array]:
    """Draws a transposed convolution's weight, which has the layout of a convolution's.

    Args:
        key: A JAX random key.
        inputs: The number of input channels.
        outputs: The number of output channels.
        window: The size on each spatial axis. A number gives two such axes, and `(3,)` gives one.
        groups: The number of groups that the channels are split into, each convolved by itself.
        bias: Whether the layer has a bias.

    Returns:
        `{"weight": [*window, inputs / groups, outputs], "bias": [outputs]}`.
    """
    return init_conv(key, inputs, outputs, window, groups=groups, bias=bias)


def conv_transpose(
    params: Params,
    x: Array,
    *,
    stride: Sizes = 2,
    padding: Pads = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """A convolution of `x` spread out by `stride`, as `lax.conv_transpose` computes it.

    Args:
        params: As from `init_conv_transpose`.
        x: `[batch, *spatial, inputs]`.
        stride: The spacing that the input is spread to: one for all spatial axes, or one for each.
        padding: With "SAME", each spatial axis grows by the factor `stride`. It may also be "VALID", or
            numbers as for `conv`, which pad the spread input.
        dilation: The spacing of a window's taps, likewise.
        groups: The number of groups that the channels are split into, each convolved by itself.

    Returns:
        `[batch, *new spatial, outputs]`.
    """
    _check_rank(params, x)
    strides, gaps, pads = _per_axis(stride, x), _per_axis(dilation, x), _padding(padding, x)
    if isinstance(pads, str):
        reach = spans(params["weight"].shape[:-2], gaps)
        pads = tuple(
            _transposed_pads(*pair, same=pads == "SAME") for pair in zip(reach, strides, strict=True)
        )
    return apply_marked(Conv((1,) * len(strides), pads, gaps, groups, strides), x, *_weight_and_bias(params))


def init_batch_norm(channels: int) -> dict[str, Array]:
    """Makes the parameters of a batch norm, with a mean of 0 and a variance of 1.

    Args:
        channels: The number of channels.

    Returns:
        The trained "gamma" and "beta" and the running "mean" and "variance", each `[channels]`.
    """
    starts = {"gamma": 1.0, "beta": 0.0, "mean": 0.0, "variance": 1.0}
    return {name: jnp.full(channels, start, jnp.float32) for name, start in starts.items()}


def batch_norm(params: Params, x: Array, *, epsilon: float = 1e-5) -> Array:
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta` (Ioffe and Szegedy 2015, arXiv 1502.03167).

    Args:
        params: As from `init_batch_norm`.
        x: `[..., channels]`.
        epsilon: What is added to the variance.

    Returns:
        A tensor in the shape of `x`.
    """
    vectors = (params[name] for name in ("gamma", "beta", "mean", "variance"))
    return apply_marked(BatchNorm(epsilon), x, *vectors)


def batch_norm_train(
    params: Params, x: Array, *, momentum: float = 0.9, epsilon: float = 1e-5
) -> tuple[Array, dict[str, Array]]:
    """Batch norm in training: `x` is normalised by its own statistics.

    Args:
        params: As from `init_batch_norm`.
        x: `[batch, ..., channels]`.
        momentum: The share of the running statistics that each step keeps.
        epsilon: What is added to the variance.

    Returns:
        The normalised `x`, and a dict with the new running "mean" and "variance" for `params`.
    """
    axes = tuple(range(x.ndim - 1))

    @jax.checkpoint  # or the backward pass would keep a centred copy of `x` beside `x`
    def normalize(params: Params, x: Array) -> tuple[Array, dict[str, Array]]:
        batch = {"mean": x.mean(axes), "variance": x.var(axes)}
        return batch_norm({**params, **batch}, x, epsilon=epsilon), batch

    y, batch = normalize(params, x)
    running = {
        name: lax.stop_gradient(momentum * params[name] + (1 - momentum) * value)
        for name, value in batch.items()
    }
    return y, running


def max_pool(x: Array, window: Sizes = 2, *, stride: Sizes | None = None, padding: Pads = "VALID") -> Array:
    """The maximum of each window.

    Args:
        x: `[batch, *spatial, channels]`.
        window: The size of a window: one for all spatial axes, or one for each.
        stride: The step between windows, likewise. By default it is the window.
        padding: "SAME", "VALID", or the amount on each side: a number, or a number or `(before, after)` for
            each spatial axis.

    Returns:
        `[batch, *new spatial, channels]`.
    """
    return apply_marked(
        MaxPool(_per_axis(window, x), _per_axis(stride or window, x), _padding(padding, x)), x
    )


def avg_pool(
    x: Array,
    window: Sizes = 2,
    *,
    stride: Sizes | None = None,
    padding: Pads = "VALID",
    count_padding: bool = False,
) -> Array:
    """The mean of each window.

    Args:
        x: `[batch, *spatial, channels]`.
        window: The size of a window: one for all spatial axes, or one for each.
        stride: The step between windows, likewise. By default it is the window.
        padding: "SAME", "VALID", or the amount on each side: a number, or a number or `(before, after)` for
            each spatial axis.
        count_padding: Whether padded zeros count towards the divisor.

    Returns:
        `[batch, *new spatial, channels]`.
    """
    geometry = _per_axis(window, x), _per_axis(stride or window, x), _padding(padding, x)
    return apply_marked(AveragePool(*geometry, count_padding=count_padding), x)


def global_avg_pool(x: Array, *, keepdims: bool = False) -> Array:
    """The mean over all spatial axes.

    Args:
        x: `[batch, *spatial, channels]`.
        keepdims: Whether those axes stay, with a size of 1.

    Returns:
        `[batch, channels]`, unless `keepdims` is set.
    """
    return jnp.mean(x, tuple(range(1, x.ndim - 1)), keepdims=keepdims)


def relu(x: Array) -> Array:
    """`max(x, 0)`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "clip", 0, math.inf)


def relu6(x: Array) -> Array:
    """`min(max(x, 0), 6)`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "clip", 0, 6)


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    """`x` where it is positive, else `slope * x`.

    Args:
        x: A tensor of any shape.
        slope: The slope below zero.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "leaky_relu", slope)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`.

    Args:
        x: A tensor of any shape.
        alpha: How far below zero the result can go.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "elu", alpha)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "sigmoid")


def tanh(x: Array) -> Array:
    """The hyperbolic tangent.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "tanh")


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "softplus")


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "silu")


def gelu(x: Array, *, approximate: bool = True) -> Array:
    """`x * Φ(x)` (Hendrycks and Gimpel 2016, arXiv 1606.08415).

    Args:
        x: A tensor of any shape.
        approximate: Whether to use the tanh form.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "gelu_tanh" if approximate else "gelu")


def hard_sigmoid(x: Array) -> Array:
    """`relu6(x + 3) / 6`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "hard_sigmoid")


def hard_swish(x: Array) -> Array:
    """`x * hard_sigmoid(x)`.

    Args:
        x: A tensor of any shape.

    Returns:
        A tensor in the shape of `x`.
    """
    return _activation(x, "hard_swish")


def softmax(x: Array, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along an axis.

    Args:
        x: A tensor of any shape.
        axis: The axis over which the result sums to 1.

    Returns:
        A tensor in the shape of `x`.
    """
    return apply_marked(Softmax(axis), x)


def add(a: Array, b: Array) -> Array:
    """`a + b`, broadcast as in NumPy.

    Args:
        a: A tensor.
        b: A tensor that broadcasts against `a`.

    Returns:
        The sum, in the broadcast shape.
    """
    return jnp.add(a, b)


def multiply(a: Array, b: Array) -> Array:
    """`a * b`, broadcast as in NumPy.

    Args:
        a: A tensor.
        b: A tensor that broadcasts against `a`.

    Returns:
        The product, in the broadcast shape.
    """
    return jnp.multiply(a, b)


def concat(tensors: Sequence[Array], axis: int = -1) -> Array:
    """Joins tensors along an axis.

    Args:
        tensors: Tensors whose shapes agree on all other axes.
        axis: By default, that of the channels.

    Returns:
        One tensor.
    """
    return jnp.concatenate(tensors, axis)


def reshape(x: Array, shape: Sequence[int]) -> Array:
    """Gives each example a new shape.

    Args:
        x: `[batch, ...]`.
        shape: The shape of one example. One size may be -1.

    Returns:
        `[batch, *shape]`.
    """
    return jnp.reshape(x, (x.shape[0], *shape))


def flatten(x: Array) -> Array:
    """Makes each example one vector.

    Args:
        x: `[batch, ...]`.

    Returns:
        `[batch, features]`.
    """
    return reshape(x, (-1,))


def _init_product(key: Array, shape: tuple[int, ...], bias: bool) -> dict[str, Array]:
    weight = jax.random.normal(key, shape, jnp.float32) * math.sqrt(2 / math.prod(shape[:-1]))
    return {"weight": weight, "bias": jnp.zeros(shape[-1], jnp.float32)} if bias else {"weight": weight}


def _weight_and_bias(params: Params) -> tuple[Array, ...]:
    return (params["weight"],) if params.get("bias") is None else (params["weight"], params["bias"])


def _activation(x: Array, function: str, *constants: float) -> Array:
    return apply_marked(Elementwise.of(function, *constants), x)


def _check_rank(params: Params, x: Array) -> None:
    if x.ndim != params["weight"].ndim:
        raise QjaxError(
            f"A convolution with a weight of shape {params['weight'].shape} takes "
            f"[batch, {params['weight'].ndim - 2} spatial axes, channels], but got the shape {x.shape}."
        )


def _per_axis(sizes: Sizes, x: Array) -> tuple[int, ...]:
    if isinstance(sizes, int):
        return (sizes,) * (x.ndim - 2)
    if len(sizes) != x.ndim - 2:
        raise QjaxError(f"{sizes} needs one entry for each spatial axis of the shape {x.shape}.")
    return tuple(sizes)


def _padding(padding: Pads, x: Array) -> Padding:
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise unknown("padding", padding, ("SAME", "VALID"))
        return padding.upper()
    pads = _per_axis(padding, x)  # type: ignore[arg-type]
    return tuple((pad, pad) if isinstance(pad, int) else tuple(pad) for pad in pads)


def _transposed_pads(reach: int, stride: int, same: bool) -> tuple[int, int]:
    total = reach + stride - 2 + (0 if same else max(reach - stride, 0))
    before = -(-total // 2) if same and stride < reach else reach - 1
    return before, total - before
