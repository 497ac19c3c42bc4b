"""`generate` and the quantized cache, against one plain call of the model on the finished text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import qjax
from qjax.methods.blocks import Cut
from qjax.pipeline import prepare
from qjax.readings.model import constant_values
from qjax.readings.simulated import unquantized
from tests.compiling import compilations
from tests.decoders import texts, write_llama
from tests.formats.test_hub_transformers import IDS, Twin
from tests.loose import loose

PROMPTS = [[5, 9, 2, 30, 7], [11, 3]]
DATA = texts(2, 11)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return qjax.load(f"hf:{write_llama(tmp_path_factory.mktemp('llama'), num_hidden_layers=1)}")


def generated_and_called(model, **options):
    """The logits of six steps from `generate`, and those of one call on its result."""
    tokens, logits = qjax.generate(model, PROMPTS, 6, return_logits=True, **options)
    assert tokens[:, :5].tolist() == [PROMPTS[0], [0, 0, 0, *PROMPTS[1]]]
    np.testing.assert_array_equal(tokens[:, 5:], logits.argmax(-1))
    mask = (np.arange(11) >= np.array([[0], [3]])).astype(np.int32)
    return logits, np.asarray(model(tokens, mask))[:, 4:-1]


def quantized(model, **fields):
    return qjax.quantize(model, qjax.Recipe(**{"ranges": "minmax"} | fields), DATA)


@pytest.mark.long
@pytest.mark.parametrize("cache", [True, False])
def test_float_logits_are_those_of_a_plain_call(llama, cache):
    np.testing.assert_allclose(*generated_and_called(llama, cache=cache), atol=2e-5)


def test_more_tokens_compile_nothing_more(llama):
    qjax.generate(llama, PROMPTS, 2)
    with compilations() as compiled:
        qjax.generate(llama, PROMPTS, 30, stop=[3, 4])
    assert compiled == []


@pytest.mark.long
def test_gpt2_generates_up_to_its_window(tmp_path):
    twin = Twin()
    twin.gpt2(IDS)
    model = twin.load(tmp_path, "GPT2LMHeadModel", n_positions=6)
    window = len(model.params["wpe.weight"])
    tokens, logits = qjax.generate(model, [1, 2], window - 2, return_logits=True)
    np.testing.assert_allclose(logits, model(tokens[None], np.ones((1, window), int))[0, 1:-1], atol=1e-4)
    with pytest.raises(qjax.QjaxError, match=f"do not fit.*window of {window}"):
        qjax.generate(model, [1, 2], window - 1)


@pytest.mark.long
def test_an_integer_only_model_gives_the_same_codes_with_a_4_bit_cache(llama):
    recipe = qjax.Recipe.preset(
        "transformer-integer", cache="uint4", ranges="minmax", methods=(), preserve_type=False
    )
    integer = qjax.lower(qjax.quantize(llama, recipe, DATA))
    assert not integer.float_ops
    for node in (node for node in integer.graph.nodes if node.op.kind == "matmul"):
        assert [integer.plan.scheme(name).bits for name in node.inputs] == [8, 4]
    logits, called = generated_and_called(integer)
    assert logits.dtype == np.int16
    np.testing.assert_array_equal(logits, called)


@pytest.mark.long
def test_a_cache_per_token_is_rounded_by_head_and_survives_a_file(llama, tmp_path):
    fields = {"weights": None, "activations": None, "select": {"kinds": ["dense"]}, "simulation": "float"}
    overrides = {"*.context": {"cache": "int8/group8"}}
    sim = quantized(llama, cache="uint4/token", overrides=overrides, **fields)
    np.testing.assert_allclose(*generated_and_called(sim), atol=2e-5)
    qjax.save(qjax.lower(sim), path := tmp_path / "m.safetensors")
    seen = qjax.load(path).capture(DATA)
    keys, values = (node for node in sim.graph.nodes if node.op.kind == "round_tokens")
    x = np.asarray(seen[keys.inputs[0]])
    lo, hi = np.minimum(x.min(-2, keepdims=True), 0), np.maximum(x.max(-2, keepdims=True), 0)
    step = (hi - lo) / 15
    zero = np.rint(-lo / step)
    expected = (np.clip(np.rint(x / step) + zero, 0, 15) - zero) * step
    np.testing.assert_allclose(seen[keys.output], expected, atol=1e-5)
    x = np.asarray(seen[values.inputs[0]]).reshape(-1, 8)
    step = np.abs(x).max(-1, keepdims=True) / 127
    np.testing.assert_allclose(seen[values.output].reshape(-1, 8), np.rint(x / step) * step, atol=1e-5)

    # What the quantized model is compared with has no rounding.
    assert "round_tokens" not in {node.op.kind for node in qjax.load(path, as_float=True).graph.nodes}
    cut, constants = Cut(sim.plan, [keys], [keys.output]), constant_values(unquantized(sim))
    for ranges, name in ((None, keys.inputs[0]), ({}, keys.output)):
        (found,) = cut.piece.run(cut.inward(constants), ranges, cut.inward(seen)).values()
        np.testing.assert_allclose(found, seen[name], atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cache": "int8/channel"}, "per tensor, token or group"),
        ({"overrides": {"*.k_proj": {"cache": "uint4"}}}, "matches no product of attention"),
        ({"overrides": {"*": {"cache": "uint4/token"}}, "target": "onnxruntime"}, "no uint4/token cache"),
    ],
)
def test_a_cache_that_cannot_be_is_refused(llama, fields, message):
    with pytest.raises(qjax.QjaxError, match=message):
        quantized(llama, **fields)


def traced(length="length", causal=True, mix=lambda x: x):
    """Two layers with absolute positions and no mask input. `einsum` puts the values first."""
    random = np.random.default_rng(0)
    shapes = {"tokens": (12, 8), "places": (8, 8), "qkv": (2, 8, 24), "head": (8, 12)}
    params = {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}

    @loose
    def decoder(p, ids):
        batch, tokens = ids.shape
        x = mix(p["tokens"][ids] + p["places"][jnp.arange(tokens)])
        kept = jnp.arange(tokens)[:, None] + (0 if causal else 1) >= jnp.arange(tokens)
        for weight in p["qkv"]:
            q, k, v = jnp.split((x.reshape(-1, 8) @ weight).reshape(batch, tokens, 2, 12), 3, -1)
            shares = jax.nn.softmax(jnp.where(kept, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2, -1e9))
            x = x + jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)
        return x @ p["head"]

    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"batch, {length}"), np.int32)
    return qjax.trace(decoder, params, example), lambda ids: np.asarray(jax.jit(decoder)(params, ids))


def test_the_cache_is_found_in_either_operand_and_leaves_the_queries_of_a_fused_layer_alone():
    plan = prepare(traced()[0], qjax.Recipe.preset("transformer-integer", cache="uint4", methods=())).plan
    products = [node for node in plan.graph.nodes if node.op.kind == "matmul"]
    assert [[plan.scheme(x).bits for x in node.inputs] for node in products] == [[8, 4], [4, 8]] * 2
    assert plan.scheme(next(node.output for node in plan.graph.nodes if node.op.kind == "dense")).bits == 16


@pytest.mark.long
@pytest.mark.parametrize("length", ["length", 8])
def test_a_traced_decoder_takes_prompts_of_two_lengths(length):
    model, plain = traced(length)
    tokens, logits = qjax.generate(model, [[1, 2, 3], [4]], 3, return_logits=True)
    expected = plain(np.stack([tokens[0], np.roll(tokens[1], -2)]))
    np.testing.assert_allclose(logits, [expected[0, 2:5], expected[1, :3]], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": False}, "is not causal"),
        ({"mix": lambda x: x - x.mean(1, keepdims=True)}, "may mix tokens"),
        ({"mix": lambda x: x + jnp.arange(x.shape[1])[::-1, None] / 9}, "changes with the length"),
    ],
)
def test_a_model_that_a_cache_would_change_runs_without_one(options, message):
    model, plain = traced(**options)
    with pytest.warns(qjax.QjaxWarning, match=message):
        _, logits = qjax.generate(model, [[1, 2, 3]], 1, return_logits=True)
    np.testing.assert_allclose(logits[:, 0], plain(np.int32([[1, 2, 3]]))[:, -1], atol=1e-4)


def test_rows_end_at_a_stop_token(llama):
    free = qjax.generate(llama, PROMPTS, 6, temperature=9.0)
    stops = [free[0, 5], free[1, 7]]
    ends = [5 + np.isin(row[5:], stops).argmax() + 1 for row in free]
    stopped = qjax.generate(llama, PROMPTS, 6, temperature=9.0, stop=stops, pad=0)
    assert stopped.tolist() == [[*row[:n], *[0] * (max(ends) - n)] for row, n in zip(free, ends, strict=True)]


@pytest.mark.parametrize("places", [[], [(0, 8)], [(1, 5)], [(0, 17), (1, 7)]])
def test_greedy_steps_in_one_call_are_those_of_separate_calls(llama, places):
    free = qjax.generate(llama, PROMPTS, 20)
    options = {"stop": [free[place] for place in places], "pad": 1, "return_logits": True}
    together = qjax.generate(llama, PROMPTS, 20, **options)
    apart = qjax.generate(llama, PROMPTS, 20, top_k=1, **options)
    for found, expected in zip(together, apart, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert not places or together[0].tolist() != free.tolist()


def test_samples_follow_the_softmax_of_the_top_logits(llama):
    draws = [
        qjax.generate(llama, PROMPTS, 1, temperature=4.0, top_k=3, seed=seed)[0, 5] for seed in range(100)
    ]
    logits = qjax.generate(llama, PROMPTS, 1, return_logits=True)[1][0, 0]
    top = np.argsort(-logits)[:3]
    assert set(draws) <= set(top)
    shares = np.bincount(draws, minlength=48)[top] / 100
    np.testing.assert_allclose(shares, special.softmax(logits[top] / 4), atol=0.13)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[1, 48]], {}, "the id 48"),
        ([[1.5]], {}, "whole numbers"),
        ("text", {}, "real numbers"),
        ([[1], []], {}, "at least one token"),
        ([[1, 2]], {"attention_mask": [[1, 0]]}, "on the left"),
        ([[1, 2]], {"attention_mask": [[1]]}, "shape of ids"),
        ([[1] * 63], {}, "window of 64"),
        ([[1]], {"top_k": 0}, "top_k"),
        ([[1]], {"temperature": -1}, "temperature"),
    ],
)
def test_bad_prompts_and_options_are_refused(llama, ids, options, message):
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.generate(llama, ids, 2, **options)
