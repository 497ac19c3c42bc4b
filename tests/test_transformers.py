import jax
import numpy as np
import pytest

import qjax
from qjax import Recipe
from qjax.batching.masked_tokens import find_padding, find_paddings
from qjax.pipeline import prepare
from qjax.ranges.statistics import collect
from tests.jaxprs import float_primitives
from tests.loose import loose
from tests.transformers import PAD, VOCABULARY, norm, sentences, text_model

pytestmark = pytest.mark.long

ANY_SIZE = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.int32)


def sqnr(quantized, model, data):
    return qjax.evaluate(quantized, data, "sqnr", reference=model)


def test_the_integer_preset_holds_no_float_and_takes_any_length(tmp_path):
    model, data = text_model(), sentences()
    sim = qjax.quantize(model, Recipe.preset("transformer-integer"), [data, sentences(length=5)])
    integer = qjax.lower(sim)
    assert integer.float_ops == ()
    assert not float_primitives(integer.run_codes, data)
    assert not {"input_ids", "attention_mask"} & set(integer.qparams)
    products = [node for node in sim.graph.live_nodes if node.op.kind in ("dense", "matmul")]
    assert {sim.plan.scheme(node.inputs[0]).bits for node in products} == {8}
    longer = sentences(length=11, seed=1)
    qjax.save(integer, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(qjax.load(tmp_path / "model.safetensors")(longer), sim(longer))
    assert sqnr(integer, model, longer) > 22


def test_padding_shapes_neither_extremes_nor_histograms():
    """The reference is each sentence on its own, with no padding at all."""
    data = sentences(count=6, length=4, padded_to=9)
    rows = [
        {name: x[row : row + 1, :length] for name, x in data.items()}
        for row, length in enumerate(data["attention_mask"].sum(axis=1))
    ]
    found = []

    def spy(task):
        found.append(collect(task, histograms=True))
        return qjax.ranges.MinMax()(task)

    for batches in (data, rows):
        qjax.quantize(text_model(), Recipe(ranges=spy), batches)
    padded, alone = found
    assert len(alone) > 12
    for name, expected in alone.items():
        bounds = [(min(seen.lo, 0), max(seen.hi, 0)) for seen in (padded[name], expected)]
        np.testing.assert_allclose(*bounds, rtol=1e-4, err_msg=name)
        assert padded[name].bins()[2].sum() == expected.bins()[2].sum(), name


def test_padding_that_a_model_does_not_hide_counts():
    def pooled(p, x, keep):
        shares = jax.nn.softmax(jax.numpy.where(keep[:, None], x @ x.swapaxes(1, 2), -1e9))
        return (shares @ x + x).mean(axis=1)

    x, keep = np.ones((2, 4, 3), np.float32), np.arange(4) < np.array([[4], [2]])
    x[~keep] = 41
    model, data = qjax.trace(pooled, None, x, keep), {"x": x, "keep": keep}
    np.testing.assert_array_equal(find_padding(model, data), ~keep)
    qparams = qjax.quantize(model, Recipe(ranges="minmax"), data).qparams
    np.testing.assert_allclose([qparams["x"].range[1], qparams["output"].range[1]], [1, 22], rtol=1e-5)


@pytest.mark.parametrize("methods", [[], ["gptq"]], ids=["search", "gptq"])
def test_padding_does_not_shape_the_weights(methods):
    data = sentences()
    other = data | {"input_ids": np.where(data["attention_mask"], data["input_ids"], 7)}
    recipe = Recipe(weights="int3", activations=None, methods=methods)
    first, second = (qjax.lower(qjax.quantize(text_model(), recipe, d)).weights for d in (data, other))
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


@pytest.mark.parametrize("scheme", ["uint8", "uint8/token"])
def test_smoothing_keeps_the_function_and_tames_an_outlier_channel(scheme):
    model, data = text_model(outlier=60.0), sentences(count=64)
    plain = Recipe(activations=None, product_inputs=scheme, ranges="minmax")
    rough, smooth = (qjax.quantize(model, r, data) for r in (plain, plain.replace(methods=["smooth"])))
    rewritten = qjax.Model(smooth.graph, smooth.params["weights"])
    np.testing.assert_allclose(rewritten(data), model(data), atol=2e-4)
    assert sqnr(qjax.lower(smooth), model, data) > sqnr(rough, model, data) + 6
    # The first norm feeds dense layers alone, and takes the scale itself. A residual sum reads the second.
    added = [node for node in smooth.graph.live_nodes if node.name.endswith(":smooth")]
    norms = [node.output for node in smooth.graph.live_nodes if node.op.kind == "layer_norm"]
    assert [name in {node.inputs[0] for node in added} for name in norms] == [False, True]


@pytest.mark.parametrize(("target", "suffix"), [("onnxruntime", "onnx"), ("litert", "tflite")])
def test_a_norm_is_exact_in_each_runtime(tmp_path, target, suffix):
    x = np.random.default_rng(0).normal(size=(64, 3, 8)).astype(np.float32)
    model = qjax.trace(norm, {"gamma": np.linspace(1, 2, 8, dtype="f"), "beta": np.ones(8, "f")}, x)
    integer = qjax.lower(qjax.quantize(model, Recipe(target=target), x))
    qjax.save(integer, tmp_path / f"model.{suffix}")
    assert integer.float_ops == () and sqnr(integer, model, x) > 22
    assert qjax.verify(tmp_path / f"model.{suffix}", x, integer).mismatches == 0


def translate(p, source, target):
    def attend(x, y, ids):
        return x + jax.nn.softmax(jax.numpy.where(ids[:, None] != PAD, x @ y.swapaxes(1, 2), -1e9)) @ y

    x, y = p[source], p[target]
    x, y = attend(x, x, source), attend(y, y, target)
    y = attend(y, x, source)
    return attend(y, y, target)


@pytest.mark.parametrize("length", [8, 5])
def test_an_encoder_and_a_decoder_each_have_their_own_padding(length):
    table = np.random.default_rng(0).uniform(-0.3, 0.3, (VOCABULARY, 4)).astype(np.float32)
    table[PAD] = 40
    data = {"source": sentences()["input_ids"], "target": sentences(length=length, seed=1)["input_ids"]}
    model = qjax.trace(translate, table, *data.values())
    sim = qjax.quantize(model, Recipe(ranges="minmax"), data)
    products = [node.output for node in sim.graph.live_nodes if node.op.kind == "matmul"]
    assert max(sim.qparams[name].range[1] for name in products) < 10
    np.testing.assert_allclose(
        sim.qparams["output"].range[1], model(data)[data["target"] != PAD].max(), rtol=0.01
    )


def test_a_square_of_positions_is_not_taken_for_a_batch_of_sequences():
    """With as many rows as positions, a causal mask and a relative bias have the shape of the padding."""

    @loose
    def attend(p, input_ids, attention_mask):
        x, places = p["tokens"][input_ids], jax.numpy.arange(input_ids.shape[1])
        scores = x @ x.swapaxes(1, 2) + p["bias"][places[:, None] - places][..., 0]
        x = jax.nn.softmax(scores, where=attention_mask[:, None] > 0) @ x
        return jax.nn.softmax(x @ x.swapaxes(1, 2), where=places[:, None] >= places)

    params = {"tokens": np.ones((VOCABULARY, 4), np.float32), "bias": np.ones((16, 1), np.float32)}
    model, data = qjax.trace(attend, params, ANY_SIZE, ANY_SIZE), sentences(count=8, length=8)
    ((entries, padding),) = find_paddings(model, data).items()
    assert len(entries) == 1
    np.testing.assert_array_equal(padding, data["attention_mask"] == 0)


def test_positions_and_masked_pooling_lower_with_no_float_and_save(tmp_path):
    @loose
    def embed(table, input_ids, attention_mask):
        x = table[input_ids] + jax.numpy.sin(jax.numpy.arange(input_ids.shape[1]) / 3)[:, None]
        count = jax.numpy.maximum(attention_mask.sum(axis=1, keepdims=True), 1e-9)
        return (x * attention_mask[..., None]).sum(axis=1) / count

    table, data = np.random.default_rng(0).normal(size=(VOCABULARY, 4)).astype(np.float32), sentences()
    data["attention_mask"][0] = 0
    model = qjax.trace(embed, table, ANY_SIZE, ANY_SIZE)
    sim = qjax.quantize(model, Recipe(activations="int16", ranges="minmax"), data)
    qjax.save(qjax.lower(sim), tmp_path / "model.safetensors")
    integer = qjax.load(tmp_path / "model.safetensors")
    assert integer.float_ops == () and not float_primitives(integer.run_codes, data)
    np.testing.assert_array_equal(integer(data), sim(data))
    np.testing.assert_allclose(integer(data), embed(table, **data), atol=2e-3)
    gradients = jax.jit(jax.grad(lambda params: sim.apply(params, data).sum()))(sim.params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


LAST_TOKEN = {
    "take_along_axis": lambda x, last: jax.numpy.take_along_axis(x, last[:, None, None], axis=1),
    "vmap": jax.vmap(lambda x, last: x[last]),
}


@pytest.mark.parametrize("name", LAST_TOKEN)
def test_the_last_real_token_is_picked_from_codes(name):
    def pick(table, input_ids, attention_mask):
        return LAST_TOKEN[name](table[input_ids], attention_mask.sum(axis=1) - 1)

    table, data = np.random.default_rng(0).normal(size=(VOCABULARY, 4)).astype(np.float32), sentences()
    model = qjax.trace(pick, table, ANY_SIZE, ANY_SIZE)
    np.testing.assert_array_equal(model(data), pick(table, **data))
    assert prepare(model, Recipe()).plan.float_ops == {}
