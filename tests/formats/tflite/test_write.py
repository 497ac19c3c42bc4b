"""Saved files give the integer model's bits in LiteRT, and come back equal."""

import subprocess
import sys

import numpy as np
import pytest

import qjax
from qjax.graph.op import OPS
from qjax.ops.arithmetic import Add
from qjax.ops.dense import Dense
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.normalize import InstanceNorm, LocalResponseNorm
from qjax.ops.requantize import Where
from qjax.ops.softmax import LogSoftmax, Softmax
from qjax.targets.litert.export.writer import EMITTERS
from qjax.targets.litert.file.flatbuffer import parse
from qjax.targets.litert.file.interpreter import open_interpreter
from qjax.targets.litert.session import LitertSession
from tests.formats.tflite import cases
from tests.formats.tflite.files import assert_all_equal, litert
from tests.random_graphs import random_model

RECIPES = {
    "int8": {},
    "16x8": {"activations": "int16"},
    "w4a4": {"weights": "int4", "activations": "uint4"},
    "uint8": {"weights": "uint8/tensor", "activations": "uint8"},
    "mixed": {"activations": "int5", "overrides": {"a": {"activations": "int12"}}},
}


def lowered(model, data=None, **fields):
    recipe = qjax.Recipe(**{"target": "litert", "ranges": "minmax", **fields})
    return qjax.lower(qjax.quantize(model, recipe, cases.inputs(0) if data is None else data))


def small(g):
    yield g.add(Add(), g.add(Dense(), g.a, g.weight(4, 4), g.weight(4)), g.b, output="y")


def saved(model, folder, **options):
    qjax.save(model, path := folder / "model.tflite", **options)
    return path


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        *(("int8", family) for family in cases.FAMILIES),
        ("16x8", cases.sums),
        ("w4a4", cases.pools),
        ("mixed", cases.activations),
    ],
)
def test_litert_gives_the_same_bits(recipe, family, tmp_path):
    model, x = lowered(cases.build(family), **RECIPES[recipe]), cases.inputs(1, spread=1.5)
    session = LitertSession(saved(model, tmp_path))
    assert model.float_ops == () and session.float_nodes == []
    assert_all_equal(model.outputs, model(x), session.run(list(x.values())))


@pytest.mark.long
@pytest.mark.parametrize(("seed", "recipe"), [(0, "int8"), (1, "16x8"), (2, "w4a4"), (3, "uint8")])
def test_random_graphs(seed, recipe, tmp_path):
    graph, x = random_model(seed, depth=3, batch=40)
    model = lowered(graph, x, **RECIPES[recipe])
    path, wider = saved(model, tmp_path), [1.3 * values for values in x.values()]
    assert_all_equal(model.outputs, model(*wider), litert(path, *wider))


def test_no_op_loses_its_emitter():
    """A new op need not have one."""
    assert EMITTERS.keys() <= OPS.keys() and len(EMITTERS) >= 42


def test_activations_use_native_operators_and_come_back_equal(tmp_path):
    model, x = lowered(cases.build(cases.activations)), cases.inputs(1, spread=1.5)
    path = saved(model, tmp_path)
    codes = [operator.code for operator in parse(path).operators]
    assert {"LOGISTIC", "TANH", "HARD_SWISH", "ABS", "GELU", "LEAKY_RELU", "RELU6"} <= set(codes)
    assert codes.count("GATHER") == 1  # silu
    again = qjax.load(path)
    assert (again.inputs, again.outputs, again.float_ops) == (model.inputs, model.outputs, ())
    assert_all_equal(model.outputs, again(x), model(x))


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["16x8", "w4a4"])
def test_integer_edges_take_and_return_the_model_s_codes(recipe, tmp_path):
    model = lowered(cases.build(small), preserve_type=False, **RECIPES[recipe])
    codes = {
        name: np.asarray(model.qparams[name].quantize(x)) for name, x in cases.inputs(1, spread=2).items()
    }
    path, expected = saved(model, tmp_path), [np.asarray(model.run_codes(codes))]
    runner = open_interpreter(path.read_bytes()).get_signature_runner("serving_default")
    assert_all_equal(["y"], runner(**codes)["y"], expected)
    assert_all_equal(["y"], qjax.load(path).run_codes(codes), expected)


