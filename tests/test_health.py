"""`quantize` notices a ruined model, and the change that it names is then tried on the integer model."""

import ast
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxWarning, Recipe
from tests.small_models import perceptron

random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def own_numbers(seed):
    """What a test draws does not depend on which tests ran before it."""
    random.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


def sqnr(ours, exact):
    return 10 * np.log10(np.square(exact).sum() / np.square(np.asarray(ours) - exact).sum())


def quietly(model, recipe, data):
    with warnings.catch_warnings(action="error", category=QjaxWarning):
        return qjax.quantize(model, recipe, data)


def repaired(model, data, match, **fields):
    """The integer model before and after the change that the warning names, which ends the warning."""
    recipe = Recipe(**{"ranges": "minmax"} | fields)
    with pytest.warns(QjaxWarning) as caught:
        before = qjax.quantize(model, recipe, data)
    (message,) = (str(warning.message) for warning in caught if "on a sample" in str(warning.message))
    assert match in message
    call = ast.parse(f"f({message.partition('to the recipe')[2].partition(': ')[2]})", mode="eval").body
    after = quietly(model, recipe.replace(**{k.arg: ast.literal_eval(k.value) for k in call.keywords}), data)
    return np.asarray(qjax.lower(before)(data)), np.asarray(qjax.lower(after)(data))


@pytest.mark.long
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"weights": "int4", "activations": "uint4"},
        {"weights": "int3", "activations": None},
        {"weights": "nf4", "activations": "fp8-e4m3"},
        {"weights": "int4/group8", "activations": "int8/token"},
    ],
    ids=str,
)
def test_a_healthy_model_passes_in_silence(fields):
    model, data = perceptron()
    quietly(model, Recipe(ranges="minmax", **fields), data["x"])


def logarithmic(floor):
    def front_end(p, x):
        return jnp.log(jnp.square(x @ p["basis"]) @ p["bands"] + floor) @ p["head"]

    params = {"basis": normal(16, 8) / 4, "bands": np.abs(normal(8, 4)), "head": normal(4, 3)}
    x = normal(64, 16) * np.geomspace(0.01, 1, 64, dtype=np.float32)[:, None]
    return qjax.trace(front_end, params, x), x


@pytest.mark.long
def test_refitted_weights_do_not_hide_a_ruin_by_the_activations():
    model, x = logarithmic(1e-3)
    with pytest.warns(QjaxWarning, match="has lost its signal"):
        qjax.quantize(model, Recipe(ranges="minmax", weights="int4", methods=["gptq"]), x)


@pytest.mark.long
@pytest.mark.parametrize("target", ["generic", "onnxruntime"])
def test_the_logarithm_of_a_rounded_power(target):
    model, x = logarithmic(1e-6)
    before, after = repaired(model, x, "has lost its signal", target=target)
    assert sqnr(before, model(x)) < 12 and sqnr(after, model(x)) > 20


@pytest.mark.filterwarnings("ignore:The per-tensor scale")
def test_the_layer_that_hurts_is_named_and_alone_is_changed():
    model, data = perceptron()
    overrides = {"middle": {"weights": "int2/tensor"}, "last": {"weights": "int8"}}
    with pytest.warns(
        QjaxWarning, match=r"at the layer 'middle'.*overrides=\{'middle': \{'weights': 'int8'\}\}"
    ):
        qjax.quantize(model, Recipe(ranges="minmax", overrides=overrides), data["x"])


@pytest.mark.long
def test_background_logits_that_leave_the_detections_a_few_codes():
    x = np.where(random.random((16, 200, 1)) < 0.05, normal(16, 200, 1), -np.abs(normal(16, 200, 1)) * 150)
    model = qjax.trace(lambda w, x: x @ w, np.float32([[1.5]]), x := x.astype(np.float32))
    detects = np.asarray(model(x)) > 0
    before, after = repaired(model, x, "The highest values of the output 'output' fall on a few codes")
    assert (before[detects] > 0).mean() < 0.6 and (after[detects] > 0).mean() > 0.95


@pytest.mark.long
def test_the_same_before_a_final_sigmoid():
    x = np.where(random.random((16, 200, 1)) < 0.05, normal(16, 200, 1), -np.abs(normal(16, 200, 1)) * 150)
    model = qjax.trace(lambda w, x: jax.nn.sigmoid(x @ w), np.float32([[1.5]]), x := x.astype(np.float32))
    before, after = repaired(model, x, "The logits that decide")
    assert np.abs(before - model(x)).max() > 0.2 and np.abs(after - model(x)).max() < 0.02


@pytest.mark.long
def test_one_far_background_logit_is_cut_off_where_sixteen_bits_would_not_do():
    x = np.concatenate([np.abs(normal(16, 10, 1)) / 4, -np.abs(normal(16, 90, 1)) * 5], axis=1)
    model = qjax.trace(lambda _, x: jnp.where(x < -50, -2e5, x), {}, x)
    x[3, -1] = -51
    before, after = repaired(model, x, "tensor_ranges={'output': [-16.0, 16.0]}", activations="int16")
    assert (before[:, :10] > 0).mean() < 0.1 and (after[:, :10] > 0).mean() > 0.95


