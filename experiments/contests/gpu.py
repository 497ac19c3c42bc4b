"""Timings on a GPU. `make gpu` checks that its results are right."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_in_turn

import qjax
from contests import Contest, Ratio
from contests.networks import RESNET18, images, lowered
from qjax.kernels.dot import by_columns, matmul

Call = Callable[[], object]
# So many calls are queued before each wait, which would otherwise be a tenth of a short kernel's time.
QUEUED = 10


def gpu() -> Iterator[Contest]:
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU.")
    yield from resnet18(batch=256)
    yield from products(size=8192)
    yield from bandwidth(values=2**28)


def time_queued(rivals: Mapping[str, Call], wait: Call = lambda: None) -> dict[str, np.ndarray]:
    """Seconds for each call. `wait` is for work that JAX does not know of."""

    def several(call: Call) -> object:
        for _ in range(QUEUED):
            result = call()
        return result, wait()

    seconds = time_in_turn({name: partial(several, call) for name, call in rivals.items()})
    return {name: taken / QUEUED for name, taken in seconds.items()}


def first_call(call: Call) -> np.ndarray:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return np.array([time.perf_counter() - start])


def resnet18(batch: int) -> Iterator[Contest]:
    model = qjax.load(RESNET18)
    x = jnp.asarray(images(model, batch))
    rivals: dict[str, Call] = {
        "int8": partial(lowered(model, np.asarray(x[:2])), x),
        "float32": partial(model, x),
        "TF32": partial(jax.default_matmul_precision("tensorfloat32")(lambda x: model(x)), x),
    }
    seconds = {name: first_call(rivals[name]) for name in ("int8", "float32")}
    yield Contest("ResNet-18, first call", seconds, [Ratio("int8", "float32")])

    ratios = [Ratio("float32", "int8"), Ratio("float32", "TF32")]
    if find_spec("torchvision"):
        import torch
        import torchvision

        torch.backends.cudnn.benchmark = True
        form = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}
        peer = torchvision.models.resnet18().eval().requires_grad_(False).to(**form)
        rivals["PyTorch float16"] = partial(peer, torch.rand(batch, 3, *x.shape[1:3]).to(**form))
        seconds = time_queued(rivals, torch.cuda.synchronize)
        ratios.append(Ratio("int8", "PyTorch float16", at_most=1))
    else:
        seconds = time_queued(rivals)
    yield Contest(f"ResNet-18, batch {batch}", seconds, ratios)


def products(size: int) -> Iterator[Contest]:
    a, b = jax.random.randint(jax.random.key(0), (2, size, size), -128, 128, jnp.int8)
    rivals = {
        "int8": partial(jax.jit(matmul), a, by_columns(b)),
        "int8 by rows": partial(jax.jit(matmul), a, b),
        "bfloat16": partial(jax.jit(jnp.matmul), a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)),
    }
    ratios = [Ratio("bfloat16", "int8", at_least=1.7), Ratio("int8 by rows", "int8")]
    yield Contest(f"{size}³ matmul", time_queued(rivals), ratios)


def bandwidth(values: int) -> Iterator[Contest]:
    x, params = jax.random.normal(jax.random.key(0), (values,)), qjax.Scheme.parse("uint8").params(-3.0, 3.5)
    seconds = time_queued({"quantize": partial(params.quantize, x), "copy": partial(jnp.copy, x)})
    moved = {"quantize": 5 * values, "copy": 8 * values}  # bytes read and written
    speeds = {name: moved[name] / 1e9 / seconds[name] for name in moved}
    yield Contest("bandwidth", speeds, [Ratio("quantize", "copy", at_least=0.7)], "GB/s")
