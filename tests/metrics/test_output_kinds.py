"""Where a lone score turns from one class to the other."""

import jax
import numpy as np
import pytest

import qjax

X = np.linspace(-3, 3, 32, dtype=np.float32)[:, None]
DATA = {"x": X, "label": (X[:, 0] > 0).astype(int)}
ONE = np.ones((1, 1), np.float32)


@pytest.mark.parametrize(
    "head",
    [
        lambda y: y,
        lambda y: jax.nn.sigmoid(y).clip(1e-7, 1 - 1e-7),
        lambda y: 1 - jax.nn.sigmoid(-y),
        lambda y: (jax.nn.sigmoid(y) + jax.nn.sigmoid(y @ (2 * ONE))) / 2,
        lambda y: jax.nn.softmax(y @ np.float32([[-1, 1]]))[:, 1],
    ],
    ids=["logit", "clipped", "complement", "ensemble", "one of two"],
)
def test_the_graph_shows_what_is_a_probability(head):
    assert qjax.evaluate(qjax.trace(lambda w, x: head(x @ w), ONE, X), DATA) == 1


@pytest.mark.long
@pytest.mark.parametrize(("target", "name"), [("onnxruntime", "m.onnx"), ("litert", "m.tflite")])
@pytest.mark.parametrize("declared", [False, True])
def test_it_still_is_one_after_an_export(target, name, declared, tmp_path):
    model = qjax.trace(lambda w, x: x @ (w / 6) + 0.5 if declared else jax.nn.sigmoid(x @ w), ONE, X)
    recipe = qjax.Recipe(ranges="minmax", target=target, output_kinds="probabilities" if declared else {})
    qjax.save(qjax.lower(qjax.quantize(model, recipe, X)), tmp_path / name)
    assert qjax.evaluate(qjax.load(tmp_path / name), DATA) == 1


def test_scores_between_0_and_1_are_not_guessed_at():
    model = qjax.trace(lambda w, x: x @ (w / 8) + 0.5, ONE, X)
    with pytest.raises(qjax.QjaxError, match="a probability or a logit"):
        qjax.evaluate(model, DATA)
    assert [qjax.evaluate(model.declare(kind), DATA) for kind in ("probabilities", "logits")] == [1, 0.5]
    recipes = {"a": {"ranges": "minmax", "output_kinds": "probabilities"}}
    assert qjax.compare(model, recipes, calibration=X, evaluation=DATA).rows[0]["float"] == 1
    with pytest.raises(qjax.QjaxError, match="another recipe as probabilities"):
        qjax.compare(model, recipes | {"b": {"output_kinds": "logits"}}, calibration=X, evaluation=DATA)


def test_floats_declared_as_indices_are_classes():
    model = qjax.trace(lambda _, x: (x > 0).astype("float32") * 2, None, X).declare("indices")
    assert qjax.evaluate(model, DATA | {"label": DATA["label"] * 2}) == 1
