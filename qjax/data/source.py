"""Where data comes from and how it is read: the record that configs hold, and `load`."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from qjax.batching.rows import row_shapes
from qjax.data import named, table, text
from qjax.data.arrays import PreparedReader, read_npy, read_npz
from qjax.data.audio import FrameReader, Framing, RecordingReader
from qjax.data.calibration_list import CalibrationListReader
from qjax.data.classes import KnownClasses
from qjax.data.dataset import Dataset, Inputs, Reader, find_files, read_text
from qjax.data.images import IMAGE_SUFFIXES, ImageReader
from qjax.data.preprocess import Preprocess
from qjax.errors import QjaxError, unknown
from qjax.files import checked_file
from qjax.formats import is_hub_model
from qjax.graph.graph import Graph
from qjax.graph.state import frames_of
from qjax.importers.hub import preprocessing
from qjax.importers.hub.labels import ClassNames
from qjax.readings.reading import Reading

_OPTION_USES = {
    "labels": ".npy and .npz files and folders of images",
    "arrays": ".npz files",
    "classes": "folders of images and tables of text",
    "folder": named.FASHION_MNIST,
    "tokenizer": "text",
    "length": "text",
    "columns": "tables of text",
    "audio": "recordings",
}


class Source(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """A data set and the options for reading it. A plain string validates as `{"path": ...}`.

    Attributes:
        path: A .npz or .npy file, a folder of images or recordings, a file of text, an Arm NN calibration
            list, or a name such as "digits:test".
        offset: How many examples to skip.
        step: Of the rest, take one in every `step`.
        limit: Of those, take at most this many.
        preprocess: The steps between the file and the model.
        labels: For array files, a .npy file of labels, or a text file with one class index a line. For
            images, a JSON file of boxes in COCO's format.
        arrays: For .npz files, which array holds what: {"x": "x_test", "label": "y_test"}.
        classes: The names of class folders or of a table's labels in index order, or a file with one a line.
        folder: For Fashion-MNIST, where its files are.
        tokenizer: For text, "hf:owner/name" or a folder. With it, .csv and .txt files are read as text.
        length: For text, the most tokens in an example. By default the model's window.
        columns: For tables of text, which column holds what: {"text": "a", "pair": "b", "label": "y"}.
        audio: For recordings, how they are cut: {"sample_rate": 16000, "frame": 512, "context": 64}.
    """

    path: str = Field(min_length=1)
    offset: NonNegativeInt = 0
    step: PositiveInt = 1
    limit: PositiveInt | None = None
    preprocess: Preprocess | None = None
    labels: str | None = None
    arrays: dict[str, str] | None = None
    classes: str | tuple[str, ...] | None = None
    folder: str | None = None
    tokenizer: str | None = Field(default=None, min_length=1)
    length: PositiveInt | None = None
    columns: dict[Literal["text", "pair", "label"], str] | None = None
    audio: Framing | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        options = {"path": value} if isinstance(value, str | os.PathLike) else value
        if not isinstance(options, Mapping):
            return options
        return {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in options.items()}

    def open(
        self,
        inputs: Graph | Inputs | None = None,
        model: str | None = None,
        known: KnownClasses | None = None,
    ) -> Dataset:
        """The data set. `inputs` is the model's graph, or its inputs' shapes as `load` takes them.

        If `model` names a hub model, that gives the default preprocessing or, for text, the window, the names
        of labels and the default tokenizer. `known` tells how to number classes.
        """
        graph, inputs = (inputs, row_shapes(inputs)) if isinstance(inputs, Graph) else (None, inputs)
        if inputs is not None and not (isinstance(inputs, Mapping) and all(map(_is_shape, inputs.values()))):
            raise QjaxError(
                f"`inputs` is a model, or maps names to shapes as in {{'x': (None, 8)}}, not {inputs!r:.60}."
            )
        steps, text_model, known = self.preprocess or Preprocess(), None, known or KnownClasses()
        if model and is_hub_model(model) and text.IDS in (inputs or ()):
            text_model = model
        elif model and is_hub_model(model) and self.preprocess is None:
            steps = described({"path": self.path, "preprocess": preprocessing(model)}).preprocess or steps
        path, tokenizer = Path(os.path.expanduser(self.path)), self.tokenizer or text_model
        used = slice(self.offset, self.limit and self.offset + self.limit * self.step, self.step)
        reader: Reader
        if is_name(self.path, Path()):
            reader = self._named_reader()
        elif self.audio:
            self._allow_only("audio")
            recordings = RecordingReader(
                path, self.audio, steps, row_shapes(frames_of(graph)) if graph else inputs
            )
            reader = FrameReader(recordings) if graph and not graph.state else recordings
        elif _holds_recordings(path):
            raise QjaxError(
                f"To read {path} as sound, give the option `audio` in a config or to qjax.data.load, as in "
                "{sample_rate: 16000, frame: 512, context: 64}."
            )
        elif os.path.isdir(path):
            self._allow_only("classes", "labels")
            reader = ImageReader(path, steps, inputs, self.listed_classes(), known, self.labels)
        elif tokenizer and checked_file(path, "data").suffix.lower() in text.SUFFIXES:
            encoder = text.Encoder(tokenizer, text_model or tokenizer, inputs, self.length)
            reader = self._text_reader(path, encoder, known, used)
        else:
            reader = self._file_reader(path, inputs, graph)
        if len(reader) and not (self.audio or isinstance(reader, ImageReader | text.TokenReader)):
            reader = PreparedReader(reader, steps, inputs, self.path)
        return Dataset(reader, self.path)[used]

    def listed_classes(self) -> ClassNames | None:
        """The names as given, or from a file with one a line."""
        names: Sequence[str] | None = self.classes
        if isinstance(names, str):
            names = read_text(names, "list of classes").strip().split("\n")
        return None if names is None else dict(enumerate(name.strip() for name in names))

    def _named_reader(self) -> Reader:
        if self.path not in named.NAMES:
            raise unknown("data set", self.path, named.NAMES)
        name, split = self.path.split(":")
        if name == named.DIGITS:
            self._allow_only()
            return named.read_digits(split)
        self._allow_only("folder")
        return named.read_fashion_mnist(split, self.folder)

    def _text_reader(self, path: Path, encoder: text.Encoder, known: KnownClasses, used: slice) -> Reader:
        if self.preprocess not in (None, Preprocess()):
            raise QjaxError(f"The option `preprocess` is not for text such as {self.path}. Leave it out.")
        if path.suffix.lower() not in table.SUFFIXES:
            self._allow_only("tokenizer", "length")
            return text.read_windows(path, encoder)
        self._allow_only("tokenizer", "length", "columns", "classes")
        return text.read_rows(path, encoder, self.columns or {}, self.listed_classes(), known.lists, used)

    def _file_reader(self, path: Path, inputs: Inputs | None, graph: Graph | None) -> Reader:
        match checked_file(path, "data").suffix.lower():
            case ".npz":
                self._allow_only("labels", "arrays")
                return read_npz(path, inputs, self.labels, self.arrays, graph)
            case ".npy":
                self._allow_only("labels")
                return read_npy(path, row_shapes(frames_of(graph)) if graph else inputs, self.labels)
            case ".csv" | ".txt" if self.columns is None and self.length is None:
                self._allow_only()
                try:
                    return CalibrationListReader(path, inputs)
                except QjaxError as error:
                    if inputs and text.IDS not in inputs:
                        raise
                    raise QjaxError(f"{error} To read it as text instead, give a `tokenizer`.") from None
            case suffix if suffix in text.SUFFIXES:
                raise QjaxError(f"{path} is text, so it needs a `tokenizer`: hf:owner/name, or a folder.")
        raise QjaxError(
            f"Cannot read {path} as data. Give a .npz or .npy file, a folder of images, an Arm NN "
            f"calibration list (.csv or .txt), text ({', '.join(text.SUFFIXES)}), "
            "or a name such as digits:test."
        )

    def _allow_only(self, *options: str) -> None:
        for option, use in _OPTION_USES.items():
            if option not in options and getattr(self, option) is not None:
                raise QjaxError(f"The option `{option}` is for {use}, not for {self.path}. Leave it out.")


def _holds_recordings(path: Path) -> bool:
    """Whether it is a .wav file, or a folder with some and with no image."""
    if not os.path.isdir(path):
        return path.suffix.lower() == ".wav"
    return not any(find_files(path, IMAGE_SUFFIXES)) and any(find_files(path, {".wav"}))


def is_name(path: str, folder: Path) -> bool:
    """Whether `path` is a data set's name, or an attempt at one that names no file in `folder`."""
    has_split = ":" in path and not set(path) & set("./\\")
    looks_like_name = has_split or path in (named.DIGITS, named.FASHION_MNIST)
    return path in named.NAMES or (looks_like_name and not os.path.exists(folder / path))


