"""The promise: simulation, integer model and an independent twin give the same codes."""

import os

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qjax
from qjax import Recipe, Scheme
from tests.jaxprs import float_primitives
from tests.random_graphs import LAYERS, random_model
from tests.twin import Twin

EXAMPLES = int(os.environ.get("QJAX_EXAMPLES", 4))
ROUNDINGS = ["half_even", "half_away", "half_up", "floor", "toward_zero", "stochastic"]


def random_scheme(rng, granularities):
    granularity = rng.choice(granularities).item()
    return Scheme(
        bits=rng.choice([2, 3, 4, 6, 8, 8, 8, 11, 16, 16]).item(),
        granularity=granularity,
        group_size=2 if granularity == "group" else None,
        rounding=rng.choice(ROUNDINGS).item(),
        power_of_two=bool(rng.random() < 0.3),
        **{field: bool(rng.random() < 0.5) for field in ("signed", "symmetric", "narrow")},
    )


def check_all_agree(model, recipe, inputs):
    # Calibrating on narrower data makes the tested inputs saturate here and there.
    sim = qjax.quantize(model, recipe, {name: 0.8 * x for name, x in inputs.items()})
    integer, qparams = qjax.lower(sim), sim.qparams
    expected = Twin(sim).run(inputs)
    input_codes = {name: expected[name].astype(qparams[name].scheme.dtype) for name in inputs}
    codes, simulated = integer.capture_codes(input_codes), sim.capture(inputs)

    assert integer.float_ops == ()
    assert codes.keys() == expected.keys() == simulated.keys()
    for name, wanted in expected.items():
        steps = wanted.astype(np.float32) - np.asarray(qparams[name].zero_point)
        np.testing.assert_array_equal(codes[name], wanted, err_msg=name)
        np.testing.assert_array_equal(simulated[name], steps * np.asarray(qparams[name].scale), err_msg=name)
    assert float_primitives(integer.run_codes, input_codes) == set()
    return sim, integer, [simulated[name] for name in sim.outputs]


@settings(max_examples=EXAMPLES)
@given(st.integers(0, 2**32))
def test_random_graphs_and_schemes(seed):
    rng = np.random.default_rng(seed)
    model, inputs = random_model(seed)
    recipe = Recipe(
        weights=random_scheme(rng, ["tensor", "channel", "channel", "group"]),
        activations=random_scheme(rng, ["tensor"]),
        ranges="minmax",
        fuse_activations=bool(rng.random() < 0.7),
        fold_batch_norm=bool(rng.random() < 0.5),
    )
    sim, integer, expected = check_all_agree(model, recipe, inputs)
    # Closed over, the models are constants that XLA would like to fold.
    for outputs in jax.jit(lambda inputs: (sim(inputs), integer(inputs)))(inputs):
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(outputs), expected)


@pytest.mark.parametrize("activations", ["uint8", "int16"])
def test_every_layer_in_one_graph(activations):
    model, inputs = random_model(1, depth=len(LAYERS))
    *_, outputs = check_all_agree(model, Recipe(activations=activations, ranges="minmax"), inputs)
    assert len(np.unique(outputs[0])) > 4


@pytest.mark.long
def test_op_by_op_as_an_argument_under_vmap_and_under_grad():
    model, inputs = random_model(3, layers=("conv", "activation", "add"), depth=3)
    sim, integer, expected = check_all_agree(model, Recipe(ranges="minmax"), inputs)
    with jax.disable_jit():
        results = [sim(inputs), integer(inputs)]
    results += jax.jit(lambda a, b: [a(inputs), b(inputs)])(sim, integer)
    results.append(jax.tree.map(lambda y: y[0], jax.vmap(integer)(jax.tree.map(lambda x: x[None], inputs))))
    results.append(jax.vjp(lambda params: sim.apply(params, inputs), sim.params)[0])
    for outputs in results:
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(outputs), expected)


def test_the_float_check_sees_a_float_node():
    model, inputs = random_model(3, layers=("conv", "activation"), depth=2)
    recipe = Recipe(ranges="minmax", overrides={"conv": {"weights": None}})
    integer = qjax.lower(qjax.quantize(model, recipe, inputs))
    codes = {name: integer.qparams[name].quantize(x) for name, x in inputs.items()}
    assert integer.float_ops == ("conv",)
    assert "mul" in float_primitives(integer.run_codes, codes)
