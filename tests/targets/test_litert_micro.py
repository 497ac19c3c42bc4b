"""The `litert-micro` target against the real TFLite Micro, which is called directly."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from tflite_micro.python.tflite_micro import runtime

import qjax
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Power
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.detection import Detect, DetectionField
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import TopIndices
from qjax.ops.movement import Gather, Pad, Reshape, Slice, Transpose
from qjax.ops.pooling import ReduceMax, ReduceMin
from qjax.ops.requantize import Concat
from qjax.ops.softmax import Softmax
from qjax.readings.integer import assemble
from qjax.readings.memory import activation_bytes
from qjax.targets.litert.file.flatbuffer import parse
from tests.formats.tflite import cases
from tests.formats.tflite.files import assert_all_equal, edited
from tests.random_graphs import random_model

WIDTHS = {"int8": {}, "16x8": {"activations": "int16"}}


def lowered(model, data=None, **fields):
    recipe = qjax.Recipe(**{"target": "litert-micro", "ranges": "minmax", **fields})
    return qjax.lower(qjax.quantize(model, recipe, cases.inputs(0) if data is None else data))


def saved(model, folder, **options):
    qjax.save(model, path := folder / "model.tflite", **options)
    return path


def in_micro(path, outputs, *inputs):
    interpreter, rows = runtime.Interpreter.from_file(str(path), arena_size=2**22), []
    for example in zip(*inputs, strict=True):
        for index, x in enumerate(example):
            interpreter.set_input(np.array(x[None]), index)
        interpreter.invoke()
        rows.append([np.array(interpreter.get_output(index)) for index in range(outputs)])
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def assert_exact(model, folder, inputs):
    path = saved(model, folder)
    assert_all_equal(model.outputs, model(*inputs), in_micro(path, len(model.outputs), *inputs))
    return path


@pytest.mark.long
@pytest.mark.parametrize(("seed", "width"), [(0, "int8"), (1, "16x8")])
def test_random_graphs(seed, width, tmp_path):
    graph, x = random_model(seed, depth=4, batch=20)
    model = lowered(graph, x, **WIDTHS[width])
    assert_exact(model, tmp_path, [1.3 * values for values in x.values()])
    assert model.float_ops == ()


def stand_ins(g):
    five = g.add(Reshape((-1, 6, 7, 2, 2)), g.a)
    yield g.add(Slice((cases.ALL, (4, None, -2), cases.ALL, (1, 2, None))), five)
    yield g.add(Transpose((0, 1, 4, 2, 5, 3)), g.add(Reshape((-1, 2, 3, 7, 2, 2)), g.a))
    yield g.add(Concat(1), *[g.a, g.b] * 6)
    yield g.add(Gather(2), g.a, g.constant("indices", [[6, 5], [0, 0], [2, 4]]))
    yield g.add(Pad(((0, 0), (1, 2), (0, 1), (0, 0)), "reflect"), g.a)
    yield g.add(ReduceMax((1, 3)), g.a)
    yield g.add(ReduceMin((2,)), g.a)
    yield g.add(Softmax(), g.a)
    yield g.add(Dense(), g.a, g.weight(4, 1), g.weight(1))


def test_what_it_lacks_at_16_bits_or_many_axes_is_written_otherwise(tmp_path):
    model = lowered(cases.build(stand_ins), activations="int16")
    assert_exact(model, tmp_path, list(cases.inputs(1, spread=1.5).values()))


@pytest.mark.parametrize("width", WIDTHS)
def test_activations_are_exact_at_any_scale_close_to_float_and_no_gathers(width, tmp_path):
    functions = [("sigmoid",), ("tanh",), ("abs",), ("leaky_relu", 0.2), ("hard_swish",), ("silu",)]
    functions += [("gelu",), ("elu", 1)] if width == "int8" else []

    def layers(g):
        yield from (g.add(Elementwise.of(*function), g.a) for function in functions)
        yield g.add(Elementwise((("add", "x", 4.0), ("rsqrt", "t0"))), g.b)

    graph, x = cases.build(layers), cases.inputs(0)
    model = lowered(graph, **WIDTHS[width])
    path = assert_exact(model, tmp_path, list(x.values()))
    assert model.float_ops == () and "GATHER" not in {operator.code for operator in parse(path).operators}
    for name, ours, real in zip(model.outputs, model(x), graph(x), strict=True):
        assert np.abs(ours - real).max() < (0.015 if width == "int8" else 0.001) * np.ptp(real), name

    # `save` compares each table with the runtime on every code, and refuses one that differs.
    scale = np.float32(2**-12) / model.qparams["a"].scale
    for factor in (0.3, 2.7, *((scale, 2 * scale) if width == "16x8" else ())):
        qparams, x = model.qparams, model.qparams["a"]
        qparams["a"] = qjax.QuantParams(x.scheme, x.scale * factor, x.zero_point)
        saved(assemble(model.plan, qparams, model.weights), tmp_path)
    name = model.graph.live_nodes[0].name
    model.constants[name]["table"] = model.constants[name]["table"].at[100].add(1)
    with pytest.raises(qjax.QjaxError, match=f"node '{name}'"):
        saved(model, tmp_path)


@pytest.mark.filterwarnings("ignore:The output .slow. hardly varies")
def test_a_slow_function_is_not_taken_for_a_line_and_a_coarse_one_is_warned_of(tmp_path):
    def layers(g):
        yield g.add(Elementwise((("mul", "x", 1e-5), ("exp", "t0"))), g.a, name="slow")
        yield g.add(Elementwise((("pow", "x", 3.0), ("clip", "t0", -0.1, 0.1))), g.b, name="coarse")

    model = lowered(cases.build(layers))
    assert model.float_ops == ("slow",)
    with pytest.warns(qjax.QjaxWarning, match="'coarse' is off its function"):
        saved(model, tmp_path)


@pytest.fixture(scope="module")
def four_bits():
    def layers(g):
        x = g.add(Conv(padding="SAME"), g.a, g.weight(3, 3, 4, 15), g.weight(15), clip=cases.RELU)
        x = g.add(Conv((2, 2), groups=15), x, g.weight(3, 3, 1, 15))
        yield g.add(Dense(), g.add(Reshape((-1, 90)), x), g.weight(90, 7), g.weight(7))

    return lowered(cases.build(layers), weights="int4", preserve_type=False)


def test_4_bit_weights_are_packed_and_verify_knows_the_runtime(four_bits, tmp_path):
    path = saved(four_bits, tmp_path)
    weights = [op.inputs[1] for op in parse(path).operators if op.code != "RESHAPE"]
    assert [weight.dtype for weight in weights] == ["int4"] * 3
    for result in (qjax.verify(path, cases.inputs(1), four_bits), qjax.verify(path, cases.inputs(1))):
        assert result.runtime.startswith("TFLite Micro") and (result.mismatches, result.compared) == (0, 168)


def post_processing():
    """Its scratch is far larger than its tensors."""
    g = Builder()
    inputs = g.input("boxes", (1, 200, 4)), g.input("scores", (1, 200, 3))
    found = g.add(Detect(100, 2, 0.5, 0.5, (10.0,) * 4), *inputs, g.constant("anchors", np.ones((200, 4))))
    recipe = qjax.Recipe(target="litert-micro", activations=None)
    return qjax.lower(qjax.quantize(g.build(*(g.add(DetectionField(i), found) for i in range(4))), recipe))


def test_a_wrong_stored_shape_is_refused_before_it_crashes_the_runtime(four_bits, tmp_path):
    def stretch(model):
        main = model.subgraphs[0]
        main.tensors[main.operators[0].outputs[0]].shape = [2**20]

    qjax.save(four_bits, path := tmp_path / "m.tflite")
    with pytest.raises(qjax.QjaxError, match="is stored as"):
        qjax.verify(edited(path, stretch), cases.inputs(1), four_bits)


def test_the_memory_figure_is_the_head_of_the_arena(four_bits, tmp_path, capfd):
    for model in (four_bits, post_processing()):
        runtime.Interpreter.from_file(str(saved(model, tmp_path)), arena_size=2**20).print_allocations()
        assert activation_bytes(model) == int(re.search(r"head (\d+)", capfd.readouterr().err)[1])


def test_the_header_compiles_and_holds_the_file(four_bits, tmp_path):
    qjax.save(four_bits, tmp_path / "2 my-net.h")
    methods = "".join(
        f"int Add{name}() {{ return ++added, 0; }}" for name in ("Conv2D", "DepthwiseConv2D", "Reshape")
    )
    (tmp_path / "main.cc").write_text(
        f'#include <cstdio>\n#include "2 my-net.h"\n'
        f"struct {{ int added = 0; {methods} }} all;\n"
        "int main() { fwrite(model_2_my_net_data, sizeof model_2_my_net_data, 1, stdout);\n"
        "  return !model_2_my_net_add_operators(all) || all.added != MODEL_2_MY_NET_OPERATOR_COUNT; }"
    )
    subprocess.run(["c++", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    held = subprocess.run(tmp_path / "main", check=True, capture_output=True).stdout
    assert held == saved(four_bits, tmp_path).read_bytes()
    with pytest.raises(qjax.QjaxError, match=r"Save the model as \.tflite"):
        qjax.load(tmp_path / "2 my-net.h")


def test_one_error_names_every_operator_that_it_lacks(tmp_path):
    def layers(g):
        yield g.add(TopIndices(2), g.a, name="best")
        yield g.add(Power(), g.constant("base", np.full(4, 2.0)), g.b, name="raised")

    with pytest.raises(qjax.QjaxError, match=r"Micro lacks TOPK_V2 .*'best'.*; POW .*'raised'"):
        saved(lowered(cases.build(layers)), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_free_axes_are_fixed_with_a_warning_and_zero_points_of_weights_refused(tmp_path):
    def layers(g):
        yield g.add(Dense(), g.a, g.weight(4, 2))

    graph = cases.build(layers, shape=(None, None, 7, 4))
    with pytest.warns(qjax.QjaxWarning, match="fixes axis 1 .* at 6.*shapes="):
        x = parse(saved(lowered(graph), tmp_path)).inputs[0]
    assert (x.shape, x.free) == ((1, 6, 7, 4), ())
    with pytest.raises(qjax.QjaxError, match="weights='int8'"):
        lowered(graph, weights="uint8/tensor")


def test_weights_that_become_floats_are_warned_of(tmp_path):
    def layers(g):
        yield g.add(Dense(), g.a, g.weight(4, 2), name="head")

    with pytest.warns(qjax.QjaxWarning, match="head.* as float32"):
        saved(lowered(cases.build(layers), activations=None), tmp_path)


@pytest.mark.long
def test_a_gru_is_exact_and_runs_wholly_on_an_ethos_u(tmp_path):
    from flax import linen

    net, x = linen.RNN(linen.GRUCell(6)), np.random.default_rng(0).normal(size=(16, 4, 3)).astype(np.float32)
    params = net.init(jax.random.key(0), x)
    model = lowered(qjax.trace(lambda params, x: jax.nn.gelu(net.apply(params, x)), params, x), x)
    assert_exact(model, tmp_path, [x])
    path = saved(model, tmp_path, edges="integer")
    subprocess.run([sys.executable, "-m", "ethosu.vela", path, "--output-dir", tmp_path], check=True)
    assert [operator.code for operator in parse(tmp_path / "model_vela.tflite").operators] == ["ethos-u"]
