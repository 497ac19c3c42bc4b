import numpy as np
import pytest

import qjax
from qjax.data import load
from qjax.errors import QjaxError

X = np.arange(10 * 5 * 6 * 3, dtype=np.float32).reshape(10, 5, 6, 3)
Y = np.arange(10) % 4


def everything(dataset):
    return dataset.take(np.arange(len(dataset)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f4")])
def test_npz_gives_the_rows_asked_for(tmp_path, save, stored):
    save(tmp_path / "d.npz", y=Y[:, None], x=stored)
    batch = load(tmp_path / "d.npz").take(np.array([7, 0, 7]))
    np.testing.assert_array_equal(batch["x"], X[[7, 0, 7]], strict=True)
    np.testing.assert_array_equal(batch["label"], Y[[7, 0, 7]], strict=True)


@pytest.mark.parametrize(("name", "save"), [("d.npy", np.save), ("d.npz", np.savez)])
def test_uncompressed_files_are_read_on_demand(tmp_path, name, save):
    save(tmp_path / name, X)
    dataset = load(tmp_path / name)
    with (tmp_path / name).open("r+b") as file:
        file.seek(file.read().index(X[9].tobytes()))
        file.write(np.float32(-1).tobytes())
    assert dataset.take([9])["x"].flat[0] == -1


@pytest.mark.parametrize(
    ("stored", "inputs", "expected"),
    [
        ("a b y", None, {"a": "a", "b": "b", "label": "y"}),
        ("a b ids label", "b a", {"a": "a", "b": "b", "label": "label"}),
        ("x y", "x y", {"x": "x", "y": "y"}),
        ("x ids y", "image", {"x": "x", "label": "y"}),
        ("pictures labels", "image", {"x": "pictures", "label": "labels"}),
    ],
)
def test_arrays_are_matched_to_inputs(tmp_path, stored, inputs, expected):
    arrays = {name: Y + number for number, name in enumerate(stored.split())}
    np.savez(tmp_path / "d.npz", **arrays)
    batch = everything(load(tmp_path / "d.npz", inputs=inputs and dict.fromkeys(inputs.split(), (None,))))
    np.testing.assert_equal(batch, {key: arrays[name] for key, name in expected.items()})


def test_arrays_can_be_named(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X[:3], y_train=Y[:3], x_test=X, y_test=Y)
    with pytest.raises(QjaxError, match=r"x_train.*needs image.*`arrays`"):
        load(tmp_path / "d.npz", inputs={"image": (None, 5, 6, 3)})
    with pytest.raises(QjaxError, match="Did you mean 'x_test'"):
        load(tmp_path / "d.npz", arrays={"x": "xtest"})
    batch = everything(load(tmp_path / "d.npz", arrays={"x": "x_test", "label": "y_test"}))
    np.testing.assert_equal(batch, {"x": X, "label": Y})


def test_separate_labels(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    (tmp_path / "y.txt").write_bytes("".join(f"{label}\r\n" for label in Y).encode("utf-8-sig"))
    for name in ("y.npy", "y.txt"):
        np.testing.assert_equal(everything(load(tmp_path / "x.npy", labels=tmp_path / name))["label"], Y)
    (tmp_path / "y.txt").write_text("1\ncat\n")
    with pytest.raises(QjaxError, match=r"y\.txt, line 2"):
        load(tmp_path / "x.npy", labels=tmp_path / "y.txt")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:9]}, "'x' has 10, 'label' has 9"),
        ({"x": X[:0]}, "no examples"),
        ({"y": Y}, "no input"),
        ({"x": np.float32(1)}, "one number"),
        ({"x": X, "y": Y.astype(str)}, "real numbers"),
        ({"x": np.array([{}, {}])}, "pickled"),
    ],
)
def test_unusable_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(QjaxError, match=rf"d\.npz.*{message}"):
        load(tmp_path / "d.npz")


def test_npy_is_never_unpickled(tmp_path):
    np.save(tmp_path / "d.npy", np.array([{}, {}]))
    with pytest.raises(QjaxError, match="pickled"):
        load(tmp_path / "d.npy")


@pytest.mark.parametrize(
    ("name", "save"), [("d.npy", np.save), ("d.npz", np.savez), ("d.npz", np.savez_compressed)]
)
@pytest.mark.parametrize("kept", [3, 40, 500, -1])
def test_truncated_file(tmp_path, name, save, kept):
    file = tmp_path / name
    save(file, X)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(QjaxError, match=f"{name} is truncated"):
        load(file)


def test_a_model_says_that_y_is_an_input(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=-X)
    model = qjax.trace(lambda _, x, y: x * y, {}, X, X)
    np.testing.assert_array_equal(everything(load(tmp_path / "d.npz", inputs=model))["y"], -X)
    with pytest.raises(QjaxError, match="inputs=model"):
        qjax.quantize(model, calibration=load(tmp_path / "d.npz"))
