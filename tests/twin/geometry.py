"""Which inputs a window or a resized pixel sees. Tensors are `[batch, *spatial, channels]`."""

import math

import numpy as np


def pads(padding, axis, size, reach, stride):
    if not isinstance(padding, str):
        return padding[axis]
    total = 0 if padding == "VALID" else max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
    small, large = total // 2, total - total // 2
    return (large, small) if padding == "SAME_LOWER" else (small, large)


def taps(x, window, op, fill, overhang=None):
    """Yields each place in the window, and the input that it sees from every output.

    That is `fill` in the padding, and `overhang` beyond it, where only `ceil_mode` reaches.
    """
    for tap in np.ndindex(*window):
        seen, beyond = x, False
        for axis, (size, stride) in enumerate(zip(x.shape[1:-1], op.strides, strict=True)):
            gap = op.dilation[axis] if op.dilation else 1
            reach = (window[axis] - 1) * gap + 1
            before, after = pads(op.padding, axis, size, reach, stride)
            starts = list(range(-before, size + after - reach + 1, stride))
            short = starts[-1] + reach < size + after
            if getattr(op, "ceil_mode", False) and short and starts[-1] + stride < size:
                starts.append(starts[-1] + stride)
            places = along(np.array(starts) + tap[axis] * gap, axis + 1, x.ndim)
            inside = (places >= 0) & (places < size)
            seen = np.where(inside, seen.take(places.ravel(), axis + 1, mode="clip"), fill)
            beyond = beyond | (places >= size + after)
        yield tap, seen if overhang is None else np.where(beyond, overhang, seen)


def along(vector, axis, rank):
    return vector.reshape(-1, *(1,) * (rank - axis - 1))


def spread_out(x, gaps):
    """With zeros between the pixels, as a transposed convolution sees them."""
    sizes = ((size - 1) * gap + 1 for size, gap in zip(x.shape[1:-1], gaps, strict=True))
    spread = np.zeros((len(x), *sizes, x.shape[-1]), object)
    spread[:, *(slice(None, None, gap) for gap in gaps)] = x
    return spread


def resized_positions(op, axis, old):
    """Where each new pixel lies among the old ones, by the formulas of ONNX's Resize in float32."""
    scale = np.float32(op.scales[axis] if op.scales else op.sizes[axis] / old)
    new = int(scale * np.float32(old)) if op.scales else op.sizes[axis]
    x = np.arange(new, dtype=np.float32)
    if scale == 1:
        return x.astype(np.float64)

    def shrunk(x):
        return x * np.float32(old / new) if op.reciprocal else x / scale

    last = max(new - 1, 1)
    positions = {
        "asymmetric": shrunk(x),
        "tf_half_pixel_for_nn": shrunk(x + 0.5),
        "half_pixel": shrunk(x + 0.5) - 0.5,
        "pytorch_half_pixel": (shrunk(x + 0.5) - 0.5) * (new > 1),
        "half_pixel_symmetric": old / 2 * (1 - new / (scale * old)) + shrunk(x + 0.5) - 0.5,
        "align_corners": x * np.float32((old - 1) / last) if op.reciprocal else x * (old - 1) / last,
    }
    return np.clip(positions[op.coordinates], 0, old - 1).astype(np.float64)


def nearest_pixels(op, positions):
    below = np.floor(positions).astype(int)
    rest = positions - below
    tie = np.abs(rest - 0.5) <= (0 if op.reciprocal else 1e-6)
    up = {
        "floor": False,
        "ceil": rest > 0,
        "round_prefer_floor": (rest > 0.5) & ~tie,
        "round_prefer_ceil": (rest > 0.5) | tie,
    }
    return below + up[op.nearest]
