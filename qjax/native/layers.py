"""Which nodes the kernels take, and what they are told of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from qjax.graph.target import Codes, Constants, Rescaling, Site
from qjax.kernels.few_rows import GroupedCodes
from qjax.kernels.wide import MAX_TERMS
from qjax.native.call import Launch
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul, sums_fit_int32
from qjax.ops.weighted import needs_input_sums
from qjax.ops.window import spans
from qjax.schemes.packed import Packed, unpacked
from qjax.schemes.rounding import deterministic

KERNELS = ("convolution", "depthwise", "matmul", "few_rows")
RULES = ("real", "float32", "float64", "twice", "half_even", "half_away", "half_up")
# A group with fewer outputs would leave most of a vector idle.
_NARROWEST_GROUP = 4
# The widest strip of columns that any vector path takes at once.
_STRIP = 64


class Layer(NamedTuple):
    """Those of the struct in layer.h that follow the batch, up to the types."""

    height: int
    width: int
    inputs: int
    kernel_height: int
    kernel_width: int
    outputs: int
    groups: int
    stride_y: int
    stride_x: int
    gap_y: int
    gap_x: int
    top: int
    left: int
    out_height: int
    out_width: int


class _Sums(NamedTuple):
    """How a kernel gets a node's sums. Its operands are those of the struct in layer.h, up to the offset."""

    kernel: str
    layer: Layer
    rank: int
    operands: tuple[Array, Array, Array]


class FewRows(NamedTuple):
    """Those of the struct in few_rows.h that follow the rows."""

    depth: int
    outputs: int
    block: int
    blocks_per_scale: int
    scales_per_row: int
    zeros_per_row: int
    in_nibbles: bool
    is_unsigned: bool


def product(
    site: Site, constants: Constants, inputs: Sequence[Codes], limits: Any, keeps_sums: bool
) -> Launch | None:
    """A layer or a matmul of bytes, up to its clamped codes or its real values; and its sums."""
    if type(site.form) not in (Conv, Dense, MatMul) or (rescaling := _rescaling(site, constants)) is None:
        return None
    x, w = (codes.values for codes in inputs[:2])
    if x.dtype.itemsize > 1 or w.dtype.itemsize > 1 or not _has_plain_sizes(x, w):
        return None
    sums = _of_matmul(site, *inputs) if type(site.form) is MatMul else _of_layer(site, constants, *inputs[:2])
    if sums is None:
        return None
    types = (
        *(x.dtype == jnp.uint8, w.dtype == jnp.uint8, RULES.index(rescaling.rule)),
        rescaling.multiplier.size // (2 if rescaling.rule == "float64" else 1),
        *(site.output.dtype.itemsize if site.output else 4, keeps_sums),
    )
    codes = jnp.stack([jnp.int32(code) for code in (inputs[0].zero_point, constants["zero_point"], *limits)])
    shift = rescaling.multiplier if rescaling.shift is None else rescaling.shift.astype(jnp.int8)
    operands = (*sums.operands, codes, rescaling.multiplier, shift)
    sizes = (KERNELS.index(sums.kernel), *sums.layer, *types)
    return Launch(sizes, sums.rank, 2 if sums.kernel == "matmul" else 1, operands)


def _of_layer(site: Site, constants: Constants, activations: Codes, weight: Codes) -> _Sums | None:
    x, w, offset = activations.values, weight.values, constants["offset"]
    *window, depth, outputs = w.shape
    is_wide = offset.ndim > 1 or w.size // outputs > MAX_TERMS
    if is_wide or w.dtype != jnp.int8 or needs_input_sums(site, w.dtype) or len(window) > 2:
        return None
    geometry: dict[str, Any] = {"strides": (), "dilation": (), "groups": 1, "padding": ()}
    if window:
        x, geometry = site.op.geometry(x, tuple(window), activations.zero_point)
    strides, gaps, groups, pads = (geometry[key] for key in ("strides", "dilation", "groups", "padding"))
    sizes = x.shape[x.ndim - w.ndim + 1 : -1]
    reaches = zip(sizes, pads, spans(window, gaps), strides, strict=True)
    counts = [(size + sum(pair) - reach) // stride + 1 for size, pair, reach, stride in reaches]
    is_depthwise = 1 < groups == outputs and depth == 1
    is_narrow = groups > 1 and outputs // groups < _NARROWEST_GROUP and not is_depthwise
    if is_narrow or min(counts, default=1) < 1 or x.shape[-1] != groups * depth:
        return None
    layer = Layer(
        *(*_two(sizes), x.shape[-1], *_two(window), outputs, groups, *_two(strides), *_two(gaps)),
        *(*_two([before for before, _ in pads], 0), *_two(counts)),
    )
    return _Sums("depthwise" if is_depthwise else "convolution", layer, w.ndim - 1, (x, w, offset))


def _of_matmul(site: Site, a: Codes, b: Codes) -> _Sums | None:
    """Each matrix of `a` is an image of one row."""
    x, w = a.values, b.values
    if min(x.ndim, w.ndim) < 2 or x.shape[:-2] != w.shape[:-2] or not sums_fit_int32(site, x.shape[-1]):
        return None
    (rows, depth), outputs = x.shape[-2:], w.shape[-1]
    layer = Layer(1, rows, depth, 1, 1, outputs, 1, 1, 1, 1, 1, 0, 0, 1, rows)
    return _Sums("matmul", layer, 2, (x, w, b.zero_point))


def _rescaling(site: Site, constants: Constants) -> Rescaling | None:
    if site.output is None:
        return Rescaling("real", constants["unit"])
    # A subclass that only changes `apply` has another rule than the one that it inherits.
    if "as_data" not in next(vars(kind) for kind in type(site.rescaler).__mro__ if "apply" in vars(kind)):
        return None
    rescaling = site.rescaler.as_data(constants, deterministic(site.rounding))  # type: ignore[attr-defined]
    return rescaling if rescaling.rule in RULES else None


def _two(values: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    return (*(unit,) * (2 - len(values)), *values)


def _has_plain_sizes(*arrays: Any) -> bool:
    return all(isinstance(size, int) and 0 < size < 2**31 for x in arrays for size in (*x.shape, x.size))


def few_rows(x: Array, weight: GroupedCodes) -> Launch | None:
    """`kernels.few_rows.product`."""
    codes, (depth, outputs) = weight.codes, weight.codes.shape
    if outputs < _STRIP or not _has_plain_sizes(x):
        return None
    in_nibbles = isinstance(codes, Packed) and codes.bits == 4 and depth % (2 * weight.block) == 0
    stored = codes.planes[0] if isinstance(codes, Packed) and in_nibbles else unpacked(codes)
    fields = FewRows(
        depth,
        outputs,
        weight.block,
        blocks_per_scale=weight.group // weight.block,
        scales_per_row=weight.scales.shape[1],
        zeros_per_row=weight.zero_points.shape[1],
        in_nibbles=in_nibbles,
        is_unsigned=codes.dtype == jnp.uint8,
    )
    return Launch((KERNELS.index("few_rows"), *fields), 1, 1, (x, stored, weight.scales, weight.zero_points))
