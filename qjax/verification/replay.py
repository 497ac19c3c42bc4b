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
from qjax.graph.loops import Carry, enclosing_loops
from qjax.ops.movement import Gather
from qjax.ops.requantize import Requantize
from qjax.readings.integer import IntegerModel
from qjax.schemes import QuantParams
from qjax.targets.sessions import recoded
from qjax.targets.unrolling import in_step

# The error that a run of float nodes may have: 32 ulps of a value, and this share of its tensor's spread.
_LAST_BITS = 2.0**-18
_SHARE = 2.0**-14


def distances(model: IntegerModel, name: str, low: Any, high: Any, theirs: np.ndarray) -> np.ndarray:
    """How far each of the runtime's values lies outside two bounds, which are stored as our tensor is.

    It is in steps of the tensor's grid, if it has one. Only a value within the bounds gives 0.
    """
    step = np.ones(())
    if model.plan.scheme(name) and theirs.dtype.kind == "f":
        params = model._params(name)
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

    `codes` are the inputs, and `inner` the runtime's codes, or their values, of any tensors that it shows.
    """
    loops = enclosing_loops(model.graph.nodes)
    ours = {name: np.array(values) for name, values in model.capture_codes(codes).items()}
    theirs: Arrays = {}  # in a loop, with ours in the steps that the file does not compute
    shown = []
    for node in model.graph.live_nodes:
        if model.plan.scheme(name := node.output) and not isinstance(node.op, Carry):
            for step in np.ndindex(ours[name].shape[: len(loops[name])]):
                found = inner.get(in_step(name, step))
                if found is not None and found.dtype.kind == "f":
                    found = _codes_of(model._params(name), found)
                if found is not None and (found := _aligned(ours[name][step], found)) is not None:
                    theirs.setdefault(name, ours[name].astype(np.int32))[step] = found
                    shown.append((name, step, found))
    replayed, unrounded = _replay(model, codes, theirs)
    returned = [(name, (), values) for name, values in zip(model.outputs, outputs, strict=True)]
    for place, (name, step, values) in enumerate((*shown, *returned)):
        low = high = replayed[name][step] if name in replayed else np.asarray(model.weights[name])
        if name in theirs and place >= len(shown):  # an output, whose codes have been checked
            low = high = theirs[name]
        elif name in unrounded or low.dtype.kind == "f":
            low, high = _float_bounds(replayed[unrounded[name]][step] if name in unrounded else low)
            if model.plan.scheme(name):
                low, high = (np.asarray(model._params(name).quantize(x)) for x in (low, high))
        if distances(model, name, low, high, values).any():
            return in_step(name, step)
    return None


def _codes_of(params: QuantParams, values: np.ndarray) -> np.ndarray:
    """For a file that holds the values of codes. A rule that rounds down could miss them."""
    nearest = params.scheme.replace(rounding="half_even")
    return np.asarray(QuantParams(nearest, params.scale, params.zero_point).quantize(values))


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
    loops, inputs, shared = enclosing_loops(model.graph.nodes), dict(codes), dict(plan.shared)
    nodes, unrounded, picks = [], {}, set()
    for node in model.graph.live_nodes:
        name, node = node.output, node.renamed(given)
        if node.name in plan.integer_nodes or not plan.scheme(name):
            nodes.append(node.replace(output=name))
        else:
            real = unrounded[name] = claim_name(f"{name}:unrounded", taken)
            nodes += [node.replace(output=real), Node(real, Requantize(), (real,), name)]
        if name in theirs:
            # In a loop, each step picks its own from those of all steps.
            chain = [*(claim_name(f"{name}:steps", taken) for _ in loops[name]), given[name]]
            for whole, index, part in zip(chain, loops[name], chain[1:], strict=False):
                nodes.append(Node(part, Gather(0), (whole, index), part))
                picks.add(part)
            scheme = plan.schemes[plan.owner(name)]
            inputs[chain[0]] = np.asarray(theirs[name].clip(scheme.qmin, scheme.qmax), scheme.dtype)
            shared |= dict.fromkeys(chain, plan.owner(name))
    added = (
        Input(name, x.shape, x.shape, batch_axis=None) for name, x in inputs.items() if name not in codes
    )
    graph = model.graph.replace(nodes, inputs=(*model.graph.inputs, *added), interface=None)
    plan = plan.replace(graph=graph, shared=shared, integer_nodes=plan.integer_nodes | picks)
    replayed = IntegerModel(plan, *model.tree_flatten()[0]).capture_codes(inputs)
    return {name: np.asarray(values) for name, values in replayed.items()}, unrounded
