"""Accuracy and exactness of three published edge models, on synthesized speech and rendered text.

python experiments/edge_models.py FOLDER [vad] [wake] [ocr], where FOLDER holds the unpacked wheels of
silero-vad, openwakeword and rapidocr-onnxruntime. It needs the program espeak-ng and the DejaVu fonts.
"""

import io
import itertools
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw, ImageFont
from scipy.signal import lfilter, resample_poly

import qjax

RATE, FRAME, CONTEXT = 16000, 512, 64
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+f2", "en-us+m3", "en-gb-scotland")
FONTS = ("DejaVuSans.ttf", "DejaVuSerif.ttf", "DejaVuSansMono.ttf", "DejaVuSans-Bold.ttf")
TEXT = (
    "after again window river small yellow kitchen seven morning people train garden between music open "
    "quickly station paper light number bring table weather north price total street coffee market"
)
WORDS = TEXT.split()
SUFFIXES = {"onnxruntime": ".onnx", "litert": ".tflite"}


def recording(seed: int, frames: int, words: list[str] = WORDS) -> np.ndarray:
    """Phrases of several voices and levels, with pauses, over coloured noise: `[frames * 512]` samples."""
    random, parts = np.random.default_rng(seed), []
    while sum(map(len, parts)) < frames * FRAME:
        phrase = " ".join(random.choice(words, random.integers(2, 7)))
        options = ["-v", random.choice(VOICES), "-s", str(random.integers(130, 190)), "--stdout", phrase]
        with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", *options]))) as file:
            rate, sound = file.getframerate(), np.frombuffer(file.readframes(10**6), np.int16)
        parts.append(np.zeros(int(RATE * random.uniform(0.4, 2))))
        parts.append(resample_poly(sound / 2**15, RATE, rate) * random.uniform(0.2, 1))
    noise = lfilter([1], [1, -random.uniform(0, 0.95)], random.normal(size=frames * FRAME))
    noise *= 10 ** random.uniform(-3, -1.7) / noise.std()
    return (np.concatenate(parts)[: len(noise)] + noise).astype(np.float32)


def framed(seeds: range, frames: int) -> np.ndarray:
    """`[recordings, frames, 576]`. As in Silero's own wrapper, a frame starts with the end of the last."""
    padded = np.stack([np.pad(recording(seed, frames), (CONTEXT, 0)) for seed in seeds])
    return sliding_window_view(padded, CONTEXT + FRAME, axis=1)[:, ::FRAME].copy()


def text_lines(seed: int, count: int) -> np.ndarray:
    """Words and numbers, dark on light, as `[count, 3, 48, 192]` from -1 to 1."""
    random, lines = np.random.default_rng(seed), []
    for _ in range(count):
        first, second = random.choice(WORDS, 2)
        text = random.choice([f"{first} {second}", f"{first.title()} {random.integers(1000)}", first.upper()])
        font = ImageFont.truetype(random.choice(FONTS), random.integers(26, 38))
        paper, ink = (tuple(random.integers(*span, 3).tolist()) for span in ((190, 256), (0, 70)))
        image = Image.new("RGB", (max(int(font.getlength(text)) + 8, 192), 48), paper)
        ImageDraw.Draw(image).text((4, 24), text, ink, font, anchor="lm")
        lines.append(np.asarray(image.resize((192, 48))) + random.normal(0, 3, (48, 192, 3)))
    return (np.clip(lines, 0, 255).transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)


def print_float_error(model: qjax.Model, file: Path, inputs: dict[str, np.ndarray], **constants: int) -> None:
    feeds = inputs | {name: np.array(value) for name, value in constants.items()}
    theirs, ours = onnxruntime.InferenceSession(file).run(None, feeds)[0], model(**inputs)
    ours = ours[0] if isinstance(ours, tuple) else ours
    print(f"{file.name}: float differs from ONNX Runtime by at most {np.abs(ours - theirs).max():.1e}")


