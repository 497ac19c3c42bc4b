"""Text as rows of token ids: the rows of a table, or windows of a plain file."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qjax.data import table
from qjax.data.dataset import LABEL, Examples, Inputs, Reader, read_text
from qjax.errors import QjaxError, warn
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.labels import ClassNames, read_labels
from qjax.importers.hub.tokenizer import read_tokenizer, text_limits
from qjax.importers.hub.transformer import IDS, MASK, SEGMENTS

PLAIN_SUFFIXES = (".txt", ".raw", ".tokens", ".md")
SUFFIXES = (*table.SUFFIXES, *PLAIN_SUFFIXES)

_SHORTEST_BUCKET = 32


class Encoder:
    """A tokenizer, fitted to a model's inputs. The limits are those in the config of `model`."""

    def __init__(self, tokenizer: str, model: str, inputs: Inputs | None, length: int | None) -> None:
        self.name = tokenizer
        described = Checkpoint(model)
        self.limits, self.labels = text_limits(described), read_labels(described)
        self.tokenizer = read_tokenizer(Checkpoint(tokenizer))
        pad_id, vocabulary = self.tokenizer.pad_id, self.limits.vocabulary or math.inf
        self.pad_id = pad_id if pad_id is not None and pad_id < vocabulary else self.limits.pad_id
        inputs = inputs or dict.fromkeys((IDS, MASK), (None, None))
        self.names = {IDS: next(iter(inputs))} if len(inputs) == 1 else {name: name for name in inputs}
        if not {IDS} <= self.names.keys() <= {IDS, MASK, SEGMENTS} or len(inputs[self.names[IDS]]) != 2:
            raise QjaxError(
                f"Text gives {IDS}, {MASK} and {SEGMENTS} of shape (batch, length), but the model takes "
                f"{dict(inputs)}."
            )
        self.fixed_length = inputs[self.names[IDS]][1]
        window = self.fixed_length or self.limits.window
        if length and window and length > window:
            raise QjaxError(f"The length {length} is more than the model's window of {window} tokens.")
        self.length = length or min(filter(None, (window, self.tokenizer.max_length)), default=None)

    def padded_length(self, longest: int) -> int:
        """The next of 32, 48, 64, 96, 128, ...: each length costs a compilation."""
        power = 2 ** math.ceil(math.log2(max(longest, _SHORTEST_BUCKET)))
        bucket = power * 3 // 4 if _SHORTEST_BUCKET < longest <= power * 3 // 4 else power
        return self.fixed_length or min(bucket, self.length or bucket)


class TokenReader(Reader):
    """Rows `[2, tokens]` of ids and segments, padded on the tokenizer's side when a batch is read."""

    def __init__(self, encoder: Encoder, rows: Sequence[np.ndarray], labels: np.ndarray | None) -> None:
        self._encoder, self._rows, self._labels = encoder, rows, labels
        highest, vocabulary = max(row[0].max(initial=0) for row in rows), encoder.limits.vocabulary
        if vocabulary is not None and highest >= vocabulary:
            raise QjaxError(
                f"The tokenizer {encoder.name} gives the id {highest}, but the model knows only {vocabulary} "
                "tokens. Use the model's own tokenizer."
            )
        lengths = {row.shape[1] for row in rows}
        if MASK not in encoder.names and lengths != {encoder.padded_length(max(lengths))}:
            raise QjaxError(f"The rows of this text need padding, but the model takes no {MASK} to hide it.")

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray) -> Examples:
        lengths = np.array([self._rows[row].shape[1] for row in rows])
        real = np.arange(self._encoder.padded_length(lengths.max())) < lengths[:, None]
        if self._encoder.tokenizer.padding_side == "left":
            real = real[:, ::-1]
        ids, segments = (np.full(real.shape, fill, np.int32) for fill in (self._encoder.pad_id, 0))
        ids[real], segments[real] = np.concatenate([self._rows[row] for row in rows], axis=1)
        arrays = {IDS: ids, MASK: real.astype(np.int32), SEGMENTS: segments}
        batch = {name: arrays[use] for use, name in self._encoder.names.items()}
        return batch if self._labels is None else batch | {LABEL: self._labels[rows]}


def read_rows(
    path: Path,
    encoder: Encoder,
    columns: table.Columns,
    classes: ClassNames | None,
    known: list[ClassNames],
    used: slice,
) -> Reader:
    """One example for each row of a table. Truncated rows are counted among those `used`."""
    texts, labels = table.read_table(path, columns, classes, [*known, encoder.labels])
    paired = len(texts[0]) == 2
    if paired and encoder.limits.segments > 1 and SEGMENTS not in encoder.names:
        raise QjaxError(
            f"{path} holds pairs of texts, which this model tells apart by {SEGMENTS}, but it was loaded "
            "without that input. Use an ONNX export that has it."
        )
    examples = [row if paired else row[0] for row in texts]
    encodings, length = encoder.tokenizer.encode(examples), encoder.length
    if length is not None:
        is_long = np.array([len(encoding) > length for encoding in encodings])
        if length <= len(encoder.tokenizer.encode([("", "") if paired else ""])[0]):
            raise QjaxError(f"The length {length} leaves no room for text beside the special tokens.")
        for row in np.flatnonzero(is_long):
            (encodings[row],) = encoder.tokenizer.encode([examples[row]], length)
        if count := is_long[used].sum():
            warn(f"{count:,} of {len(is_long[used]):,} rows of {path} were truncated to {length} tokens.")
    return TokenReader(encoder, [np.array([e.ids, e.type_ids], np.int32) for e in encodings], labels)


def read_windows(path: Path, encoder: Encoder) -> Reader:
    """The file as one string, cut into windows that do not overlap. A shorter rest is dropped."""
    if (length := encoder.length) is None:
        raise QjaxError(f"The model's window is not known. Give `length`, the tokens in each part of {path}.")
    ids = np.array(encoder.tokenizer.encode([read_text(path, "data")])[0].ids, np.int32)
    if len(ids) < length:
        raise QjaxError(f"{path} has {len(ids)} tokens, less than one window of {length}. Lower `length`.")
    windows = ids[: len(ids) // length * length].reshape(-1, length)
    return TokenReader(encoder, list(np.stack([windows, np.zeros_like(windows)], axis=1)), None)
