"""4-bit weights in ONNX Runtime's own operators, with a session's default options."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense
from qjax.ops.lookup import Lookup
from qjax.ops.softmax import TopSoftmax
from tests.decoders import texts, write_llama

IDS = np.arange(14, dtype=np.int32).reshape(2, 7) % 11


def weight_only(model, weights, data, target="onnxruntime"):
    recipe = qjax.Recipe(target=target, weights=weights, activations=None, ranges="minmax")
    return qjax.lower(qjax.quantize(model, recipe, data))


def exported(integer, path, inputs):
    """The file's operators, once the runtime and our importer have given the model's values from it."""
    qjax.save(integer, path)
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    expected = integer(inputs)
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, inputs)[0], expected, atol=3e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Codes may differ")
        np.testing.assert_allclose(qjax.load(path)(inputs), expected, atol=3e-5)
    return proto.graph


def tied():
    """A width of 72 leaves a short last block, and an odd number of them."""
    random, net = np.random.default_rng(0), Builder()
    table, weight, bias = (
        net.constant(name, random.normal(0.05, 0.2, shape).astype(np.float32))
        for name, shape in {"table": (72, 11), "weight": (72, 72), "bias": (72,)}.items()
    )
    x = net.add(Lookup(), table, net.input("ids", (None, 7), "int32"), name="embed")
    x = net.add(Dense(), net.add(Dense(), x, weight, bias, name="layer"), table, name="head")
    return net.build(net.add(TopSoftmax(count=3), x, name="shares"))


@pytest.mark.parametrize(
    ("weights", "products"),
    [("int4", 2), ("uint4", 2), ("uint4/group48", 2), ("int8", 0)],
)
def test_a_tied_table_is_stored_once(weights, products, tmp_path):
    graph = exported(weight_only(tied(), weights, {"ids": IDS}), tmp_path / "m.onnx", {"ids": IDS})
    kinds = [node.op_type for node in graph.node]
    assert (kinds.count("MatMulNBits"), kinds.count("GatherBlockQuantized")) == (products, products // 2)
    assert sum(np.prod(tensor.dims) > 390 and 11 in tensor.dims for tensor in graph.initializer) == 1


@pytest.mark.parametrize("weights", ["nf4", "q4_1"])
def test_weights_that_the_file_holds_in_float_are_named(weights, tmp_path):
    model = qjax.trace(lambda w, x: x @ w, np.tri(64, 8, dtype="f"), x := np.ones((2, 64), "f"))
    with pytest.warns(qjax.QjaxWarning, match="holds them as float32"):
        exported(weight_only(model, weights, x), tmp_path / "m.onnx", {"x": x})


@pytest.mark.long
def test_a_llama_with_4_bit_weights_exports_and_verifies(tmp_path):
    model, data = qjax.load(f"hf:{write_llama(tmp_path, num_hidden_layers=1)}"), texts(2, 9)
    data["attention_mask"][1, :3] = 0
    integer = weight_only(model, "int4/group32", data)
    qjax.save(integer, path := tmp_path / "m.onnx")
    assert sum(node.op_type == "MatMulNBits" for node in onnx.load(path).graph.node) == 8
    found = qjax.verify(path, data, integer)
    assert (found.mismatches, found.with_options) == (0, {}) and found.largest_difference < 3e-5


def test_litert_refuses_a_lookup_by_name():
    with pytest.raises(qjax.QjaxError, match=r"'embed'.*no lookup operator"):
        weight_only(tied(), "int8", {"ids": IDS}, "litert")
