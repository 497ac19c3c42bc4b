"""The LiteRT operators that are one of our ops as they stand, for import and export alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qjax.graph.op import Op
from qjax.ops import arithmetic, pooling
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.requantize import Where
from qjax.ops.resize import Resize
from qjax.ops.softmax import LogSoftmax

# The operators that are one function of one tensor and have no options.
FUNCTIONS = {
    "RELU": Elementwise.of("clip", 0, math.inf),
    "RELU6": Elementwise.of("clip", 0, 6),
    "RELU_N1_TO_1": Elementwise.of("clip", -1, 1),
    "RELU_0_TO_1": Elementwise.of("clip", 0, 1),
    "LOGISTIC": Elementwise.of("sigmoid"),
    "ELU": Elementwise.of("elu", 1),
    "LOGICAL_NOT": Elementwise.of("not"),
    **{
        name.upper(): Elementwise.of(name)
        for name in (
            *("tanh", "hard_swish", "abs", "neg", "sign", "floor", "ceil", "round"),
            *("exp", "log", "sqrt", "rsqrt", "square", "sin", "cos"),
        )
    },
}

# The operators whose inputs are those of one op.
PLAIN: dict[str, Op] = {
    "ADD": arithmetic.Add(),
    "SUB": arithmetic.Subtract(),
    "MUL": arithmetic.Multiply(),
    "DIV": arithmetic.Divide(),
    "POW": arithmetic.Power(),
    "MAXIMUM": arithmetic.Maximum(),
    "MINIMUM": arithmetic.Minimum(),
    "PRELU": arithmetic.PRelu(),
    "SELECT_V2": Where(),
    "LOG_SOFTMAX": LogSoftmax(),
    "GREATER": Compare("gt"),
    "GREATER_EQUAL": Compare("ge"),
    "LESS": Compare("lt"),
    "LESS_EQUAL": Compare("le"),
    "EQUAL": Compare("eq"),
    "NOT_EQUAL": Compare("ne"),
    "LOGICAL_AND": Compare("and"),
    "LOGICAL_OR": Compare("or"),
}

REDUCTIONS: dict[str, Any] = {
    "MEAN": pooling.Mean,
    "SUM": pooling.Sum,
    "REDUCE_MAX": pooling.ReduceMax,
    "REDUCE_MIN": pooling.ReduceMin,
}


def resize_op(code: str, sizes: Sequence[Any], options: Mapping[str, Any]) -> Resize:
    """The op that a RESIZE operator with these options is."""
    linear, corners = code == "RESIZE_BILINEAR", options.get("alignCorners")
    centred = "half_pixel" if linear else "tf_half_pixel_for_nn"
    coordinates = centred if options.get("halfPixelCenters") else "asymmetric"
    return Resize(
        sizes=tuple(sizes),
        mode="linear" if linear else "nearest",
        coordinates="align_corners" if corners else coordinates,
        nearest="round_prefer_ceil" if corners else "floor",
        reciprocal=True,
    )
