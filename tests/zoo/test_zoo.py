import jax
import numpy as np
import pytest

import qjax
from qjax import nn
from qjax.zoo import build
from qjax.zoo.networks import NETWORKS


@pytest.fixture(scope="module")
def digits():
    return qjax.data.load("digits:train")


@pytest.mark.long
def test_the_digits_model_learns_and_follows_its_seed(digits):
    first, again, other = (build("digits-cnn", digits, seed=seed) for seed in (0, 0, 1))
    (test,) = qjax.data.load("digits:test").batches(1000)
    assert (first(test["x"]).argmax(-1) == test["label"]).mean() > 0.97
    for name, weight in first.params.items():
        np.testing.assert_array_equal(weight, again.params[name])
        assert not np.array_equal(weight, other.params[name])


def test_the_fashion_network_has_every_kind_of_junction():
    network = NETWORKS["fashion-cnn"]
    params = jax.tree.map(
        lambda s: np.ones(s.shape, s.dtype), jax.eval_shape(network.init, jax.random.key(0))
    )
    model = qjax.trace(
        lambda params, x: network.logits(params, x, lambda name, x: nn.batch_norm(params[name], x)),
        params,
        np.zeros((2, 28, 28, 1), np.float32),
    )
    ops = [node.op for node in model.graph.nodes]
    assert {"batch_norm", "add", "concat"} <= {op.kind for op in ops}
    assert any(op.kind == "conv" and op.groups > 1 for op in ops)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("digit-cnn", lambda batch: batch, "Did you mean 'digits-cnn'"),
        ("fashion-cnn", lambda batch: batch, r"shape \(any, 28, 28, 1\)"),
        ("digits-cnn", lambda batch: None, "needs labelled training data"),
        ("digits-cnn", lambda batch: batch["x"], "needs a label"),
        ("digits-cnn", lambda batch: batch | {"label": batch["label"] + 1}, "from 0 to 9"),
    ],
)
def test_bad_input_is_named(name, change, message, digits):
    with pytest.raises(qjax.QjaxError, match=message):
        build(name, change(digits.take(range(20))))


def test_bad_options_are_named():
    with pytest.raises(qjax.QjaxError, match="epochs"):
        build("digits-cnn", None, epochs=0)
