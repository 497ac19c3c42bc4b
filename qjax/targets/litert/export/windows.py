"""From convolutions, dense layers, pooling and resizing to TFLite operators."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.size import leaves
from qjax.ops.window import Pads, explicit_padding, spans
from qjax.schemes.file_values import real_bias
from qjax.targets.litert.export.context import Call, Emitter
from qjax.targets.litert.export.movement import pad, sliced, take, transpose
from qjax.targets.litert.file.flatbuffer import PADDINGS, Tensor, type_limits
from qjax.targets.litert.operators import resize_op

_SAME, _VALID = PADDINGS.index("SAME"), PADDINGS.index("VALID")
_BY_SIZE = ("SAME", "SAME_LOWER")


def _with_unit_height(tensor: Tensor) -> Tensor:
    shape = (tensor.shape[0], 1, *tensor.shape[1:])
    return tensor.replace(shape=shape, free=tuple(axis + (axis > 0) for axis in tensor.free))


def _two(values: Sequence[Any], unit: Any = 1) -> tuple[Any, ...]:
    return (*(unit,) * (2 - len(values)), *values)


def _on_images(emit: Callable[[Call, Tensor, Tensor], Tensor]) -> Emitter:
    """LiteRT's windows have two axes, so a sequence becomes an image of one row."""

    def emitter(call: Call) -> Tensor:
        file, x = call.file, call.input()
        if call.op.kind != "resize":
            file.require_fixed(call.op, "has a window or a padding that follows that size")
        if len(x.shape) == 4:
            return emit(call, x, call.output)
        image = file.add("EXPAND_DIMS", [x, file.constant(1)], _with_unit_height(x))
        result = emit(call, image, _with_unit_height(call.output))
        return file.add("SQUEEZE", [result], call.output.on_grid_of(result), squeezeDims=[1])

    return emitter


def _options(field: str, values: Sequence[int]) -> dict[str, int]:
    return {field.format(axis): value for axis, value in zip("HW", _two(values), strict=True)}


def _require_fixed_padding(call: Call) -> None:
    """For padding that the file has to state. With a stride, it follows the size."""
    strided = (
        size for size, stride in zip(call.input_sizes[1:], call.op.strides, strict=False) if stride > 1
    )
    call.file.require_fixed(tuple(strided), "pads by that size in a way that LiteRT lacks")


def _named_padding(call: Call, x: Tensor, pads: Pads, reach: Sequence[int]) -> int | None:
    """SAME or VALID, if one of them means these pads at every size that the input can take."""
    op, strides = call.op, _two(call.op.strides)
    steady = not any(axis in x.free and stride > 1 for axis, stride in zip((1, 2), strides, strict=True))
    if not steady and (op.padding == "SAME_LOWER" or getattr(op, "ceil_mode", False)):
        _require_fixed_padding(call)
    if op.padding == "SAME" and not steady:
        return _SAME
    if not np.any(pads):
        return _VALID
    return _SAME if steady and pads == explicit_padding("SAME", x.shape[1:3], _two(reach), strides) else None


def _padded(call: Call, x: Tensor, pads: Pads, fill: Tensor | None = None) -> Tensor:
    """Negative pads crop."""
    if any(min(pair) < 0 for pair in pads):
        x = sliced(call.file, x, [(None,) * 3, *((max(-a, 0), min(b, 0) or None, None) for a, b in pads)])
    widths = [(0, 0), *((max(a, 0), max(b, 0)) for a, b in pads), (0, 0)]
    return pad(call.file, x, widths, fill) if np.any(widths) else x


def _weight(
    call: Call, permutation: Sequence[int], arrange: Callable[[np.ndarray], Any] = np.asarray
) -> Tensor:
    """The weight, rearranged about its zero point and transposed. A float kernel dequantizes it first."""
    file, name = call.file, call.node.inputs[1]
    if not call.site.constant[1]:
        file.require_fixed(tuple(file.sizes(name)), "has a weight whose shape follows that size")
        if len(permutation) != file.specs[name].ndim or getattr(call.op, "transposed", False):
            raise QjaxError("its weight is computed from the input, which LiteRT takes only in plain layers.")
        return transpose(file, call.input(1), permutation)
    weight = file.stored(name, "uint8" if call.dtype == "uint8" else "int8")
    zero = 0 if weight.scale is None else weight.zero_point
    data = (arrange(weight.data - zero) + zero).astype(weight.dtype).transpose(permutation)
    weight = weight.rearranged(data, permutation.index(data.ndim - 1))
    return file.convert(weight, Tensor("")) if call.dtype == "float32" else weight


