"""Exported files against the real ONNX Runtime."""

import json

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import qjax
from qjax import nn
from qjax.graph.op import OPS
from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.division import Quotient, Remainder, WholeMean
from qjax.ops.elementwise import FUNCTIONS, Elementwise
from qjax.ops.indexing import Arange, GatherElements, TopIndices
from qjax.ops.movement import Pad, Slice, Transpose
from qjax.ops.pooling import AveragePool, MaxPool, Mean
from qjax.ops.resize import Resize
from qjax.targets.onnxruntime.export.writer import EMITTERS
from tests.ops.cases import CASES, IMAGE
from tests.random_graphs import random_model

MORE_CASES = [
    (AveragePool((3, 3), (2, 2), ((1, 1), (1, 1)), ceil_mode=True, count_padding=True), IMAGE),
    (AveragePool((5, 6), (1, 1)), IMAGE),
    (AveragePool((2, 2), (1, 1), dilation=(2, 2)), IMAGE),
    (MaxPool((2, 2), (1, 1), "SAME", dilation=(4, 1)), IMAGE),
    (Mean((3,), keepdims=True), IMAGE),
    (Resize(scales=(2.0, 2.0), mode="linear"), IMAGE),
    (Resize(sizes=(10, 9), coordinates="tf_half_pixel_for_nn", nearest="floor", reciprocal=True), IMAGE),
    (Pad(((0, 0), (1, 2), (0, 1), (0, 0)), "symmetric"), IMAGE),
]


def lowered(model, data, **fields):
    recipe = qjax.Recipe(**{"target": "onnxruntime", "ranges": "minmax"} | fields)
    return qjax.lower(qjax.quantize(model, recipe, data))


def saved(integer, folder, **options):
    qjax.save(integer, folder / "model.onnx", **options)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return folder / "model.onnx"


def run(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def test_no_op_loses_its_emitter():
    """A new op need not have one."""
    assert EMITTERS.keys() <= OPS.keys() and len(EMITTERS) >= 45


def test_every_op_equals_the_runtime_and_imports_again(tmp_path):
    builder, inputs, outputs = Builder(), {}, []
    for op, *operands in CASES + MORE_CASES:
        if not operands or op.kind not in EMITTERS or op.kind == "gather_elements":  # its batch size is fixed
            continue
        for place in enumerate(operands):
            if isinstance(place[1], tuple) and place not in inputs:
                inputs[place] = builder.input(f"x{len(inputs)}", (None, *place[1][1:]))
        names = [
            inputs[i, x] if isinstance(x, tuple) else builder.constant("c", x) for i, x in enumerate(operands)
        ]
        outputs.append(builder.add(op, *names))
    positions = builder.add(Arange(0, Size.of("x0", 0)))
    outputs += [positions, builder.add(GatherElements(3), "x0", builder.add(TopIndices(2), "x0"))]
    rng = np.random.default_rng(0)
    data = {
        name: rng.normal(0.3, 1, (500, *shape[1:])).astype(np.float32) for (_, shape), name in inputs.items()
    }
    integer = lowered(builder.build(*outputs), {name: x[:8] for name, x in data.items()})
    path = saved(integer, tmp_path)
    with pytest.warns(qjax.QjaxWarning, match="Codes may differ.*log_softmax"):
        imported = qjax.load(path)
    qparams = integer.qparams
    for model in (integer, imported):
        for name, ours, theirs in zip(outputs, model(data), run(path, data), strict=True):
            if name in integer.float_ops and name in qparams:
                steps = np.abs(np.asarray(ours) - theirs) / float(qparams[name].scale)
                assert steps.max() < 1.001 and np.mean(steps > 0) < 1e-3, name
            else:
                np.testing.assert_array_equal(ours, theirs, err_msg=name, strict=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "edges", "fields"),
    [
        (0, "float", {}),
        (1, "integer", {"weights": "uint8/tensor", "activations": "int8"}),
        (2, "integer", {"weights": "int4", "activations": "uint4"}),
    ],
)
def test_random_graphs_equal_the_runtime_and_import_again(tmp_path, seed, edges, fields):
    integer = lowered(*random_model(seed, depth=5), **fields)
    path = saved(integer, tmp_path, edges=edges)
    report = qjax.verify(path, model=integer)
    assert report.compared > 1000 and report.mismatches == 0
    assert all("(Sub)" in node for node in report.float_nodes)
    assert edges == "float" or qjax.verify(path).mismatches == 0


