import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from qjax.data import load, named
from qjax.errors import QjaxError

LABELS = np.arange(230, dtype=np.uint8) % 2
IMAGES = np.random.default_rng(0).integers(0, 256, (230, 28, 28), np.uint8)


def everything(dataset):
    return dataset.take(np.arange(len(dataset)))


def write_idx(folder, prefix, suffix=".gz", count=230):
    for name, array in (("images-idx3", IMAGES[:count]), ("labels-idx1", LABELS[:count])):
        content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
        (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)


def test_digits_split():
    splits = [everything(load(f"digits:{split}")) for split in ("train", "calibration", "test")]
    train, calibration, test = ({image.tobytes() for image in split["x"]} for split in splits)
    assert (len(train), len(calibration), len(test)) == (1442, 364, 355)
    assert calibration < train and not train & test
    images, labels = splits[2]["x"], splits[2]["label"]
    assert (images.shape[1:], images.dtype, images.min(), images.max()) == ((8, 8, 1), np.float32, 0, 1)
    assert set(np.bincount(labels)) <= {34, 35, 36}


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_fashion_mnist_from_a_folder(tmp_path, suffix):
    write_idx(tmp_path, "train", suffix)
    write_idx(tmp_path, "t10k", suffix, count=7)
    for split, count in (("train", 230), ("calibration", 200), ("test", 7)):
        batch = everything(load(f"fashion-mnist:{split}", folder=tmp_path))
        np.testing.assert_array_equal(batch["x"], IMAGES[:count, ..., None] / np.float32(255), strict=True)
        np.testing.assert_equal(batch["label"], LABELS[:count])


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_missing_or_truncated_files(tmp_path, suffix):
    with pytest.raises(QjaxError, match="has neither t10k-images"):
        load("fashion-mnist:test", folder=tmp_path)
    write_idx(tmp_path, "t10k", suffix, count=7)
    file = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(QjaxError, match=f"{file.name} is truncated"):
        load("fashion-mnist:test", folder=tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that stands in for the download site, on a machine with no copy of the data."""
    site = tmp_path / "site"
    site.mkdir()
    write_idx(site, "t10k", count=7)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
        monkeypatch.setattr(named, "_DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(named, "_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        server.shutdown()


def test_download_is_checked_and_cached(served, monkeypatch):
    with pytest.raises(QjaxError, match="checksum is wrong"):
        load("fashion-mnist:test")
    for file in served.iterdir():
        monkeypatch.setitem(named._CHECKSUMS, file.stem, f"md5:{hashlib.md5(file.read_bytes()).hexdigest()}")
    downloaded = load("fashion-mnist:test").fingerprint()
    assert downloaded == load("fashion-mnist:test", folder=served).fingerprint()
    for file in served.iterdir():
        file.unlink()
    assert load("fashion-mnist:test").fingerprint() == downloaded


def test_failed_download_says_what_to_do(served):
    with pytest.raises(QjaxError, match=r"404.*`folder`"):
        load("fashion-mnist:train")


def test_installed_copy_comes_before_a_download(served, monkeypatch):
    monkeypatch.setattr(named, "_DEBIAN_FOLDER", served)
    assert len(load("fashion-mnist:test")) == 7