def load(
    source: str | os.PathLike[str] | Source | Mapping[str, Any],
    *,
    inputs: Reading | Inputs | None = None,
    offset: int | None = None,
    step: int | None = None,
    limit: int | None = None,
    preprocess: Preprocess | Mapping[str, Any] | None = None,
    labels: str | os.PathLike[str] | None = None,
    arrays: Mapping[str, str] | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    folder: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    length: int | None = None,
    columns: Mapping[str, str] | None = None,
    audio: Mapping[str, int] | None = None,
) -> Dataset:
    """Opens a data set, whose examples are read when they are asked for.

    An option that is given here replaces the one in `source`.

    Args:
        source: A .npz or .npy file, a folder of images or recordings, a file of text, an Arm NN calibration
            list, or a name such as "digits:test". It may also be a mapping of `path` and the options below,
            as in a config.
        inputs: The model that the data is for. Or its input names, in order, mapped to their shapes, with the
            batch axis first and None for a free axis. Calibration lists need it, and images take from it the
            size, colour and layout that are not given otherwise. Given the model, class folders are numbered
            as its classes are.
        offset: How many examples to skip.
        step: Of the rest, take one in every `step`.
        limit: Of those, take at most this many.
        preprocess: The steps between the file and the model, by the keys "color", "resize", "crop",
            "crop_pct", "interpolation", "scale", "mean", "std", "layout" and "input".
        labels: For array files, a .npy file of labels, or a text file with one class index a line. For
            images, a JSON file of boxes in COCO's format.
        arrays: For .npz files, which array holds what: `{"x": "x_test", "label": "y_test"}`.
        classes: The names of class folders or of a table's labels in index order, or a file with one a line.
        folder: For Fashion-MNIST, where its files are.
        tokenizer: For text, "hf:owner/name" or a folder. With it, .csv and .txt files are read as text.
        length: For text, the most tokens in an example. By default it is the model's window.
        columns: For tables of text, which column holds what: `{"text": "a", "pair": "b", "label": "y"}`.
        audio: For recordings, how they are cut: `{"sample_rate": 16000, "frame": 512, "context": 64}`.

    Returns:
        The data set, which `quantize`, `evaluate` and `compare` take.

    Examples:
        >>> load("digits:test", limit=100).take([0, 1])["x"].shape
        (2, 8, 8, 1)
    """
    given = {key: x for key, x in locals().items() if key in Source.model_fields and x is not None}
    chosen = described(dict(described(source)) | given)
    if not isinstance(inputs, Reading):
        return chosen.open(inputs)
    # Calibration needs no labels, so classes that are unclear do not stop it.
    return chosen.open(inputs.graph, known=KnownClasses(inputs, if_unclear="warn"))


def described(source: Any) -> Source:
    """A path or a mapping of options as a `Source`, or an error that names the bad option."""
    try:
        return Source.model_validate(source)
    except ValidationError as error:
        problem = error.errors()[0]
    keys = [str(key) for key in problem["loc"]]
    records: dict[str, type[BaseModel]] = {"preprocess": Preprocess, "audio": Framing}
    inner = records.get(keys[0]) if keys else None
    if problem["type"] == "extra_forbidden":
        raise unknown("data option", keys[-1], (inner or Source).model_fields)
    where = ".".join(keys[: 2 if inner else 1]) or "source"
    raise QjaxError(f"Bad data option {where}: {problem['msg'].removeprefix('Value error, ')}.")


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, Sequence) and all(isinstance(size, Integral | None) for size in shape)
