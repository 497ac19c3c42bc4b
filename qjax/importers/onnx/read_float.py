"""Imports a quantized ONNX model as a float one: weights are dequantized, and activations are not rounded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from qjax.importers.canonical import canonicalize
from qjax.importers.context import Converter
from qjax.importers.inputs import Pinning
from qjax.importers.onnx.context import OPERATORS, OnnxContext
from qjax.importers.onnx.convert import convert
from qjax.importers.onnx.strip import MOVING, Stripped
from qjax.importers.values import Value
from qjax.readings.model import Model

# Their results hold only values of their first input.
_SELECTING = MOVING - {"Concat", "Pad"}


def import_dequantized(stripped: Stripped, pinning: Pinning) -> Model:
    clips = _clips(stripped)

    def clipped(g: OnnxContext, x: Value, name: str) -> Value:
        return g.function(x, "clip", *clips[name]) if name in clips else x

    return canonicalize(convert(stripped.proto, converters(stripped, clipped), pinning))


def converters(
    stripped: Stripped, rounded: Callable[[OnnxContext, Value, str], Value]
) -> dict[str, Converter]:
    """Those for a stripped graph. `rounded` makes the tensor of some name, where the file rounds data."""

    def round_(g: OnnxContext, x: Value) -> Value:
        name = g.node.output[0]
        if not x.constant:
            return rounded(g, x, name)
        # The result takes this node's name, and so its grid.
        return Value.known(stripped.grids[name].params().fake_quantize(np.asarray(x.data)))

    def look_up(g: OnnxContext, x: Value, *, start: float, step: float, values: list[float]) -> Value:
        return g.function(x, "lookup", start, step, *values)

    return OPERATORS | {"qjax.Round": round_, "qjax.Lookup": look_up}


def rounds_activations(stripped: Stripped) -> bool:
    """Whether the file has codes that follow from its inputs, other than entries picked from its weights."""
    live = {info.name for info in stripped.proto.graph.input}
    for node in stripped.proto.graph.node:
        if not live.isdisjoint(node.input) or node.op_type == "If":
            if _rounds(node) and node.output[0] not in stripped.moved:
                return True
            live.update(node.output)
    return False


def _rounds(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == ("qjax", "Round")


def _clips(stripped: Stripped) -> dict[str, tuple[float, float]]:
    """The range of each quantizer that may stand for a clip.

    Quantizers drop a ReLU or a Clip and let the next range do its work, and the file does not say where they
    did. So a range stays, unless it is an input's or a softmax's, or the values lie within it already.
    """
    clips: dict[str, tuple[float, float]] = {}
    within: dict[str, Any] = {info.name: (np.inf, -np.inf) for info in stripped.proto.graph.input}
    for node in stripped.proto.graph.node:
        x, y = (node.input or [""])[0], node.output[0]
        if _rounds(node):
            grid = stripped.grids[y]
            lo, hi = stripped.clips.get(y) or (float(grid.value(c)) for c in grid.scheme.format.code_range)
            least, most = within.get(x, (-np.inf, np.inf))
            # A softmax has the range 0 to 255/256.
            if y not in stripped.moved and (least < lo or most > hi + grid.scale[0]):
                clips[y] = lo, hi
            within[y] = lo, hi
        elif node.op_type == "Softmax":
            within[y] = 0, 1
        elif node.op_type in _SELECTING and x in within:
            within |= dict.fromkeys(node.output, within[x])
    return clips
