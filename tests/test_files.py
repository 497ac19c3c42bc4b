import pytest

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


def test_write_replaces_the_file_only_on_success(tmp_path):
    target = tmp_path / "new" / "table.csv"
    with atomic_write(target) as temporary:
        temporary.write_text("first")
    with pytest.raises(QjaxError, match=r"table\.csv: No space"), atomic_write(target) as temporary:
        temporary.write_text("second")
        raise OSError(28, "No space left on device")
    assert checked_file(str(target), "table").read_text() == "first"
    assert list(target.parent.iterdir()) == [target]
