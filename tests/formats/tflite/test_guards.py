"""Files give the integer model's codes where LiteRT's kernels alone would wrap around, or else they stop."""

import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Divide
from qjax.ops.conv import Conv
from qjax.ops.dense import MatMul
from qjax.ops.movement import Transpose
from qjax.ops.pooling import AveragePool, MaxPool, Mean, Sum
from qjax.ops.softmax import Softmax
from qjax.targets.litert.file.flatbuffer import parse
from tests.formats.tflite.files import assert_all_equal, litert

rng = np.random.default_rng(0)


def lowered(layers, x, shape, **fields):
    graph = Builder()
    model = graph.build(*layers(graph, graph.input("x", shape, example=x.shape)))
    return qjax.lower(qjax.quantize(model, qjax.Recipe(target="litert", ranges="minmax", **fields), x))


def saved(model, folder, **options):
    qjax.save(model, path := folder / "model.tflite", **options)
    return path


@pytest.mark.long
@pytest.mark.parametrize("activations", ["auto", "int12"])
def test_huge_values_and_nan_saturate_at_an_input_and_after_a_float_node(activations, tmp_path):
    def layers(g, x):
        return x, g.add(Divide(), x, g.add(Transpose((0, 2, 1)), x))

    model = lowered(layers, np.float32(rng.uniform(1, 2, (4, 3, 3))), (None, 3, 3), activations=activations)
    x = np.float32([[[0, 1e9, -1e9], [0, 1, np.inf], [np.nan, -np.inf, 3e38]]])
    path = saved(model, tmp_path)
    assert np.ptp(np.asarray(model(x)[1])) >= model.qparams["divide"].range[1]  # by x / 0
    assert_all_equal(model.outputs, model(x), litert(path, x))
    if activations == "auto":
        again = qjax.load(path)
        assert (again.outputs, again.float_ops) == (model.outputs, model.float_ops)
        assert_all_equal(model.outputs, again(x), model(x))


def test_fixed_sizes_with_integer_edges_need_no_guard(tmp_path):
    model = lowered(lambda g, x: [g.add(Mean((1,)), x)], np.float32([[1, 2]]), (None, 2))
    assert [op.code for op in parse(saved(model, tmp_path, edges="integer")).operators] == ["MEAN"]


@pytest.mark.parametrize("length", [None, 300_000])
def test_means_and_sums_are_exact_beyond_32_bits(length, tmp_path):
    def layers(g, x):
        return g.add(Mean((1,)), x), g.add(Sum((1,), keepdims=True), x)

    x = np.float32(rng.normal([[0.03], [-0.029], [0.011], [1e-4]], 1e-4, (4, 300_000)))
    model = lowered(layers, x, (None, length), activations="int16")
    path = saved(model, tmp_path)
    np.testing.assert_allclose(model(x)[0], x.mean(1, np.float64), atol=2e-6)
    np.testing.assert_allclose(model(x)[1][:, 0], x.sum(1, np.float64), atol=0.6)
    for given in (x, x[:, : length or 77]):
        assert_all_equal(model.outputs, model(given), litert(path, given))
    again = qjax.load(path)
    assert [node.op for node in again.graph.nodes] == [node.op for node in model.graph.nodes]


def test_a_sum_far_beyond_its_calibrated_range_saturates(tmp_path):
    model = lowered(lambda g, x: [g.add(Sum((1,)), x)], np.float32([[4, -3.99], [-1, 0.99]]), (None, None))
    x = np.float32([[4], [-4]]).repeat(90_000, axis=1)
    assert_all_equal(model.outputs, model(x), litert(saved(model, tmp_path), x))


@pytest.mark.parametrize(
    ("layer", "activations", "most"),
    [
        (lambda g, x: g.add(MatMul(), x, g.add(Transpose((0, 2, 1)), x), name="layer"), "auto", 33_025),
        (lambda g, x: g.add(Softmax(), x, name="layer"), "int16", 65_538),
    ],
)
def test_a_file_stops_at_a_size_that_its_kernel_cannot_sum(layer, activations, most, tmp_path):
    def made(length, **fields):
        given = x[..., : length or 8]
        return lowered(lambda g, x: [layer(g, x)], given, (1, 1, length), activations=activations, **fields)

    x = np.ones((1, 1, most + 1), np.float32)
    with pytest.warns(qjax.QjaxWarning, match=f"'layer' for at most {most:,} terms"):
        path = saved(model := made(None), tmp_path)
    assert_all_equal(model.outputs, qjax.load(path)(x[..., 1:]), litert(path, x[..., 1:]))
    with pytest.raises(qjax.QjaxError, match="Division by 0"):
        litert(path, x)
    with pytest.raises(qjax.QjaxError, match=r"can overflow.*overrides") as error:
        saved(made(most + 1), tmp_path)
    wider = "int16" if activations == "auto" else None
    overrides = {"layer": {"activations": wider}}
    assert repr(overrides) in str(error.value)
    model = made(most + 1, overrides=overrides)
    np.testing.assert_allclose(litert(saved(model, tmp_path), x)[0], model(x), rtol=1e-5)


def test_an_8_bit_softmax_over_a_free_axis_is_named(tmp_path):
    model = lowered(lambda g, x: [g.add(Softmax(), x)], np.float32([[1, 2]]), (None, None))
    with pytest.warns(qjax.QjaxWarning, match="aborts on a row of 'softmax'"):
        saved(model, tmp_path)


@pytest.mark.long
def test_strides_beyond_the_window_pad_alike_at_every_size(tmp_path):
    def layers(g, x):
        yield g.add(Conv((4, 4), "SAME"), x, g.constant("w", rng.normal(size=(1, 2, 2, 3))))
        yield g.add(Conv((3, 5), "SAME", groups=2), x, g.constant("v", rng.normal(size=(2, 1, 1, 2))))
        yield g.add(MaxPool((1, 2), (4, 4), "SAME"), x)
        yield g.add(AveragePool((2, 1), (5, 3), "SAME"), x)

    x = np.float32(rng.normal(size=(2, 12, 12, 2)))
    path = saved(model := lowered(layers, x, (None, None, None, 2)), tmp_path)
    for given in (x, x[:, :11, :9]):
        assert_all_equal(model.outputs, model(given), litert(path, given))
