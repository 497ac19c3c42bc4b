"""Folders of images: one subfolder per class, a file of labelled boxes, or no labels."""

import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qjax.data.classes import KnownClasses, number_folders
from qjax.data.coco import LabelledBoxes
from qjax.data.dataset import (
    LABEL,
    SINGLE_INPUT,
    Examples,
    Inputs,
    Reader,
    check_one_input,
    entries_of,
    find_files,
    stack,
)
from qjax.data.preprocess import Preprocess, completed_for_images, finish_images, fit_image
from qjax.errors import QjaxError, unknown, warn
from qjax.files import checked_file
from qjax.importers.hub.labels import ClassNames

# HEIC needs a Pillow plug-in. It is listed so that such photographs are named in an error, not left out.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
}


class ImageReader(Reader):
    """The images below `folder` in sorted path order, decoded when they are read."""

    def __init__(
        self,
        folder: Path,
        steps: Preprocess,
        inputs: Inputs | None,
        classes: ClassNames | None,
        known: KnownClasses,
        boxes: str | None = None,
    ) -> None:
        check_one_input(inputs, f"The images in {folder}")
        names = [SINGLE_INPUT, *(inputs or ())]
        if steps.input is not None and steps.input not in names:
            raise unknown("input to preprocess", steps.input, names)
        self._shape = next(iter(inputs.values())) if inputs else None
        self._steps = completed_for_images(steps, self._shape)
        self._files = list(find_files(folder, IMAGE_SUFFIXES))
        if not self._files:
            raise QjaxError(f"The folder {folder} holds no images (.jpg, .png and the like). Check the path.")
        self._folder, self._classes, self._known = folder, classes, known
        self._boxes = LabelledBoxes(boxes, folder, self._files, classes) if boxes else None
        self._owners = [] if boxes else _owners(folder, self._files)
        self.class_folders = sorted(set(self._owners))
        if classes is not None and not (self._owners or boxes):
            raise QjaxError(f"`classes` is given, but {folder} has no class folders. Leave it out.")
        self._labels = self._number()

    def __len__(self) -> int:
        return len(self._files)

    def read(self, rows: np.ndarray) -> Examples:
        files = [self._files[row] for row in rows]
        fitted, boxes = [], []
        for row, file in zip(rows, files, strict=True):
            pixels = _decode(file)
            fitted.append(fit_image(pixels, self._steps))
            boxes += [self._boxes.fitted(row, pixels.shape[:2], self._steps)] if self._boxes else []
        images = stack(fitted, files, "Give preprocess a crop, or a resize of [height, width].")
        batch = {SINGLE_INPUT: finish_images(images, self._steps, self._shape)}
        if boxes:
            return batch | {LABEL: np.stack(boxes)}
        return batch if self._labels is None else batch | {LABEL: self._labels[rows]}

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        yield repr((self._steps.model_dump_json(), len(self._shape or ()) == 3)).encode()
        for row in rows:
            encoded = checked_file(self._files[row], "image").read_bytes()
            yield repr((len(encoded), None if self._labels is None else int(self._labels[row]))).encode()
            yield encoded + (self._boxes.content(row) if self._boxes else b"")

    def labelled_for(self, known: KnownClasses) -> Reader:
        reader, before = copy.copy(self), self._known
        reader._known = dataclasses.replace(
            known, listed=before.listed, folders=known.folders + before.folders
        )
        reader._labels = reader._number()
        return reader

    def _number(self) -> np.ndarray | None:
        if not self._owners:
            return None
        folder, names, known = self._folder, self.class_folders, self._known
        empty = [entry.name for entry in entries_of(folder) if entry.is_dir() and entry.name not in names]
        try:
            index = number_folders(folder, names, empty, self._classes, known)
        except QjaxError as error:
            if known.if_unclear == "refuse" or self._classes is not None:
                raise
            if known.if_unclear == "warn":
                warn(f"The images get no labels. {error}")
            return None
        return None if index is None else np.array([index[owner] for owner in self._owners], np.int64)


def _owners(folder: Path, files: list[Path]) -> list[str]:
    """The class folder of each file. Nothing if the files are in the folder itself."""
    loose = [file for file in files if file.parent == folder]
    if len(loose) == len(files):
        return []
    if loose:
        raise QjaxError(
            f"{loose[0]} has no class, though other images in {folder} are in class folders. "
            "Move it into one, or out of the data."
        )
    return [file.relative_to(folder).parts[0] for file in files]


def _decode(file: Path) -> np.ndarray:
    """The upright image as uint8 RGB of shape (height, width, 3). Transparency is dropped."""
    checked_file(file, "image")
    # Pillow goes by content, and would hand PostScript under any name to Ghostscript, which runs it.
    formats = [name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES]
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
