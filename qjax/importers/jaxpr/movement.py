"""Rules for primitives that rearrange values."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.jax_dims import JaxShape
from qjax.importers.jaxpr.writer import Bounds, Writer, is_floating, output_shape, rule
from qjax.ops.discrete import Cast
from qjax.ops.movement import Pad
from qjax.ops.requantize import Concat


@rule("broadcast_in_dim", broadcasting=True)
def _broadcast(w: Writer, equation: Any, x: str) -> str:
    """Only places the axes. Values are repeated once an op needs that, which arithmetic does not."""
    axes = equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes, w.aligned_shape(x, len(axes)), strict=True))
    return _placed(w, x, tuple(sizes.get(axis, 1) for axis in range(len(output_shape(equation)))))


def _placed(w: Writer, x: str, shape: JaxShape) -> str:
    """A reshape, unless it only gives a constant the leading axes that broadcasting would."""
    return x if w.is_constant(x) and shape == w.aligned_shape(x, len(shape)) else w.reshape(x, shape)


@rule("reshape", "squeeze")
def _reshape(w: Writer, equation: Any, x: str) -> str:
    if math.prod(w.shapes[x]) != math.prod(output_shape(equation)):  # JAX leaves this check to run time
        raise QjaxError(f"A reshape from {w.shapes[x]} to {output_shape(equation)} does not fit every size.")
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        x = w.transpose(x, equation.params["dimensions"])
    return _placed(w, x, output_shape(equation))


@rule("transpose", broadcasting=True)
def _transpose(w: Writer, equation: Any, x: str) -> str:
    permutation = equation.params["permutation"]
    if not w.shapes[x]:
        return x
    return w.transpose(w.reshape(x, w.aligned_shape(x, len(permutation))), permutation)


@rule("slice")
def _slice(w: Writer, equation: Any, x: str) -> str:
    starts, stops = equation.params["start_indices"], equation.params["limit_indices"]
    triples = zip(starts, stops, equation.params["strides"] or [1] * len(starts), strict=True)
    return w.slice(x, dict(enumerate(triples)), output_shape(equation))


@rule("rev")
def _reverse(w: Writer, equation: Any, x: str) -> str:
    return w.slice(x, dict.fromkeys(equation.params["dimensions"], (None, None, -1)), w.shapes[x])


@rule("split")
def _split(w: Writer, equation: Any, x: str) -> list[str]:
    edges = itertools.pairwise(itertools.accumulate(equation.params["sizes"], initial=0))
    return [
        w.slice(x, {equation.params["axis"]: (start, stop, 1)}, part.aval.shape)
        for (start, stop), part in zip(edges, equation.outvars, strict=True)
    ]


@rule("unstack")
def _unstack(w: Writer, equation: Any, x: str) -> list[str]:
    return [take_one(w, x, equation.params["axis"], index) for index in range(len(equation.outvars))]


def take_one(w: Writer, x: str, axis: int, index: int) -> str:
    """One entry along an axis, without that axis."""
    before, after = w.shapes[x][:axis], w.shapes[x][axis + 1 :]
    return w.reshape(w.slice(x, {axis: (index, index + 1, 1)}, (*before, 1, *after)), (*before, *after))


@rule("concatenate")
def _concatenate(w: Writer, equation: Any, *parts: str) -> str:
    op = Concat(int(equation.params["dimension"]))
    return w.add(op, *parts, shape=output_shape(equation)) if len(parts) > 1 else parts[0]


@rule("stack")
def _stack(w: Writer, equation: Any, *parts: str) -> str:
    return stack(w, list(parts), int(equation.params["axis"]))


def stack(w: Writer, parts: list[str], axis: int) -> str:
    """Tensors of one shape along a new axis."""
    before, after = w.shapes[parts[0]][:axis], w.shapes[parts[0]][axis:]
    parts = [w.reshape(part, (*before, 1, *after)) for part in parts]
    return w.add(Concat(axis), *parts, shape=(*before, len(parts), *after)) if len(parts) > 1 else parts[0]


@rule("tile")
def _tile(w: Writer, equation: Any, x: str) -> str:
    pairs = [
        ([] if n == 1 else [n], size) for n, size in zip(equation.params["reps"], w.shapes[x], strict=True)
    ]
    x = w.reshape(x, [dim for repeats, size in pairs for dim in (*[1] * len(repeats), size)])
    x = w.expand(x, [dim for repeats, size in pairs for dim in (*repeats, size)])
    return w.reshape(x, output_shape(equation))


@rule("pad")
def _pad(w: Writer, equation: Any, x: str, fill: str) -> str | None:
    config = equation.params["padding_config"]
    if not w.is_constant(fill) or any(interior for *_, interior in config):
        return None
    widths = [(jax.core.max_dim(before, 0), jax.core.max_dim(after, 0)) for before, after, _ in config]
    if any(pair != (0, 0) for pair in widths):
        padded = [size + sum(pair) for size, pair in zip(w.shapes[x], widths, strict=True)]
        x = w.add(Pad(w.sizes(widths), value=float(w.value(fill))), x, shape=padded)
    starts = [width[0] - before for width, (before, *_) in zip(widths, config, strict=True)]
    shape = output_shape(equation)
    crops: dict[int, Bounds] = {axis: (start, start + shape[axis], 1) for axis, start in enumerate(starts)}
    return w.slice(x, crops, shape)


@rule("iota")
def _iota(w: Writer, equation: Any) -> str:
    axis, shape = equation.params["dimension"], output_shape(equation)
    column = (shape[axis], *[1] * (len(shape) - axis - 1))
    if not jax.export.is_symbolic_dim(shape[axis]):
        return w.constant(np.arange(shape[axis]).astype(equation.params["dtype"]).reshape(column))
    steps = w.reshape(w.arange(shape[axis]), column)
    dtype = "float32" if is_floating(equation.outvars[0]) else np.dtype(equation.params["dtype"]).name
    return steps if dtype in ("int32", "int64") else w.add_broadcasting(Cast(dtype), steps)
