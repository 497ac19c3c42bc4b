"""Free axes, loops and state in exported files, run in the real runtimes."""

import json
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from jax import lax

import qjax
from qjax import nn
from qjax.targets.litert.file.flatbuffer import parse
from tests.deployed import RUNTIMES
from tests.formats.jaxpr.test_positions import BY_ROW, CACHE, NEW, SHARED
from tests.graph.test_loops import P, cell, delay_line, nested, normal, rnn

TARGETS = ("onnxruntime", "litert")
both = pytest.mark.parametrize("target", TARGETS)


def free(text, dtype="float32"):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(text), dtype)


def lowered(model, target, data=None):
    """Without data, every activation spans -3 to 3."""
    ranges = "minmax" if data is not None else lambda task: dict.fromkeys(task.activations, (-3.0, 3.0))
    return qjax.lower(qjax.quantize(model, qjax.Recipe(target=target, ranges=ranges), data))


def saved(integer, folder, **options):
    qjax.save(integer, path := folder / RUNTIMES[integer.plan.target.name][0], **options)
    return path


def run(integer, path, *inputs):
    named = dict(zip(integer.inputs, map(np.asarray, inputs), strict=True))
    return RUNTIMES[integer.plan.target.name][1](path, named, integer.outputs)


def assert_equal(integer, path, *inputs):
    for ours, theirs in zip(jax.tree.leaves(integer(*inputs)), run(integer, path, *inputs), strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


def declared(path):
    """The first input's shape, with None on its free axes."""
    if path.suffix == ".onnx":
        shape = onnxruntime.InferenceSession(path).get_inputs()[0].shape
    else:
        shape = Interpreter(str(path)).get_input_details()[0]["shape_signature"].tolist()
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)


