"""Tells the rounding of float nodes from a fault, by running each node on the runtime's own inputs to it.

Two correct float kernels differ in their last bits. That moves a code which lies on a tie, and later layers
spread the change. Given the runtime's codes, though, an integer node must agree with it exactly, and a float
node wherever its last bits do not decide.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.batching.rows import Arrays
from qjax.graph.graph import Input, Node, claim_name
from qjax.ops.requantize import Requantize
from qjax.readings.integer import IntegerModel
from qjax.targets.sessions import in_parts, recoded

# The error that a run of float nodes may have: 32 ulps of a value, and this share of its tensor's spread.
_LAST_BITS = 2.0**-18
_SHARE = 2.0**-14


def distances(model: IntegerModel, name: str, low: Any, high: Any, theirs: np.ndarray) -> np.ndarray:
    """How far each of the runtime's values lies outside two bounds, which are stored as our tensor is.

    It is in steps of the tensor's grid, if it has one. Only a value within the bounds gives 0.
    """
    step = np.ones(())
    if model.plan.scheme(name) and theirs.dtype.kind == "f":
        params = model.qparams[name]
        if name in model.inputs:  # a file may return its input as it came
            theirs = np.asarray(params.quantize(theirs.astype(np.float32)))
        else:
            low, high, step = params.dequantize(low), params.dequantize(high), np.asarray(params.scale)
    elif (scheme := model.plan.scheme(name)) and theirs.itemsize == scheme.dtype.itemsize:
        theirs = recoded(theirs, scheme.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = theirs.dtype if theirs.dtype.kind == "f" else np.float64
        low, high, theirs = (np.asarray(x, narrow).astype(np.float64) for x in (low, high, theirs))
        within = ((low <= theirs) & (theirs <= high)) | (np.isnan(low) & np.isnan(theirs))
        return np.where(within, 0, np.nan_to_num(np.maximum(low - theirs, theirs - high) / step, nan=np.inf))


def first_fault(
    model: IntegerModel, codes: Arrays, inner: Arrays, outputs: Sequence[np.ndarray]
) -> str | None:
    """The first tensor whose values in the runtime do not follow from those before it, if there is one.

    `codes` are the inputs, and `inner` the runtime's codes of any tensors that it shows.
    """
    ours = model.capture_codes(codes)
    shown = (name for name in ours if name in inner and name not in codes and model.plan.scheme(name))
    aligned = {name: _aligned(np.asarray(ours[name]), inner[name]) for name in shown}
    theirs = {name: values for name, values in aligned.items() if values is not None}
    replayed, unrounded = _replay(model, codes, theirs)
    for name, values in (*theirs.items(), *zip(model.outputs, outputs, strict=True)):
        low = high = replayed[name] if name in replayed else np.asarray(model.weights[name])
        if name in theirs and values is not theirs[name]:  # an output, whose codes have been checked
            low = high = theirs[name]
        elif name in unrounded or low.dtype.kind == "f":
            low, high = _float_bounds(replayed.get(unrounded.get(name, name), low))
            if model.plan.scheme(name):
                low, high = (np.asarray(model.qparams[name].quantize(x)) for x in (low, high))
        if distances(model, name, low, high, values).any():
            return name
    return None


def _float_bounds(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    finite = np.nan_to_num(x, posinf=0, neginf=0).astype(np.float64)
    # An offset that all values have is no spread. Nor is the distance of a small value from the median.
    spread = np.minimum(_spread(finite, 0), _spread(finite, np.median(finite) if finite.size else 0))
    error = _LAST_BITS * np.abs(finite) + _SHARE * spread
    with np.errstate(over="ignore"):
        return (x - error).astype(np.float32), (x + error).astype(np.float32)


def _spread(x: np.ndarray, centre: Any) -> np.ndarray:
    """Each value's distance from a centre, plus a typical distance."""
    size = np.abs(x - centre)
    return size + (np.quantile(size[size > 0], 0.25) if size.any() else 0)


def _aligned(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    """A file may hold a tensor with its axes in another order, and signed codes in an unsigned type."""
    theirs = (recoded(theirs, ours.dtype) if theirs.itemsize == ours.itemsize else theirs).astype(np.int32)
    orders = itertools.permutations(range(theirs.ndim))
    candidates = [theirs.transpose(order) for order in orders if theirs.transpose(order).shape == ours.shape]
    return min(candidates, key=lambda x: np.abs(x - ours).sum(), default=None)


def _replay(model: IntegerModel, codes: Arrays, theirs: Arrays) -> tuple[Arrays, dict[str, str]]:
    """Every tensor, where nodes read `theirs` in place of ours. And for codes that a float node makes, the
    name of the values before they were rounded."""
    plan, taken = model.plan, model.graph.names()
    given = {name: claim_name(f"{name}:theirs", taken) for name in theirs}
    nodes, unrounded = [], {}
    for node in model.graph.live_nodes:
        name, node = node.output, node.renamed(given)
        if node.name in plan.integer_nodes or not plan.scheme(name):
            nodes.append(node.replace(output=name))
        else:
            real = unrounded[name] = claim_name(f"{name}:unrounded", taken)
            nodes += [node.replace(output=real), Node(real, Requantize(), (real,), name)]
    inputs = dict(codes)
    for name, values in theirs.items():
        scheme = plan.schemes[plan.owner(name)]
        inputs[given[name]] = values.clip(scheme.qmin, scheme.qmax).astype(scheme.dtype)
    added = (Input(given[name], (None,) * x.ndim, x.shape) for name, x in theirs.items())
    graph = model.graph.replace(nodes, inputs=(*model.graph.inputs, *added), interface=None)
    shared = {**plan.shared, **{alias: plan.owner(name) for name, alias in given.items()}}
    cut = IntegerModel(plan.replace(graph=graph, shared=shared), *model.tree_flatten()[0])
    # A graph for a fixed batch size has run once for each part of the batch, here and in the runtime.
    first = model.graph.inputs[0]
    count = len(codes[first.name]) // first.shape[0] if first.shape and first.shape[0] else 1
    replayed = in_parts(
        lambda part: cut.capture_codes(dict(zip(inputs, part, strict=True))),
        list(inputs.values()),
        [count] * len(inputs),
    )
    return {name: np.atleast_1d(np.asarray(values)) for name, values in replayed.items()}, unrounded