def _bias(call: Call) -> Tensor:
    """Always there, since some kernels insist on it, and others narrow their accumulator without it."""
    file, bias = call.file, call.node.inputs[2:]
    is_integer = file.is_integer(call.node)
    if bias and not is_integer:
        return call.input(2)
    data = file.bias_steps(bias[0]) if bias else np.zeros(call.output.shape[-1])
    if not is_integer:
        return file.constant(data, "float32")
    scale = file.bias_unit(call.node).ravel()
    if call.dtype == "float32":
        return file.constant(real_bias(data, scale), "float32")
    tensor = file.constant(data, "int64" if call.dtype == "int16" else "int32")
    name = bias[0] if bias else tensor.name
    return tensor.replace(name=name, scale=scale, zero_point=np.zeros(scale.shape))


def _dense(call: Call) -> Tensor:
    inputs = call.input(), _weight(call, (1, 0)), _bias(call)
    return call.emit("FULLY_CONNECTED", *inputs, keepNumDims=len(call.output.shape) != 2, **call.fuse_clip())


def _as_image_kernel(weight: np.ndarray) -> np.ndarray:
    return weight.reshape(_two(weight.shape[:-2]) + weight.shape[-2:])


def _ungrouped(weight: np.ndarray, groups: int) -> np.ndarray:
    """The weight of the same convolution with one group: zeros join the channels of different groups."""
    inputs, outputs = weight.shape[-2:]
    same_group = np.arange(groups * inputs)[:, None] // inputs == np.arange(outputs) // (outputs // groups)
    return np.tile(weight, (groups, 1)) * same_group


def _conv(call: Call, x: Tensor, output: Tensor) -> Tensor:
    op, (*window, depth, channels) = call.op, call.file.specs[call.node.inputs[1]].shape
    reach = spans(window, op.dilation)
    sizes = spans(x.shape[3 - len(window) : 3], op.input_dilation)
    pads = _two(explicit_padding(op.padding, sizes, reach, op.strides), (0, 0))
    if op.transposed:
        if op.padding in _BY_SIZE:
            _require_fixed_padding(call)
        return _transposed_conv(call, x, output, pads, _two(reach))
    padding = _named_padding(call, x, pads, reach)
    if padding is None:
        x, padding = _padded(call, x, pads), _VALID
    options = _options("stride{}", op.strides) | _options("dilation{}Factor", op.dilation) | call.fuse_clip()
    if depth == 1 and op.groups > 1:
        code, weight = "DEPTHWISE_CONV_2D", _weight(call, (2, 0, 1, 3), _as_image_kernel)
        options["depthMultiplier"] = channels // op.groups
    else:
        code, weight = "CONV_2D", _weight(call, (3, 0, 1, 2), _as_image_kernel)
    return call.file.add(code, [x, weight, _bias(call)], output, padding=padding, **options)


