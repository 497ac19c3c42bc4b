import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxError
from qjax.batching.batches import Batches
from qjax.graph.graph import Graph, Input
from tests.small_models import perceptron

GRAPH = Graph((Input("x", (None, 2), (2, 2)),), (), ("x",))
X, Y = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([2, 0, 1])


@pytest.mark.parametrize("batch", [(X, Y), (X, Y.tolist()), ({"x": X}, Y)])
def test_labels_may_follow_the_inputs_in_a_tuple(batch):
    for source in (batch, [batch], iter([batch])):
        (read,) = Batches(GRAPH, source)
        np.testing.assert_array_equal(read.inputs["x"], X)
        np.testing.assert_array_equal(read.labels, Y)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.where(X == 3, np.nan, X).astype(jnp.bfloat16), "NaN or infinity in 'x'.*row 1"),
        ({"x": [[1, 2], [3]]}, "rows of one shape"),
        (X + 1j, "real numbers"),
    ],
)
def test_unfit_arrays_are_refused(source, message):
    with pytest.raises(QjaxError, match=message):
        Batches(GRAPH, source)


@pytest.mark.long
@pytest.mark.parametrize("methods", [[], ["bias_correction"]], ids=["streamed", "held"])
def test_a_loader_may_refill_one_buffer(methods):
    model, data = perceptron()
    x, labels = data["x"][:16] * np.repeat(np.float32([3, 1, 1, 1]), 4)[:, None], np.zeros(16, int)
    labels[:] = np.asarray(model(x)).argmax(-1) + (np.arange(16) < 12)

    def loader():
        batch = {"x": np.empty((4, 8), np.float32), "label": np.empty(4, int)}
        for start in range(0, 16, 4):
            batch["x"][:], batch["label"][:] = x[start : start + 4], labels[start : start + 4] % 5
            yield batch

    recipes = {"a": {"ranges": "minmax", "methods": methods}}
    report = qjax.compare(model, recipes, calibration=loader(), evaluation=loader())
    assert report.rows[0]["float"] == 0.25
    assert report.simulated["a"].qparams["x"].scale == pytest.approx(np.ptp(x) / 255)


@pytest.mark.long
@pytest.mark.parametrize("lengths", [(0, 3), (0,)], ids=["once", "always"])
def test_a_cache_may_be_empty_in_calibration(lengths):
    x, weight = perceptron()[1]["x"].reshape(-1, 4, 8)[:8], np.eye(8, dtype=np.float32)
    past = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, p, 8"), "float32")
    new = jax.ShapeDtypeStruct((past.shape[0], 1, 8), "float32")
    model = qjax.trace(lambda w, past, x: jnp.concatenate([past @ w, x], 1), weight, past, new)
    batches = [{"past": x[:, 1 : 1 + length], "x": x[:, :1]} for length in lengths]
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(), batches))
    np.testing.assert_allclose(integer(batches[0]), x[:, :1], atol=0.05)


def test_a_call_with_unfit_values_names_the_input():
    x = np.ones((4, 2), np.float32)
    pair = qjax.trace(lambda _, a, b: a + b, None, x, x)
    table = qjax.trace(lambda p, ids: p[ids], jnp.ones((256, 2)), np.zeros((2, 3), np.uint8))
    for call, message in [
        (lambda: pair(x, x[:3]), r"\(4, 2\).*\(3, 2\)"),
        (lambda: pair([[1, 2], [3]], x), "'a' must be an array with rows of one shape"),
        (lambda: pair(x, [["1", "2"]]), "'b' must be an array of real numbers"),
        (lambda: table(np.full((2, 3), 300)), "from 0 to 255, but got 300"),
        (lambda: qjax.evaluate(table, np.full((2, 3), -1), "mse", reference=table), "but got -1"),
        (lambda: qjax.evaluate(perceptron()[0], np.ones((2, 8)), "sqnr", reference=pair), "the reference"),
    ]:
        with pytest.raises(qjax.QjaxError, match=message):
            call()
