"""What a sweep waits for the compiler, and what it leaves behind. No cache on disk takes part."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from contests import Contest, Ratio

_COLD = {"JAX_ENABLE_COMPILATION_CACHE": "0"}


def _apart(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_cold, work).result()


def _cold(work: Callable[[], Any]) -> Any:
    os.environ.update(_COLD)
    warnings.simplefilter("ignore")
    return work()


def _try(model: Any, x: np.ndarray, **fields: Any) -> tuple[float, int, float]:
    """The seconds that a recipe takes, and the mappings and megabytes that the process has afterwards."""
    import qjax
    from qjax.programs import mappings

    start = time.perf_counter()
    sim = qjax.quantize(model, qjax.Recipe(**fields), x)
    np.testing.assert_array_equal(sim(x), qjax.lower(sim)(x))
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return time.perf_counter() - start, mappings(), pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def _widths() -> np.ndarray:
    import qjax

    model = qjax.load(Path(os.environ["QJAX_DATA"], "mlperf-tiny", "pretrainedResnet.tflite"))
    x = np.random.default_rng(0).uniform(0, 255, (32, 32, 32, 3)).astype(np.float32)
    return np.array([_try(model, x, weights=f"int{bits}") for bits in (8, 7, 6, 5, 4)])


def _recipes() -> np.ndarray:
    """The limits of activations are compiled in, so that each recipe needs programs of its own."""
    import qjax

    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in ((16, 6), (6, 3)))
    model = qjax.trace(lambda weight, x: x @ weight, weight, x)
    schemes = (qjax.Scheme(12, limits=(-last, last)) for last in range(200, 500))
    return np.array([_try(model, x, activations=scheme, ranges="minmax") for scheme in schemes])


def _digits(checkout: Path, config: Path) -> float:
    """The checkout comes first on the path, and so stands in for the installed package."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
        environment, start = os.environ | _COLD | {"PYTHONPATH": path}, time.perf_counter()
        command = [sys.executable, "-m", "qjax.cli", "run", config]
        subprocess.run(command, check=True, capture_output=True, cwd=folder, env=environment)
        return time.perf_counter() - start


def compiling() -> Iterator[Contest]:
    """`QJAX_EARLIER` may name an earlier checkout, whose config of digits both versions then run."""
    seconds, held, _ = _apart(_widths).T
    work = "ResNet-8: quantize, simulate and lower, by weight width"
    yield Contest(work, {"next": seconds[1:], "first": seconds[:1]}, [Ratio("next", "first", at_most=0.2)])
    samples = {"most": np.diff(held).max(keepdims=True), "limit": np.array([100])}
    yield Contest("the same: mappings added", samples, [Ratio("most", "limit", at_most=1)], "mappings")

    _, *columns = _apart(_recipes).T
    for unit, column in zip(("mappings", "MB"), columns, strict=True):
        samples = {"300": column[[299]], "100": column[[99]]}
        yield Contest(f"{unit}, by recipes in one process", samples, [Ratio("300", "100", at_most=1.1)], unit)

    if earlier := os.environ.get("QJAX_EARLIER"):
        checkouts = {"now": Path(__file__).parents[2], "earlier": Path(earlier).resolve()}
        config = checkouts["earlier"] / "configs" / "digits.yaml"
        rounds = np.array([[_digits(own, config) for own in checkouts.values()] for _ in range(3)])
        samples = dict(zip(checkouts, rounds.T, strict=True))
        yield Contest("qjax run digits, cold", samples, [Ratio("now", "earlier", at_most=0.5)])
