import os

import pytest

import qjax
from qjax.errors import QjaxError
from qjax.files import atomic_write, checked_file


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b"", "is empty"), (b"version https://git-lfs.github.com/spec/v1\n", "LFS")],
)
def test_unusable_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(QjaxError, match=rf"model .*net\.onnx .*{message}"):
        checked_file(tmp_path / "net.onnx", "model")


def test_folder_is_not_a_file(tmp_path):
    with pytest.raises(QjaxError, match="is a folder"):
        checked_file(tmp_path, "model")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_read_in_part(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "pipe", "r+b", buffering=0) as pipe:
        pipe.write(b"x" * 100)
        with pytest.raises(QjaxError, match="is a pipe"):
            checked_file(tmp_path / "pipe", "config")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qjax.load(None), "path of the model, not None"),
        (lambda: qjax.load(b"m.onnx"), "path of the model, not b'm.onnx'"),
        (lambda: qjax.load("~nobody-at-all/m.onnx"), "does not exist"),
        (lambda: qjax.save(None, "m.safetensors", edges="float"), "option .* 'edges'.*Known: bit_order"),
        (lambda: qjax.data.load(None), "Bad data option"),
        (lambda: qjax.data.load("d.npy", inputs=["x"]), "maps names to shapes"),
        (lambda: qjax.data.load("d.npy", inputs={"x": 8}), "maps names to shapes"),
    ],
)
def test_arguments_of_the_wrong_kind_are_named(call, message):
    with pytest.raises(QjaxError, match=message):
        call()


def test_write_replaces_the_file_only_on_success(tmp_path):
    target = tmp_path / "new" / "table.csv"
    with atomic_write(target) as temporary:
        temporary.write_text("first")
    with pytest.raises(QjaxError, match=r"table\.csv: No space"), atomic_write(target) as temporary:
        temporary.write_text("second")
        raise OSError(28, "No space left on device")
    assert checked_file(str(target), "table").read_text() == "first"
    assert list(target.parent.iterdir()) == [target]
