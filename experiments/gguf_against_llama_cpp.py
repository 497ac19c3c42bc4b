"""A preset's GGUF file beside llama.cpp's own Q4_0 with an importance matrix, both scored by llama.cpp.

    python experiments/gguf_against_llama_cpp.py CALIBRATION TEST [--model hf:NAME] [--out FOLDER]

Both calibrate on 64 windows of 512 tokens of the first text. The score is the KL divergence from the F16 file
on the second halves of the first windows of the other. llama.cpp's programs must be on the PATH. Files that
FOLDER already holds are not made again.
"""

import argparse
import re
import subprocess
import time
from pathlib import Path

WINDOW = ("-c", 512, "-b", 512)


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def make(file: Path, *command: object) -> None:
    if not file.exists():
        start = time.perf_counter()
        run(*command)
        print(f"{file.name} took {time.perf_counter() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=16, help="of the test text")
    parser.add_argument("--out", type=Path, default=Path("runs/gguf"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    f16, ours, theirs, matrix, base = (
        options.out / name
        for name in ("f16.gguf", "qjax.gguf", "llama.cpp.gguf", "imatrix.gguf", f"{options.windows}.kld")
    )
    text, quantize = options.calibration, ("qjax", "quantize", options.model)
    make(ours, *quantize, "--preset", "gguf-q4_0", "--calibration", text, "-o", ours)
    make(f16, *quantize, "--weights", "float", "-o", f16)
    make(matrix, "llama-imatrix", "-m", f16, "-f", text, *WINDOW, "--chunks", 64, "--no-ppl", "-o", matrix)
    make(theirs, "llama-quantize", "--imatrix", matrix, f16, theirs, "Q4_0")
    score = ("llama-perplexity", "-f", options.test, *WINDOW, "--chunks", options.windows)
    make(base, *score, "-m", f16, "--kl-divergence-base", base)

    divergences = []
    for file in (theirs, ours):
        report = run(*score, "-m", file, "--kl-divergence-base", base, "--kl-divergence")
        found = dict(re.findall(r"^Mean +(KLD|PPL\(Q\)|PPL\(base\)) *: +(.+)$", report, re.MULTILINE))
        print(f"{file.name}: {file.stat().st_size:,} bytes, {found}")
        divergences.append(float(found["KLD"].split()[0]))
    size = ours.stat().st_size / theirs.stat().st_size
    print(f"Ours has {divergences[1] / divergences[0]:.2f} of the divergence at {size:.3f} of the size.")


if __name__ == "__main__":
    main()
