"""Recordings in .wav files, cut into the frames that a streaming model takes."""

import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field
from scipy.io import wavfile

from qjax.data.dataset import LABEL, SINGLE_INPUT, Examples, Inputs, Reader, find_files, read_text, stack
from qjax.data.preprocess import Preprocess, prepare_array
from qjax.errors import QjaxError, warn
from qjax.files import checked_file

# The others are listed so that such recordings are named in an error, not left out.
_SUFFIXES = {".wav", ".wave", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff"}
_LABELS = ".labels.txt"
_MOST_SAMPLES = 2**22
_OVERHANG = 1.0  # seconds by which a span may outlast its recording; more suggests another unit
_FLOAT = 3  # the format's number in a header
_RATES = range(1000, 768_001)


class Framing(BaseModel, frozen=True, extra="forbid"):
    """How a model takes sound.

    Attributes:
        sample_rate: The samples in a second.
        frame: How many new samples each call gets.
        context: How many samples from before the frame lead it. Before the recording they are zeros.
    """

    sample_rate: int = Field(ge=_RATES.start, lt=_RATES.stop)
    frame: int = Field(gt=0, le=_MOST_SAMPLES)
    context: int = Field(default=0, ge=0, le=_MOST_SAMPLES)


class RecordingReader(Reader):
    """An example is a recording, as `[frames, context + frame]`. They are decoded when they are read."""

    ragged = True

    def __init__(self, path: Path, framing: Framing, steps: Preprocess, inputs: Inputs | None) -> None:
        self._files = list(find_files(path, _SUFFIXES)) if path.is_dir() else [checked_file(path, "data")]
        if not self._files:
            raise QjaxError(f"The folder {path} holds no recordings (.wav). Check the path.")
        self._framing, self._steps, self._shape = framing, steps, _frame_shape(framing, inputs)
        self._labelled = any(file.with_suffix(_LABELS).exists() for file in self._files)
        self.lengths, converted = [], []
        for row, file in enumerate(self._files):  # so that a bad file is found before the long work
            rate, samples = _decode(file)
            self.lengths.append(len(self._example(row)[SINGLE_INPUT]))
            if (rate, samples.shape[1]) != (framing.sample_rate, 1):
                converted.append(f"{file} has {samples.shape[1]} channel(s) at {rate:,} Hz")
        if converted:
            warn(
                f"{converted[0]}. Such recordings, {len(converted)} of {len(self._files)}, are converted to "
                f"the mean of their channels at {framing.sample_rate:,} Hz."
            )

    def __len__(self) -> int:
        return len(self._files)

    def read(self, rows: np.ndarray) -> Examples:
        examples, files = [self._example(row) for row in rows], [self._files[row] for row in rows]
        remedy = "Take recordings of different lengths one at a time."
        return {name: stack([example[name] for example in examples], files, remedy) for name in examples[0]}

    def content(self, rows: np.ndarray) -> Iterator[bytes]:
        for row in rows:
            yield from super().content(np.array([row]))

    def _example(self, row: int) -> Examples:
        file, wanted = self._files[row], self._framing.sample_rate
        frame, context = self._framing.frame, self._framing.context
        rate, channels = _decode(file)
        samples = channels.mean(axis=1)
        if rate != wanted:
            from scipy.signal import resample_poly  # it takes long to import

            samples = resample_poly(samples, wanted, rate)
        padded = np.pad(samples, (context, -len(samples) % frame))
        frames = np.lib.stride_tricks.sliding_window_view(padded, context + frame)[::frame]
        example = {SINGLE_INPUT: prepare_array(frames, self._steps, None).reshape(-1, *self._shape)}
        if self._labelled:
            centres = (np.arange(len(frames)) + 0.5) * frame / wanted
            example[LABEL] = _in_spans(file.with_suffix(_LABELS), centres, len(samples) / wanted)
        return example


class FrameReader(Reader):
    """The frames of all recordings, each an example of its own, for a model without state."""

    def __init__(self, recordings: RecordingReader) -> None:
        self._recordings, self._starts = recordings, np.cumsum([0, *recordings.lengths])
        self._held: tuple[int, Examples] = (-1, {})

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: np.ndarray) -> Examples:
        frames = []
        for row, owner in zip(rows, np.searchsorted(self._starts, rows, side="right") - 1, strict=True):
            if owner != self._held[0]:
                self._held = owner, self._recordings.read(np.array([owner]))
            frames.append({name: x[0, row - self._starts[owner]].copy() for name, x in self._held[1].items()})
        return {name: np.stack([frame[name] for frame in frames]) for name in frames[0]}


