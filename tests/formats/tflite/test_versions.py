"""Each number is the one that LiteRT's converter gives, in op_version.cc."""

import pytest

from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, schema
from qjax.targets.litert.file.serialize import pack
from tests.formats.tflite.files import tensor


def codes(shape=(1, 2, 2, 4), dtype="int8", scale=0.5):
    return tensor(shape, dtype, scale)


@pytest.mark.parametrize(
    ("code", "tensors", "options", "expected"),
    [
        ("CONV_2D", [codes(), codes((2, 1, 1, 4)), codes()], {}, 3),
        ("CONV_2D", [codes(), codes((2, 1, 1, 2)), codes()], {}, 6),
        ("DEPTHWISE_CONV_2D", [tensor(), tensor(), tensor()], {"dilationWFactor": 2}, 2),
        ("TRANSPOSE_CONV", [codes()] * 4, {"fusedActivationFunction": 1}, 4),
        ("FULLY_CONNECTED", [codes()] * 3, {"keepNumDims": False}, 4),
        ("FULLY_CONNECTED", [tensor()] * 3, {"keepNumDims": True}, 5),
        ("ADD", [codes(dtype="int16")] * 3, {}, 3),
        ("MUL", [codes()] * 3, {}, 2),
        ("MUL", [codes(), codes(), codes(scale=0.25)], {}, 3),
        ("QUANTIZE", [tensor(), codes(dtype="int16")], {}, 2),
        ("DEQUANTIZE", [codes(scale=[1, 2]), tensor()], {}, 5),
        ("CAST", [codes(), tensor(dtype="int32")], {}, 3),
        ("GATHER", [codes(), tensor(dtype="int32"), codes()], {"batchDims": 3}, 5),
        ("RESIZE_BILINEAR", [codes(dtype="int16")] * 2, {}, 4),
        ("PAD", [codes((1,) * 5)] * 2, {}, 4),
        ("ABS", [codes(dtype="uint8")] * 2, {}, 2),
    ],
)
def test_an_operator_declares_the_version_that_has_all_it_uses(code, tensors, options, expected):
    operator = Operator(code, tensors[:-1], tensors[-1:], options)
    content = pack(Subgraph(tensors[:1], [operator], tensors[-1:]))
    assert schema().Model.GetRootAs(content, 0).OperatorCodes(0).Version() == expected
