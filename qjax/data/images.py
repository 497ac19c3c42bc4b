"""Folders of images: one subfolder per class, or a flat folder without labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qjax.data.dataset import LABEL, SINGLE_INPUT, Batch, Inputs, Reader, class_names, stack
from qjax.data.preprocess import Preprocess, completed_for_images, finish_images, fit_image
from qjax.errors import QjaxError, unknown
from qjax.files import checked_file

# HEIC needs a Pillow plug-in. It is listed so that such photographs are named in an error, not left out.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir"}


class ImageReader(Reader):
    """The images below `folder` in sorted path order, decoded when they are read."""

    def __init__(
        self, folder: Path, steps: Preprocess, inputs: Inputs | None, classes: str | Sequence[str] | None
    ) -> None:
        if inputs is not None and len(inputs) > 1:
            raise QjaxError(
                f"The images in {folder} can feed one input, but the model has {', '.join(inputs)}. "
                "Use a .npz file with an array for each."
            )
        names = [SINGLE_INPUT, *(inputs or ())]
        if steps.input is not None and steps.input not in names:
            raise unknown("input to preprocess", steps.input, names)
        self._shape = next(iter(inputs.values())) if inputs else None
        self._steps = completed_for_images(steps, self._shape)
        self._files = list(_find_images(folder))
        if not self._files:
            raise QjaxError(f"The folder {folder} holds no images (.jpg, .png and the like). Check the path.")
        self._labels = _labels(folder, self._files, classes)

    def __len__(self) -> int:
        return len(self._files)

    def read(self, rows: np.ndarray) -> Batch:
        files = [self._files[row] for row in rows]
        fitted = [fit_image(_decode(file), self._steps) for file in files]
        images = stack(fitted, files, "Give preprocess a crop, or a resize of [height, width].")
        batch = {SINGLE_INPUT: finish_images(images, self._steps, self._shape)}
        return batch if self._labels is None else batch | {LABEL: self._labels[rows]}

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        yield repr((self._steps.model_dump_json(), len(self._shape or ()) == 3)).encode()
        for row in rows:
            encoded = checked_file(self._files[row], "image").read_bytes()
            yield repr((len(encoded), None if self._labels is None else int(self._labels[row]))).encode()
            yield encoded


def _entries(folder: Path) -> list[Path]:
    """What a user put in `folder`, without what operating systems leave there."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise QjaxError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    return [
        entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS
    ]


def _find_images(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link back to a folder that is being listed.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _find_images(entry, (*ancestors, real))
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry


def _labels(folder: Path, files: list[Path], classes: str | Sequence[str] | None) -> np.ndarray | None:
    loose = [file for file in files if file.parent == folder]
    if len(loose) == len(files):
        if classes is not None:
            raise QjaxError(f"`classes` is given, but {folder} has no class folders. Leave it out.")
        return None
    if loose:
        raise QjaxError(
            f"{loose[0]} has no class, though other images in {folder} are in class folders. "
            "Move it into one, or out of the data."
        )
    owners = [file.relative_to(folder).parts[0] for file in files]
    names = sorted(set(owners))
    if classes is not None:
        index = _listed_classes(folder, names, classes)
    elif all(name.isdecimal() for name in names):
        index = {name: int(name) for name in names}
    elif len(names) == 1:  # A wrapper such as images/: calling everything class 0 would fake an accuracy.
        return None
    else:
        empty = [entry for entry in _entries(folder) if entry.is_dir() and entry.name not in names]
        if empty:
            raise QjaxError(
                f"{empty[0]} holds no images, so it is unclear whether it counts in numbering the classes. "
                "Remove it, or list the classes in order with the option `classes`."
            )
        index = {name: position for position, name in enumerate(names)}
    return np.array([index[owner] for owner in owners], np.int64)


def _listed_classes(folder: Path, names: list[str], classes: str | Sequence[str]) -> dict[str, int]:
    classes = class_names(classes)
    if all(name.isdecimal() and int(name) < len(classes) and name not in classes for name in names):
        return {name: int(name) for name in names}
    for name in names:
        if name not in classes:
            raise unknown(f"class folder in {folder}:", name, classes)
        if classes.count(name) > 1:
            raise QjaxError(f"`classes` lists {name!r} more than once, so {folder / name} has no one index.")
    return {name: classes.index(name) for name in names}


def _decode(file: Path) -> np.ndarray:
    """The upright image as uint8 RGB of shape (height, width, 3). Transparency is dropped."""
    checked_file(file, "image")
    # Pillow goes by content, and would hand PostScript under any name to Ghostscript, which runs it.
    formats = [name for suffix, name in Image.registered_extensions().items() if suffix in _SUFFIXES]
    try:
        with Image.open(file, formats=formats) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or image.mode.startswith("I"):
            levels = np.asarray(image)
            if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
                raise ValueError("its pixels are not 8-bit or 16-bit; store such images in a .npy file")
            # Pillow would clip 16-bit grey at 255. The high byte is what it keeps of 16-bit colour.
            image = Image.fromarray((levels >> 8).astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")
        return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise QjaxError(f"Cannot decode the image {file} ({error}). Replace or remove it.") from error
