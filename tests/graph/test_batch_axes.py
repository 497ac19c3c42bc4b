"""Data for models whose batch is on another axis, in some inputs only, or nowhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
import qjax.data
from qjax import QjaxError
from qjax.batching.batches import Batches
from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.graph.graph import Graph, Input
from qjax.pipeline import prepare
from qjax.ranges.statistics import collect
from qjax.readings.reading import compute
from qjax.training.losses import objective
from qjax.training.settings import Learning

RANDOM = np.random.default_rng(0)
MINMAX = qjax.Recipe(ranges="minmax")


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def free(shape, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), "float32")


W = normal(4, 3)


def detector(w, x, state, rate):
    h = jnp.tanh(x @ w + state[0] * state[1]) * jnp.where(rate == 8, 2.0, 1.0)
    return h, jnp.stack([h, state[0]])


DETECTOR = qjax.trace(detector, W, normal(5, 4), normal(2, 5, 3), np.int32(8))
CALL = {"x": normal(11, 4), "state": normal(2, 11, 3), "rate": 16}
RATES = np.int32([8, 8, 16, 16, 16, 8, 16, 16, 16, 16, 16])


@pytest.mark.long
def test_methods_training_and_diagnosis_take_any_batch_axis():
    data = CALL | {"rate": RATES}
    recipe = qjax.Recipe(ranges={"fisher": {"samples": 8}}, methods=["bias_correction"], train={"steps": 2})
    sim = qjax.quantize(DETECTOR, recipe, data)
    assert qjax.diagnose(sim, data).examples == 11


@pytest.mark.long
def test_a_scalar_and_a_state_with_its_batch_second():
    data = CALL | {"rate": RATES}
    integer = qjax.lower(qjax.quantize(DETECTOR, MINMAX, CALL))
    assert integer.float_ops == ()
    np.testing.assert_allclose(integer(CALL)[1], detector(W, **CALL)[1], atol=0.1)
    expected = np.asarray(detector(W, **CALL)[0]) * np.where(RATES == 8, 2, 1)[:, None]
    assert qjax.evaluate(DETECTOR, data | {"label": expected}, "mae") < 1e-6


@pytest.mark.parametrize(
    "state",
    [CALL["state"], CALL["state"].swapaxes(0, 1), CALL["state"].swapaxes(0, 1)[:, :, None]],
    ids=["call", "rows", "batches of one"],
)
def test_a_file_is_read_in_the_one_layout_that_fits(state, tmp_path):
    np.savez(tmp_path / "d.npz", **CALL | {"state": state})
    for source in (qjax.data.load(tmp_path / "d.npz", inputs=DETECTOR), tuple(CALL.values())):
        (batch,) = Batches(DETECTOR.graph, source)
        jax.tree.map(np.testing.assert_array_equal, batch.inputs, CALL)


def test_a_file_that_fits_both_layouts_is_refused(tmp_path):
    np.savez(tmp_path / "d.npz", x=normal(2, 4), state=normal(2, 2, 3), rate=8)
    with pytest.raises(QjaxError, match=r"'state'.*on axis 0, as in a data set, or on axis 1"):
        Batches(DETECTOR.graph, qjax.data.load(tmp_path / "d.npz", inputs=DETECTOR))


def test_a_graph_without_a_batch_takes_each_item_as_a_call():
    graph, x = Graph((Input("x", (4,), (4,), batch_axis=None),), (), ("x",)), normal(3, 4)
    for source in (list(x), x):
        np.testing.assert_array_equal([batch.inputs["x"] for batch in Batches(graph, source)], x)
    model = qjax.Model(graph, {})
    assert qjax.evaluate(model, [(row, int(row.argmax())) for row in x]) == 1


@pytest.mark.long
@pytest.mark.parametrize("pos", [np.int32(3), np.full(4, 3, np.int32)], ids=["scalar", "first of a batch"])
def test_a_decoding_step_runs_on_codes(pos):
    def decode(x, cache, pos):
        pos = pos[0] if pos.ndim else pos
        cache = lax.dynamic_update_slice(cache, x, (0, pos, 0))
        return jax.nn.softmax(x @ cache.swapaxes(1, 2), where=(jnp.arange(8) <= pos)[None, None])

    data = {"x": normal(4, 1, 8) / 2, "cache": normal(4, 8, 8) / 2, "pos": pos}
    model = qjax.trace(lambda _, x, cache, pos: decode(x, cache, pos), None, *data.values())
    integer = qjax.lower(qjax.quantize(model, MINMAX, data))
    assert integer.float_ops == ()
    np.testing.assert_allclose(integer(data), decode(**data), atol=0.03)


def test_a_time_major_output_with_as_many_steps_as_examples():
    x = normal(16, 16, 4)
    model = qjax.trace(lambda w, x: (x @ w).transpose(1, 0, 2), W, x)
    data = {"x": x, "label": (x @ W).argmax(-1)}
    assert qjax.evaluate(model, data) == 1
    loss = objective(model, Batches(model.graph, data), Learning(loss="labels")).loss
    expected = -np.asarray(jax.nn.log_softmax(x @ W)).max(-1).mean()
    assert loss([model(x)], [], data["label"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("constraint", ["b >= 2", "b <= 4"])
def test_batches_get_a_size_that_the_model_takes(constraint):
    model, x = qjax.trace(lambda w, x: x @ w, W, free("b, 4", constraints=[constraint])), normal(9, 4)
    batches = [{"x": rows, "label": rows @ W} for rows in (x[:1], x[1:])]
    assert qjax.evaluate(model, batches, "mae") < 1e-6
    assert all(model(batch.inputs) is not None for batch in Batches(model.graph, batches))
    assert sum(batch.size for batch in Batches(model.graph, x)) == 9


def test_a_function_that_only_holds_at_the_size_of_its_example():
    x = normal(9, 4)
    model = qjax.trace(lambda w, x: x @ w if x.shape[0] == 4 else -(x @ w), W, x[:4])
    assert qjax.evaluate(model, {"x": x, "label": x @ W}, "mae") < 1e-6
    assert qjax.quantize(model, MINMAX, x).qparams["x"].scale == pytest.approx(np.ptp(x) / 255)


def test_data_that_breaks_a_constraint_is_refused_with_its_batch():
    model = qjax.trace(lambda _, x: x[:, ::2] + x[:, 1::2], None, free("b, 2*h"))
    with pytest.raises(QjaxError, match=r"2\*h.*batch 1 of the calibration data"):
        qjax.quantize(model, MINMAX, [normal(2, 8), normal(2, 7)])


def test_filler_and_masked_tokens_are_left_out_inside_a_loop():
    """With as many steps as examples as positions, so that no size tells the axes apart."""

    def layers(_, x, keep):
        def layer(h, _):
            weights = jax.nn.softmax(h @ h.swapaxes(1, 2), where=keep[:, None, :] > 0)
            return jnp.sin(weights @ h + h), None

        return lax.scan(layer, x, length=4)[0]

    x, keep = normal(7, 4, 3), np.int32(np.arange(4) < RANDOM.integers(1, 5, (7, 1)))
    model = qjax.trace(layers, None, x, keep)
    data = Batches(model.graph, {"x": x, "keep": keep}, batch_size=4)
    found = collect(prepare(model, MINMAX).replace(calibration=data), histograms=True)
    assert found["sin"].counts.sum() == 4 * keep.sum() * 3


@pytest.mark.long
@pytest.mark.parametrize("form", ["time-major", "loop"])
def test_the_padding_of_a_layer_goes_by_axis_and_not_by_size(form):
    def network(w, x, keep):
        h = jax.nn.softmax(x @ x.swapaxes(1, 2), where=keep[:, None, :]) @ x
        if form == "loop":
            return lax.scan(lambda h, _: (jnp.sin(h @ w), None), h[:, 0], length=4)[0]
        return jnp.cumsum(h.swapaxes(0, 1), 0) @ w

    data = {"x": normal(4, 4, 3), "keep": np.arange(4) < np.array([[4], [1], [3], [1]])}
    model = qjax.trace(network, normal(3, 3), *data.values())
    (layer,) = (node for node in model.graph.live_nodes if node.op.kind == "dense")
    x = np.asarray(compute(model, data, layer.inputs[:1])[0])
    rows = without_padding(x, padding_at(model, layer, find_padding(model, data)))
    np.testing.assert_array_equal(rows, x if form == "loop" else x[data["keep"].T])
