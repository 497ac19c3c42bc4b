import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax import nn
from tests.formats.jaxpr.checks import assert_same, kinds, normal, traced
from tests.loose import loose

IMAGE, SIGNAL = normal(3, 7, 6, 4), normal(3, 7, 4)
NORM = {name: normal(4, seed=i) ** 2 + 0.1 for i, name in enumerate(nn.init_batch_norm(4))}


def product(*shape):
    return {"weight": normal(*shape), "bias": normal(shape[-1])}


@loose
def xla_conv(p, x, strides, padding, dilation=None, groups=1):
    layout = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NWC", "WIO", "NWC")
    return (
        lax.conv_general_dilated(x, p["weight"], strides, padding, None, dilation, layout, groups) + p["bias"]
    )


def window_sums(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


# The layer, the same in JAX's own functions, the parameters and the input.
LAYERS = {
    "dense": (nn.dense, loose(lambda p, x: x @ p["weight"] + p["bias"]), product(4, 5), SIGNAL),
    "conv": (
        lambda p, x: nn.conv(p, x, stride=(2, 1), dilation=(1, 2), groups=2),
        lambda p, x: xla_conv(p, x, (2, 1), "SAME", (1, 2), 2),
        product(3, 2, 2, 6),
        IMAGE,
    ),
    "conv 1-D": (
        lambda p, x: nn.conv(p, x, padding=[(2, 0)]),
        lambda p, x: xla_conv(p, x, (1,), [(2, 0)]),
        product(3, 4, 5),
        SIGNAL,
    ),
    "conv depthwise": (
        lambda p, x: nn.depthwise_conv(p, x, stride=2, padding=1),
        lambda p, x: xla_conv(p, x, (2, 2), [(1, 1)] * 2, groups=4),
        product(3, 3, 1, 8),
        IMAGE,
    ),
    **{
        f"conv transposed {padding}": (
            lambda p, x, padding=padding: nn.conv_transpose(p, x, stride=(2, 3), padding=padding),
            loose(lambda p, x, pad=padding: lax.conv_transpose(x, p["weight"], (2, 3), pad) + p["bias"]),
            product(3, 2, 4, 5),
            IMAGE,
        )
        for padding in ("SAME", "VALID")
    },
    "batch_norm": (
        nn.batch_norm,
        loose(lambda p, x: (x - p["mean"]) / jnp.sqrt(p["variance"] + 1e-5) * p["gamma"] + p["beta"]),
        NORM,
        IMAGE,
    ),
    "max_pool": (lambda p, x: nn.max_pool(x), lambda p, x: x[:, :6].reshape(3, 3, 2, 4).max(2), None, SIGNAL),
    "average_pool": (
        lambda p, x: nn.avg_pool(x, 3, stride=2, padding="SAME"),
        lambda p, x: window_sums(x) / window_sums(jnp.ones_like(x)),
        None,
        IMAGE,
    ),
    "mean": (lambda p, x: nn.global_avg_pool(x), lambda p, x: x.sum((1, 2)) / 42, None, IMAGE),
    "softmax": (lambda p, x: nn.softmax(x, 1), lambda p, x: jax.nn.softmax(x, 1), None, SIGNAL),
    "reshape": (lambda p, x: nn.flatten(x), lambda p, x: x.reshape(3, 28), None, SIGNAL),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_equals_jax_and_traces_to_one_node(name):
    layer, reference, params, x = LAYERS[name]
    model = traced(layer, params, x)
    assert kinds(model) == name.split()[:1]
    np.testing.assert_allclose(model(x), jax.jit(reference)(params, x), rtol=1e-5, atol=1e-5)


def test_activations_equal_those_of_jax():
    names = [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "sigmoid",
        "tanh",
        "softplus",
        "silu",
        "gelu",
        "hard_sigmoid",
        "hard_swish",
    ]
    ours, theirs = (
        jax.jit(lambda x, m=m: {n: getattr(m, n)(x) for n in names})(5 * SIGNAL) for m in (nn, jax.nn)
    )
    for name in names:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=2e-6, err_msg=name)


def test_initializers():
    key = jax.random.key(0)
    conv = nn.init_conv(key, 32, 64, (5,), groups=2, bias=False)
    assert {name: value.shape for name, value in conv.items()} == {"weight": (5, 16, 64)}
    assert np.var(conv["weight"]) == pytest.approx(2 / 80, rel=0.1)
    assert jax.eval_shape(lambda: nn.init_depthwise_conv(key, 4, multiplier=2))["weight"].shape == (
        3,
        3,
        1,
        8,
    )
    np.testing.assert_allclose(nn.batch_norm(nn.init_batch_norm(4), SIGNAL), SIGNAL, rtol=1e-4)


def test_training_batch_norm_uses_and_tracks_the_batch_statistics():
    y, running = jax.jit(lambda: nn.batch_norm_train(NORM, IMAGE, momentum=0.75))()
    np.testing.assert_allclose(np.mean(y, (0, 1, 2)), NORM["beta"], rtol=1e-4)
    np.testing.assert_allclose(np.std(y, (0, 1, 2)), NORM["gamma"], rtol=1e-4)
    np.testing.assert_allclose(running["mean"], 0.75 * NORM["mean"] + 0.25 * IMAGE.mean((0, 1, 2)), 1e-5)
    np.testing.assert_allclose(
        running["variance"], 0.75 * NORM["variance"] + 0.25 * IMAGE.var((0, 1, 2)), 1e-5
    )


@pytest.mark.long
def test_layers_trace_for_images_of_any_size():
    def network(p, x):
        return nn.global_avg_pool(nn.avg_pool(nn.depthwise_conv(p, nn.max_pool(x), stride=2)))

    params, shape = product(3, 3, 1, 4), jax.export.symbolic_shape("b, 8*h, 8*w, 4")
    model = qjax.trace(network, params, jax.ShapeDtypeStruct(shape, "float32"))
    assert kinds(model) == ["max_pool", "conv", "average_pool", "mean"]
    assert_same(model, network, params, normal(3, 8, 16, 4))


def test_a_transformed_layer_is_not_mistaken_for_the_layer():
    traced(lambda p, x: jax.vmap(lambda row: nn.softmax(row, 0))(x), None, SIGNAL)
    traced(lambda p, x: jax.grad(lambda x: nn.dense(p, x * x).sum())(x), product(4, 4), SIGNAL[:, 0])
    model = traced(
        lambda p, x: jax.vmap(lambda one: nn.depthwise_conv(p, one[None])[0])(x), product(3, 1, 4), SIGNAL
    )
    assert set(kinds(model)) - {"reshape"} == {"conv"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv(product(3, 3, 4, 5), SIGNAL), "2 spatial axes"),
        (lambda: nn.conv(product(3, 3, 2, 5), IMAGE), "does not fit 4 input channels"),
        (lambda: nn.max_pool(IMAGE, (2,)), "one entry for each spatial axis"),
        (lambda: nn.max_pool(IMAGE, padding="sane"), "Did you mean 'SAME'"),
        (lambda: nn.init_conv(None, 4, 5, groups=2), "2 groups"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(qjax.QjaxError, match=message):
        call()
