"""The ways to say what a call takes or gives, and to edit a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe
from qjax.batching.sequences import batches_for
from qjax.diagnosis.reference import float_side
from qjax.importers.builder import Builder
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.dense import Dense
from tests.experiment.tiny import classifier, examples
from tests.loose import loose

X = examples(32)["x"]
MINMAX = Recipe(ranges="minmax")
scaled = loose(lambda params, x: x * params["s"])


def test_the_default_range_pass_has_a_name():
    assert Recipe(ranges="default").ranges == Recipe().ranges != Recipe(ranges="mse").ranges
    assert Recipe(ranges={"default": {"clip_edges": True}}).to_config() == {
        "ranges": {"mse": {"clip_edges": True, "weights": True}}
    }


@pytest.mark.long
def test_a_caller_can_insist_on_floats_and_on_a_reading(tmp_path):
    sim = qjax.quantize(classifier(), MINMAX.replace(preserve_type=False), X)
    qjax.save(qjax.lower(sim), file := tmp_path / "integer.safetensors")
    np.testing.assert_array_equal(qjax.load(file, expect=qjax.IntegerModel).run_floats(X), sim(X))
    assert isinstance(qjax.load(file, expect=qjax.Model, as_float=True), qjax.Model)
    with pytest.raises(QjaxError, match=r"loads as IntegerModel, but Model is expected.*as_float"):
        qjax.load(file, expect=qjax.Model)
    with pytest.raises(QjaxError, match="expect takes"):
        qjax.load(file, expect="float")


@pytest.mark.long
def test_a_function_is_inserted_on_either_side_of_a_node():
    model = classifier()
    w = np.asarray(model.params["w"])
    assert model.node("dense") == ("dense", "dense", ("x", "w"), "dense")
    edited = qjax.insert(model, scaled, {"s": X[0]}, name="gain", before="dense")
    edited = qjax.insert(edited, lambda _, y: jnp.tanh(y) / y.shape[0], name="squash", after="dense")
    assert (edited.inputs, edited.outputs) == (model.inputs, model.outputs)
    assert edited.node("gain").inputs == ("x", "gain/s") and edited.nodes[-1] == "squash"
    np.testing.assert_allclose(edited(X[:3]), np.tanh((X[:3] * X[0]) @ w) / 3, atol=1e-6)


def test_a_function_is_inserted_in_a_loop():
    def recurrent(activation):
        step = lambda w: lambda h, x: (activation(h @ w) + x, None)  # noqa: E731
        return lambda p, xs: jax.lax.scan(step(p["w"]), xs[:, 0], xs.swapaxes(0, 1))[0]

    params, xs = {"w": X[:6]}, X[:8].reshape(2, 4, 6)
    model = qjax.trace(recurrent(lambda y: y), params, xs)
    layer, carry = (next(n for n in model.nodes if model.node(n).kind == k) for k in ("dense", "carry"))
    edited = qjax.insert(model, lambda _, y: jnp.tanh(y), name="squash", after=layer)
    np.testing.assert_allclose(edited(xs), recurrent(jnp.tanh)(params, xs), atol=1e-5)
    assert edited.batch_axis("xs") == 0
    with pytest.raises(QjaxError, match="Unknown input or output"):
        edited.batch_axis(layer)
    with pytest.raises(QjaxError, match="is no layer"):
        qjax.insert(model, lambda _, y: y, name="same", after=carry)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (jnp.tanh, {"before": "dense", "after": "dense"}, "either before= or after="),
        (jnp.tanh, {"before": "dens"}, "Did you mean 'dense'"),
        (jnp.tanh, {"before": "dense", "name": "w"}, "already has"),
        (lambda x: x[:, :2], {"before": "dense"}, "one array like 'x'"),
        (lambda x: x if x.shape[0] == 1 else -x, {"before": "dense"}, "Pin them first"),
    ],
)
def test_an_insertion_that_cannot_hold_is_refused(fn, options, message):
    with pytest.raises(QjaxError, match=message):
        qjax.insert(classifier(), lambda _, x: fn(x), **{"name": "new"} | options)


@pytest.mark.long
def test_a_method_adds_nodes_and_then_fills_them_in():
    class Balance(qjax.methods.Method):
        def extend(self, model):
            return qjax.insert(model, scaled, {"s": np.ones(6, np.float32)}, name="balance", before="dense")

        def rewrite(self, task):
            s, w = np.float32(2.0) ** np.arange(6, dtype=np.float32), np.asarray(task.model.params["w"])
            return task.model.replace(params={"balance/s": jnp.asarray(s), "w": jnp.asarray(w / s[:, None])})

    x = X / np.float32(2.0) ** np.arange(6, dtype=np.float32)
    sim = qjax.quantize(classifier(), MINMAX.replace(methods=[Balance()], target="litert"), x)
    assert sim.nodes == ("balance", "dense") and sim.params["weights"]["balance/s"][5] == 32
    assert qjax.evaluate(sim, x, "sqnr", reference=classifier()) > 25


def normalised(gain):
    graph, w = Builder(), np.asarray(classifier().params["w"])
    y = graph.add(Dense(), graph.input("x", (None, 6)), graph.constant("w", w))
    vectors = (graph.constant("v", np.full(8, value)) for value in (gain, 1.0, 0.0, 1.0))
    return graph.build(graph.add(BatchNorm(), y, *vectors))


def test_a_reference_gives_a_diagnosis_its_first_weights_back():
    model = normalised(3.0)
    first = qjax.quantize(model, MINMAX.replace(weights="int3"), X)
    weights, w = first.params["weights"], first.node("dense").inputs[1]
    rounded = weights | {w: first.qparams[w].fake_quantize(weights[w])}
    later = jax.tree.map(lambda x: x, first.replace(params=first.params | {"weights": rounded}))

    def noise(sim, **options):
        found = qjax.diagnose(sim, X, sensitivity=False, **options)
        return found.tensors.sqnr[w], any("reference" in warning for warning in found.warnings)

    assert noise(later)[0] > 100 and noise(later)[1]
    assert noise(later, reference=model) == noise(later, reference=first) == noise(first)
    data = batches_for(model, X, "data")
    assert "over a step" in float_side(later, normalised(9.0), data)[1]
    for other in (later, qjax.insert(model, lambda _, y: jnp.tanh(y), name="other", after="batch_norm")):
        with pytest.raises(QjaxError, match=r"as qjax\.quantize returned it"):
            float_side(later, other, data)
