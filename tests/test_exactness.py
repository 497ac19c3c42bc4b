"""The promise: simulation, integer model and an independent twin give the same codes."""

import os
import zlib

import jax
import numpy as np
import pytest

import qjax
from qjax import Recipe
from qjax.graph.op import OPS, FloatOp
from qjax.graph.target import Site
from qjax.ops import elementwise, layer_norm, pooling
from qjax.pipeline import prepare
from tests.jaxprs import float_primitives
from tests.random_graphs import random_model
from tests.twin import Twin, differing_nodes, functions
from tests.twin.graphs import INTEGER_LAYERS, ROUNDINGS, branching_model, random_recipe, unfused_recipe

# The layers are shuffled and dealt to this many graphs, again and again.
HANDS = 4
EXAMPLES = max(int(os.environ.get("QJAX_EXAMPLES", HANDS)), HANDS)


def dealt(index):
    """A model, a recipe and inputs."""
    deal, hand = divmod(index, HANDS)
    layers = np.random.default_rng(deal).permutation(INTEGER_LAYERS)[hand::HANDS]
    model, inputs = branching_model(seed := zlib.crc32(b"graph %d" % index), layers)
    return model, random_recipe(seed, model, inputs), inputs


def run_on_codes(sim, integer, inputs):
    """The inputs as the twin quantizes them, and every tensor that the integer model makes of those."""
    twin, qparams = Twin(sim), sim.qparams
    codes = {
        name: twin.quantize(name, x).astype(qparams[name].scheme.dtype) if name in qparams else x
        for name, x in inputs.items()
    }
    return codes, integer.capture_codes(codes)


def check_all_agree(sim, inputs):
    """Returns the integer model and the outputs."""
    integer = qjax.lower(sim)
    input_codes, stored = run_on_codes(sim, integer, inputs)
    assert integer.float_ops == ()
    assert float_primitives(integer.run_codes, input_codes) == set()
    assert differing_nodes(sim, stored) == []

    twin, simulated = Twin(sim, stored), sim.capture(inputs)
    assert simulated.keys() == stored.keys()
    for name, values in simulated.items():
        expected = twin.real(name) if name in twin.qparams else stored[name]
        np.testing.assert_array_equal(values, expected, err_msg=name)
    varied = [len(np.unique(values)) > 2 for values in stored.values()]
    assert np.mean(varied) > 0.6, "constant tensors would agree whatever the arithmetic"
    return integer, [simulated[name] for name in sim.outputs]


@pytest.mark.parametrize("index", range(EXAMPLES))
def test_random_graphs_with_random_schemes_for_each_node(index):
    model, recipe, inputs = dealt(index)
    check_all_agree(qjax.quantize(model, recipe), inputs)


def test_every_integer_form_has_a_twin_and_a_graph_that_reaches_it():
    ours = {kind: op for kind, op in OPS.items() if op.__module__.startswith("qjax.")}
    with_form = {kind for kind, op in ours.items() if op.supports is not FloatOp.supports}
    # These only pass codes on. The tests of loops and of derivatives cover them.
    with_form -= {"carry", "last", "stacked", "stop_gradient", "custom_gradient"}
    assert with_form - vars(Twin).keys() == set(), "Add a method to tests/twin/forms.py."
    assert elementwise.FUNCTIONS.keys() - {"stop_gradient"} == functions.FUNCTIONS.keys()

    plans = [prepare(*dealt(index)[:2]).plan for index in range(HANDS)]
    reached = {node.op.kind for plan in plans for node in plan.graph.nodes if node.name in plan.integer_nodes}
    assert reached == with_form, "Add a layer to tests/twin/graphs.py."
    schemes = [scheme for plan in plans for scheme in plan.schemes.values()]
    assert {scheme.granularity for scheme in schemes} == {"tensor", "channel", "group"}
    assert {scheme.rounding for scheme in schemes} == set(ROUNDINGS)


@pytest.mark.long
def test_the_twin_names_just_the_ops_that_are_broken(seed, monkeypatch):
    """Simulation and integer model share these faults, so they would still agree with each other."""
    exact_sum = pooling.Sum.accumulate
    monkeypatch.setattr(pooling.Sum, "accumulate", lambda *arguments: exact_sum(*arguments) + 1)
    monkeypatch.setattr(Site, "rounding", property(lambda s: "floor" if s.name == "prelu" else "half_even"))
    monkeypatch.setattr(layer_norm, "_NEWTON_STEPS", 2)
    model, inputs = branching_model(seed, ("sum", "prelu", "rms_norm", "maximum"))
    sim = qjax.quantize(model, unfused_recipe(inputs, activations="int16"))
    _, stored = run_on_codes(sim, qjax.lower(sim), inputs)
    assert sorted(differing_nodes(sim, stored)) == ["prelu", "rms_norm", "sum"]


@pytest.mark.long
@pytest.mark.parametrize("activations", ["uint8/pow2", "int16"])
def test_a_calibrated_chain_with_folding_and_fusion_also_as_a_constant(seed, activations):
    """With scales that are powers of two, many results are ties."""
    model, inputs = random_model(seed, layers=("conv", "batch_norm", "relu", "activation", "add"), depth=5)
    narrower = {name: 0.8 * x for name, x in inputs.items()}
    sim = qjax.quantize(model, Recipe(activations=activations, ranges="minmax"), narrower)
    integer, expected = check_all_agree(sim, inputs)
    # Closed over, the models are constants that XLA would like to fold.
    for outputs in jax.jit(lambda inputs: (sim(inputs), integer(inputs)))(inputs):
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(outputs), expected)


@pytest.mark.long
def test_op_by_op_as_an_argument_under_vmap_and_under_grad(seed):
    model, inputs = random_model(seed, layers=("conv", "activation", "add"), depth=3)
    sim = qjax.quantize(model, Recipe(ranges="minmax"), inputs)
    integer, expected = check_all_agree(sim, inputs)
    with jax.disable_jit():
        results = [sim(inputs), integer(inputs)]
    results += jax.jit(lambda a, b: [a(inputs), b(inputs)])(sim, integer)
    results.append(jax.tree.map(lambda y: y[0], jax.vmap(integer)(jax.tree.map(lambda x: x[None], inputs))))
    results.append(jax.vjp(lambda params: sim.apply(params, inputs), sim.params)[0])
    for outputs in results:
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(outputs), expected)


def test_the_float_check_sees_a_float_node(seed):
    model, inputs = branching_model(seed, ("dense",))
    integer = qjax.lower(qjax.quantize(model, unfused_recipe(inputs, weights=None)))
    codes = {name: np.zeros(x.shape, np.uint8) for name, x in inputs.items()}
    assert integer.float_ops == ("dense",)
    assert "dot_general" in float_primitives(integer.run_codes, codes)
