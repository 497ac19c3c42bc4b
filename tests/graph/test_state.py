"""State across calls: streaming, and data that comes as sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
import qjax.data
from qjax import QjaxError
from qjax.batching.sequences import batches_for

RANDOM = np.random.default_rng(0)
MINMAX = qjax.Recipe(ranges="minmax")


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def free(*shapes):
    scope = jax.export.SymbolicScope()
    return [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "float32") for s in shapes]


P = {"input": normal(4, 8) / 2, "hidden": normal(8, 8) / 4, "head": normal(8, 3), "taps": normal(3, 4, 4) / 3}
X = normal(5, 6, 4)


def cell(p, x, h):
    h = jnp.tanh(x @ p["input"] + h @ p["hidden"])
    return {"h_out": h, "scores": h @ p["head"]}


CELL = qjax.trace(cell, P, X[:, 0], normal(5, 8)).with_state({"h": "h_out"})


def by_hand(step, x=X):
    """The states that go in, and the scores."""
    states, scores = [np.zeros((len(x), 8), "f")], []
    for frame in x.swapaxes(0, 1):
        h, y = jax.tree.leaves(step(frame, states[-1]))
        states, scores = [*states, h], [*scores, y]
    return np.stack(states[:-1], 1), np.stack(scores, 1)


STATES, SCORES = by_hand(lambda x, h: cell(P, x, h))


def recurrent(p, x, state):
    state, y = lax.scan(lambda h, x: tuple(cell(p, x, h).values()), state, x.swapaxes(0, 1))
    return {"y": y.swapaxes(0, 1), "next": state}


def convolution(p, x, state):
    both = jnp.concatenate([state, x], 1)
    y = lax.conv_general_dilated(both, p["taps"], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))
    return {"y": jax.nn.relu(y), "next": both[:, -2:]}


def attention(p, x, state, pos):
    keys = x @ p["input"]
    cache = lax.dynamic_update_slice(state, keys, (0, pos, 0))
    seen = jnp.arange(6)[None] <= pos + jnp.arange(x.shape[1])[:, None]
    return {"y": jax.nn.softmax(keys @ cache.swapaxes(1, 2) / 4, where=seen[None]) @ cache, "next": cache}


@pytest.mark.long
@pytest.mark.parametrize("target", ["generic", "onnxruntime", "litert"])
@pytest.mark.parametrize(("step", "state"), [(recurrent, "8"), (convolution, "2, 4"), (attention, "6, 8")])
def test_frame_by_frame_gives_the_codes_of_the_whole_sequence(step, state, target):
    scope = jax.export.SymbolicScope(["t <= 6"] if step is attention else [])
    shapes = (jax.export.symbolic_shape(shape, scope=scope) for shape in ("b, t, 4", f"b, {state}"))
    at = {"pos": np.int32(0)} if step is attention else {}
    model = qjax.trace(step, P, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes), *at.values())
    model = model.with_state({"state": "next"})
    recipe = MINMAX.replace(target=target, preserve_type=False)
    integer = qjax.lower(qjax.quantize(model, recipe, {"x": X} | at))
    assert integer.float_ops == () or target != "generic"
    codes, grid = integer.qparams["x"].quantize(X), integer.qparams["y"]
    last, whole = integer(x=codes, **at, **integer.initial_state(5))
    frames, state = integer.stream(codes[:, :, None], *[np.arange(6)] * len(at), return_state=True)
    np.testing.assert_array_equal(frames[:, :, 0], whole)
    np.testing.assert_array_equal(state["state"], last)
    expected = step(P, X, np.zeros(last.shape, "f"), **at)["y"]
    assert np.std(grid.dequantize(whole) - expected) < 0.1 * np.std(expected)


@pytest.mark.long
def test_a_cache_goes_out_and_comes_back_on_one_grid():
    def shift(p, x, cache):
        return jnp.concatenate([cache[:, 1:], x @ p["input"]], 1)

    data = {"x": X[:, :1], "cache": normal(5, 3, 8)}
    model = qjax.trace(shift, P, *data.values()).with_state({"cache": "output"})
    grids = qjax.quantize(model, MINMAX, data).qparams
    jax.tree.map(np.testing.assert_array_equal, grids["cache"], grids["output"])
    np.testing.assert_allclose(model.stream(X[:, :, None])[:, -1], X[:, -3:] @ P["input"], atol=1e-5)


@pytest.mark.long
def test_every_reading_streams_and_is_scored_with_its_own_state():
    recipe = qjax.Recipe(ranges="minmax", weights="int4")
    data = {"x": X, "label": SCORES}
    report = qjax.compare(CELL, {"a": recipe}, calibration=X, evaluation=data, metric="mae")
    sim, integer, (row,) = report.simulated["a"], report.integer["a"], report.rows
    expected = by_hand(integer)[1]
    np.testing.assert_allclose(CELL.stream(X), SCORES, atol=1e-5)
    np.testing.assert_array_equal(sim.stream(X), expected)
    _, state = integer.stream(X[:, :3], return_state=True)
    np.testing.assert_array_equal(integer.stream(X[:, 3:], state=state), expected[:, 3:])
    error = pytest.approx(np.abs(expected - SCORES).mean(), rel=1e-5)
    assert (row["integer"], row["mismatches"], row["warnings"]) == (error, 0, [])
    assert qjax.evaluate(integer, X, "mae", reference=CELL) == error
    assert qjax.diagnose(sim, X, sensitivity=False).examples == 30


@pytest.mark.long
def test_methods_and_training_take_sequences():
    recipe = qjax.Recipe(ranges="minmax", methods=["bias_correction"], train={"steps": 2})
    assert np.std(qjax.quantize(CELL, recipe, X).stream(X) - SCORES) < 0.05 * SCORES.std()


FRAMES = list(X.swapaxes(0, 1))
FORMS = {
    "explicit": lambda: [(x, h) for x, h in zip(FRAMES, STATES.swapaxes(0, 1), strict=True)],
    "steps": lambda: X,
    "batches of sequences": lambda: iter([X[:3], X[3:]]),
    "list": lambda: FRAMES,
    "iterator": lambda: ({"x": x} for x in FRAMES),
    "lists": lambda: [[x[:3] for x in FRAMES], [x[3:] for x in FRAMES]],
}


def states(batches):
    return np.sort(np.concatenate([batch.inputs["h"][: batch.size] for batch in batches]), axis=0)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_sequences_gives_the_states_of_a_loop(form):
    batches = batches_for(CELL, FORMS[form](), "data")
    np.testing.assert_allclose(states(batches), np.sort(STATES.reshape(-1, 8), axis=0), atol=1e-5)


def test_a_file_of_sequences(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=SCORES.argmax(-1))
    assert qjax.evaluate(CELL, qjax.data.load(tmp_path / "d.npz", inputs=CELL)) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X[:, 0], "has no steps.*a list of such lists"),
        (X[..., :3], "must have the shape.*a list of such lists"),
        ([X[:, 0], X[:2, 1]], "Call 1 differs"),
        ({"x": X, "label": np.zeros(5, int)}, "one number of steps"),
    ],
)
def test_other_data_is_refused(data, message):
    with pytest.raises(QjaxError, match=message):
        qjax.quantize(CELL, MINMAX, data)


@pytest.mark.long
def test_a_growing_cache_starts_empty_and_cannot_be_streamed():
    def grow(_, x, past):
        present = jnp.concatenate([past, x], 1)
        return {"total": present.sum(1), "present": present}

    model = qjax.trace(grow, None, *free("b, 1, 4", "b, p, 4")).with_state({"past": "present"})
    x = X[:, :3, None]
    assert model.initial_state(2)["past"].shape == (2, 0, 4)
    integer = qjax.lower(qjax.quantize(model, MINMAX, x))
    assert qjax.evaluate(integer, {"x": x, "label": X[:, :3].cumsum(1)}, "mae") < 0.03
    with pytest.raises(QjaxError, match="stream needs one that stays"):
        model.stream(x)


def test_a_stream_names_the_state_that_is_missing():
    x = np.ones((2, 5, 3), "f")
    model = qjax.trace(lambda _, x, a, b: (x + b, a * 2), None, *[x[:, 0]] * 3)
    with pytest.raises(QjaxError, match=r"lacks \['b'\]"):
        model.with_state({"a": "output_0", "b": "output_1"}).stream(x, state={"a": x[:, 0]})
