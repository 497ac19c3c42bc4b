"""The version that each operator declares, by which an old runtime refuses what it would compute wrongly.

The numbers are those of tensorflow/compiler/mlir/lite/tools/versioning/op_version.cc, as far as the reference
kernels accept them.
"""

from collections.abc import Iterator

import numpy as np

from qjax.targets.litert.file.flatbuffer import Operator

# The versions that introduced int8 and int16.
_BY_TYPE = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "CONCATENATION", "SOFTMAX", "MEAN", "RELU"), (2, 3)),
    **dict.fromkeys(("LOGISTIC", "TANH", "PAD", "PADV2", "MIRROR_PAD", "RELU6", "BATCH_MATMUL"), (2, 3)),
    **dict.fromkeys(("DEQUANTIZE", "REDUCE_MAX", "REDUCE_MIN", "ADD", "ABS", "RSQRT", "TOPK_V2"), (2, 3)),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "GATHER"), (2, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (2, 4)),
    **dict.fromkeys(("SUM", "ARG_MAX", "ARG_MIN", "STRIDED_SLICE", "EXP", "LOG", "SQRT", "GELU"), (2, 2)),
    **dict.fromkeys(("SUB", "TRANSPOSE"), (2, 5)),
    **dict.fromkeys(("LEAKY_RELU", "QUANTIZE"), (1, 2)),
    "PACK": (2, 3),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "BROADCAST_TO": (3, 3),
    "CAST": (3, 1),
}
_UINT8 = {"ABS": 2, "GELU": 2, "RELU": 2}
_INT4 = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}
_BOOL = {"GATHER": 3, "STRIDED_SLICE": 3, "TRANSPOSE": 3}
_OVER_FOUR_AXES = {
    **dict.fromkeys(("PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE"), 4),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "SUB"), 3),
    "DIV": 2,
}
# For an option that is set.
_BY_OPTION = {
    ("FULLY_CONNECTED", "keepNumDims"): 5,
    ("GATHER", "batchDims"): 5,
    ("RESIZE_BILINEAR", "halfPixelCenters"): 3,
    ("RESIZE_NEAREST_NEIGHBOR", "alignCorners"): 3,
    ("RESIZE_NEAREST_NEIGHBOR", "halfPixelCenters"): 3,
    ("TRANSPOSE_CONV", "fusedActivationFunction"): 4,
}
# BROADCAST_TO's first version was withdrawn, and our transposed convolutions always have a bias.
_LEAST = {"BROADCAST_TO": 2, "TRANSPOSE_CONV": 3}


def version(operator: Operator) -> int:
    """The first version that has all that this operator uses."""
    return max(_LEAST.get(operator.code, 1), *_needs(operator))


def _needs(operator: Operator) -> Iterator[int]:
    code, options = operator.code, operator.options
    tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
    types, rank = {tensor.dtype for tensor in tensors}, max(len(tensor.shape) for tensor in tensors)
    int8, int16 = _BY_TYPE.get(code, (1, 1))
    yield int16 if "int16" in types else int8 if "int8" in types else 1
    yield _INT4.get(code, 1) if "int4" in types else 1
    for applies, table in (("uint8" in types, _UINT8), ("bool" in types, _BOOL), (rank > 4, _OVER_FOUR_AXES)):
        yield table.get(code, 1) if applies else 1
    yield from (_BY_OPTION.get((code, name), 1) for name, value in options.items() if np.any(value))
    match code, tensors:
        case "CONV_2D", [x, weight, *_] if x.shape and x.shape[-1:] != weight.shape[-1:]:  # groups
            yield 6
        case "DEPTHWISE_CONV_2D", _ if any(options.get(f"dilation{axis}Factor", 1) > 1 for axis in "HW"):
            yield 2
        case "DEQUANTIZE", [x, _] if x.scale is not None and x.scale.size > 1:
            yield 5
        case "MUL", [a, b, y] if all(tensor.scale is not None for tensor in tensors):
            yield 3 if a.scale[0] * b.scale[0] >= y.scale[0] else 1
        case "TRANSPOSE", _ if rank > 5:
            yield 6
