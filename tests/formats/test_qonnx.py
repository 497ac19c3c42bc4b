"""QONNX files, in the executor and the transformations of the `qonnx` package."""

import warnings
from functools import cache

import jax
import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.transformation.lower_convs_to_matmul import LowerConvsToMatMul
from qonnx.util.cleanup import cleanup_model

import qjax
from qjax import nn
from qjax.targets.qonnx.session import QonnxSession

pytestmark = pytest.mark.filterwarnings("ignore:.*lost its signal")

# Eighths put many inputs on ties.
X = np.random.default_rng(0).integers(-16, 16, (6, 6, 6, 2)).astype(np.float32) / 8
W2A2 = {"weights": "int2/pow2/absmean", "activations": "uint2/pow2/absmean"}


def _network(params, x, binary):
    activation = (lambda x: x) if binary else nn.relu
    x = activation(nn.batch_norm(params["norm"], nn.conv(params["stem"], x, padding="SAME")))
    x = activation(x + nn.conv(params["inner"], x, padding="SAME"))
    x = x[:, ::2, ::2] if binary else nn.max_pool(x)  # the greatest of four signs is nearly always 1
    return nn.dense(params["head"], nn.flatten(nn.avg_pool(x, 2, stride=1)))


@cache
def network(binary):
    rng = np.random.default_rng(1)
    shapes = {"stem": (3, 3, 2, 4), "inner": (3, 3, 4, 4), "head": (16, 8)}
    params = {name: {"weight": rng.normal(0, 0.3, shape)} for name, shape in shapes.items()}
    params["head"]["bias"] = rng.normal(0, 0.3, 8)
    params["norm"] = {name: x + rng.uniform(-0.3, 0.3, 4) for name, x in nn.init_batch_norm(4).items()}
    return qjax.trace(lambda p, x: _network(p, x, binary), jax.tree.map(np.float32, params), X)


@cache
def lowered(binary=False, **fields):
    return qjax.lower(qjax.quantize(network(binary), qjax.Recipe(ranges="minmax", **fields), X))


def saved(integer, path):
    with warnings.catch_warnings(action="error"):
        qjax.save(integer, path)
    return ModelWrapper(str(path))


def assert_same_outputs(file, integer, x=X):
    name = file.graph.input[0].name
    theirs = [next(iter(execute_onnx(file, {name: row[None]}).values()))[0] for row in x]
    np.testing.assert_array_equal(theirs, integer(X)[: len(x)], strict=True)
    assert len(np.unique(theirs)) > 1


@pytest.mark.long
def test_two_bits_give_our_codes_also_after_lowering(tmp_path):
    integer = lowered(**W2A2)
    assert any(params.zero_point.any() for params in integer.qparams.values())
    file = saved(integer, tmp_path / "net.qonnx.onnx")
    assert_same_outputs(file, integer)
    for node in (node for node in file.graph.node if node.op_type in ("Conv", "MatMul")):
        weight = file.find_producer(node.input[1])
        assert (weight.op_type, file.get_initializer(weight.input[3])) == ("Quant", 2)
    assert not {"Identity", "Max", "Clip"} & {node.op_type for node in file.graph.node}

    clean = cleanup_model(file)
    products = clean.transform(LowerConvsToMatMul())
    assert not products.get_nodes_by_op_type("Conv")
    for each in (products, clean.transform(ConvertToChannelsLastAndClean())):
        assert_same_outputs(cleanup_model(each), integer, X[:2])


@pytest.mark.long
def test_binary_gives_our_codes(tmp_path):
    integer = lowered(binary=True, weights="binary/pow2", activations="binary/pow2")
    file = saved(integer, tmp_path / "net.qonnx")
    assert len(file.get_nodes_by_op_type("BipolarQuant")) > 6
    assert_same_outputs(cleanup_model(file), integer)


def test_verify_names_the_first_tensor_that_differs(tmp_path):
    integer, path = lowered(**W2A2), tmp_path / "net.qonnx.onnx"
    file = saved(integer, path)
    report = qjax.verify(path, X[:2], integer)
    assert (report.mismatches, report.compared) == (0, 16) and "qonnx" in report.runtime

    weight = file.find_producer(file.get_node_from_name("inner").input[1]).input[0]
    file.set_initializer(weight, -file.get_initializer(weight))
    file.save(path)
    assert qjax.verify(path, X[:2], integer).first_difference == "inner"
    with pytest.raises(qjax.QjaxError, match="does not load them"):
        qjax.verify(path)
    path.write_bytes(b"no model")
    with pytest.raises(qjax.QjaxError, match="cannot open"):
        QonnxSession(path)


def _one_layer(**fields):
    x = np.arange(-64, 64, dtype=np.float32).reshape(1, -1, 2) / 16
    params = {"weight": np.float32([[0.5, -1], [1, 0.5]])}
    recipe = qjax.Recipe(ranges="minmax", **{"weights": "int3/pow2"} | fields)
    return qjax.lower(qjax.quantize(qjax.trace(nn.dense, params, x), recipe, x * 0.6 + 0.7)), x


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["int3-asym/pow2/half_away", "int4/pow2/floor"])
def test_ties_round_alike_whatever_the_zero_point(scheme, tmp_path):
    integer, x = _one_layer(activations=scheme)
    (theirs,) = execute_onnx(saved(integer, tmp_path / "net.qonnx"), {"x": x}).values()
    np.testing.assert_array_equal(theirs, integer(x))


def test_what_may_differ_warns_and_what_has_no_form_is_refused(tmp_path):
    path = tmp_path / "net.qonnx"
    with pytest.raises(qjax.QjaxError, match="cannot round 'x'"):
        qjax.save(_one_layer(activations="int4/half_up")[0], path)
    with pytest.raises(qjax.QjaxError, match="not the multiples of a step"):
        qjax.save(_one_layer(weights="nf4", activations=None)[0], path)
    assert not path.exists()
    with pytest.warns(qjax.QjaxWarning, match="not powers of two"):
        qjax.save(_one_layer()[0], path)
