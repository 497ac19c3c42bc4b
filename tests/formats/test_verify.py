import numpy as np
import onnx
import pytest

import qjax
from qjax.cli import main
from qjax.importers.builder import Builder
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense

DATA = np.random.default_rng(0).normal(size=(300, 4, 5, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def floats():
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", (None, 4, 5, 3))
    for name in ("first", "second", "third"):
        x = builder.add(
            Conv(), x, builder.constant(f"{name}_weight", rng.normal(size=(1, 1, 3, 3))), name=name
        )
    return builder.build(x)


@pytest.fixture(scope="module")
def integer(floats):
    recipe = qjax.Recipe(target="onnxruntime", activations="int8", ranges="minmax")
    return qjax.lower(qjax.quantize(floats, recipe, DATA[:8]))


@pytest.fixture
def good(integer, tmp_path):
    qjax.save(integer, tmp_path / "good.onnx")
    return tmp_path / "good.onnx"


@pytest.fixture
def damaged(good, tmp_path):
    model = onnx.load(good)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "second_weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) // 2 + 64, weight.name))
    onnx.save(model, tmp_path / "damaged.onnx")
    return tmp_path / "damaged.onnx"


@pytest.mark.long
def test_each_value_counts_once(good, integer):
    report = qjax.verify(good, DATA, integer)
    assert (report.mismatches, report.compared, report.first_difference) == (0, DATA.size, None)
    assert "0 mismatches in 18,000" in str(report)


def test_the_first_tensor_that_differs_is_found(damaged, integer):
    report = qjax.verify(damaged, DATA, integer)
    assert report.first_difference == "second"
    assert 0 < report.mismatches <= report.compared and report.largest_difference > 1


def test_bad_requests_are_refused(good, floats, integer, tmp_path):
    with pytest.raises(qjax.QjaxError, match=r"Unknown format.*\.tflite"):
        qjax.verify("model.safetensors")
    with pytest.raises(qjax.QjaxError, match="does not exist"):
        qjax.verify(tmp_path / "missing.onnx")
    with pytest.raises(qjax.QjaxError, match="but has a Model"):
        qjax.verify(good, model=floats)
    with pytest.raises(qjax.QjaxError, match="must have the shape"):
        qjax.verify(good, DATA[..., :2], integer)
    good.write_bytes(good.read_bytes()[:100])
    with pytest.raises(qjax.QjaxError, match=r"cannot open .*good\.onnx"):
        qjax.verify(good, model=integer)


def test_the_command_exits_with_1_on_a_mismatch(good, damaged, integer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qjax.cli.verify.start_jax", lambda: None)  # it would set this process's environment
    qjax.save(integer, model := tmp_path / "model.safetensors")
    np.savez(data := tmp_path / "data.npz", x=DATA)
    for arguments, code, text in (
        ([good], 0, ": 0 mismatches"),
        ([damaged, "--model", model, "--data", data], 1, "First tensor that differs: second"),
    ):
        with pytest.raises(SystemExit) as stopped:
            main(["verify", *map(str, arguments)])
        assert stopped.value.code == code and text in capsys.readouterr().out


@pytest.fixture(scope="module")
def mixed():
    """A float layer between integer ones."""
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", (None, 60))
    for name in ("before", "float", "behind"):
        x = builder.add(Dense(), x, builder.constant(f"{name}_weight", rng.normal(size=(60, 60))), name=name)
    return builder.build(x)


@pytest.mark.long
@pytest.mark.parametrize(("target", "suffix"), [("onnxruntime", "onnx"), ("litert", "tflite")])
def test_float_rounding_is_told_from_a_fault(mixed, tmp_path, target, suffix):
    recipe = qjax.Recipe(target=target, ranges="minmax", overrides={"float": {"weights": None}})
    x, path = DATA.reshape(300, 60), tmp_path / f"model.{suffix}"
    integer = qjax.lower(qjax.quantize(mixed, recipe, x))

    def verified(name, change):
        weights = integer.weights | {name: change(np.asarray(integer.weights[name]))}
        qjax.save(qjax.IntegerModel(integer.plan, weights, *integer.tree_flatten()[0][1:]), path)
        return qjax.verify(path, x, integer)

    # An error in the last bits moves a few codes on ties, and the layer behind spreads that.
    report = verified("float_weight", lambda w: w * np.float32(1 + 2**-16))
    assert report.mismatches == 0 < report.rounded and "only by the rounding of float nodes" in str(report)
    report = verified("float_weight", lambda w: w * np.float32(1.001))
    assert report.mismatches and report.first_difference.startswith("float")
    report = verified("behind_weight", lambda w: np.where(w == 5, np.int8(6), w))
    assert report.mismatches and report.first_difference == "behind"


def layer(bias=0.0):
    builder, weight = Builder(), np.random.default_rng(0).normal(size=(3, 3)) / 50
    x, w, b = (
        builder.input("x", (None, 3)),
        builder.constant("w", weight),
        builder.constant("b", np.full(3, bias)),
    )
    return builder.build(builder.add(Dense(), x, w, b, output="y"))


def test_our_own_file_of_weights_alone_loads_as_an_integer_model_and_an_offset_hides_no_fault(tmp_path):
    x, path = DATA[:, 0, 0], tmp_path / "model.onnx"
    integer = qjax.lower(qjax.quantize(layer(5000.0), qjax.Recipe(target="onnxruntime", activations=None)))
    qjax.save(integer, path)
    assert qjax.verify(path, x, qjax.load(path)).mismatches == 0
    weights = integer.weights | {"w": -np.asarray(integer.weights["w"])}
    qjax.save(qjax.IntegerModel(integer.plan, weights, *integer.tree_flatten()[0][1:]), path)
    assert qjax.verify(path, x, integer).mismatches
    proto = onnx.load(path)
    proto.producer_name = "another tool"
    onnx.save(proto, path)
    assert type(qjax.load(path)) is qjax.Model


@pytest.mark.long
@pytest.mark.parametrize(("target", "suffix"), [("onnxruntime", "onnx"), ("litert", "tflite")])
def test_the_same_codes_on_another_grid_are_mismatches(target, suffix, tmp_path):
    x, path, recipe = (
        DATA[:8, 0, 0],
        tmp_path / f"model.{suffix}",
        qjax.Recipe(target=target, ranges="minmax"),
    )
    integer, wider = (qjax.lower(qjax.quantize(layer(), recipe, factor * x)) for factor in (1, 4))
    qjax.save(wider, path, edges="integer")
    assert qjax.verify(path, x, wider).mismatches == 0
    report = qjax.verify(path, x, integer)
    assert (report.mismatches, report.first_difference) == (x.size, "x")
    assert "gives 'y' the scale" in str(report)
