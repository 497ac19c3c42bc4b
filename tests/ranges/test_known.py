"""Pinned ranges, declared outputs, and fills that must not set a range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe, nn
from tests.deployed import Deployed
from tests.small_models import perceptron

random = np.random.default_rng(0)
IMAGES = random.normal(size=(8, 6, 6, 2)).astype(np.float32)
MASK = random.random((8, 6, 6, 2)) < 0.6


def span(sim, tensor):
    return tuple(float(bound.max()) for bound in sim.qparams[tensor].range)


def minmax(model, data, **fields):
    return qjax.quantize(model, Recipe(ranges="minmax", **fields), data)


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"methods": ["equalize", "gptq"]}, {"train": {"steps": 3}}], ids=str)
def test_a_pin_holds_through_methods_and_training(more):
    model, data = perceptron()
    pins = {"middle": (0, 5.1), "last/weight": (-1.27, 1.27)}
    sim = minmax(model, data["x"], tensor_ranges=pins, **more)
    hidden = next(node.output for node in sim.graph.nodes if node.name == "middle")
    assert span(sim, hidden) == pytest.approx((0, 5.1))
    np.testing.assert_allclose(sim.qparams["last/weight"].scale, 0.01, rtol=1e-6)
    np.testing.assert_allclose(sim(data["x"]), model(data["x"]), atol=1.5)


def test_a_pin_narrows_what_is_only_joined_into_it():
    def join(w, x):
        return jnp.concatenate([(x @ w).reshape(len(x), -1), x[:, 0, 0]], axis=1)

    model = qjax.trace(join, np.float32([[100], [0]]), IMAGES[:1])
    integer = qjax.lower(minmax(model, IMAGES, tensor_ranges={"output": (-2, 2)}, activations="int16"))
    np.testing.assert_allclose(integer(IMAGES), np.clip(model(IMAGES), -2, 2), atol=0.01)
    assert max(float(q.scale) for name, q in integer.qparams.items() if "dense" in name) < 1e-4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensor_ranges": {"midle": (0, 1)}}, "Unknown tensor.*'midle'"),
        ({"tensor_ranges": {"middle": (0, 1)}, "activations": None}, "does not quantize"),
        ({"tensor_ranges": {"x": (0, 1)}, "input_ranges": {"x": (0, 1)}}, "in both"),
        ({"tensor_ranges": {"x": (1, 0)}}, "minimum first"),
        ({"output_kinds": {"y": "logits"}}, "Unknown output 'y'"),
        ({"output_kinds": "probability"}, "Did you mean 'probabilities'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises(QjaxError, match=message):
        minmax(*perceptron(), **fields)


def test_a_range_that_the_runtime_prescribes_cannot_be_pinned():
    with pytest.raises(QjaxError, match="prescribes the range of 'output'"):
        model = qjax.trace(lambda _, x: jax.nn.softmax(x), None, IMAGES)
        minmax(model, IMAGES, target="litert", tensor_ranges={"output": (0, 0.5)})


@pytest.mark.filterwarnings("ignore::qjax.QjaxWarning")
def test_declared_outputs_get_the_range_that_decides():
    x = np.linspace(-500, 4, 64, dtype=np.float32)[:, None]
    same = qjax.trace(lambda w, x: x @ w, np.ones((1, 1), np.float32), x)
    assert span(minmax(same, x, output_kinds="logits"), "output") == pytest.approx((-16, 4), abs=0.1)
    assert span(minmax(same, np.abs(x) / 2000, output_kinds="probabilities"), "output") == (0, 1)
    squashed = minmax(qjax.trace(lambda w, x: jax.nn.sigmoid(x @ w), np.ones((1, 1), np.float32), x), x)
    assert span(squashed, squashed.graph.producers["output"].inputs[0]) == pytest.approx((-16, 4), abs=0.1)


def padded_pool(fill):
    widths = ((0, 0), (1, 1), (1, 1), (0, 0))
    return lambda _, x: nn.max_pool(jnp.pad(x, widths, constant_values=fill), 3, stride=1)


@pytest.mark.long
@pytest.mark.parametrize("target", ["generic", "onnxruntime", "litert"])
@pytest.mark.parametrize(
    "function",
    [
        padded_pool(-1e4),
        padded_pool(-50.0),
        lambda _, x: jnp.where(MASK[:1], x, -jnp.inf).max((1, 2)),
        lambda _, x: jnp.where(MASK[:1], 1e9, x).min((1, 2)),
    ],
    ids=["sentinel", "low", "masked max", "masked min"],
)
def test_a_fill_that_always_loses_sets_no_range(function, target, tmp_path):
    sim = minmax(qjax.trace(function, None, IMAGES), IMAGES, target=target)
    np.testing.assert_allclose(Deployed(sim, tmp_path)(IMAGES), function(None, IMAGES), atol=0.03)


@pytest.mark.filterwarnings("error::qjax.QjaxWarning")
def test_a_masked_choice_never_falls_on_the_fill():
    x, allowed = np.float32([[0, 0, 0], [1, 3, 2]]), np.array([[False, True, True]])
    model = qjax.trace(lambda _, x: jnp.where(allowed, x, -1e9).argmax(-1), None, x)
    assert qjax.lower(minmax(model, x))(x).tolist() == [1, 1]


@pytest.mark.long
@pytest.mark.parametrize("ddof", [0, 1])
def test_a_variance_over_a_free_axis_has_no_nan_to_quantize(ddof):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 6, 2"), "float32")
    model = qjax.trace(lambda _, x: x.var(1, ddof=ddof), None, spec)
    np.testing.assert_allclose(minmax(model, IMAGES)(IMAGES), IMAGES.var(1, ddof=ddof), atol=0.1)


def test_nan_that_the_data_chooses_is_still_refused():
    with pytest.raises(QjaxError, match="NaN"):
        minmax(
            qjax.trace(lambda _, x: jnp.where(x.sum(-1, keepdims=True) > 0, x, jnp.nan), None, IMAGES), IMAGES
        )


def test_a_large_fill_among_the_data_keeps_its_value():
    x = IMAGES * 100 + 3000
    model = qjax.trace(lambda _, x: jnp.where(MASK[:1], x, 1000.0).min((1, 2)), None, x)
    np.testing.assert_allclose(minmax(model, x)(x), 1000, atol=10)