@pytest.mark.long
@both
def test_strided_same_layers_and_divided_sizes_hold_at_any_size(target, tmp_path):
    def layers(kernel, x):
        y = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return nn.max_pool(y, 3, stride=2, padding="SAME"), x[:, : -(-x.shape[1] // 2)]

    integer = lowered(qjax.trace(layers, normal(3, 3, 2, 4), free("b, h, w, 2")), target, normal(4, 8, 12, 2))
    path = saved(integer, tmp_path)
    assert declared(path) == (None, None, None, 2)
    assert_equal(integer, path, normal(3, 7, 10, 2))
    if target == "litert":
        assert Interpreter(str(path)).get_input_details()[0]["shape"].tolist() == [1, 8, 12, 2]


@both
def test_a_padding_that_follows_a_size_fixes_that_axis_alone(target, tmp_path):
    def pooled(_, x):
        pads = (0, 0), (0, x.shape[1] % 2), (1, 1), (0, 0)
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)

    model = qjax.trace(pooled, None, free("b, h, w, 2"))
    integer = lowered(model, target, normal(4, 9, 6, 2))
    with pytest.warns(qjax.QjaxWarning, match=r"axis 1 \(h\) of 'x' at 9, since node .*shapes="):
        path = saved(integer, tmp_path)
    assert declared(path) == (None, 9, None, 2)
    assert_equal(integer, path, normal(3, 9, 11, 2))
    with pytest.raises(qjax.QjaxError, match="the file fixes it"):
        qjax.verify(path, normal(3, 10, 6, 2), integer)


def test_an_axis_that_must_pool_to_one_is_written_as_it_was_calibrated(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]> g (float[N, 4, H, W] x) => (float[N, A, 2, B] y)
    <int64[1] two = {2}, int64[4] s = {0, 2, 2, -1}>
    { p = AveragePool <kernel_shape = [48, 2], strides = [48, 2]> (x)
      f = Squeeze (p, two)  y = Reshape (f, s) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "source.onnx")
    integer = lowered(qjax.load(tmp_path / "source.onnx"), "litert", x := normal(2, 4, 48, 12))
    path = saved(integer, tmp_path)
    assert Interpreter(str(path)).get_input_details()[0]["shape"].tolist() == [1, 4, 48, 12]
    assert_equal(integer, path, x)
    assert_equal(integer, path, normal(1, 4, 48, 20))


@pytest.mark.long
@both
def test_a_nearest_resize_that_agrees_at_one_size_is_not_taken_for_all(target, tmp_path):
    def resized(_, x):
        return jax.image.resize(x, (x.shape[0], 12, 2 * x.shape[2], 1), "nearest")

    integer = lowered(qjax.trace(resized, None, free("b, h, w, 1")), target, normal(2, 6, 4, 1))
    with warnings.catch_warnings(action="ignore"):
        path = saved(integer, tmp_path)
    _, height, width, _ = declared(path)
    assert height in (None, 6) and width is None
    assert_equal(integer, path, normal(2, height or 41, 5, 1))


@both
def test_a_batch_on_the_second_axis_a_scalar_and_a_constraint(target, tmp_path):
    def fn(p, x, gain):
        return x.reshape(-1, 2, *x.shape[1:])[:, 0] @ p["input"]["kernel"] * gain

    integer = lowered(qjax.trace(fn, P, free("2*h, batch, 4"), np.float32(1)), target)
    with pytest.warns(qjax.QjaxWarning, match=r"axis 0 of 'x' is 2\*h, which the file does not check"):
        path = saved(integer, tmp_path)
    assert_equal(integer, path, normal(6, 3, 4), np.float32(0.5))
    assert qjax.verify(path, model=integer).mismatches == 0
    if target == "onnxruntime":
        session = onnxruntime.InferenceSession(path)
        shapes = [edge.shape for edge in (*session.get_inputs(), *session.get_outputs())]
        assert shapes == [["2*h", "batch", 4], [], ["h", "batch", 16]]


@pytest.mark.long
@both
def test_loops_of_every_form_are_written_exactly(target, tmp_path):
    def loops(p, x):
        return rnn(p, x, reverse=True), nested(p, x), delay_line(p, x)

    integer = lowered(qjax.trace(loops, P, free("b, n, 4")), target, x := normal(8, 4, 4))
    with pytest.warns(qjax.QjaxWarning, match=r"axis 1 \(n\) of 'x' at 4, since node .* is a loop"):
        path = saved(integer, tmp_path)
    assert integer.float_ops == () and declared(path) == (None, 4, 4)
    assert_equal(integer, path, 1.2 * x)


@both
@pytest.mark.parametrize("steps", [8, pytest.param(300, marks=pytest.mark.long)])
def test_a_loop_has_its_weights_once_and_only_static_operators(target, steps, tmp_path):
    p = {"input": {"kernel": normal(4, 64) / 2}, "hidden": {"kernel": normal(64, 64) / 10}}

    def last(p, x):
        return lax.scan(lambda h, x: (cell(p, h, x), None), jnp.zeros((x.shape[0], 64)), x.swapaxes(0, 1))[0]

    x = normal(1, steps, 4)
    integer = lowered(qjax.trace(last, p, x).specialize({"x": x.shape}), target)
    path = saved(integer, tmp_path, edges="integer")
    assert qjax.verify(path, model=integer).mismatches == 0
    if target == "litert":
        operators = parse(path).operators
        assert not {"SHAPE", "GATHER", "BROADCAST_TO"} & {operator.code for operator in operators}
        constants = {x for operator in operators for x in operator.inputs if x.data is not None}
        sizes = Counter(x.data.size for x in constants)
    else:
        sizes = Counter(int(np.prod(x.dims)) for x in onnx.load(path).graph.initializer)
    assert sizes[64 * 64] == 1 and sizes[256] <= 2  # the other weight, and a table


@pytest.mark.long
def test_verify_names_the_step_in_which_a_loop_first_differs(tmp_path):
    integer = lowered(qjax.trace(lambda p, x: rnn(p, x)[0], P, normal(2, 3, 4)), "onnxruntime")
    path = saved(integer, tmp_path)
    assert qjax.verify(path).mismatches == 0
    proto = onnx.load(path)
    (node,) = (node for node in proto.graph.node if node.name == "input#1")
    (other,) = (node for node in proto.graph.node if node.name == "input#0")
    node.input[0] = other.input[0]
    onnx.save(proto, path)
    assert qjax.verify(path, model=integer).first_difference == "input#1"


@pytest.mark.long
@both
def test_the_runtime_s_own_codes_go_back_in_as_the_state(target, tmp_path):
    def step(p, x, h):
        h = cell(p, h, x)
        return {"y": 2 * h[:, :3], "next": h}

    model = qjax.trace(step, P, normal(2, 4), normal(2, 16)).with_state({"h": "next"})
    integer = lowered(model, target)
    path, grids = saved(integer, tmp_path, edges="integer"), integer.qparams
    ours = theirs = np.asarray(grids["h"].quantize(np.zeros((2, 16), "f")))
    for frame in np.asarray(grids["x"].quantize(normal(6, 2, 4))):
        (ours, expected), (theirs, y) = integer.run_codes(frame, ours), run(integer, path, frame, theirs)
        np.testing.assert_array_equal(y, expected)
    again = qjax.load(path)
    assert again.graph.state == (("h", "next"),)
    jax.tree.map(np.testing.assert_array_equal, again.qparams["h"], again.qparams["next"])
    assert qjax.verify(path).mismatches == 0
    if target == "onnxruntime":
        metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
        assert json.loads(metadata["qjax.state"]) == {"h": "next"}


@both
def test_cache_updates_and_masks_at_any_position(target, tmp_path):
    def everything(_, c, x, p, rows):
        return [SHARED[name](c, x, p) for name in ("mask", "block", "ring")], BY_ROW["vmap"](c, x, rows)

    rows = np.int32([3, 0, 7, -2])
    integer = lowered(qjax.trace(everything, None, CACHE, NEW, np.int32(3), rows), target)
    path = saved(integer, tmp_path)
    for position in np.int32([3, 11, -1, -20]):
        inputs = CACHE, NEW, position, rows + position
        for index, pair in enumerate(zip(run(integer, path, *inputs), integer(*inputs), strict=True)):
            np.testing.assert_allclose(
                *pair, rtol=0, atol=0.03 * (index == 0)
            )  # a masked softmax is in float
    assert qjax.verify(path, model=integer).mismatches == 0