@pytest.mark.long
def test_a_map_of_probabilities_that_finds_nothing_has_no_classes():
    x = -np.abs(normal(32, 16)) / 50 - np.where(np.arange(32) % 8, 14, 5)[:, None].astype(np.float32)
    model = qjax.trace(lambda w, x: jax.nn.sigmoid(x @ w), np.eye(16, dtype=np.float32), x)
    integer = qjax.lower(quietly(model, Recipe(ranges="minmax"), x))
    assert np.abs(integer(x) - model(x)).max() < 1e-3


def test_a_negative_regression_is_no_detector():
    x = normal(32, 8)
    quietly(qjax.trace(lambda w, x: x @ w - 35, normal(8, 4) * 3, x), Recipe(ranges="minmax"), x)


@pytest.mark.long
@pytest.mark.parametrize(
    "fields",
    [
        {"tensor_ranges": {"output": (0, 0.01)}},
        {"output_kinds": "probabilities"},
        {"weights": "int4", "input_ranges": {"x": (-0.6, 0.6)}},
    ],
    ids=str,
)
def test_neither_a_pin_nor_few_bits_hide_a_ruin_in_a_stream_of_single_rows(fields):
    model, data = perceptron()
    with pytest.warns(QjaxWarning, match="has lost its signal"):
        qjax.quantize(model, Recipe(ranges="minmax", **fields), (row[None] for row in data["x"][:40]))


@pytest.mark.long
@pytest.mark.parametrize("joined", [True, False])
def test_scores_beside_boxes(joined):
    def head(w, x):
        return jnp.concatenate([x[:, :4] * 40, x[:, 4:]], axis=1) if joined else x @ w

    x = random.random((64, 5), np.float32)
    model = qjax.trace(head, np.diag(np.float32([40, 40, 40, 40, 1])), x)
    before, after = repaired(model, x, "codes: it spans 0.")
    assert len(np.unique(before[:, 4])) < 9 and np.abs(after - model(x))[:, 4].max() < 0.01


@pytest.mark.long
def test_an_output_that_is_all_offset():
    x = normal(32, 4)
    model = qjax.trace(lambda w, x: x @ w + np.float32([[900, -300]]), normal(4, 2) / 4, x)
    before, after = repaired(model, x, "hardly varies")
    assert np.abs(before - model(x)).max() > 1 and np.abs(after - model(x)).max() < 0.1


@pytest.mark.long
def test_indices_are_judged_by_what_was_ranked():
    data = perceptron()[1]
    ranked = qjax.trace(lambda p, x: (x @ p).argmax(-1), normal(8, 50), data["x"])
    quietly(ranked, Recipe(ranges="minmax"), data["x"])
    before, after = repaired(ranked, data["x"], "'x', whose range is 0 to 1", input_ranges={"x": (0, 1)})
    assert (before == ranked(data["x"])).mean() < 0.6 < 0.9 < (after == ranked(data["x"])).mean()


@pytest.mark.long
@pytest.mark.parametrize("factor", [1, 255, 1 / 255])
def test_compare_notices_evaluation_data_unlike_the_calibration_data(factor):
    model, data = perceptron()
    with warnings.catch_warnings(action="ignore", category=QjaxWarning):
        report = qjax.compare(
            model, {"a": {"ranges": "minmax"}}, calibration=data["x"] * factor, evaluation=data["x"]
        )
    found = [message for message in report.rows[0]["warnings"] if "unlike the calibration data" in message]
    assert len(found) == (factor != 1) and all("at the input 'x'" in message for message in found)


@pytest.mark.parametrize("activations", [None, "uint8"])
@pytest.mark.parametrize("product", ["becd,edf->becf", "bcd,edf->becf", "efd,bedc->befc"])
def test_stacked_experts_take_the_weights_scheme(product, activations):
    first, second = product.split("->")[0].split(",")
    sizes = {"b": 4, "e": 3, "c": 2, "d": 16, "f": 8}
    weight, x = (normal(*map(sizes.get, axes)) for axes in sorted((first, second), key=lambda a: "b" in a))
    weight *= np.float32([1, 1, 1] if activations else [1, 10, 100])[:, None, None]
    model = qjax.trace(lambda w, x: jnp.einsum(product, *((x, w) if "b" in first else (w, x))), weight, x)
    sim = quietly(model, Recipe(weights="int4", activations=activations, ranges="minmax"), x)
    integer = qjax.lower(sim)
    assert not integer.float_weights and sum(map(integer.weight_bytes, integer.weights)) == weight.size / 2
    assert sqnr(integer(x[:3]), model(x[:3])) > 17 and np.array_equal(integer(x), sim(x))
    assert activations or sqnr(integer(x)[:, 0], model(x)[:, 0]) > 17


def test_weights_that_no_layer_reads_are_reported():
    def iterate(w, x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.tanh(s[1] @ w)), (0, x))[1]

    x = normal(4, 8)
    model, recipe = qjax.trace(iterate, normal(8, 8) / 3, x), Recipe(weights="int4", activations=None)
    with pytest.warns(QjaxWarning, match="256 bytes of weights stay in float.*constants='int8'"):
        assert len(qjax.lower(qjax.quantize(model, recipe)).float_weights) == 1
    assert not qjax.lower(quietly(model, recipe.replace(constants="int8"), x)).float_weights
    assert qjax.lower(quietly(model, recipe.replace(constants=None), None)).float_weights
