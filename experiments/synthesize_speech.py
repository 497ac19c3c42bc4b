"""Recordings for `qjax run vad`: python experiments/synthesize_speech.py FOLDER. It needs espeak-ng.

Phrases and pauses lie over noise, and each phrase is a labelled span.
"""

import io
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import lfilter, resample_poly

RATE = 16000
# Each split has voices of its own, and so many recordings of so many phrases.
SPLITS = {
    "calibration": (("en-us", "en-gb+f2", "en-gb+m3"), 8, 3),
    "test": (("en-gb", "en-us+f3", "en-gb-scotland", "en-us+m1"), 16, 8),
}
WORDS = "please close the garden door before seven and bring some warm bread from our little market"


def phrase(random: np.random.Generator, voices: tuple[str, ...]) -> np.ndarray:
    words = " ".join(random.choice(WORDS.split(), random.integers(2, 8)))
    options = ["-v", random.choice(voices), "-s", str(random.integers(130, 190)), "--stdout", words]
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", *options]))) as file:
        rate, sound = file.getframerate(), np.frombuffer(file.readframes(10**6), np.int16)
    return resample_poly(np.trim_zeros(sound) / 2**15, RATE, rate) * random.uniform(0.2, 0.9)


random = np.random.default_rng(0)
for split, (voices, recordings, phrases) in SPLITS.items():
    (folder := Path(sys.argv[1], "speech", split)).mkdir(parents=True, exist_ok=True)
    for index in range(recordings):
        parts = []
        for _ in range(phrases):
            parts += [np.zeros(int(RATE * random.uniform(0.4, 2))), phrase(random, voices)]
        sound, spans = np.concatenate(parts), np.cumsum([len(part) for part in parts]).reshape(-1, 2) / RATE
        noise = lfilter([1], [1, -random.uniform(0, 0.95)], random.normal(size=len(sound)))
        sound += noise * 10 ** random.uniform(-3, -1.5) / noise.std()
        wavfile.write(folder / f"{index:02}.wav", RATE, np.int16(np.clip(sound, -1, 1) * 32767))
        np.savetxt(folder / f"{index:02}.labels.txt", spans, "%.3f", "\t")
