"""Reads the reference vectors, and builds their graphs from qjax's ops."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops import arithmetic, movement, normalize, pooling, softmax
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.discrete import ArgMax, Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.requantize import Concat
from qjax.ops.resize import Resize
from qjax.pipeline import prepare

ARMNN, MINDSPORE = (
    json.loads((Path(__file__).parent / f"{tool}-vectors.json").read_text())
    for tool in ("armnn", "mindspore")
)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[c.get("name", str(i)) for i, c in enumerate(cases)])


def array(tensor):
    return np.float32(tensor["data"]).reshape(tensor["shape"])


def planned(model, recipe):
    """The task, what its range pass returns, and the warnings. Nothing of the whole graph is compiled."""
    task = prepare(model, recipe)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qjax.QjaxWarning)
        ranges = recipe.ranges(task)
    return task, ranges, " ".join(str(warning.message) for warning in caught)


def to_ours(op, weights):
    """An Arm NN weight in qjax's layout."""
    if op == "DepthwiseConvolution2d":
        return weights.transpose(2, 3, 1, 0).reshape(*weights.shape[2:], 1, -1)
    if op == "TransposeConvolution2d":
        weights = weights[:, ::-1, ::-1]
    return weights.transpose(1, 2, 3, 0) if weights.ndim == 4 else weights


def activation(function, a=0.0, b=0.0):
    if function == "TanH":
        return Elementwise((("mul", "x", b), ("tanh", "t0"), ("mul", "t1", a)))
    if function == "Linear":
        return Elementwise((("mul", "x", a), ("add", "t0", b)))
    named = {
        "ReLu": ("clip", 0, np.inf),
        "BoundedReLu": ("clip", b, a),
        "SoftReLu": ("softplus",),
        "LeakyReLu": ("leaky_relu", a),
        "Elu": ("elu", a),
        "HardSwish": ("hard_swish",),
    }
    return Elementwise.of(*named.get(function, (function.lower(),)))


PLAIN = {
    "Addition": arithmetic.Add(),
    "Subtraction": arithmetic.Subtract(),
    "Multiplication": arithmetic.Multiply(),
    "Division": arithmetic.Divide(),
    "Maximum": arithmetic.Maximum(),
    "Prelu": arithmetic.PRelu(),
    "Floor": Elementwise.of("floor"),
    "Comparison": Compare("gt"),
    "ArgMinMax": ArgMax(1),
    "Softmax": softmax.Softmax(),
    "LogSoftmax": softmax.LogSoftmax(),
    "Normalization": normalize.LocalResponseNorm(3, 1.0, 0.5),
}
# The shape with 2x2 blocks as axes of their own, and where those go.
BLOCKS = {
    "SpaceToBatchNd": ((1, 1, 2, 1, 2, 2), (2, 4, 0, 1, 3, 5)),
    "BatchToSpaceNd": ((2, 2, 1, 1, 1, 2), (2, 3, 0, 4, 1, 5)),
    "SpaceToDepth": ((1, 1, 2, 1, 2, 2), (0, 1, 3, 2, 4, 5)),
    "DepthToSpace": ((1, 1, 1, 2, 2, 2), (0, 1, 3, 2, 4, 5)),
}


def layer(builder, op, name, inputs, shape, attrs):
    """The op and the inputs of a layer's last node. Any nodes before it are added here."""
    x = builder.specs[inputs[0]].shape
    if op in PLAIN:
        return PLAIN[op], *inputs
    if op in BLOCKS:
        blocks = builder.add(movement.Reshape(BLOCKS[op][0]), *inputs)
        return movement.Reshape(shape), builder.add(movement.Transpose(BLOCKS[op][1]), blocks)
    if "weights" in attrs:
        weights = to_ours(op, array(attrs["weights"]))
        constants = [builder.constant(f"{name}.weights", weights)]
        constants += [builder.constant(f"{name}.bias", array(attrs["bias"]))] if "bias" in attrs else []
        if op == "FullyConnected":
            return Dense(), *inputs, *constants
        full = tuple((size - 1, size - 1) for size in weights.shape[:2])
        padding = full if op == "TransposeConvolution2d" else "VALID"
        return Conv(padding=padding, groups=x[-1] // weights.shape[2]), *inputs, *constants
    match op:
        case "Activation" | "ElementwiseUnary":
            return activation(**attrs), *inputs
        case "BatchNormalization":
            roles = ("gamma", "beta", "mean", "variance")
            vectors = [builder.constant(f"{name}.{role}", array(attrs[role])) for role in roles]
            return BatchNorm(attrs.get("eps", 1e-3)), *inputs, *vectors
        case "InstanceNormalization":
            vectors = [builder.constant(f"{name}.vector", fill(x[-1])) for fill in (np.ones, np.zeros)]
            return normalize.InstanceNorm(), *inputs, *vectors
        case "Concat":
            return Concat(attrs["axis"]), *inputs
        case "Stack":
            return Concat(0), *(builder.add(movement.Reshape((1, *x)), part) for part in inputs)
        case "Permute":
            return movement.Transpose(tuple(np.argsort(attrs["perm"]).tolist())), *inputs
        case "Transpose":
            return movement.Transpose(tuple(attrs["perm"])), *inputs
        case "Reshape":
            return movement.Reshape(shape), *inputs
        case "Pooling2d":
            pool = pooling.MaxPool if attrs["kind"] == "Max" else pooling.AveragePool
            return pool((attrs["window"],) * 2, (attrs["stride"],) * 2), *inputs
        case "Resize":
            return Resize(shape[1:3], mode="linear", coordinates="asymmetric", reciprocal=True), *inputs
        case "StridedSlice":
            return movement.Slice(
                tuple(zip(attrs["begin"], attrs["end"], attrs["stride"], strict=True))
            ), *inputs
        case "Slice":
            bounds = ((start, start + size, 1) for start, size in zip(attrs["begin"], shape, strict=True))
            return movement.Slice(tuple(bounds)), *inputs
        case "Pad":
            return movement.Pad(tuple(map(tuple, attrs["padding"]))), *inputs
        case "Mean":
            return pooling.Mean(tuple(attrs["axes"])), *inputs
    raise NotImplementedError(op)


def add_nodes(builder, nodes, prefix=""):
    """Adds an Arm NN graph, with its names prefixed, and returns its outputs."""
    outputs = []
    for node in nodes:
        op, name, attrs = node["op"], prefix + node["name"], node.get("attrs", {})
        inputs, shape = [prefix + source for source in node["inputs"]], tuple(node.get("shape", ()))
        if op == "Input":
            builder.input(name, shape, node.get("dtype", "Float32").lower())
        elif op == "Output":
            outputs += inputs
        elif op == "Constant":
            builder.constant(name, array(attrs["value"]))
        elif op == "Splitter":
            for part in range(attrs["parts"]):
                bounds = ((None, None, None), (part * shape[1], (part + 1) * shape[1], 1))
                builder.add(movement.Slice(bounds), *inputs, name=f"{name}:{part}")
        else:
            builder.add(*layer(builder, op, name, inputs, shape, attrs), name=name, output=name)
            assert not shape or builder.specs[name].shape == shape
    return outputs


def model_of(nodes):
    builder = Builder()
    return builder.build(*add_nodes(builder, nodes))
