"""Range passes, methods and diagnosis on layers in a loop, and on a model with state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax.batching.batches import Batches
from qjax.methods.blocks import layers
from qjax.methods.channels import find_links
from qjax.methods.walk import BlockWalk
from qjax.pipeline import prepare
from qjax.ranges.fisher import influence

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 5, 4)).astype("f")
SHAPES = {"i": (4, 8), "h": (8, 8), "o": (8, 3)}
P = {name: RANDOM.normal(size=shape).astype("f") / 3 for name, shape in SHAPES.items()}
COARSE = qjax.Recipe(weights="int3", activations=None, ranges="minmax")


def run(step, x, width):
    return lax.scan(lambda h, x: (step(h, x), None), jnp.zeros((x.shape[0], width)), x.swapaxes(0, 1))[0]


def rnn(p, x):
    return run(lambda h, x: jnp.tanh(x @ p["i"] + h @ p["h"]), x, 8) @ p["o"]


@pytest.fixture(scope="module")
def model():
    return qjax.trace(rnn, P, X[:2])


def error(sim):
    weights = sim.params["weights"]
    rounded = {name: sim.params["ranges"][name].fake_quantize(weights[name]) for name in P}
    return np.std(rnn(rounded, X) - rnn(P, X))


@pytest.mark.long
@pytest.mark.parametrize("method", ["gptq", {"adaround": {"steps": 200}}], ids=["gptq", "adaround"])
def test_rounding_methods_repair_the_layers_of_a_loop(model, method):
    nearest, better = (qjax.quantize(model, COARSE.replace(methods=m), X) for m in ([], [method]))
    assert error(better) < 0.85 * error(nearest)
    assert all(np.any(better.params["weights"][name] != P[name]) for name in P)


def test_a_walk_sees_a_layers_input_at_every_step(model):
    task = prepare(model, COARSE).replace(calibration=Batches(model.graph, X))
    walk = BlockWalk(task.simulate({}), task, samples=512)
    layer = next(walk.layers([node for node in layers(walk.graph) if "h" in node.inputs], "Walking"))
    states = [np.zeros((len(X), 8), "f")]
    for x in X.swapaxes(0, 1)[:-1]:
        states.append(np.tanh(x @ P["i"] + states[-1] @ P["h"]))
    ((exact, _, _),) = walk.inputs(layer)
    np.testing.assert_allclose(exact.reshape(len(X), 5, 8), np.stack(states, 1), atol=1e-5)


@pytest.mark.long
def test_each_step_has_its_own_influence():
    model = qjax.trace(lambda _, x: run(lambda h, x: h / 2 + x, x, 4), {}, X[:2])
    (name,) = (node.output for node in model.graph.nodes if node.op.kind == "add")
    _, weights = influence(model, [name], {"x": X}, jax.random.key(0), model.outputs)[name]
    by_step = np.asarray(weights).mean(axis=(0, 2, 3))
    np.testing.assert_allclose(by_step / by_step[-1], 4.0 ** np.arange(-4, 1), rtol=1e-5)


def test_static_ranges_follow_what_is_fed_back():
    recipe = qjax.Recipe(ranges="static", input_ranges={"x": (-1, 1)})
    looped = qjax.trace(lambda _, x: x[:, 0] * run(lambda h, _: h / 2 + 1, x, 4), {}, X[:2])
    task = prepare(looped, recipe)
    with pytest.warns(qjax.QjaxWarning, match="default"):
        assert recipe.ranges(task)["carry"] == pytest.approx((0, 2 - 2**-3))
    for slope in (0.5, 2):
        cell = qjax.trace(
            lambda _, x, h, slope=slope: (x, (h + 1) * slope / 2 + h / 4), {}, X[:2, 0], X[:2, 0]
        )
        task = prepare(cell.with_state({"h": cell.outputs[1]}), recipe)
        if slope < 1:
            assert recipe.ranges(task)["h"] == pytest.approx((0, 0.5), abs=1e-3)
        else:
            with pytest.warns(qjax.QjaxWarning, match=r"\['h'\] still grow"):
                recipe.ranges(task)


def test_propagated_ranges_hold_the_values_of_a_loop(model):
    recipe = qjax.Recipe(ranges="propagate", input_ranges={"x": (-4, 4)})
    ranges, values = recipe.ranges(prepare(model, recipe)), model.capture(X)
    for name in ("h/dense", "add", "carry"):
        assert np.max(values[name]) <= ranges[name][1] < 6 * np.max(values[name])


def test_only_what_is_not_fed_back_is_rescaled():
    def network(p, x):
        return run(lambda h, x: jax.nn.relu(x + h @ p["h"]), jax.nn.relu(x @ p["i"]), 8) @ p["o"]

    def feedforward(p, x):
        return run(lambda h, x: h + x @ p["h"], jax.nn.relu(x @ p["i"]), 8)

    assert find_links(qjax.trace(network, P, X[:2])) == []
    (link,) = find_links(qjax.trace(feedforward, P, X[:2]))
    assert [node.inputs[1] for node in link.producers + link.consumers] == ["i", "h"]


@pytest.mark.long
def test_a_carry_is_diagnosed_and_repaired_by_the_name_it_was_given(model):
    with pytest.warns(qjax.QjaxWarning, match=r"layer 'tanh'.*tensor_ranges=\{'carry': \[-"):
        sim = qjax.quantize(model, qjax.Recipe(ranges="minmax", tensor_ranges={"carry": (-900, 900)}), X)
    found = qjax.diagnose(sim, X, sensitivity=False)
    assert found.tensors.local_sqnr.idxmin() == "tanh"


def test_an_override_of_a_carry_reaches_what_is_fed_back(model):
    plan = prepare(model, qjax.Recipe(overrides={"carry": {"activations": "int16"}})).plan
    assert plan.scheme("carry").bits == plan.scheme("tanh").bits == 16


@pytest.mark.long
def test_stochastic_rounding_draws_anew_at_each_step():
    def repeated(_, x):
        return lax.scan(lambda _, x: (None, jnp.sin(x)), None, jnp.broadcast_to(x, (2, *x.shape)))[
            1
        ].swapaxes(0, 1)

    recipe = qjax.Recipe(ranges="minmax", overrides={"sin": {"activations": "uint8/stochastic"}})
    sim = qjax.quantize(qjax.trace(repeated, {}, X[:2]), recipe, X)
    y = sim.apply(sim.params, X, key=jax.random.key(0))
    assert 0.1 < np.mean(y[:, 0] != y[:, 1]) < 0.6
