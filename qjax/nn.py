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
    """`weight [inputs, outputs]` drawn as in He et al. 2015 (arXiv 1502.01852), and a zero `bias`."""
    return _init_product(key, (inputs, outputs), bias)


def dense(params: Params, x: Array) -> Array:
    """`x [..., inputs] @ weight + bias`."""
    return apply_marked(Dense(), x, *_weight_and_bias(params))


def init_conv(
    key: Array, inputs: int, outputs: int, window: Sizes = 3, *, groups: int = 1, bias: bool = True
) -> dict[str, Array]:
    """`weight [*window, inputs / groups, outputs]` and `bias`. A window of 3 is 3×3, and `(3,)` is 1-D."""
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
    """The correlation of `x [batch, *spatial, inputs]` with `weight`, plus `bias`."""
    _check_rank(params, x)
    op = Conv(_per_axis(stride, x), _padding(padding, x), _per_axis(dilation, x), groups)
    return apply_marked(op, x, *_weight_and_bias(params))


def init_depthwise_conv(
    key: Array, channels: int, window: Sizes = 3, *, multiplier: int = 1, bias: bool = True
) -> dict[str, Array]:
    """`weight [*window, 1, channels * multiplier]` and `bias`."""
    return init_conv(key, channels, channels * multiplier, window, groups=channels, bias=bias)


def depthwise_conv(
    params: Params, x: Array, *, stride: Sizes = 1, padding: Pads = "SAME", dilation: Sizes = 1
) -> Array:
    """A convolution of each channel by itself."""
    return conv(params, x, stride=stride, padding=padding, dilation=dilation, groups=x.shape[-1])


def init_conv_transpose(
    key: Array, inputs: int, outputs: int, window: Sizes = 3, *, groups: int = 1, bias: bool = True
) -> dict[str, Array]:
    """The same parameters as a convolution's."""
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

    With "SAME", each spatial axis grows by the factor `stride`. Numbers pad the spread input.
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
    """The trained `gamma` and `beta`, and the running `mean` and `variance`."""
    starts = {"gamma": 1.0, "beta": 0.0, "mean": 0.0, "variance": 1.0}
    return {name: jnp.full(channels, start, jnp.float32) for name, start in starts.items()}


def batch_norm(params: Params, x: Array, *, epsilon: float = 1e-5) -> Array:
    """`(x - mean) * gamma / sqrt(variance + epsilon) + beta` (Ioffe and Szegedy 2015, arXiv 1502.03167)."""
    vectors = (params[name] for name in ("gamma", "beta", "mean", "variance"))
    return apply_marked(BatchNorm(epsilon), x, *vectors)


def batch_norm_train(
    params: Params, x: Array, *, momentum: float = 0.9, epsilon: float = 1e-5
) -> tuple[Array, dict[str, Array]]:
    """`x` normalised by its own statistics, and the new running `mean` and `variance` for `params`."""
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
    """The maximum of each window. The stride defaults to the window."""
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
    """The mean of each window. `count_padding` says whether padded zeros count towards the divisor."""
    geometry = _per_axis(window, x), _per_axis(stride or window, x), _padding(padding, x)
    return apply_marked(AveragePool(*geometry, count_padding=count_padding), x)


def global_avg_pool(x: Array, *, keepdims: bool = False) -> Array:
    """The mean over all spatial axes: `[batch, channels]`."""
    return jnp.mean(x, tuple(range(1, x.ndim - 1)), keepdims=keepdims)


def relu(x: Array) -> Array:
    """`max(x, 0)`."""
    return _activation(x, "clip", 0, math.inf)


def relu6(x: Array) -> Array:
    """`min(max(x, 0), 6)`."""
    return _activation(x, "clip", 0, 6)


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    """`x` where it is positive, else `slope * x`."""
    return _activation(x, "leaky_relu", slope)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _activation(x, "elu", alpha)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _activation(x, "sigmoid")


def tanh(x: Array) -> Array:
    """The hyperbolic tangent."""
    return _activation(x, "tanh")


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`."""
    return _activation(x, "softplus")


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return _activation(x, "silu")


def gelu(x: Array, *, approximate: bool = True) -> Array:
    """`x * Φ(x)`, in its tanh form by default (Hendrycks and Gimpel 2016, arXiv 1606.08415)."""
    return _activation(x, "gelu_tanh" if approximate else "gelu")


def hard_sigmoid(x: Array) -> Array:
    """`relu6(x + 3) / 6`."""
    return _activation(x, "hard_sigmoid")


def hard_swish(x: Array) -> Array:
    """`x * hard_sigmoid(x)`."""
    return _activation(x, "hard_swish")


def softmax(x: Array, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along an axis."""
    return apply_marked(Softmax(axis), x)


def add(a: Array, b: Array) -> Array:
    """`a + b`, broadcast as in NumPy."""
    return jnp.add(a, b)


def multiply(a: Array, b: Array) -> Array:
    """`a * b`, broadcast as in NumPy."""
    return jnp.multiply(a, b)


def concat(tensors: Sequence[Array], axis: int = -1) -> Array:
    """The tensors joined along an axis, by default the channels."""
    return jnp.concatenate(tensors, axis)


def reshape(x: Array, shape: Sequence[int]) -> Array:
    """Each example in a new shape: `[batch, *shape]`."""
    return jnp.reshape(x, (x.shape[0], *shape))


def flatten(x: Array) -> Array:
    """Each example as one vector: `[batch, features]`."""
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