def test_float_edges_break_ties_alike(tmp_path):
    model = lowered(cases.build(small))
    halves = np.arange(24 * 6 * 7 * 4, dtype=np.float32).reshape(24, *cases.SHAPE) % 200 - 99.5
    x = [halves * np.asarray(model.qparams[name].scale) for name in "ab"]
    codes = LitertSession(saved(model, tmp_path)).capture(x)
    for name, values in zip("ab", x, strict=True):
        np.testing.assert_array_equal(codes[name], model.qparams[name].quantize(values))


def test_free_image_sizes_stay_free(tmp_path):
    def layers(g):
        yield next(cases.convolutions(g))
        yield next(cases.transposed_convolutions(g))
        yield g.add(cases.Resize(scales=(2.0, 2.0), mode="linear"), g.b)

    model, x = lowered(cases.build(layers, shape=(None, None, None, 4))), cases.inputs(1, (3, 9, 4, 4))
    path = saved(model, tmp_path)
    assert parse(path).inputs[0].free == (0, 1, 2)
    assert_all_equal(model.outputs, qjax.load(path)(x), theirs := litert(path, *x.values()))
    assert_all_equal(model.outputs, model(x), theirs)


def test_float_nodes_are_written_and_reported(tmp_path):
    def layers(g):
        mask = g.add(Compare("gt"), g.a, g.b)
        yield g.add(Where(), mask, g.a, g.b)
        yield g.add(Softmax(), g.a, mask)
        yield g.add(LogSoftmax(2), g.a)
        yield g.add(InstanceNorm(), g.a, g.weight(4), g.weight(4))
        yield g.add(LocalResponseNorm(3, 0.1, 0.75), g.a)
        yield g.add(Elementwise.of("silu"), g.add(Dense(), g.b, g.weight(4, 2), g.weight(2)), name="silu")

    in_float = {"activations": None}
    model, x = lowered(cases.build(layers), overrides={"dense": in_float, "silu": in_float}), cases.inputs(1)
    session = LitertSession(saved(model, tmp_path))
    assert {"LOG_SOFTMAX", "LOGISTIC"} <= {node.split("(")[-1][:-1] for node in session.float_nodes}
    for name, ours, theirs in zip(model.outputs, model(x), session.run(list(x.values())), strict=True):
        step = float(model.qparams[name].scale) if name in model.qparams else 0
        np.testing.assert_allclose(ours, theirs, atol=step + 1e-5, err_msg=name)


@pytest.mark.long
def test_another_target_s_model_is_saved_with_a_warning_and_verify_finds_the_difference(tmp_path):
    model = lowered(cases.build(small), target="generic", activations="int16")
    with pytest.warns(qjax.QjaxWarning, match='may differ.*target="litert"'):
        path = saved(model, tmp_path)
    x = cases.inputs(1, (400, *cases.SHAPE))
    result = qjax.verify(path, x, model)
    assert 0 < result.mismatches < result.compared / 100 and result.largest_difference < 4
    assert result.first_difference in ("a", "b", "dense", "y") and result.float_nodes == ()
    assert qjax.verify(path, x).mismatches == 0


@pytest.mark.long
def test_refusals_leave_the_old_file(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_text("old")
    graph = cases.build(small)
    for model, options, message in (
        (graph, {}, "IntegerModel from qjax.lower"),
        (lowered(graph), {"edges": "int"}, "Did you mean 'integer'"),
        (lowered(graph, target="generic", weights="uint8"), {}, "node 'dense'.*weights='int8'"),
    ):
        with pytest.raises(qjax.QjaxError, match=message):
            qjax.save(model, path, **options)
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 1


@pytest.mark.long
def test_a_softmax_that_can_abort_the_runtime_is_named(tmp_path):
    def wide(g):
        yield g.add(Softmax(), g.add(Dense(), g.a, g.weight(4, 512)))

    with pytest.warns(qjax.QjaxWarning, match="aborts on a row of 'softmax'"):
        saved(lowered(cases.build(wide)), tmp_path)


@pytest.mark.long
def test_resnet_8_is_exact_and_runs_wholly_on_an_ethos_u(shared_data, tmp_path):
    images = np.load(shared_data / "cifar10" / "calibration.npz")["x"][:32].astype(np.float32)
    model = lowered(qjax.load(shared_data / "mlperf-tiny" / "pretrainedResnet.tflite"), images)
    path = saved(model, tmp_path, edges="integer")
    assert qjax.verify(path, images, model).mismatches == 0
    command = [sys.executable, "-m", "ethosu.vela", str(path), "--output-dir", str(tmp_path)]
    subprocess.run(command, check=True, capture_output=True)
    assert [operator.code for operator in parse(tmp_path / "model_vela.tflite").operators] == ["ethos-u"]
