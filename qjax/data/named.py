"""Data sets known by name: scikit-learn's digits and Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from qjax.data.arrays import ArrayReader, PreparedReader
from qjax.data.dataset import LABEL, SINGLE_INPUT, Reader
from qjax.data.preprocess import Preprocess
from qjax.errors import QjaxError
from qjax.files import checked_file

DIGITS = "digits"
FASHION_MNIST = "fashion-mnist"
NAMES = [f"{name}:{split}" for name in (DIGITS, FASHION_MNIST) for split in ("train", "calibration", "test")]

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_CHECKSUMS = {
    "train-images-idx3-ubyte": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}


def _grey(images: np.ndarray, labels: np.ndarray, white: int, origin: str) -> Reader:
    """NHW images kept as bytes, a quarter of the memory, and read as NHWC float32 in [0, 1]."""
    stored = ArrayReader({SINGLE_INPUT: images[..., None], LABEL: labels.astype(np.int64)}, origin)
    return PreparedReader(stored, Preprocess(scale=1 / white), None, origin)


def read_digits(split: str) -> Reader:
    """Every fifth image of each class is for testing, and one of the other four also for calibration.

    No random generator is involved, so the split is the same with every version of every library.
    """
    from sklearn.datasets import load_digits  # Slow to import.

    digits = load_digits()
    fifth = _rank_in_class(digits.target) % 5
    chosen = {"train": fifth != 4, "calibration": fifth == 0, "test": fifth == 4}[split]
    return _grey(digits.images[chosen].astype(np.uint8), digits.target[chosen], 16, DIGITS)


def read_fashion_mnist(split: str, folder: str | None) -> Reader:
    """The published split. Calibration is the first 100 training images of each class."""
    prefix = "t10k" if split == "test" else "train"
    image_file = _find(f"{prefix}-images-idx3-ubyte", folder)
    label_file = _find(f"{prefix}-labels-idx1-ubyte", folder)
    images, labels = _read_idx(image_file, rank=3), _read_idx(label_file, rank=1)
    if len(images) != len(labels):
        raise QjaxError(f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels.")
    if split == "calibration":
        chosen = _rank_in_class(labels) < 100
        images, labels = images[chosen], labels[chosen]
    return _grey(images, labels, 255, FASHION_MNIST)


def _rank_in_class(labels: np.ndarray) -> np.ndarray:
    """For each example, how many of its class come before it."""
    ranks = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = labels == label
        ranks[members] = np.arange(members.sum())
    return ranks


def _find(name: str, folder: str | None) -> Path:
    place = _DEBIAN_FOLDER if folder is None else Path(folder).expanduser()
    for file in (place / f"{name}.gz", place / name):
        if file.is_file():
            return file
    if folder is not None:
        raise QjaxError(f"The Fashion-MNIST folder {place} has neither {name}.gz nor {name}. Check the path.")
    import pooch  # Slow to import.

    url, cache = f"{_URL}/{name}.gz", pooch.os_cache("qjax") / FASHION_MNIST
    try:
        return Path(pooch.retrieve(url, _CHECKSUMS[name], f"{name}.gz", cache))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "hash" in str(error) else str(error)
        raise QjaxError(
            f"Cannot download {url}: {cause}. Put the Fashion-MNIST files in a folder and name it with the "
            "option `folder`, or install Debian's package dataset-fashion-mnist."
        ) from error


def _read_idx(file: Path, rank: int) -> np.ndarray:
    """An IDX file of bytes: 0, 0, 8, the rank, a big-endian length for each axis, then the values."""
    content = checked_file(file, "Fashion-MNIST file").read_bytes()
    header = struct.Struct(f">4s{rank}I")
    try:
        if content.startswith(b"\x1f\x8b"):  # Not by suffix: browsers unpack a download and keep its name.
            content = gzip.decompress(content)
        magic, *shape = header.unpack_from(content)
        if magic != bytes([0, 0, 8, rank]) or len(content) != header.size + math.prod(shape):
            raise ValueError("its header does not match its content")
    except (OSError, EOFError, ValueError, zlib.error, struct.error) as error:
        raise QjaxError(f"{file} is truncated or damaged ({error}). Copy or download it again.") from error
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
