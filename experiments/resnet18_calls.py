"""Prints, as JSON, the seconds that int8 ResNet-18 takes for its first call and for later ones.

    python experiments/resnet18_calls.py BATCH ROUNDS

It uses only what release 0.1.0 had, so that `benchmark.py gpu` can run it on that too.
"""

import json
import sys
import time

import jax.numpy as jnp
import numpy as np

import qjax


def main() -> None:
    batch, rounds = map(int, sys.argv[1:])
    x = np.random.default_rng(0).uniform(0, 2, (batch, 224, 224, 3)).astype(np.float32)
    model = qjax.load("hf:timm/resnet18.a1_in1k")
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax"), x[:2]))
    images, seconds = jnp.asarray(x).block_until_ready(), []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        integer(images).block_until_ready()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"source": qjax.__file__, "seconds": seconds}))


if __name__ == "__main__":
    main()
