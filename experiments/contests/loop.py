"""The research loop. Each figure comes from a fresh process, so that compilation and peak memory count."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from timing import time_in_turn

from contests import Contest, Ratio


def _measured(work: Callable[[], Any]) -> tuple[float, float]:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def apart(**works: Callable[[], Any]) -> list[dict[str, np.ndarray]]:
    """The seconds and the peak gigabytes of each. A child of a fork server starts with no peak of ours."""
    found = {}
    for name, work in works.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            found[name] = pool.submit(_measured, work).result()
    return [{name: np.array([pair[index]]) for name, pair in found.items()} for index in (0, 1)]


def _batches(count: int, size: int) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    return ({"x": rng.standard_normal((8, size, size, 3), np.float32)} for _ in range(count // 8))


def _calibrate(source: str, count: int, size: int) -> None:
    import qjax

    batches = (batch["x"] for batch in _batches(count, size))
    qjax.lower(qjax.quantize(qjax.load(source), qjax.Recipe(ranges="percentile"), batches))


def _calibrate_in_onnxruntime(floats: Path) -> None:
    from contests import peers

    sys.stdout = sys.stderr
    peers.quantize_static(floats, _batches(256, 224), "Percentile")


def calibration() -> Iterator[Contest]:
    import qjax
    from contests.networks import RESNET18, float_onnx

    with tempfile.TemporaryDirectory() as folder:
        theirs = partial(_calibrate_in_onnxruntime, float_onnx(qjax.load(RESNET18), folder))
        seconds, peak = apart(**{"qjax": partial(_calibrate, RESNET18, 256, 224), "ONNX Runtime": theirs})
    work = "percentile calibration, ResNet-18, 256 images"
    yield Contest(work, seconds, [Ratio("ONNX Runtime", "qjax", at_least=2.5)])
    ratios = [Ratio("qjax", "limit", at_most=1), Ratio("ONNX Runtime", "qjax")]
    yield Contest(f"{work}: peak memory", peak | {"limit": np.array([1.5])}, ratios, "GB")


def _deep(depth: int) -> None:
    import jax

    import qjax
    from qjax import nn

    def network(layers: list[Any], x: jax.Array) -> jax.Array:
        for layer in layers:
            x = x + nn.relu(nn.conv(layer, x)) / depth
        return x

    x = np.random.default_rng(0).standard_normal((8, 8, 8, 32), np.float32)
    model = qjax.trace(network, [nn.init_conv(jax.random.key(i), 32, 32) for i in range(depth)], x)
    qjax.lower(qjax.quantize(model, qjax.Recipe(), x))(x).block_until_ready()


def scaling() -> Iterator[Contest]:
    resnet8 = str(Path(os.environ["QJAX_DATA"], "mlperf-tiny", "pretrainedResnet.tflite"))
    seconds, peak = apart(**{f"{n:,}": partial(_calibrate, resnet8, n, 32) for n in (1000, 10000)})
    yield Contest("calibrating ResNet-8, by images", seconds, [Ratio("10,000", "1,000", at_most=11)])
    yield Contest("the same: peak memory", peak, [Ratio("10,000", "1,000", at_most=1.1)], "GB")
    seconds, _ = apart(**{str(depth): partial(_deep, depth) for depth in (10, 100)})
    yield Contest("trace, quantize and compile, by blocks", seconds, [Ratio("100", "10", at_most=12)])


def commands() -> Iterator[Contest]:
    run = partial(subprocess.run, check=True, capture_output=True)
    command = [sys.executable, "-m", "qjax.cli"]
    seconds = time_in_turn({"qjax": partial(run, [*command, "--help"])}, 9)
    yield Contest("qjax --help", seconds | {"limit": np.array([0.5])}, [Ratio("qjax", "limit", at_most=1)])
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        seconds, _ = apart(
            **{
                name: partial(run, [*command, "run", "digits", "--out", Path(folder, name)], env=environment)
                for name in ("cold", "cached")
            }
        )
    yield Contest("qjax run digits, by compilation cache", seconds, [Ratio("cold", "cached", at_least=1.2)])
