"""Labelled boxes from a JSON file in COCO's format (Lin et al. 2014, arXiv 1405.0312)."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from qjax.data.classes import folded
from qjax.data.dataset import read_text
from qjax.data.preprocess import Preprocess, fit_corners
from qjax.display import first_few
from qjax.errors import QjaxError, warn
from qjax.importers.hub.labels import ClassNames

# An image's labels are rows of left, top, right, bottom, class, and 1 for a crowd. Filler has the class -1.
BOX_COLUMNS = 6
_FILLER = (0, 0, 0, 0, -1, 0)


def _listed(value: object) -> list[Any]:
    """Text and mappings can be gone through too, and would give something else."""
    if not isinstance(value, list):
        raise ValueError(f"{value!r:.40} is no list")
    return value


class LabelledBoxes:
    """Those of some images in `folder`. `classes` has the categories' names by the model's numbers."""

    def __init__(self, path: str, folder: Path, files: Sequence[Path], classes: ClassNames | None) -> None:
        text, self._path, self._files = read_text(path, "labels file"), path, files
        index = {folded(name): number for number, name in (classes or {}).items()}
        boxes = defaultdict(list)
        try:
            content = json.loads(text)
            names = {category["id"]: str(category["name"]) for category in content["categories"]}
            if len(names) < len(content["categories"]):
                raise ValueError("two categories have the same id")
            images = {
                image["file_name"].replace("\\", "/"): (
                    image["id"],
                    (int(image["height"]), int(image["width"])),
                )
                for image in content["images"]
            }
            ids = {identifier for identifier, _ in images.values()}
            if len(ids) < len(content["images"]):
                raise ValueError("two images have the same id or the same file_name")
            for label in _listed(content["annotations"]):
                x, y, width, height = map(float, _listed(label["bbox"]))
                if (crowd := label.get("iscrowd") or 0) not in (0, 1, "0", "1"):
                    raise ValueError(f"iscrowd is 0 or 1, not {crowd!r:.40}")
                if not np.isfinite([x, y, width, height]).all() or min(width, height) < 0:
                    raise ValueError(f"{label['bbox']} is no left, top, width and height")
                if label["image_id"] not in ids:
                    raise ValueError(f"no image has the id {label['image_id']!r}, which a box names")
                if (number := index.get(folded(names[label["category_id"]]))) is not None:
                    boxes[label["image_id"]].append((x, y, x + width, y + height, number, int(crowd)))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise QjaxError(
                f"{path} is not in COCO's format ({type(error).__name__}: {error}). It needs `images`, "
                "`categories`, and `annotations` with a `bbox` each."
            ) from error
        others = [name for name in names.values() if folded(name) not in index]
        if len(others) == len(names):
            raise QjaxError(
                f"Which of the model's classes are the categories of {path} ({first_few(others, 4)})? Give "
                "`classes`: their names in the order in which the model numbers them, from 0."
            )
        if others:
            warn(f"`classes` lacks {first_few(others, 4)}, so those boxes of {path} are left out.")
        by_base_name = defaultdict(list)
        for name, image in images.items():
            by_base_name[PurePosixPath(name).name].append(image)
        self._images = []
        for file in files:
            name = file.relative_to(folder).as_posix()
            found = [images[name]] if name in images else by_base_name[file.name]
            if len(found) != 1:
                raise QjaxError(
                    f"{path} lists {len(found)} images called {file.name}. List {name} once, or move it out "
                    f"of {folder}."
                )
            self._images.append((found[0][1], np.reshape(boxes[found[0][0]], (-1, BOX_COLUMNS))))
        self._most = max(1, *(len(own) for _, own in self._images))

    def content(self, row: int) -> bytes:
        return self._images[row][1].tobytes()

    def fitted(self, row: int, size: tuple[int, ...], steps: Preprocess) -> np.ndarray:
        """The labels of an image of this height and width, in fractions of what the model sees of it."""
        listed, boxes = self._images[row]
        if listed != size:
            raise QjaxError(
                f"{self._path} gives {self._files[row]} the height and width {listed}, but upright it has "
                f"{size}. Use the images that were labelled."
            )
        corners = fit_corners(boxes[:, :4], size, steps)
        seen = np.hstack([corners, boxes[:, 4:]])[(corners[:, 2:] > corners[:, :2]).all(axis=1)]
        return np.vstack([seen, np.tile(_FILLER, (self._most - len(seen), 1))]).astype(np.float32)
