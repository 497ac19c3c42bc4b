"""Timings on a GPU, of results that equal the CPU's. `make gpu` checks many more."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_in_turn

import qjax
from contests import Contest, Ratio
from contests.networks import RESNET18, images, lowered
from qjax.kernels.dot import BFLOAT16, matmul
from qjax.kernels.tensor_cores import by_columns

Call = Callable[[], object]

ROOT = Path(__file__).parents[2]
BASELINE = "fdd346e"


def gpu() -> Iterator[Contest]:
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU.")
    yield from on_default_device(batch=256, matrix=8192, values=2**28, rounds=15, queued=10)


def on_default_device(batch: int, matrix: int, values: int, rounds: int, queued: int) -> Iterator[Contest]:
    """`queued` calls go before each wait, which would otherwise be a tenth of a short kernel's time."""

    def timed(rivals: Mapping[str, Call], wait: Call = lambda: None) -> dict[str, np.ndarray]:
        def several(call: Call) -> object:
            for _ in range(queued):
                result = call()
            return result, wait()

        seconds = time_in_turn({name: partial(several, call) for name, call in rivals.items()}, rounds)
        return {name: taken / queued for name, taken in seconds.items()}

    yield from products(matrix, timed)
    yield from bandwidth(values, timed)
    yield from resnet18(batch, timed)
    yield from against_baseline(batch, rounds)


def require_equal(work: str, found: Any, expected: Any) -> None:
    """A constant output would be equal for no good reason."""
    if not np.array_equal(found, expected) or len(np.unique(expected)) < 2:
        sys.exit(f"{work} does not give the CPU's integers, so its time would mean nothing.")
    print(f"{work} gives the CPU's integers.", flush=True)


def products(size: int, timed: Callable[..., Any]) -> Iterator[Contest]:
    a, b = jax.random.randint(jax.random.key(0), (2, size, size), -128, 128, jnp.int8)
    rivals = {
        "int8": partial(jax.jit(matmul), a, by_columns(b)),
        "int8 by rows": partial(jax.jit(matmul), a, b),
        "bfloat16": partial(jax.jit(jnp.matmul), a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)),
    }
    work, rows = f"{size}³ matmul", slice(None, None, 61)
    require_equal(work, rivals["int8"]()[rows], np.asarray(a[rows], np.float64) @ np.asarray(b, np.float64))
    yield Contest(
        work, timed(rivals), [Ratio("bfloat16", "int8", at_least=1.7), Ratio("int8 by rows", "int8")]
    )


def bandwidth(values: int, timed: Callable[..., Any]) -> Iterator[Contest]:
    x, params = jax.random.normal(jax.random.key(0), (values,)), qjax.Scheme.parse("uint8").params(-3.0, 3.5)
    seconds = timed({"quantize": partial(params.quantize, x), "copy": partial(jnp.copy, x)})
    moved = {"quantize": 5 * values, "copy": 8 * values}  # bytes read and written
    speeds = {name: moved[name] / 1e9 / seconds[name] for name in moved}
    yield Contest("bandwidth", speeds, [Ratio("quantize", "copy", at_least=0.7)], "GB/s")


def resnet18(batch: int, timed: Callable[..., Any]) -> Iterator[Contest]:
    model, work = qjax.load(RESNET18), f"ResNet-18, batch {batch}"
    integer, x = lowered(model, (host := images(model, batch))[:2]), jnp.asarray(host)
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        expected = np.asarray(jax.device_put(integer, cpu)(host))
    require_equal(work, integer(x), expected)

    rivals: dict[str, Call] = {"int8": partial(integer, x)}
    for name, precision in {"float32": "highest", "TF32": "tensorfloat32", "bfloat16": BFLOAT16}.items():
        rivals[name] = partial(jax.default_matmul_precision(precision)(model.__call__), x)
    ratios = [Ratio("float32", name) for name in ("int8", "TF32", "bfloat16")]
    if not find_spec("torchvision"):
        print("PyTorch is left out: install torchvision.", flush=True)
        yield Contest(work, timed(rivals), ratios)
        return
    import torch
    import torchvision

    torch.backends.cudnn.benchmark = True
    place = "cuda" if jax.default_backend() == "gpu" else "cpu"
    form = {"device": place, "dtype": torch.float16, "memory_format": torch.channels_last}
    peer = torchvision.models.resnet18().eval().requires_grad_(False).to(**form)
    rivals["PyTorch float16"] = partial(peer, torch.from_numpy(host).permute(0, 3, 1, 2).to(**form))
    ratios.append(Ratio("int8", "PyTorch float16", at_most=1))
    yield Contest(work, timed(rivals, getattr(torch, place).synchronize), ratios)


def against_baseline(batch: int, rounds: int) -> Iterator[Contest]:
    """Each commit runs in a process of its own, with no cache of compilations."""

    def calls(source: Path) -> np.ndarray:
        command = [sys.executable, str(ROOT / "experiments/resnet18_calls.py"), str(batch), str(rounds)]
        settings = os.environ | {"PYTHONPATH": str(source), "JAX_ENABLE_COMPILATION_CACHE": "false"}
        found = json.loads(subprocess.run(command, env=settings, check=True, stdout=subprocess.PIPE).stdout)
        assert Path(found["source"]).is_relative_to(source), found["source"]
        return np.array(found["seconds"])

    archive = subprocess.run(["git", "archive", BASELINE, "qjax"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        print(f"Commit {BASELINE} is left out: run this in a clone with its history.", flush=True)
        return
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        seconds = {"int8": calls(ROOT), BASELINE: calls(Path(folder))}
    first, later = ({name: own[part] for name, own in seconds.items()} for part in (slice(1), slice(1, None)))
    yield Contest(f"ResNet-18, batch {batch}", later, [Ratio("int8", BASELINE, at_most=0.6)])
    yield Contest("ResNet-18, first call", first, [Ratio("int8", BASELINE)])
