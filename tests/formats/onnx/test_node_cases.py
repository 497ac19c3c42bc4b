"""ONNX's own node tests. Each either passes or is refused for a reason that the manual gives.

One seeded case of each operator runs by default. QJAX_ALL_ONNX_CASES=1 runs them all, which takes minutes.
"""

import copy
import os
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from qjax import QjaxWarning
from qjax.importers.canonical import canonicalize
from qjax.importers.onnx.convert import OPERATORS, convert
from qjax.importers.values import Unsupported

EVERYTHING = bool(os.environ.get("QJAX_ALL_ONNX_CASES"))

# From which position on an operator's inputs describe shapes or settings, and so are fed as initializers.
FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "If", "Range", "ReduceProd"), 0),
    **dict.fromkeys(("CumSum", "Dropout", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze", "Upsample"), 1),
    "NonMaxSuppression": 2,
    **{name: 1 for name in OPERATORS if name.startswith("Reduce") and name != "ReduceProd"},
}
LIMITS = re.compile(
    "the type |no tensor of known rank|training mode|the output '|the equation|exclusive=1|antialias|'cubic'"
    "|tf_crop_and_resize|keep_aspect_ratio_policy|a fractional size|an empty tensor"
    "|dilation with ceil_mode|SequenceConstruct|the reduction |before opset 9"
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = node_cases.collect_testcases()
    return [case for case in made if all(node.op_type in OPERATORS for node in case.model.graph.node)]


def with_newer_opset(case):
    """The logical operators have not changed since opset 7, which their cases therefore declare."""
    proto = copy.deepcopy(case.model)
    if proto.graph.node[0].op_type in ("And", "Not", "Or", "Xor"):
        proto.opset_import[0].version = max(proto.opset_import[0].version, 8)
    return proto


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case):
    proto, (inputs, expected) = with_newer_opset(case), case.data_sets[0]
    feeds = {info.name: as_array(value) for info, value in zip(proto.graph.input, inputs, strict=True)}
    for node in proto.graph.node:
        for name in node.input[FIRST_SETTING.get(node.op_type, len(node.input)) :]:
            if name in feeds:
                proto.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(feeds.pop(name)), name)
                )
    if proto.graph.node[0].op_type == "NonMaxSuppression":
        with pytest.warns(QjaxWarning, match="a row for each box"):
            results = canonicalize(convert(proto))(feeds)
        results = results[results[:, 0] >= 0]
    else:
        results = canonicalize(convert(proto))(feeds)
    for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        wanted = as_array(wanted)
        assert result.shape == wanted.shape
        assert result.dtype.kind == wanted.dtype.kind
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=case.rtol, atol=max(case.atol, 1e-6))
        else:
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_cases_pass_or_are_refused(cases, operator):
    own = [case for case in cases if [node.op_type for node in case.model.graph.node] == [operator]]
    random.Random(0).shuffle(own)
    passed = 0
    for case in own:
        try:
            check(case)
        except Unsupported as error:
            assert LIMITS.search(str(error)), case.name
            continue
        passed += 1
        if not EVERYTHING:
            break
    assert passed