def verified(integer: qjax.IntegerModel, data: np.ndarray) -> str:
    with tempfile.TemporaryDirectory() as folder:
        qjax.save(integer, file := Path(folder) / f"model{SUFFIXES[integer.plan.target.name]}")
        found, size = qjax.verify(file, data, integer), file.stat().st_size
    differing = found.mismatches + found.rounded
    return f"{len(integer.float_ops)} float ops, {size:,} bytes, {differing} of {found.compared:,} differ"


def vad(folder: Path) -> None:
    file = next(folder.rglob("silero_vad.onnx"))
    model = qjax.load(file, constants={"sr": RATE}).specialize(shapes={"input": (None, CONTEXT + FRAME)})
    calibration, test = framed(range(8), 250), framed(range(100, 108), 1000)
    state = np.random.default_rng(0).normal(0, 0.5, (2, 200, 128)).astype(np.float32)
    print_float_error(model, file, {"input": test[0, :200], "state": state}, sr=RATE)
    model = model.with_state({"state": "stateN"})
    speech = np.asarray(model.stream(test)) > 0.5
    print(f"Float calls {speech.mean():.1%} of {speech.size:,} frames speech.")
    for target, wide in itertools.product(SUFFIXES, ("auto", None)):
        integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target=target, state=wide), calibration))
        same = ((np.asarray(integer.stream(test)) > 0.5) == speech).mean(axis=(1, 2))
        scores = f"{same.mean():.2%} agree, at least {same.min():.1%} of a recording"
        print(f"{target}, state={wide}: {scores}; {verified(integer, test[:, :100])}", flush=True)


def wake(folder: Path) -> None:
    """The model reads 16 embeddings, which the wheel's other two models make from sound."""
    mel, embed, file = (
        next(folder.rglob(f"{name}.onnx"))
        for name in ("melspectrogram", "embedding_model", "hey_mycroft_v0.1")
    )

    def run(path: Path, x: np.ndarray) -> np.ndarray:
        session = onnxruntime.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: x})[0].squeeze()

    def features(seed: int) -> np.ndarray:
        bands = run(mel, recording(seed, 800, ["hey my croft.", "morning"])[None] * 2**15) / 10 + 2
        windows = sliding_window_view(bands, (76, 32))[::8, 0, :, :, None]
        return sliding_window_view(run(embed, windows), (16, 96))[:, 0].copy()

    model, calibration, test = qjax.load(file), features(0), features(100)
    print_float_error(model, file, {model.inputs[0]: test[[np.argmax(model(test))]]})
    woken = np.asarray(model(test)) > 0.5
    print(f"Float wakes on {woken.mean():.1%} of {woken.size} windows.")
    for target in SUFFIXES:
        integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target=target), calibration))
        same = (np.asarray(integer(test)) > 0.5) == woken
        print(f"{target}: {same.mean():.2%} agree; {verified(integer, test)}", flush=True)


def ocr(folder: Path) -> None:
    file = next(folder.rglob("ch_PP-OCRv4_rec_infer.onnx"))
    model = qjax.load(file, shapes={"x": (None, 3, 48, 192)})
    calibration, test = text_lines(0, 32), text_lines(100, 128)
    print_float_error(model, file, {"x": test[:2]})

    def characters(reading: Callable[[np.ndarray], Any]) -> np.ndarray:
        return np.concatenate([np.argmax(reading(lines), -1) for lines in np.split(test, 4)])

    def report(title: str, simulated: qjax.SimulatedModel) -> None:
        same = characters(integer := qjax.lower(simulated)) == expected
        print(f"{title}: {same.mean():.2%} of {same.size:,} agree; {verified(integer, test[:4])}", flush=True)

    expected, recipe = characters(model), qjax.Recipe(target="litert")
    report("The default recipe", simulated := qjax.quantize(model, recipe, calibration))
    widened = qjax.diagnose(simulated, calibration[:16]).widened
    print(widened[["sqnr", "agreement"]])
    count = widened.agreement.idxmax()  # the fewest layers that reach the best agreement
    report(
        f"{count} layers widened",
        qjax.quantize(model, recipe.overridden(widened.overrides[count]), calibration),
    )


if __name__ == "__main__":
    experiments = {"vad": vad, "wake": wake, "ocr": ocr}
    for name in sys.argv[2:] or experiments:
        experiments[name](Path(sys.argv[1]))
