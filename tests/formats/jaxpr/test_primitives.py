"""Each way of writing an op must compute what the function does, and become the nodes listed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from tests.formats.jaxpr.checks import assert_same, kinds, normal, traced
from tests.loose import loose

SHAPES = {"w": (4, 5), "heads": (4, 2, 3), "hb": (2, 3), "merge": (6, 4, 5), "v": (4,), "b": (5,)}
SHAPES |= {"hwio": (3, 3, 4, 5), "oihw": (5, 6, 3, 3), "wio": (3, 2, 6), "table": (9, 4)}
P = {name: normal(*shape, seed=1) for name, shape in SHAPES.items()}
ROWS, SEQUENCE, IMAGE = normal(3, 4), normal(3, 6, 4), normal(3, 6, 6, 4)
NHWC = ("NHWC", "HWIO", "NHWC")


def window(x, init, combine, size=(1, 3, 3, 1), strides=(1, 2, 2, 1), padding="SAME"):
    return lax.reduce_window(x, init, combine, size, strides, padding)


def sums(x, *geometry):
    return window(x, 0.0, lax.add, *geometry)


CHANNELS_FIRST = (1, 1, 3, 3), (1, 1, 2, 2)

CASES = {
    "weight first": (lambda p, x: (p["w"].T @ x.T + p["b"][:, None]).T, ROWS, "dense"),
    "vmapped": (lambda p, x: jax.vmap(lambda row: p["w"].T @ row + p["b"])(x), ROWS, "dense"),
    "vector weight": (lambda p, x: x @ p["v"], ROWS, "dense reshape"),
    "heads": (lambda p, x: jnp.einsum("btc,chd->bthd", x, p["heads"]) + p["hb"], SEQUENCE, "dense reshape"),
    "merged": (lambda p, x: jnp.einsum("btc,tco->bo", x, p["merge"]), SEQUENCE, "reshape dense"),
    "scores": (lambda p, x: jnp.einsum("bqc,bkc->bqk", x, x), SEQUENCE, "transpose matmul"),
    "weight per token": (
        lambda p, x: jnp.einsum("btc,tco->bto", x, p["merge"]),
        SEQUENCE,
        "transpose matmul transpose",
    ),
    "conv": (
        lambda p, x: lax.conv_general_dilated(x, p["hwio"], (2, 1), "SAME", None, (1, 2), NHWC) + p["b"],
        IMAGE,
        "conv",
    ),
    "conv channels first": (
        lambda p, x: jax.nn.relu(lax.conv(x, p["oihw"], (1, 1), "VALID") + p["b"][:, None, None]),
        IMAGE,
        "transpose conv elementwise transpose",
    ),
    "conv 1-D grouped": (
        lambda p, x: lax.conv_general_dilated(
            x, p["wio"], (1,), [(2, -1)], None, None, ("NWC", "WIO", "NWC"), 2
        ),
        SEQUENCE,
        "conv",
    ),
    "conv transposed": (
        lambda p, x: lax.conv_transpose(x, p["hwio"].swapaxes(2, 3), (2, 2), "SAME", transpose_kernel=True),
        IMAGE,
        "conv",
    ),
    "max pool": (lambda p, x: window(x, -jnp.inf, lax.max), IMAGE, "max_pool"),
    "pool of rows": (
        lambda p, x: window(x, -jnp.inf, lax.max, (1, 2), (1, 2)),
        ROWS,
        "reshape max_pool reshape",
    ),
    "average": (lambda p, x: sums(x) / 9, IMAGE, "average_pool"),
    "average of real values": (lambda p, x: sums(x) / sums(jnp.ones_like(x)), IMAGE, "average_pool"),
    "average channels first": (
        lambda p, x: sums(x, *CHANNELS_FIRST) / sums(jnp.ones_like(x), *CHANNELS_FIRST),
        IMAGE,
        "transpose average_pool transpose",
    ),
    "window sum": (lambda p, x: sums(x), IMAGE, "average_pool elementwise"),
    "mean": (lambda p, x: x - x.mean((1, 2), keepdims=True), IMAGE, "mean subtract"),
    "not a mean": (lambda p, x: x.sum(1) / 5, SEQUENCE, "sum elementwise"),
    "mean of the batch": (lambda p, x: x - x.mean(0), ROWS, "mean subtract"),
    "half the batch's sum": (lambda p, x: x.sum(0) / 2, ROWS, "sum elementwise"),
    "softmax": (lambda p, x: jax.nn.softmax(x, 1), SEQUENCE, "softmax"),
    "plain softmax": (lambda p, x: (e := jnp.exp(x)) / e.sum(-1, keepdims=True), ROWS, "softmax"),
    "softmax shifted along its axis": (lambda p, x: jax.nn.softmax(x - p["v"]), ROWS, "subtract softmax"),
    "log softmax": (lambda p, x: jax.nn.log_softmax(x), ROWS, "log_softmax"),
    "logsumexp": (lambda p, x: jax.vmap(lambda row: row - jax.nn.logsumexp(row))(x), ROWS, "log_softmax"),
    "variance": (lambda p, x: x.var(1), ROWS, "mean subtract elementwise mean"),
    "prelu": (lambda p, x: jnp.where(x > 0, x, p["v"] * x), ROWS, "prelu"),
    "prelu by parts": (lambda p, x: jnp.maximum(0, x) + p["v"] * jnp.minimum(x, 0), ROWS, "prelu"),
    "standardised": (lambda p, x: (x - p["v"]) / (p["v"] ** 2 + 1), ROWS, "subtract multiply"),
    "gate": (
        lambda p, x: x * jax.nn.sigmoid(x.max(1))[:, None],
        SEQUENCE,
        "reduce_max elementwise reshape multiply",
    ),
    "pad": (lambda p, x: jnp.pad(x, ((0, 0), (1, 2)), constant_values=3), ROWS, "pad"),
    "pad and crop": (lambda p, x: lax.pad(x, 0.0, ((0, 0, 0), (-1, 2, 0))), ROWS, "pad slice"),
    "index": (lambda p, x: x[:, -1], SEQUENCE, "slice reshape"),
    "range": (lambda p, x: x[:, 1:3, 2:], SEQUENCE, "slice slice"),
    "strides": (lambda p, x: x[:, ::2, 1::3], IMAGE, "slice slice"),
    "reversed": (lambda p, x: x[:, ::-1], ROWS, "slice"),
    "picked": (lambda p, x: x[:, np.array([[2, 0], [5, -2]])], SEQUENCE, "gather"),
    "dynamic slice": (lambda p, x: lax.dynamic_slice_in_dim(x, 5, 3, 1), SEQUENCE, "slice"),
    "split": (lambda p, x: jnp.multiply(*jnp.split(x, 2, 1)), ROWS, "slice slice multiply"),
    "stack": (lambda p, x: jnp.stack([x, -x], 1), ROWS, "elementwise reshape reshape concat"),
    "class token": (
        lambda p, x: jnp.concatenate([jnp.broadcast_to(p["v"], (x.shape[0], 1, 4)), x], 1),
        SEQUENCE,
        "broadcast concat",
    ),
    "tile": (lambda p, x: jnp.tile(x, (1, 2)), ROWS, "reshape broadcast reshape"),
    "repeat": (lambda p, x: x.repeat(2, 1), IMAGE, "reshape broadcast reshape"),
    "nearest": (
        lambda p, x: jax.image.resize(x, (x.shape[0], 12, 9, 4), "nearest"),
        IMAGE,
        "reshape broadcast reshape gather",
    ),
    "take": (lambda p, i: jnp.take(p["table"], i, axis=0), np.int32([[1, -1], [8, 0], [3, 3]]), "embedding"),
    "vmapped row": (
        lambda p, i: jax.vmap(lambda j: jnp.asarray(p["table"])[j])(i),
        np.int32([1, -1, 4]),
        "embedding",
    ),
    "argmax": (lambda p, x: x.argmax(-1), ROWS, "argmax"),
    "constant branch": (lambda p, x: lax.cond(p["v"][0] > 99, jnp.sin, jnp.tanh, x), ROWS, "elementwise"),
}


@pytest.mark.parametrize("name", CASES)
def test_becomes_the_expected_nodes(name):
    fn, x, expected = CASES[name]
    assert kinds(traced(fn, P, x)) == expected.split()


ACTIVATIONS = {
    "relu": [jax.nn.relu, lambda x: jnp.where(x > 0, x, 0), lambda x: jnp.where(x < 0, 0, x)],
    "relu6": [jax.nn.relu6, lambda x: lax.clamp(0.0, x, 6.0)],
    "clip": [jax.nn.hard_tanh],
    "leaky_relu": [jax.nn.leaky_relu],
    "elu": [jax.nn.elu],
    "silu": [jax.nn.silu],
    "gelu_tanh": [jax.nn.gelu],
    "gelu": [lambda x: jax.nn.gelu(x, approximate=False)],
    "softplus": [jax.nn.softplus],
    "hard_swish": [jax.nn.hard_swish],
    "hard_sigmoid": [jax.nn.hard_sigmoid],
    "elementwise": [
        jax.nn.mish,
        jax.nn.selu,
        lambda x: x * (x > 1),
        lambda x: jnp.minimum(jax.nn.silu(x), 20),
    ],
}


@pytest.mark.long
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_one_node(name):
    for activation in ACTIVATIONS[name]:
        model = traced(lambda p, x, f=activation: f(x @ p["w"]), P, 10 * ROWS)
        assert [node.name for node in model.graph.nodes] == ["w/dense", name]


@pytest.mark.parametrize("before", [lambda p, x: x @ p["w"], lambda p, x: x * p["v"]])
def test_a_chain_does_not_swallow_a_clip_that_can_be_fused(before):
    model = traced(lambda p, x: jnp.tanh(jax.nn.relu6(before(p, x))), P, ROWS)
    assert [node.name for node in model.graph.nodes][1:] == ["relu6", "tanh"]


OPAQUE = {
    "cumsum": lambda x: jnp.cumsum(x, 1),
    "sort": lambda x: jnp.sort(x, 0),
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "scatter": lambda x: x.at[:, jnp.array([3, 1])].set(2.0),
    "gather": lambda x: x[x.argmin(1) % x.shape[0], x.argmax(1)],
    "cond": lambda x: lax.cond(x.sum() > 0, lambda: jax.nn.relu(x), lambda: x - x.mean(0)),
}


@pytest.mark.parametrize("primitive", OPAQUE)
def test_anything_else_runs_in_float_with_its_gradient(primitive):
    @loose
    def fn(p, x):
        return OPAQUE[primitive](x * p["v"])

    model = traced(fn, P, ROWS)
    assert primitive in [node.name for node in model.graph.nodes if node.op.kind == "opaque"]
    got = jax.jit(jax.grad(lambda p: (model.apply(p, ROWS) ** 2).sum(), allow_int=True))(model.params)
    np.testing.assert_allclose(got["v"], jax.jit(jax.grad(lambda p: (fn(p, ROWS) ** 2).sum()))(P)["v"], 1e-5)


def test_random_keys_and_complex_numbers_pass_through():
    def fn(p, x):
        return jnp.abs(jnp.fft.rfft(x)) + jax.random.uniform(jax.random.key(3), (x.shape[0], 3))

    traced(fn, None, ROWS)


def test_other_free_axes():
    @loose
    def fn(p, x):
        y = lax.conv_general_dilated(x, p["hwio"], (2, 2), "SAME", dimension_numbers=NHWC)
        y = window(y, -jnp.inf, lax.max)
        tokens = y.reshape(y.shape[0], -1, 5)
        return y.mean((1, 2)), tokens[:, -1], tokens + jnp.arange(tokens.shape[1])[:, None]

    model = qjax.trace(fn, P, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4*h, 8*w, 4"), "float32"))
    assert model.graph.inputs[0].shape == (None, None, None, 4)
    assert "mean" in kinds(model)
    for x in (normal(1, 4, 16, 4), normal(3, 12, 8, 4)):
        assert_same(model, fn, P, x)
