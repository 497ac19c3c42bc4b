"""`lax.scan` as a loop in the graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax

RANDOM = np.random.default_rng(0)
MINMAX = qjax.Recipe(ranges="minmax")


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


P = {"input": {"kernel": normal(4, 16) / 2}, "hidden": {"kernel": normal(16, 16) / 6}}


def cell(p, h, x):
    return jnp.tanh(x @ p["input"]["kernel"] + h @ p["hidden"]["kernel"])


def rnn(p, x, reverse=False):
    def step(h, x):
        return cell(p, h, x), 2 * h[:, :3]

    last, series = lax.scan(step, jnp.zeros((x.shape[0], 16)), x.swapaxes(0, 1), reverse=reverse)
    return last, series.swapaxes(0, 1)


def nested(p, x):
    def outer(h, x):
        h = lax.scan(lambda h, _: (cell(p, h, x), None), h, length=3)[0]
        return h, h.sum(-1)

    return lax.scan(outer, jnp.ones((x.shape[0], 16)), x.swapaxes(0, 1))[1].T


def delay_line(p, x):
    """Carries that only move, a counter, a constant that is fed back, and a result that never changes."""

    def step(carry, frame):
        a, b, count, flag = carry
        return (b, frame, count + 1, 0.5), (jnp.where(count > 1, a, frame) * flag, x[:, 0])

    (a, *_), (y, same) = lax.scan(step, (x[:, 0], x[:, 1], 0, 1.0), x.swapaxes(0, 1))
    return a, (y + same).swapaxes(0, 1)


FUNCTIONS = {
    "forward": rnn,
    "reverse": lambda p, x: rnn(p, x, True),
    "nested": nested,
    "delay": delay_line,
    "fori": lambda p, x: lax.fori_loop(
        0, 5, lambda i, h: cell(p, h, jnp.asarray(x)[:, i]), x[:, 0] @ p["input"]["kernel"]
    ),
    "map": lambda p, x: lax.map(lambda row: jnp.tanh(row @ p["input"]["kernel"]), x),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_loop_is_traced_quantized_and_stored(name, tmp_path):
    x = normal(8, 6, 4)
    model = qjax.trace(FUNCTIONS[name], P, x[:2])
    assert "scan" in {node.op.kind for node in model.graph.nodes}
    sim = qjax.quantize(model, MINMAX, x)
    qjax.save(qjax.lower(sim), tmp_path / "m.safetensors")
    integer = qjax.load(tmp_path / "m.safetensors")
    assert integer.float_ops == ()
    results = map(jax.tree.leaves, (FUNCTIONS[name](P, x), model(x), sim(x), integer(x)))
    for expected, traced, simulated, lowered in zip(*results, strict=True):
        np.testing.assert_allclose(traced, expected, atol=1e-5)
        np.testing.assert_array_equal(simulated, lowered)
        assert np.std(lowered - expected) < 0.1 * np.std(expected)


@pytest.mark.long
def test_a_loop_of_any_length_has_the_same_nodes_and_bytes():
    integers = []
    for steps in (10, 300):
        x = normal(4, steps, 4)
        sim = qjax.quantize(qjax.trace(rnn, P, x), MINMAX, x)
        integers.append(qjax.lower(sim))
        jax.tree.map(np.testing.assert_array_equal, sim(x), integers[-1](x))
    short, long = integers
    assert short.nodes == long.nodes and short.nbytes == long.nbytes and long.float_ops == ()
    assert {"input", "hidden"} <= set(long.nodes)


@pytest.mark.long
def test_a_loop_gives_the_codes_of_a_numpy_loop_over_its_cell():
    """The cell is quantized on its own with the loop's ranges, and its codes are fed back by hand."""
    x = normal(4, 20, 4)
    looped = qjax.lower(qjax.quantize(qjax.trace(lambda p, x: rnn(p, x)[0], P, x), MINMAX, x))
    single, grids = qjax.trace(cell, P, normal(4, 16), x[:, 0]), looped.qparams
    names = {"h": "tanh", "output": "tanh", "x": "x", "input": "input", "hidden": "hidden", "add": "add"}
    ranges = {name: grids[theirs] for name, theirs in names.items()}
    ranges |= {name: grids[name] for name in single.params}
    step = qjax.lower(qjax.quantize(single, qjax.Recipe(ranges=lambda task: ranges)))
    codes, h = np.asarray(grids["x"].quantize(x)), grids["tanh"].quantize(np.zeros((4, 16), "f"))
    for t in range(20):
        h = step.run_codes(h, codes[:, t])
    np.testing.assert_array_equal(looped.run_codes(codes), h)


def test_a_free_length_and_time_major_inputs():
    def time_major(p, xs):
        return lax.scan(lambda h, x: (cell(p, h, x),) * 2, jnp.zeros((xs.shape[1], 16)), xs)[1]

    model = qjax.trace(time_major, P, normal(5, 2, 4))
    assert model.graph.batch_axis("xs") == model.graph.batch_axis("output") == 1
    xs = normal(9, 3, 4)
    np.testing.assert_allclose(model(xs), time_major(P, xs), atol=1e-5)


@pytest.mark.long
def test_gradients_pass_through_a_loop():
    x = normal(8, 6, 4)
    sim = qjax.quantize(qjax.trace(lambda p, x: rnn(p, x)[0], P, x), MINMAX, x)
    found = jax.grad(lambda params: sim.apply(params, x).sum())(sim.params)["weights"]["hidden/kernel"]
    expected = jax.grad(lambda p: rnn(p, x)[0].sum())(P)["hidden"]["kernel"]
    assert np.std(found - expected) < 0.1 * np.std(expected)


def test_stacked_layers_keep_names_that_overrides_match():
    def stack(p, x):
        return lax.scan(
            lambda h, layer: (jnp.tanh(h @ layer["mix"]["kernel"] + layer["mix"]["bias"][None]), None),
            x,
            p["blocks"],
        )[0]

    p, x = {"blocks": {"mix": {"kernel": normal(3, 8, 8), "bias": normal(3, 8)}}}, normal(16, 8)
    model = qjax.trace(stack, p, x)
    assert [name for name in model.nodes if "mix" in name] == [f"blocks/mix/step_{i}" for i in range(3)]
    sim = qjax.quantize(model, MINMAX.replace(overrides={"blocks/mix/step_1": {"weights": "int6"}}), x)
    assert [sim.qparams[f"blocks/mix/kernel:{i}"].scheme.bits for i in range(3)] == [8, 6, 8]


def test_the_first_of_stacked_layers_keeps_its_step_under_a_modules_scope():
    def block(h, p):
        with jax.named_scope("Block"), jax.named_scope("mix"):
            return jnp.tanh(h @ p["mix"]["kernel"]), None

    params, x = {"mix": {"kernel": np.ones((2, 3, 3), "f")}}, np.ones((2, 3), "f")
    model = qjax.trace(lambda p, x: jax.lax.scan(block, x, p)[0], params, x)
    assert {"mix/step_0", "mix/step_1"} <= set(model.nodes)
