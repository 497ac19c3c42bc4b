"""`load(..., as_float=True)` on our own files."""

import numpy as np
import pytest

import qjax
from qjax.graph.interface import Interface, Port
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense

RNG = np.random.default_rng(0)
X, W, B = (RNG.normal(size=shape).astype(np.float32) for shape in [(16, 4), (4, 4), 4])
PORTS = Interface("onnx", (Port("in", "int8"),), (Port("out", "float16"),), metadata=(("author", "me"),))


def tied():
    builder = Builder()
    x, w = builder.input("x", (None, 4)), builder.constant("w", W)
    x = builder.add(Dense(), x, w, builder.constant("b", B), name="first", clip=(0.0, np.inf))
    model = builder.build(builder.add(Dense(), x, w, name="second", output="y"))
    return qjax.Model(model.graph.replace(interface=PORTS), model.params)


def as_float(model, folder):
    qjax.save(model, folder / "model.safetensors")
    return qjax.load(folder / "model.safetensors", as_float=True)


@pytest.mark.long
@pytest.mark.parametrize(
    "fields",
    [
        {"weights": "int4", "overrides": {"second": {"product_inputs": "int8"}}},
        {"weights": "int4", "activations": "int16"},  # a bias of two words
        {"weights": "int4", "activations": None},  # packed codes
    ],
)
def test_weights_are_their_codes_values_and_activations_are_not_rounded(fields, tmp_path):
    sim = qjax.quantize(tied(), qjax.Recipe(ranges="minmax", **fields), X)
    step = np.abs(W).max(0) / 7
    w, b = np.rint(W / step) * step, B
    if "x" in sim.qparams:
        unit = step * float(sim.qparams["x"].scale)
        b = np.rint(B / unit) * unit
    for model in (sim, qjax.lower(sim)):
        loaded = as_float(model, tmp_path)
        assert type(loaded) is qjax.Model
        assert [node.name for node in loaded.graph.nodes] == ["first", "second"]
        np.testing.assert_allclose(loaded(x=9 * X), np.maximum(9 * X @ w + b, 0) @ w, rtol=1e-5, atol=1e-5)


def test_it_keeps_its_interface_and_can_be_quantized_again(tmp_path):
    recipe = qjax.Recipe(ranges="minmax")
    loaded = as_float(qjax.lower(qjax.quantize(tied(), recipe, X)), tmp_path)
    assert loaded.graph.interface == PORTS
    again, expected = qjax.lower(qjax.quantize(loaded, recipe, X)), np.maximum(X @ W + B, 0) @ W
    assert (again.inputs, again.outputs, again.float_ops) == (("x",), ("y",), ())
    np.testing.assert_allclose(again(X), expected, atol=0.02 * np.abs(expected).max())
    np.testing.assert_array_equal(as_float(tied(), tmp_path)(X), tied()(X))


@pytest.mark.parametrize(("top", "limit"), [(2.0, np.inf), (6.0, 6.0)])
def test_an_activation_that_only_its_grid_held_comes_back(top, limit, tmp_path):
    builder = Builder()
    model = builder.build(
        builder.add(Dense(), builder.input("x", (None, 4)), builder.constant("w", np.eye(4)))
    )
    sim = qjax.quantize(model, qjax.Recipe(ranges=lambda task: {"x": (-9, 9), "dense": (0, top)}))
    np.testing.assert_allclose(as_float(sim, tmp_path)(9 * X), np.clip(9 * X, 0, limit), rtol=1e-6)