def _transposed_conv(call: Call, x: Tensor, output: Tensor, pads: Pads, reach: Sequence[int]) -> Tensor:
    """TRANSPOSE_CONV scatters mirrored windows. What it cannot crop or stride is sliced off afterwards."""
    file, op, gaps = call.file, call.op, _two(call.op.input_dilation)
    crops = np.array(reach)[:, None] - 1 - np.array(pads)  # of the full result, before and after
    if (crops[:, 0] < 0).any() or (crops[:, 1] <= -np.array(gaps)).any():
        raise QjaxError("it pads by a whole window or more, which LiteRT's transposed convolution cannot.")

    def arrange(weight: np.ndarray) -> np.ndarray:
        weight = _ungrouped(_as_image_kernel(weight), op.groups)
        dilated = np.zeros((*reach, *weight.shape[2:]), weight.dtype)
        dilated[tuple(slice(None, None, -gap) for gap in _two(op.dilation))] = weight
        return dilated

    # The operator's result has the size `size * gap + extra`.
    extras = np.subtract(reach, gaps)
    same = (crops.sum(axis=1) == extras).all() and (crops[:, 0] == np.maximum(extras, 0) // 2).all()
    extras, crops = (0 * extras, 0 * crops) if same else (extras - np.minimum(crops[:, 1], 0), crops.clip(0))

    def grown(sizes: Sequence[Any]) -> list[Any]:
        spatial = zip(_two(sizes[1:-1]), gaps, extras.tolist(), strict=True)
        return [sizes[0], *(size * gap + extra for size, gap, extra in spatial), output.shape[-1]]

    inputs = [file.vector(grown(call.input_sizes)), _weight(call, (3, 0, 1, 2), arrange), x, _bias(call)]
    options = _options("stride{}", gaps) | call.fuse_clip() | {"padding": _SAME if same else _VALID}
    result = file.add("TRANSPOSE_CONV", inputs, output.replace(shape=tuple(grown(x.shape))), **options)
    if not crops.any() and max(op.strides) == 1:
        return result
    sides = zip(crops.tolist(), _two(op.strides), strict=True)
    return sliced(file, result, [(None,) * 3, *((a, -b or None, stride) for (a, b), stride in sides)])


def _pool(call: Call, x: Tensor, output: Tensor) -> Tensor:
    file, op, sizes = call.file, call.op, x.shape[3 - len(call.op.window) : 3]
    pads, is_max = _two(op.pads(sizes), (0, 0)), op.kind == "max_pool"
    if not is_max and x.scale is not None and math.prod(op.window) * max(map(abs, type_limits(x))) >= 2**31:
        raise QjaxError(
            "the sum of its window can overflow LiteRT's 32 bits. Write it as a mean, or leave it in float "
            f"with overrides={{{call.name!r}: {{'activations': None}}}}."
        )
    padding, output = _named_padding(call, x, pads, op.window), output.on_grid_of(x)
    if is_max and padding is None:
        x, padding = _padded(call, x, pads, file.codes_like(x, type_limits(x)[0])), _VALID
    elif not is_max and op.count_padding and padding != _VALID:
        if op.padding in _BY_SIZE:
            _require_fixed_padding(call)
        counted = _two(op.pads(sizes, overhang=False), (0, 0))
        x = _padded(call, x, counted)
        pads = tuple((0, a[1] - b[1]) for a, b in zip(pads, counted, strict=True))
        padding = _named_padding(call, x, pads, op.window)
    code = "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D"
    options = dict(zip(("filterHeight", "filterWidth"), _two(op.window), strict=True))
    if padding is not None:
        result = file.add(code, [x], output, padding=padding, **options, **_options("stride{}", op.strides))
        return call.kept(result)
    # Any other uncounted padding: average around every pixel, and keep the windows that are wanted.
    bounds: list[Any] = [(None,) * 3]
    for window, stride, (before, after) in zip(_two(op.window), _two(op.strides), pads, strict=True):
        if before > (window - 1) // 2 or after > window // 2:
            raise QjaxError("it pads by more than half a window, which LiteRT's average pool cannot.")
        bounds.append(((window - 1) // 2 - before, after - window // 2 or None, stride))
    everywhere = file.add(code, [x], x, padding=_SAME, strideH=1, strideW=1, **options)
    return call.kept(sliced(file, everywhere, bounds))


def _resize(call: Call) -> Tensor:
    """Nearest neighbours that no flag of LiteRT's picks are gathered."""
    op, old = call.sized_op, call.file.specs[call.node.inputs[0]].shape[1:-1]
    if op.mode == "linear":
        corners, centres = op.coordinates == "align_corners", "half" in op.coordinates
        return _resize_with(call, "RESIZE_BILINEAR", {"alignCorners": corners, "halfPixelCenters": centres})

    def sources(op: Any, axis: int) -> np.ndarray:
        """The input pixel of each output along an axis."""
        alone = {field: (value := getattr(op, field)) and (value[axis],) for field in ("sizes", "scales")}
        return np.asarray(dataclasses.replace(op, **alone).apply(np.arange(old[axis])[None, :, None])).ravel()

    spatial, repeats = (*call.input_sizes[1:-1], call.op), call.file.repeats_pixels(call.node)
    for flags in ({}, {"halfPixelCenters": True}, {"alignCorners": True}) if len(old) <= 2 else ():
        native = resize_op("RESIZE_NEAREST_NEIGHBOR", op.output_sizes(old), flags)
        # Two ops that agree at this size need not do so at another.
        holds = op == native or not any(leaves(spatial)) or (repeats and "alignCorners" not in flags)
        if holds and all(np.array_equal(sources(native, a), sources(op, a)) for a in range(len(old))):
            return _resize_with(call, "RESIZE_NEAREST_NEIGHBOR", flags)
    call.file.require_fixed(spatial, "picks other pixels than LiteRT's resize does")
    x = call.input()
    for axis in range(len(old)):
        x = take(call.file, x, sources(op, axis), axis + 1)
    return call.kept(x)


def _resize_with(call: Call, code: str, flags: dict[str, bool]) -> Tensor:
    def scaled(size: Any, scale: float, stored: int) -> Any:
        if max(scale, 1 / scale) % 1:
            call.file.require_fixed(size, f"scales that size by {scale}")
        if isinstance(size, int):
            return stored
        return size * int(scale) if scale >= 1 else size // math.floor(1 / scale)

    def emit(call: Call, x: Tensor, output: Tensor) -> Tensor:
        sizes = output.shape[1:3]
        if set(output.free) - {0}:
            stored = call.output.shape[1:-1]
            sizes = _two(call.op.sizes or [*map(scaled, call.input_sizes[1:-1], call.op.scales, stored)])
        return call.kept(call.file.add(code, [x, call.file.vector(sizes)], output.on_grid_of(x), **flags))

    return _on_images(emit)(call)


EMITTERS: dict[str, Emitter] = {
    "dense": _dense,
    "conv": _on_images(_conv),
    "max_pool": _on_images(_pool),
    "average_pool": _on_images(_pool),
    "resize": _resize,
}
