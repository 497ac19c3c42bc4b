"""Nodes that stay in float give the same bits in both readings, with XLA's optimizations on.

Nothing but the barriers around such a node makes XLA compile it alike in two programs.
"""

import jax
import numpy as np
import pytest

import qjax
from qjax import Recipe
from tests.transformers import sentences, text_model
from tests.twin.graphs import FLOAT_LAYERS, branching_model, unfused_recipe

IN_FLOAT = {"weights": None, "activations": None}


def check_same_bits(sim, inputs):
    """Returns the kinds of the nodes in float, and of those on codes."""
    assert not jax.config.read("jax_disable_most_optimizations")
    integer = qjax.lower(sim)
    # Closed over, the weights and scales are constants, which XLA would fold into the float arithmetic.
    readings = sim, integer, jax.jit(lambda inputs: integer(inputs))
    results = (jax.tree.leaves(reading(inputs)) for reading in readings)
    for name, simulated, *executed in zip(sim.outputs, *results, strict=True):
        assert np.isfinite(simulated).all() and len(np.unique(simulated)) > 2, name
        np.testing.assert_array_equal(executed, [simulated] * 2, err_msg=name)
    kinds = {node.name: node.op.kind for node in sim.graph.live_nodes}
    return ({kinds[name] for name in names} for names in (integer.float_ops, sim.plan.integer_nodes))


@pytest.mark.long
@pytest.mark.parametrize(
    "layers",
    [
        ("conv", "depthwise", "transposed", "dense", "matmul", "batch_norm", "multiply", "add", "divide"),
        ("layer_norm", "rms_norm", "masked_softmax", "activation", "average_pool", "linear", "sum", "prelu"),
        FLOAT_LAYERS,
    ],
    ids=["products", "norms and functions", "without an integer form"],
)
def test_float_nodes_between_integer_ones(seed, layers):
    """Each result is also an output as it is, since rounding it to a code would hide its last bits."""
    model, inputs = branching_model(seed, layers, fenced=True)
    own = {node.name: node.op.kind for node in model.graph.live_nodes if not node.name.startswith("fence")}
    overrides = dict.fromkeys(own, IN_FLOAT)
    recipe = unfused_recipe(inputs, activations="int16", select={"kinds": ["add"]}, overrides=overrides)
    in_float, on_codes = check_same_bits(qjax.quantize(model, recipe), inputs)
    assert in_float >= set(own.values()) and "add" in on_codes


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"weights": "int4/group2"}, {"weights": "nf4"}),
        ({"product_inputs": "uint8/token"}, {"product_inputs": "int8/group2"}),
    ],
    ids=["weight-only", "dynamic"],
)
def test_quantized_weights_among_float_activations(seed, first, second):
    model, inputs = branching_model(seed, ("dense", "dense", "depthwise", "multiply", "activation"))
    recipe = unfused_recipe(inputs, activations=None, overrides={"dense": first, "dense_1": second})
    in_float, on_codes = check_same_bits(sim := qjax.quantize(model, recipe), inputs)
    assert {"dense", "conv"} <= in_float and not on_codes
    assert len(sim.plan.dynamic) == 2 * ("product_inputs" in first)


@pytest.mark.long
def test_the_w8a8_preset_runs_only_a_transformer_s_products_on_codes(seed):
    model, data = text_model(), sentences(seed=seed)
    sim = qjax.quantize(model, Recipe.preset("transformer-w8a8"), data)
    in_float, _ = check_same_bits(sim, data)
    assert {"layer_norm", "softmax", "elementwise"} <= in_float and not {"dense", "matmul"} & in_float
    assert qjax.evaluate(sim, data, "sqnr", reference=model) > 22
