"""ResNet-18 at W8A8 in ONNX Runtime: equal bits, and speed beside a file from the runtime's quantizer.

python experiments/onnxruntime_resnet18.py CALIBRATION_IMAGES --check EVALUATION_IMAGES --time
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from contests import peers
from contests.networks import RESNET18, float_onnx
from timing import median_with_spread, time_in_turn

import qjax
from qjax.formats.hub import preprocessing
from qjax.formats.onnx.runtime import exactness_options
from qjax.graph.batches import Batches

CALIBRATION_IMAGES = 256


def images(folder: str, **options: int | None) -> qjax.data.Dataset:
    return qjax.data.load(folder, preprocess=preprocessing(RESNET18) | {"crop_pct": None}, **options)


def check(sim: qjax.SimulatedModel, integer: qjax.IntegerModel, file: Path, data: qjax.data.Dataset) -> None:
    session = onnxruntime.InferenceSession(file, session_options(threads=1))
    counts = dict.fromkeys(("values", "simulation != integer", "integer != ONNX Runtime", "right"), 0)
    for batch in Batches(integer.graph, data):
        simulated, ours = (np.asarray(model(batch.inputs))[: batch.size] for model in (sim, integer))
        theirs = session.run(None, batch.inputs)[0][: batch.size]
        counts["values"] += ours.size
        counts["simulation != integer"] += int((simulated != ours).sum())
        counts["integer != ONNX Runtime"] += int((ours != theirs).sum())
        if batch.labels is not None:
            counts["right"] += int((theirs.argmax(axis=1) == batch.labels[: batch.size]).sum())
    print(f"{len(data)} images: {counts}")


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise one session's idle threads would spin while the other is timed.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key in exactness_options():
        options.add_session_config_entry(key, "1")
    return options


def compare_speed(files: dict[str, Path], name: str, sample: np.ndarray) -> None:
    sessions = {
        key: onnxruntime.InferenceSession(file, session_options(threads=2)) for key, file in files.items()
    }
    for size in (1, 16):
        rivals = {key: partial(session.run, None, {name: sample[:size]}) for key, session in sessions.items()}
        seconds = time_in_turn(rivals, rounds=320 // (size + 7))
        times = ", ".join(
            f"{key} {median_with_spread(1000 * value, ' ms')}" for key, value in seconds.items()
        )
        print(f"Batch {size}: {times}; ratio {median_with_spread(seconds['ours'] / seconds['theirs'], '')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help=f"a folder of images, of which {CALIBRATION_IMAGES} are used")
    parser.add_argument("--check", metavar="FOLDER", help="count mismatches on these images")
    parser.add_argument("--limit", type=int, help="use at most this many images of each folder")
    parser.add_argument("--time", action="store_true", help="time the file beside that of quantize_static")
    arguments = parser.parse_args()

    model = qjax.load(RESNET18)
    calibration = images(arguments.calibration, limit=min(arguments.limit or 2**31, CALIBRATION_IMAGES))
    sim = qjax.quantize(model, qjax.Recipe(target="onnxruntime"), calibration)
    integer = qjax.lower(sim)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "ours.onnx"
        qjax.save(integer, file)
        onnx.checker.check_model(file, full_check=True)
        print(f"{file.stat().st_size:,} bytes; passes the full checker", flush=True)
        if arguments.time:
            sample = next(iter(Batches(model.graph, calibration, batch_size=16))).inputs[model.inputs[0]]
            theirs = peers.quantize_static(float_onnx(model, folder), [{model.inputs[0]: sample}])
            compare_speed({"ours": file, "theirs": theirs}, model.inputs[0], sample)
        if arguments.check:
            check(sim, integer, file, images(arguments.check, limit=arguments.limit))


if __name__ == "__main__":
    main()
