"""Test vectors, replayed in NumPy from the files alone; and the integer model through `jax.export`."""

import json
import re
from functools import cache

import jax
import numpy as np
import pytest

import qjax
from qjax import nn
from qjax.importers.builder import Builder
from qjax.ops.resize import Resize
from tests.twin import round_fraction, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*lost its signal")

X = np.random.default_rng(0).normal(size=(2, 3, 4, 2)).astype(np.float32)
NAMES = ("../a conv", "../A:conv")


def _network(params, x):
    frames = nn.relu(nn.conv(params[NAMES[0]], x, padding="SAME")).sum(axis=2).swapaxes(0, 1)
    return jax.lax.scan(lambda h, x: (x + nn.dense(params[NAMES[1]], h), None), frames[0], frames)[0]


@cache
def lowered(weights, activations):
    rng = np.random.default_rng(1)
    params = {
        name: {"weight": rng.normal(0, 0.4, shape), "bias": rng.normal(0, 0.4, 4)}
        for name, shape in zip(NAMES, [(3, 3, 2, 4), (4, 4)], strict=True)
    }
    model = qjax.trace(_network, jax.tree.map(np.float32, params), X)
    recipe = qjax.Recipe(weights=weights, activations=activations, ranges="minmax")
    return qjax.lower(qjax.quantize(model, recipe, X))


def read_hex(folder, entry):
    lines, bits = (folder / f"{entry['key']}.hex").read_text().split(), entry["bits"]
    assert {len(line) for line in lines} == {-(-bits // 4)}
    words = whole(np.array([int(line, 16) for line in lines], object)).reshape(entry["shape"])
    if entry["type"] == "float":
        return np.array(words, np.uint32).view(np.float32)
    return words - (words >> (bits - 1) << bits) * (entry["type"] == "signed")


@pytest.mark.parametrize(
    "schemes", [("binary", "uint5"), pytest.param(("int16", "int16"), marks=pytest.mark.long)]
)
def test_the_files_are_enough_to_reproduce_each_product(schemes, tmp_path):
    integer, folder = lowered(*schemes), tmp_path / "hex"
    qjax.save_vectors(integer, folder, X)
    qjax.save_vectors(integer, tmp_path / "all.npz", x=X)
    archive, index = np.load(tmp_path / "all.npz"), json.loads((folder / "index.json").read_text())
    assert json.loads(archive["index"].item()) == index
    assert all(re.fullmatch(r"\w+\.\w+(\.hex)?", file.name) for file in folder.iterdir())

    checked = {}
    for layer in index["layers"]:
        own = {role: read_hex(folder, entry) for role, entry in layer["arrays"].items()}
        for role, entry in layer["arrays"].items():
            np.testing.assert_array_equal(own[role], archive[entry["key"]])
        if layer["kind"] not in ("conv", "dense"):
            continue
        x, w = own["input0"] - own["input0_zero_point"], own["weight"] - own["weight_zero_point"]
        w = own["weight_table"][w.astype(int)] if "weight_table" in own else w
        if layer["kind"] == "conv":
            padded = whole(np.pad(x.astype(int), [(0, 0), (1, 1), (1, 1), (0, 0)]))
            total = sum(padded[:, i : i + 3, j : j + 4].dot(w[i, j]) for i, j in np.ndindex(3, 3))
        else:
            total = x.dot(w)
        np.testing.assert_array_equal(own["accumulator"], total + own["bias"])
        steps = round_fraction(own["accumulator"] * own["multiplier"], 2 ** own["shift"], layer["rounding"])
        np.testing.assert_array_equal(
            own["output"], np.clip(steps + own["output_zero_point"], *own["limits"])
        )
        assert layer["arrays"]["weight"]["bits"] == qjax.Scheme.parse(schemes[0]).bits
        checked[layer["name"]] = layer["loops"], total.shape
    assert checked == {NAMES[0]: (0, (2, 3, 4, 4)), NAMES[1]: (1, (3, 2, 4))}

    with pytest.raises(qjax.QjaxError, match="exists already"):
        qjax.save_vectors(integer, folder, X)


@pytest.mark.long
def test_an_exported_program_gives_the_same_codes_for_any_batch():
    integer = lowered("binary", "uint5")
    codes = integer.qparams["x"].quantize(X)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 4, 2"), codes.dtype)
    program = jax.export.deserialize(jax.export.export(jax.jit(integer.run_codes))(spec).serialize())
    np.testing.assert_array_equal(program.call(codes), integer.run_codes(codes), strict=True)
    assert "f32" not in program.mlir_module()


def test_a_resize_and_two_inputs_export_with_a_free_batch():
    builder = Builder()
    resize = builder.build(builder.add(Resize(scales=(2, 2)), builder.input("x", (None, 3, 4, 2))))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 4, 2"), np.float32)
    assert jax.export.export(jax.jit(resize))(spec).out_avals[0].shape[1:] == (6, 8, 2)
    total = qjax.trace(lambda params, a, b: a + b, {}, X, X)
    assert jax.export.export(jax.jit(total))(spec, spec).out_avals[0].shape == spec.shape
