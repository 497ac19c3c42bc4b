"""Models can be copied, and sent to other processes."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.targets import get_target
from tests.small_models import perceptron


@pytest.mark.long
def test_each_reading_survives_pickling_with_its_target():
    model, data = perceptron()
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax", target="litert"), data)
    for reading in (model, sim, qjax.lower(sim)):
        again = pickle.loads(pickle.dumps(reading))
        np.testing.assert_array_equal(again(data["x"]), reading(data["x"]))
    assert again.plan.target is get_target("litert")


def test_a_target_of_one_s_own_is_not_mistaken_for_the_one_of_its_name():
    own = dataclasses.replace(get_target("generic"), unrestricted=False)
    assert not pickle.loads(pickle.dumps(own)).unrestricted


@pytest.mark.long
def test_a_hash_does_not_travel_to_another_process():
    graph = perceptron()[0].graph
    check = "import pickle, sys; g = pickle.load(sys.stdin.buffer); assert g.replace() in {g}"
    assert hash(graph)
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run([sys.executable, "-c", check], input=pickle.dumps(graph), env=environment, check=True)


def test_a_model_with_an_opaque_node_can_be_copied():
    x = np.float32([[3, 1, 2]])
    model = qjax.trace(lambda _, x: jnp.sort(x), None, x)
    assert [node.op.kind for node in model.graph.nodes] == ["opaque"]
    assert copy.deepcopy(model)(x).tolist() == [[1, 2, 3]]
