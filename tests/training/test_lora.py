import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qjax
from qjax import QjaxError, Recipe, nn
from tests.formats.test_hub_transformers import IDS, MASK, Twin
from tests.small_models import perceptron

RANDOM = np.random.default_rng(0)


def packed(model, scheme):
    return qjax.lower(qjax.quantize(model, Recipe(weights=scheme, activations=None, ranges="static")))


def drawn(*shape):
    return RANDOM.normal(size=shape).astype("f") / 4


def recurrent(p, x):
    rows = nn.relu(nn.conv(p["conv"], x)).sum(2).swapaxes(0, 1)
    return jax.lax.scan(lambda h, x: (jnp.tanh(x + nn.dense(p["cell"], h)), None), rows[0], rows)[0]


def test_adapters_of_a_convolution_and_in_a_loop_act_as_changes_of_the_weights(tmp_path):
    params, x = {"conv": {"weight": drawn(3, 3, 2, 8)}, "cell": {"weight": drawn(8, 8)}}, drawn(4, 5, 5, 2)
    base = packed(qjax.trace(recurrent, params, x), "int4")
    adapted = qjax.lora(base, rank=2, alpha=4)
    assert_array_equal(adapted(x), base(x))
    values = {
        n: base.qparams[f"{n}/weight"].dequantize(np.asarray(base.weights[f"{n}/weight"])) for n in params
    }

    def reference(adapters, x):
        return recurrent(
            {n: {"weight": values[n] + 2 * own["a"].dot(own["b"])} for n, own in adapters.items()}, x
        )

    adapters = jax.tree.map(lambda own: drawn(*own.shape), adapted.params)
    ours, theirs = (
        jax.jit(jax.grad(lambda p, f=f: f(p, x).sum()))(adapters) for f in (adapted.apply, reference)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), ours, theirs)

    trained, expected = adapted.replace(params=adapters), jax.jit(reference)(adapters, x)
    assert_allclose(trained.merge()(x), expected, atol=1e-5)
    packed(trained.merge(), "int8")
    for scheme, tolerance in ((None, 1e-5), ("uint7", 0.05)):
        qjax.save(trained.lower(scheme), tmp_path / "model.safetensors")
        loaded = qjax.load(tmp_path / "model.safetensors")
        assert_allclose(loaded(x), expected, atol=tolerance)
        assert bool(loaded.float_weights) == (scheme is None)
        for name, codes in base.weights.items():
            assert_array_equal(loaded.weights[name], codes)


@pytest.mark.long
def test_the_backward_pass_keeps_no_decoded_weight():
    def deep(p, x):
        for weight in p:
            x = jnp.tanh(x @ weight)
        return x

    x, weights = drawn(2, 256), [drawn(256, 256) for _ in range(8)]
    adapted = qjax.lora(packed(qjax.trace(deep, weights, x), "nf4"), rank=2)
    backward = jax.eval_shape(lambda a: jax.vjp(lambda p: a.apply(p, x), a.params)[1], adapted)
    assert (
        sum(kept.size * kept.dtype.itemsize for kept in jax.tree.leaves(backward)) < 1.3 * adapted.base.nbytes
    )
    gradient = jax.jit(lambda a: jax.grad(lambda p: a.apply(p, x).sum())(a.params))
    assert gradient.lower(adapted).compile().memory_analysis().temp_size_in_bytes < 3 * weights[0].nbytes


@pytest.mark.long
def test_a_hub_transformer_learns(tmp_path):
    twin = Twin()
    twin.gpt2(IDS)
    base = packed(twin.load(tmp_path, "GPT2LMHeadModel"), "int4/group4")
    adapted = qjax.lora(base, ["*.query", "lm_head"], rank=2)
    assert set(adapted.params) == {"h.0.attn.c_attn.query", "h.1.attn.c_attn.query", "lm_head"}
    loss = jax.jit(
        jax.value_and_grad(lambda p: -jax.nn.log_softmax(adapted.apply(p, IDS, MASK))[..., 3].mean())
    )
    before, gradients = loss(adapted.params)
    assert all(np.any(own["b"]) for own in gradients.values())
    params = jax.tree.map(lambda p, g: p - 0.1 * g, adapted.params, gradients)
    after = loss(params)[0]
    assert after < before
    merged = adapted.replace(params=params).merge()
    assert_allclose(-jax.nn.log_softmax(merged(IDS, MASK))[..., 3].mean(), after, rtol=1e-4)


def test_what_cannot_take_adapters_is_refused():
    model = perceptron()[0]
    base = packed(model, "int4")
    for arguments, message in (
        ((model,), "takes the IntegerModel"),
        (
            (qjax.lower(qjax.quantize(model, Recipe(activations="int8/token", ranges="static"))),),
            "needs float activations",
        ),
        ((base, "midle"), "Did you mean 'middle'"),
        ((base, []), "layer that can take an adapter"),
        ((base, "*", 0), "rank must be"),
    ):
        with pytest.raises(QjaxError, match=message):
            qjax.lora(*arguments)
    with pytest.raises(QjaxError, match="the shapes"):
        qjax.lora(base).replace(params=qjax.lora(base, rank=2).params)