@pytest.mark.long
def test_sizes_are_divided_as_in_python(tmp_path):
    """ONNX's Div rounds towards zero, which would make this slice one short at an odd length."""
    builder, rng = Builder(), np.random.default_rng(0)
    length = Size.of(builder.input("x", (None, None, 4), example=(8, 8, 4)), 1)
    whole = (None, None, None)
    stops = (0 - (0 - length) // 2, length // -2, (0 - length) % 3 + 1)
    model = builder.build(*(builder.add(Slice((whole, (None, stop, None))), "x") for stop in stops))
    integer = lowered(model, rng.normal(size=(8, 8, 4)).astype(np.float32))
    path, x = saved(integer, tmp_path), rng.normal(size=(2, 7, 4)).astype(np.float32)
    for ours in (integer, qjax.load(path)):
        for expected, found in zip(ours(x), run(path, {"x": x}), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_float_nodes_have_every_function(tmp_path):
    constants = dict.fromkeys(("add", "sub", "mul", "div", "pow", "max", "min", "leaky_relu", "elu"), (0.5,))
    constants |= dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), (1.0,))
    constants |= {"clip": (0.5, 1), "lookup": (0, 0.5, 3, 1, 4, 1)}
    logic = (
        ("gt", "x", 1.0),
        ("not", "t0"),
        ("or", "t0", "t1"),
        ("and", "t2", "t0"),
        ("where", "t3", "x", 0.5),
    )
    ops = [
        Elementwise.of(name, *constants.get(name, ()))
        for name in FUNCTIONS.keys() - {step[0] for step in logic}
    ]
    builder, x = Builder(), np.linspace(0.1, 3, 32, dtype=np.float32).reshape(8, 4)
    builder.input("x", (None, 4))
    model = builder.build(*(builder.add(op, "x") for op in (*sorted(ops, key=repr), Elementwise(logic))))
    path = saved(lowered(model, None, weights=None, activations=None, ranges="static"), tmp_path)
    for ours, theirs in zip(model(x), run(path, {"x": x}), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def network():
    """Channels-first at the edges, with a free image size."""
    builder, rng = Builder(), np.random.default_rng(0)

    def weights(*shape):
        return builder.constant("weight", rng.normal(0, 0.3, shape)), builder.constant(
            "bias", rng.normal(size=shape[-1])
        )

    x = builder.add(Transpose((0, 2, 3, 1)), builder.input("x", (None, 3, None, None), example=(2, 3, 8, 8)))
    x = builder.add(Conv((2, 2), "SAME"), x, *weights(3, 3, 3, 4), name="down", clip=(0, np.inf))
    x = builder.add(Conv(padding=((1, 1), (1, 1)), input_dilation=(2, 2)), x, *weights(2, 2, 4, 4), name="up")
    x = builder.add(Dense(), x, *weights(4, 2), name="head")
    model = builder.build(builder.add(Transpose((0, 3, 1, 2)), x, output="y"))
    return model, rng.normal(size=(8, 3, 8, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def layer():
    builder, rng = Builder(), np.random.default_rng(0)
    x, weight = builder.input("x", (None, 4)), builder.constant("weight", rng.normal(size=(4, 2)))
    y = builder.add(Dense(), x, weight, builder.constant("bias", rng.normal(size=2)))
    return builder.build(builder.add(Add(), y, y)), rng.normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def integer(network):
    return lowered(*network)


@pytest.mark.long
def test_the_file_is_standard_qdq_with_free_axes(integer, tmp_path):
    path = saved(integer, tmp_path)
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert {node.domain for node in graph.node} == {""}
    assert {types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"} == {
        onnx.TensorProto.UINT8
    }
    assert types["weight"] == onnx.TensorProto.UINT8
    assert [value.name for value in (*graph.input, *graph.output)] == ["x", "y"]
    x = np.random.default_rng(1).normal(size=(3, 3, 7, 10)).astype(np.float32)
    np.testing.assert_array_equal(run(path, {"x": x})[0], integer(x))
    np.testing.assert_array_equal(qjax.load(path)(x), integer(x))


def test_a_model_of_codes_gets_integer_edges_and_says_their_scales(integer, network, tmp_path):
    path = saved(
        type(integer)(integer.plan.replace(preserve_type=False), *integer.tree_flatten()[0]), tmp_path
    )
    codes = np.asarray(integer.qparams["x"].quantize(network[1]))
    np.testing.assert_array_equal(run(path, {"x": codes})[0], integer.run_codes(codes), strict=True)
    edges = json.loads(onnx.load(path).metadata_props[0].value)
    assert edges["y"]["scale"] == float(integer.qparams["y"].scale)
    assert not qjax.load(path).plan.preserve_type


@pytest.mark.long
def test_the_simulation_equals_the_runtime_and_has_gradients(layer, tmp_path):
    model, x = layer
    sim = qjax.quantize(model, qjax.Recipe(target="onnxruntime", ranges="minmax"), x)
    np.testing.assert_array_equal(sim(x), run(saved(qjax.lower(sim), tmp_path), {"x": x})[0])
    gradients = jax.grad(lambda params: sim.apply(params, x).sum())(sim.params)
    assert np.abs(gradients["weights"]["weight"]).min() > 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_a_layer_left_in_float_is_not_quantized_by_the_runtime(network, tmp_path):
    integer = lowered(*network, overrides={"down": {"weights": None}, "head": {"weights": None}})
    report = qjax.verify(saved(integer, tmp_path), network[1], integer)
    assert len([node for node in report.float_nodes if "Conv" in node or "Gemm" in node]) == 2
    assert report.mismatches <= report.compared // 100


@pytest.mark.long
def test_a_float_layer_stays_float_when_its_output_is_quantized_further_on(tmp_path):
    keys = jax.random.split(jax.random.key(0), 4)
    params = {"a": nn.init_conv(keys[0], 3, 8), "b": nn.init_conv(keys[1], 8, 8)}
    params["c"], x = nn.init_dense(keys[2], 128, 5), jax.random.normal(keys[3], (32, 8, 8, 3))

    def apply(p, x):
        x = nn.relu(nn.conv(p["b"], nn.relu(nn.conv(p["a"], x))))
        return nn.dense(p["c"], nn.flatten(nn.max_pool(x, 2)))

    integer = lowered(
        qjax.trace(apply, params, x), x, overrides={"b": {"weights": None, "activations": None}}
    )
    report = qjax.verify(saved(integer, tmp_path), x, integer)
    assert any("Conv" in node for node in report.float_nodes)
    assert report.mismatches <= report.compared // 100


def test_native_types_are_opt_in_and_close(layer, tmp_path):
    integer = lowered(*layer, target="generic", weights="int4", activations="int16")
    with pytest.raises(qjax.QjaxError, match=r'int16.*types="native"'):
        saved(integer, tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.warns(qjax.QjaxWarning, match='may differ.*target="onnxruntime"'):
        path = saved(integer, tmp_path, types="native")
    types = {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert {onnx.TensorProto.INT4, onnx.TensorProto.INT16} <= types
    report = qjax.verify(path, layer[1], integer)
    assert report.float_nodes and report.largest_difference < 4
    with pytest.warns(qjax.QjaxWarning, match="16-bit"):
        np.testing.assert_array_equal(qjax.load(path)(layer[1]), integer(layer[1]))


def test_same_padding_over_free_sizes_equals_the_runtime(tmp_path):
    """The runtime's own auto_pad shifts windows that a stride exceeds, and ignores dilation."""
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", (None, None, None, 2), example=(2, 8, 8, 2))
    convs = [(Conv((4, 4), "SAME"), 1), (Conv((5, 2), "SAME_LOWER"), 3), (Conv((2, 1), "SAME", (2, 2)), 2)]
    pools = [MaxPool((1, 3), (2, 5), "SAME"), AveragePool((2, 3), (4, 4), "SAME")]
    model = builder.build(
        *(builder.add(op, x, builder.constant("w", rng.normal(size=(k, k, 2, 2)))) for op, k in convs),
        *(builder.add(op, x) for op in pools),
    )
    integer = lowered(model, rng.normal(size=(8, 8, 8, 2)).astype(np.float32))
    path = saved(integer, tmp_path)
    for ours, size in ((integer, (8, 10)), (integer, (11, 7)), (qjax.load(path), (9, 14))):
        x = rng.normal(size=(2, *size, 2)).astype(np.float32)
        for our, their in zip(ours(x), run(path, {"x": x}), strict=True):
            np.testing.assert_array_equal(our, their, strict=True)


def test_the_runtime_does_not_round_the_input_of_a_weight_only_layer(layer, tmp_path):
    model, x = layer
    integer = lowered(model, None, activations=None, ranges="static")
    path = saved(integer, tmp_path)
    np.testing.assert_allclose(run(path, {"x": x})[0], integer(x), rtol=1e-5, atol=1e-5)
    assert qjax.verify(path).mismatches == 0


def test_bad_requests_are_refused(integer, network, tmp_path):
    with pytest.raises(qjax.QjaxError, match=r"IntegerModel from qjax\.lower"):
        saved(network[0], tmp_path)
    with pytest.raises(qjax.QjaxError, match="Did you mean 'integer'"):
        saved(integer, tmp_path, edges="int")
    with pytest.raises(qjax.QjaxError, match="Unknown types"):
        saved(integer, tmp_path, types="int4")
    opaque = qjax.trace(lambda _, x: jax.lax.digamma(x), {}, np.ones((2, 3), np.float32))
    with pytest.raises(qjax.QjaxError, match=r"digamma.*no ONNX form"):
        saved(lowered(opaque, None, activations=None, ranges="static"), tmp_path)


@pytest.mark.long
def test_a_third_party_model_equals_the_runtime(shared_data, tmp_path):
    model = qjax.load(shared_data / "onnx" / "mnist-8.onnx")
    x = np.random.default_rng(0).random((8, *model.graph.inputs[0].example[1:]), np.float32)
    integer = lowered(model, x)
    report = qjax.verify(saved(integer, tmp_path), model=integer)
    assert (report.mismatches, report.float_nodes) == (0, ())


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_whole_divisions_are_written_exactly(dtype, tmp_path):
    graph, x = Builder(), np.array([[41, -41, 7, -7, 82, 0]], dtype)
    source, divisor = graph.input("x", (None, 6), dtype), graph.constant("d", np.array(-41, dtype))
    results = [graph.add(op, source, divisor) for op in (Quotient(), Quotient(floored=False), Remainder())]
    results += [graph.add(WholeMean((1,)), source)] * (dtype == "int32")
    recipe = qjax.Recipe(target="onnxruntime", activations=None)
    qjax.save(qjax.lower(qjax.quantize(graph.build(*results), recipe)), tmp_path / "m.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})
    for ours, expected in zip(found, [x // -41, np.trunc(x / -41), x % -41, [13]], strict=False):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        ("int32", [2**31 - 1, 2**31 - 2, 2000000001, -7, 7, -5, 5, 0], [-3, 7, 41, 2, -2, 0, 0, 0]),
        ("float32", [1, -1, 41, 7.5, -1e-30, 0], [0.1, 0.1, -41, -2, 1e-20, 3]),
    ],
)
def test_whole_divisions_import_again(dtype, a, b, tmp_path):
    graph, feed = Builder(), {"a": np.array([a], dtype), "b": np.array([b], dtype)}
    x, y = (graph.input(name, (None, len(a)), dtype) for name in feed)
    results = [graph.add(op, x, y) for op in (Quotient(), Remainder())]
    if dtype == "int32":
        results += [graph.add(Quotient(floored=False), x, y), graph.add(WholeMean((1,)), x)]
    integer = qjax.lower(
        qjax.quantize(graph.build(*results), qjax.Recipe(target="onnxruntime", activations=None))
    )
    qjax.save(integer, path := tmp_path / "m.onnx")
    theirs = onnxruntime.InferenceSession(path).run(None, feed)
    for ours, again, their in zip(integer(feed), qjax.load(path)(feed), theirs, strict=True):
        np.testing.assert_array_equal([ours, again], [their, their])
