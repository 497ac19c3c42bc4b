import numpy as np
import pytest

import qjax
from tests.experiment.tiny import classifier, examples

MODEL, DATA = classifier(), examples()
X, LABELS = DATA["x"], DATA["label"]
LOGITS = X @ np.asarray(MODEL.params["w"])


def test_metrics_count_a_short_last_batch_in_full():
    assert qjax.evaluate(MODEL, DATA) == (LOGITS.argmax(-1) == LABELS).mean()
    best = np.argsort(-LOGITS)[:, :5]
    assert qjax.evaluate(MODEL, DATA, "top-5") == (best == LABELS[:, None]).any(-1).mean()
    assert qjax.evaluate(MODEL, {"x": X, "label": LOGITS + 2}, "mse") == pytest.approx(4)
    assert qjax.evaluate(MODEL, DATA, lambda outputs, labels: len(outputs) + len(labels)) == 300


@pytest.mark.parametrize(
    ("data", "metric", "message"),
    [
        ({"x": X, "label": LABELS + 1}, "accuracy", "label 8 is out of range"),
        ({"x": X, "label": LABELS - 1}, "accuracy", "label -1 is out of range"),
        ({"x": X, "label": np.eye(8)[LABELS]}, "accuracy", "argmax of one-hot"),
        (DATA, "mse", "labels of the output's shape"),
        (DATA, "acuracy", "Did you mean 'accuracy'"),
        (X, "accuracy", "needs labels"),
        (X, "sqnr", "reference="),
    ],
)
def test_unfit_labels_and_metrics_are_refused(data, metric, message):
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.evaluate(MODEL, data, metric)
