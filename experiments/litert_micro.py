"""Real models in TFLite Micro: mismatches, our memory figure beside its arena, and what Vela leaves over.

Usage: python experiments/litert_micro.py MODEL[=SHAPE] ...
Inputs are seeded random values, since none of these figures depends on what the inputs show.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro import runtime

import qjax
from qjax.passes.pinning import parse_shape
from qjax.readings.memory import activation_bytes
from qjax.targets.litert.file.flatbuffer import parse


def arena_head(path: Path) -> int:
    """The runtime only prints it, and from C++."""
    interpreter, stderr = runtime.Interpreter.from_file(str(path), arena_size=2**26), os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        interpreter.print_allocations()
        os.dup2(stderr, 2)
        log.seek(0)
        return int(re.search(r"head (\d+)", log.read())[1])


def left_by_vela(path: Path) -> list[str]:
    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", path.parent]
    subprocess.run(command, check=True, capture_output=True)
    return [op.code for op in parse(path.with_stem(f"{path.stem}_vela")).operators if op.code != "ethos-u"]


def measure(source: str, shape: str, folder: Path) -> None:
    model = qjax.load(source, as_float=True)
    if shape:
        model = model.specialize(shapes={model.inputs[0]: parse_shape(shape)})
    size = (16, *model.graph.inputs[0].example[1:])
    calibration, test = np.random.default_rng(0).normal(size=(2, *size)).astype(np.float32)
    for activations in ("auto", "int16"):
        recipe = qjax.Recipe(
            target="litert-micro", activations=activations, ranges="minmax", preserve_type=False
        )
        integer, path = qjax.lower(qjax.quantize(model, recipe, calibration)), folder / "model.tflite"
        qjax.save(integer, path)
        result, left = qjax.verify(path, test, integer), left_by_vela(path)
        count = len(parse(path).operators)
        print(
            f"{Path(source).stem}, {activations}: {result.mismatches} mismatches in {result.compared:,}, "
            f"{len(result.float_nodes)} float nodes; memory {activation_bytes(integer):,} against "
            f"{arena_head(path):,}; Vela leaves {len(left)} of {count} {sorted({*left})}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for argument in sys.argv[1:]:
            source, _, shape = argument.partition("=")
            measure(source, shape, Path(folder))
