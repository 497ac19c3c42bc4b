"""Makes a float `Model` of a file whose activations are quantized."""

import dataclasses
import math

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import ForwardingOp, Range
from qjax.importers.tflite.context import Sources
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Identity
from qjax.ops.pooling import Averaging
from qjax.ops.requantize import Merging, Requantize
from qjax.ops.resize import Resize
from qjax.ops.softmax import Softmax
from qjax.readings.model import Model
from qjax.schemes.file_values import real_bias
from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor

# Where the input, the weight and the bias are among a layer's operands.
_LAYERS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
# Each result of these lies between two values of their inputs.
_WITHIN_INPUTS = (Averaging, ForwardingOp, Merging, Requantize, Resize)
# The kernels prescribe these grids, so their ends say nothing of the model.
_PRESCRIBED = (Softmax(), Elementwise.of("sigmoid"), Elementwise.of("tanh"))
_UNBOUNDED = (-math.inf, math.inf)


def with_real_biases(subgraph: Subgraph) -> Subgraph:
    """A kernel counts a bias in steps of its accumulator, whatever scale the file gives it."""

    def converted(operator: Operator) -> Operator:
        places, inputs = _LAYERS.get(operator.code), list(operator.inputs)
        if places is None or len(inputs) <= places[2] or None in inputs:
            return operator
        x, weight, bias = (inputs[place] for place in places)
        if x.scale is not None and weight.scale is not None and bias.data is not None and "int" in bias.dtype:
            unit = x.scale.astype(np.float64) * weight.scale
            inputs[places[2]] = Tensor.constant(bias.name, real_bias(bias.data, unit))
        return dataclasses.replace(operator, inputs=inputs)

    return dataclasses.replace(subgraph, operators=[*map(converted, subgraph.operators)])


def with_saturation(model: Model, sources: Sources) -> Model:
    """Clips each tensor to the ends of its grid.

    Converters drop a ReLU or any other clip that those ends apply, and a file does not tell where they did.
    """

    def saturated(node: Node) -> Node:
        (lowest, highest), clip = _ends(sources[node.output]), node.clip or _UNBOUNDED
        given = [_ends(sources[name]) for name in node.inputs if _is_real(sources[name])]
        inside = isinstance(node.op, _WITHIN_INPUTS) and all(
            lowest <= low and high <= highest for low, high in given
        )
        if (lowest, highest) != _UNBOUNDED and not inside and node.op not in _PRESCRIBED:
            node = node.replace(clip=(max(lowest, clip[0]), min(highest, clip[1])))
        if isinstance(node.op, Requantize):
            return node.replace(op=Elementwise.of("clip", *node.clip) if node.clip else Identity(), clip=None)
        return node

    return Model(model.graph.replace(map(saturated, model.graph.nodes)), model.params)


def _is_real(tensor: Tensor) -> bool:
    return tensor.scale is not None or "float" in tensor.dtype


def _ends(tensor: Tensor) -> Range:
    lowest, highest = tensor.ends() if tensor.has_one_grid() else _UNBOUNDED
    return lowest, highest
