"""Weights in shares over two devices. JAX fixes its devices when it starts, so this runs in a child."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import qjax
from tests.decoders import texts, write_llama


@pytest.mark.long
def test_sharded_weights_give_the_codes_and_the_outputs_of_whole_ones(tmp_path):
    folder = write_llama(tmp_path, num_hidden_layers=1, hidden_size=48, intermediate_size=48)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.test_sharding", str(folder)]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)


def compare(folder):
    recipe, text = qjax.Recipe(weights="int4/group16", activations=None, ranges="minmax"), texts(2, 4)
    whole = qjax.lower(qjax.quantize(qjax.load(folder), recipe))

    def checked(model):
        sim = qjax.quantize(model, recipe)
        integer = qjax.lower(sim)
        for name, codes in whole.weights.items():
            np.testing.assert_array_equal(integer.weights[name], codes)
        for name, scale in whole.scales.items():
            np.testing.assert_array_equal(integer.scales[name], scale)
            weight = sim.params["weights"][name]
            assert [shard.data.size for shard in weight.addressable_shards] == [weight.size // 2] * 2
        return sim, integer

    with qjax.data_parallel():
        sim, _ = checked(qjax.load(folder))
    model, columns = qjax.load(folder), NamedSharding(jax.make_mesh((2,), ("a",)), PartitionSpec(None, "a"))
    params = {name: jax.device_put(x, columns) if x.ndim == 2 else x for name, x in model.params.items()}
    _, integer = checked(model.replace(params=params))
    for reading in (sim, integer):
        np.testing.assert_array_equal(reading(text), whole(text))
    split = model.replace(params=params)
    for call in (
        checked,
        lambda m: qjax.evaluate(m, text, metric="perplexity"),
        lambda m: qjax.generate(m, [1], 2),
    ):
        with jax.set_mesh(columns.mesh), pytest.raises(qjax.QjaxError, match=r"outside jax\.set_mesh"):
            call(split)

    # The second order finds the programs of the first.
    x = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    model, outputs = qjax.trace(lambda w, x: x @ w, x[:3], x), []
    for devices in (jax.devices(), jax.devices()[::-1]):
        with qjax.data_parallel(devices):
            outputs.append(np.asarray(qjax.quantize(model, qjax.Recipe(ranges="minmax"), x)(x)))
    np.testing.assert_array_equal(*outputs)


if __name__ == "__main__":
    compare(sys.argv[1])
