"""Converters for Resize and Upsample."""

from collections.abc import Sequence
from typing import Any

from qjax.importers.onnx.context import OnnxContext, converts
from qjax.importers.values import Value, floats, listed, refuse_if
from qjax.ops.resize import COORDINATES, MODES, Resize


@converts("Upsample")
def upsample(g: OnnxContext, x: Value, scales: Any = None, *, mode: str = "nearest") -> Value:
    factors = listed(scales, "a scale")
    refuse_if(mode == "nearest" and min(factors) < 1 < max(factors), "scaling both up and down in opset 10")
    nearest = "ceil" if min(factors) < 1 else "floor"
    mode = mode.replace("bilinear", "linear")
    return _resize(g, x, range(x.rank), factors, [], mode, "asymmetric", nearest)


@converts("Resize")
def resize(
    g: OnnxContext,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if g.opset == 10:
        return upsample(g, x, roi, mode=mode)
    refuse_if(antialias, "antialias")
    refuse_if(keep_aspect_ratio_policy != "stretch", "keep_aspect_ratio_policy")
    factors, lengths = listed(scales, "a scale"), listed(sizes, "a size", sizes=True)
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    return _resize(g, x, chosen, factors, lengths, mode, coordinate_transformation_mode, nearest_mode)


def _resize(
    g: OnnxContext,
    x: Value,
    axes: Any,
    factors: list[float],
    lengths: list[Any],
    mode: str,
    coordinates: str,
    nearest: str,
) -> Value:
    refuse_if(mode not in MODES, f"the mode {mode!r}")
    refuse_if(coordinates not in COORDINATES, f"the coordinate mode {coordinates!r}")
    refuse_if(x.rank < 3, "resizing a matrix")
    before: Sequence[Any] = [1.0] * x.rank if factors else g.sizes(x)
    given = dict(zip(axes, factors or lengths, strict=True))
    after = [given.get(axis, size) for axis, size in enumerate(before)]
    if coordinates == "align_corners" and factors:
        # ONNX's reference and ONNX Runtime differ here.
        fractional = any(size * factor % 1 for size, factor in zip(x.shape, after, strict=True))
        refuse_if(fractional, "align_corners with scales that give a fractional size")
    kept = [g.resolved(old) == g.resolved(new) for old, new in zip(before, after, strict=True)]
    if not kept[0] and g.example(before[0]) != g.example(after[0]):
        raise ValueError("it resizes the batch axis")
    first = kept[1]
    refuse_if(not first and not kept[-1], "resizing the channels")
    target = tuple(after[2:] if first else after[1:-1])
    op = Resize(None if factors else target, target if factors else None, mode, coordinates, nearest)
    spatial = g.sizes(x)[2:] if first else g.sizes(x)[1:-1]
    if factors and max(target) > 1:
        # Two pixels are the fewest that interpolation can change.
        smallest = tuple(size if isinstance(size, int) else 2 for size in spatial)
        if op.output_sizes(smallest) == smallest:
            fault = "it copies the input where the scales leave the size as it is"
            if all(isinstance(size, int) for size in spatial):
                g.caution(f"{fault}. The model does so too")
                return x
            g.caution(f"{fault}, as they do for a small input. The model interpolates at every size")
    x = x if mode == "nearest" else floats(x)
    return g.channels_last(op, x) if first else g.add(op, x)
