"""Converters for convolutions and pooling."""

from collections.abc import Sequence

import numpy as np

from qjax.importers import operators
from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.values import Unsupported, Value, floats, refuse_if
from qjax.ops.conv import Conv
from qjax.ops.pooling import AveragePool, MaxPool, Mean, ReduceMax
from qjax.ops.window import Padding, Pads, spans

Ints = list[int] | None

_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}


def _per_axis(x: Value, values: Ints, default: int = 1) -> tuple[int, ...]:
    return tuple(values or (default,) * (x.rank - 2))


def _padding(x: Value, auto_pad: str, pads: Ints) -> Padding:
    if auto_pad not in ("NOTSET", ""):
        return _AUTO_PADS[auto_pad]
    pads = pads or [0] * (2 * x.rank - 4)
    return tuple(zip(pads[: x.rank - 2], pads[x.rank - 2 :], strict=True))


def _as_in_the_runtime(
    g: OnnxContext,
    x: Value,
    padding: Padding,
    window: Sequence[int],
    gaps: Sequence[int],
    strides: Sequence[int],
) -> tuple[Value, Padding]:
    """The input and its padding. The runtime's SAME ignores dilation, and crops if a stride leaves gaps."""
    if padding not in ("SAME", "SAME_LOWER"):
        return x, padding
    reach, pads, differs = spans(window, gaps), [], False
    for size, taps, span, stride in zip(g.sizes(x)[2:], window, reach, strides, strict=True):
        options = set()
        for length in [size] if isinstance(size, int) else range(1, min(stride, taps + 4) + 1):
            total = taps - 1 - (length - 1) % stride
            before = int((total + (padding == "SAME_LOWER")) / 2)
            options.add((before, total - before if span > taps else max(total - before, 0)))
            differs |= before < 0 or span > taps
        pads.append(options)
    if not differs:
        return x, padding
    fault = (
        "crops the input, as a stride exceeds the window"
        if reach == tuple(window)
        else "ignores the dilation"
    )
    if any(len(options) > 1 for options in pads):
        raise Unsupported(
            f"ONNX's specification and ONNX Runtime disagree on auto_pad, where the runtime {fault}. "
            "Give the node explicit pads, or the model fixed sizes"
        )
    g.caution(
        f"with auto_pad it {fault}. The model follows the runtime; give the node explicit pads to choose"
    )
    chosen: Pads = tuple(options.pop() for options in pads)
    x = operators.crop(
        g, x, [(0, 0), (0, 0), *((max(-before, 0), max(-after, 0)) for before, after in chosen)]
    )
    return x, tuple((max(before, 0), max(after, 0)) for before, after in chosen)


@converts("Conv")
def conv(
    g: OnnxContext,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    steps, padding, gaps = _per_axis(x, strides), _padding(x, auto_pad, pads), _per_axis(x, dilations)
    if max(gaps) == 1:  # the runtime refuses auto_pad with dilation, so only the specification has a say
        x, padding = _as_in_the_runtime(g, x, padding, w.shape[2:], gaps, steps)
    op = Conv(steps, padding, gaps, group)
    return g.channels_last(op, floats(x), g.transpose(w, (*range(2, w.rank), 1, 0)), bias)


@converts("ConvTranspose")
def conv_transpose(
    g: OnnxContext,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """A convolution of the dilated input with the mirrored window. ONNX's pads crop its full result."""
    inputs, outputs, *window = w.shape
    steps, gaps, extra = _per_axis(x, strides), _per_axis(x, dilations), _per_axis(x, output_padding, 0)
    reach, crops = spans(window, gaps), _padding(x, auto_pad, pads)
    if output_shape:
        sizes = g.sizes(x)[2:]
        refuse_if(not all(isinstance(size, int) for size in sizes), "output_shape with a free image size")
        totals = np.multiply(steps, np.subtract(sizes, 1)) + extra + reach - output_shape[-len(window) :]
    else:
        totals = np.add(extra, reach) - steps
        refuse_if(
            crops in ("SAME", "SAME_LOWER") and totals.min() < 0, "auto_pad with a stride beyond the window"
        )
    if output_shape or isinstance(crops, str):
        totals = totals * bool(output_shape or crops != "VALID")
        firsts = np.maximum(totals // 2 if crops == "SAME" else totals - totals // 2, 0)
        crops = tuple(zip(firsts.tolist(), (totals - firsts).tolist(), strict=True))
    padding = tuple(
        (span - 1 - before, span - 1 - after + more)
        for span, (before, after), more in zip(reach, crops, extra, strict=True)
    )
    name, grouped = w.name, g.reshape(w, (group, inputs // group, outputs, *window))
    w = g.reshape(g.transpose(grouped, (*range(3, w.rank + 1), 1, 0, 2)), (*window, inputs // group, -1))
    w = operators.reverse(g, w, range(len(window)))
    w.name = name
    op = Conv((1,) * len(window), padding, gaps, group, input_dilation=steps)
    return g.channels_last(op, floats(x), w, bias)


@converts("MaxPool", "AveragePool")
def pool(
    g: OnnxContext,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Value:
    steps, gaps = _per_axis(x, strides), _per_axis(x, dilations)
    x, padding = _as_in_the_runtime(g, x, _padding(x, auto_pad, pads), kernel_shape, gaps, steps)
    dilation = gaps if max(gaps) > 1 else None
    geometry = (tuple(kernel_shape), steps, padding, dilation, bool(ceil_mode))
    if g.node.op_type == "MaxPool":
        return g.channels_last(MaxPool(*geometry), x)
    # ONNX's tests and ONNX Runtime differ here.
    refuse_if(dilation and ceil_mode and count_include_pad, "dilation with ceil_mode and count_include_pad")
    return g.channels_last(AveragePool(*geometry, count_padding=bool(count_include_pad)), floats(x))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: OnnxContext, x: Value) -> Value:
    reduction = Mean if g.node.op_type == "GlobalAveragePool" else ReduceMax
    return g.channels_last(reduction(tuple(range(1, x.rank - 1)), keepdims=True), floats(x))