def _frame_shape(framing: Framing, inputs: Inputs | None) -> tuple[int, ...]:
    """With any axes of length 1 that the model has."""
    width = framing.context + framing.frame
    if inputs and len(inputs) > 1:
        raise QjaxError(
            f"Recordings feed one input, but the model has {', '.join(inputs)}. Make the others constants, "
            "or name them as state."
        )
    wanted = tuple(next(iter(inputs.values()))[1:]) if inputs else (None,)
    if math.prod(shape := tuple(size or width for size in wanted)) != width or width not in shape:
        raise QjaxError(
            f"audio.context and audio.frame make {width} samples, but the model takes {wanted} in a call. "
            "Change them or, if the model takes features such as a spectrogram, store those in a .npz file."
        )
    return shape


def _decode(file: Path) -> tuple[int, np.ndarray]:
    """The sample rate, and float32 `[samples, channels]` with a full scale of 1."""
    checked_file(file, "recording")
    try:
        _check_chunks(content := file.read_bytes())
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            warnings.filterwarnings("error", "Reached EOF prematurely")
            rate, stored = wavfile.read(io.BytesIO(content))  # so that no size allocates more than it has
        if not stored.size or rate not in _RATES:
            raise ValueError(f"it has {len(stored)} samples at {rate} Hz")
        if not np.isfinite(stored).all():
            raise ValueError("it has samples that are not finite")
    except (ValueError, OSError, ArithmeticError, NameError, TypeError, struct.error, Warning) as error:
        raise QjaxError(
            f"Cannot decode the recording {file} ({error}). Save it as a .wav file of PCM or float samples."
        ) from error
    samples = stored.reshape(len(stored), -1).astype(np.float32)
    if stored.dtype.kind != "f":  # 8-bit samples are unsigned, and 24-bit ones fill the high bytes of 32
        samples = samples / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    return rate, samples


def _check_chunks(content: bytes) -> None:
    """SciPy takes the size of the samples on trust, and the rate of float ones."""
    end, at, name = min(8 + int.from_bytes(content[4:8], "little"), len(content)), 12, b""
    while content.startswith(b"RIFF") and at + 8 <= end:
        before, (name, size) = name, struct.unpack_from("<4sI", content, at)
        if name == b"fmt ":
            rate, per_second, per_sample = struct.unpack_from("<IIH", content, at + 12)
            if content[at + 8] == _FLOAT and rate * per_sample != per_second:
                raise ValueError("its header gives two different rates")
        if name == b"data" and at + 8 + size > len(content):
            raise ValueError("it has fewer samples than its header says")
        if before == b"data":  # Some writers leave out the byte that pads an odd size.
            if not re.fullmatch(rb"[ -~]{3}", name[:3]):
                raise ValueError("it has more samples than its header says")
            return
        at += 8 + size + size % 2


def _in_spans(file: Path, times: np.ndarray, duration: float) -> np.ndarray:
    """1 for each time in a span of a label track as Audacity writes it: `start end [text]` on each line."""
    if not file.exists():
        raise QjaxError(f"Other recordings have labels, but {file} is missing. Add it, empty for no span.")
    labels = np.zeros(len(times), np.int64)
    lines = read_text(file, "label track").split("\n") if file.stat().st_size else []
    for number, line in enumerate(lines, start=1):
        if not line.strip() or line.startswith("\\"):  # the latter holds the frequencies of the span above
            continue
        try:
            start, end = map(float, line.split()[:2])
        except ValueError:
            start = end = math.nan
        if not 0 <= start <= min(end, duration) or end > duration + _OVERHANG:
            raise QjaxError(
                f"{file}, line {number}: expected a start and an end in seconds, within the recording's "
                f"{duration:.2f}, but found {line[:40]!r}."
            )
        labels[(start <= times) & (times < end)] = 1
    return labels
