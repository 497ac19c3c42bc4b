"""Our ONNX files in default sessions of ONNX Runtime: their results, and their time beside a peer's file."""

import argparse
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from timing import median_with_spread, time_in_turn

import qjax
from contests import peers
from qjax.batching.batches import Batches
from qjax.targets.onnxruntime.session import saturates

CALIBRATION_EXAMPLES = 256


def argument_parser(description: str | None, examples: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("calibration", help=f"{examples}, of which {CALIBRATION_EXAMPLES} are used")
    parser.add_argument("--limit", type=int, help="use at most this many examples of each data set")
    parser.add_argument("--rounds", type=int, default=25, help="how often to time each file")
    return parser


def calibration_count(limit: int | None) -> int:
    return min(limit or CALIBRATION_EXAMPLES, CALIBRATION_EXAMPLES)


def save_both(integer: qjax.IntegerModel, folder: str) -> dict[str, Path]:
    """The default file, and the one with int8 weights."""
    files = {"default": Path(folder, "default.onnx"), "vnni": Path(folder, "vnni.onnx")}
    qjax.save(integer, files["default"])
    qjax.save(integer, files["vnni"], types="vnni")
    for file in files.values():
        onnx.checker.check_model(file, full_check=True)
    print(f"ONNX Runtime {onnxruntime.__version__}; uint8 × int8 products saturate here: {saturates()}")
    print(f"{files['default'].stat().st_size:,} bytes; passes the full checker", flush=True)
    return files


def compare_results(
    integer: qjax.IntegerModel,
    files: Mapping[str, Path],
    data: qjax.data.Dataset,
    sim: qjax.SimulatedModel | None = None,
) -> None:
    """Prints the accuracy of each, and how many of its output values are not the integer model's."""
    sessions = {f"{name} file": onnxruntime.InferenceSession(file) for name, file in files.items()}
    readings = {"integer model": integer} | ({"simulation": sim} if sim else {})
    right, differing, values = Counter[str](), Counter[str](), 0
    for batch in Batches(integer.graph, data):
        results = {name: np.asarray(reading(batch.inputs)) for name, reading in readings.items()}
        for name, session in sessions.items():
            results[name] = session.run(None, peers.feed_for(session, batch.inputs))[0]
        ours = results["integer model"][: batch.size]
        values += ours.size
        for name, result in results.items():
            differing[name] += int((result[: batch.size] != ours).sum())
            if batch.labels is not None:
                right[name] += int((result.argmax(axis=1) == batch.labels)[: batch.size].sum())
    for name, count in differing.items():
        accuracy = f"accuracy {100 * right[name] / len(data):.2f}% on {len(data):,}; " if right else ""
        print(f"{name}: {accuracy}{count:,} of {values:,} output values differ from the integer model's")


def compare_speed(files: Mapping[str, Path], inputs: Mapping[str, np.ndarray], rounds: int) -> None:
    """Times the files in turn, and gives each one's ratio to the last."""
    seconds = time_in_turn({name: peers.onnx_runner(file, inputs) for name, file in files.items()}, rounds)
    peer = list(files)[-1]
    print(f"Inputs of shape {next(iter(inputs.values())).shape}, {peers.THREADS} threads:")
    for name, taken in seconds.items():
        ratio = median_with_spread(taken / seconds[peer], "")
        print(f"  {name}: {median_with_spread(1000 * taken, ' ms')}; ratio to {peer} {ratio}", flush=True)
