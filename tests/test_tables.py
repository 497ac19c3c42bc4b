"""Embedding tables that are weights, and the decoders that have one."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import qjax
from qjax import Recipe
from qjax.pipeline import prepare
from tests.formats.checkpoints import random_weights as stored
from tests.jaxprs import float_primitives
from tests.twin import Twin

CASES = json.loads(stored.CASES.read_text())
TEXT = {name: stored.texts()[name] for name in ("input_ids", "attention_mask")}
RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.normal(size=(20, 8)).astype("f"), "bias": RNG.normal(size=20).astype("f")}
IDS = TEXT["input_ids"]


def tied(p, ids):
    return jax.numpy.tanh(p["table"][ids]) @ p["table"].T + p["bias"][None, None]


def names(model, *kinds):
    return [node.name for node in model.graph.live_nodes if node.op.kind in kinds]


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama-biases", "mixtral"])
def test_a_decoder_runs_on_integers_alone_and_stores_a_tied_table_once(name, tmp_path):
    model = qjax.load(stored.write(tmp_path, CASES[name]))
    model = model.replace(params=model.params)  # In memory, it compiles a few programs and not one a node.
    sim = qjax.quantize(model, Recipe.preset("transformer-integer"), TEXT)
    qjax.save(qjax.lower(sim), tmp_path / "integer.safetensors")
    integer = qjax.load(tmp_path / "integer.safetensors")
    assert integer.float_ops == ()
    assert not float_primitives(integer.run_codes, TEXT)
    np.testing.assert_array_equal(logits := integer(TEXT), sim(TEXT))
    expected = np.load(stored.OUTPUTS)[f"{name}/logits"]
    assert np.median(np.abs(stored.at_real_tokens(logits) - expected)) < 0.05 * expected.std()
    file = safetensors.numpy.load_file(tmp_path / "integer.safetensors")
    tables = [x for x in file.values() if x.size == 32 * stored.VOCABULARY]
    assert [x.itemsize for x in tables] == [1] * (1 if model.graph.uses("embed_tokens.weight") > 1 else 2)


@pytest.mark.long
@pytest.mark.parametrize("asked", ["override", "constants"])
def test_a_traced_table_takes_groups_and_its_head_shares_the_codes(asked):
    model = qjax.trace(tied, PARAMS, IDS)
    (embedding,), scheme = names(model, "embedding"), "uint4/group4"
    fields = {"overrides": {embedding: {"weights": scheme}}} if asked == "override" else {"constants": scheme}
    sim = qjax.quantize(model, Recipe(ranges="minmax", **fields), IDS)
    integer = qjax.lower(sim)
    assert integer.float_ops == ()
    assert [name for name, x in integer.weights.items() if x.size == 160] == ["table"]
    assert integer.qparams["table"].scale.shape == (2, 20)
    np.testing.assert_array_equal(qjax.read_back(sim, PARAMS)["table"], PARAMS["table"])

    codes = integer.capture_codes(IDS)
    twin = Twin(sim, codes)
    for node in sim.graph.live_nodes:
        np.testing.assert_array_equal(codes[node.output], twin.run(node), err_msg=node.name)
    table = twin.real("table").T
    assert np.abs(table - PARAMS["table"]).max() < 0.2
    expected = np.tanh(table[IDS]) @ table.T + PARAMS["bias"]
    np.testing.assert_allclose(twin.real(sim.outputs[0]), expected, atol=0.3)


@pytest.mark.parametrize(
    "fields",
    [
        {"overrides": {"*": {"weights": "int4"}}},
        {"constants": "int4"},
        {"constants": "int4/group4", "select": {"skip": "embedding"}},
    ],
)
def test_a_table_that_is_not_asked_for_stays_a_constant(fields):
    assert not names(prepare(qjax.trace(tied, PARAMS, IDS), Recipe(**fields)).model, "lookup")


@pytest.mark.parametrize(
    "function",
    [
        lambda p, ids: p["table"].T[ids % 8] @ p["table"],
        lambda p, ids: tied(jax.lax.stop_gradient(p), ids),
        lambda p, ids: (p["table"][ids], p["table"]),
        lambda p, ids: p["table"][ids][..., None, :] + p["table"][None, None],
    ],
    ids=["stored-as-the-head", "frozen", "an-output", "another-reader"],
)
def test_the_rewritten_model_computes_the_same(function):
    model = qjax.trace(function, PARAMS, IDS)
    overrides = {name: {"weights": "int4"} for name in names(model, "embedding")}
    rewritten = prepare(model, Recipe(overrides=overrides)).model
    assert names(rewritten, "lookup") == list(overrides) != []
    for ours, theirs in zip(*map(jax.tree.leaves, (rewritten(IDS), model(IDS))), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_groups_in_constants_are_for_the_tables_of_a_hub_model_alone(tmp_path):
    model = qjax.load(stored.write(tmp_path, CASES["bert-masked"]))
    task = prepare(model, Recipe(constants="nf4/group16"))
    grouped = {name for name, scheme in task.plan.schemes.items() if scheme.group_size}
    assert grouped == {f"embeddings.{table}_embeddings.weight" for table in ("word", "position")}
    assert task.model.graph.producers["logits"].inputs[1] == "embeddings.word_embeddings.weight"
