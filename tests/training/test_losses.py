import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe
from qjax.batching.batches import Batches
from qjax.training.losses import objective
from qjax.training.settings import Learning
from tests.small_models import perceptron

LABELS = Learning(loss="labels")


def test_one_logit_without_an_axis_of_its_own_stands_for_two_classes():
    x, labels = np.float32([[2], [-1]]), np.array([1, 0])
    model = qjax.trace(lambda _, x: x[:, 0], None, x)
    loss = objective(model, Batches(model.graph, (x, labels)), LABELS).loss([x[:, 0]], [], labels)
    assert loss == pytest.approx(np.log1p(np.exp([-2, -1])).mean())


@pytest.mark.parametrize("labels", [np.zeros((256, 4)), np.zeros(256), np.zeros((256, 5), int)])
def test_labels_must_fit_the_output(labels):
    model, data = perceptron()
    with pytest.raises(QjaxError, match="do not fit the output"):
        objective(model, Batches(model.graph, {**data, "label": labels}), LABELS)


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_that_is_no_class_is_named(label):
    model, data = perceptron()
    recipe = Recipe(ranges="minmax", train={"loss": "labels"})
    with pytest.raises(QjaxError, match=f"label {label} is out of range.*0 to 4"):
        qjax.quantize(model, recipe, {**data, "label": np.full(256, label)})
