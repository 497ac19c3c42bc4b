"""Models written with Flax Linen, Flax NNX and Equinox."""

import warnings

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import nn
from tests.flax_nnx import import_nnx
from tests.formats.jaxpr.checks import assert_same, kinds, normal, traced
from tests.loose import loose

X = normal(6, 8, 8, 3)
STEM, DEPTHWISE, HEAD = (
    {"weight": normal(*shape) / 3, "bias": normal(shape[-1], seed=len(shape) + shape[-2])}
    for shape in [(3, 3, 3, 4), (3, 3, 1, 4), (16, 5)]
)
NORM = {
    name: normal(4, seed=seed) ** 2 + 0.5 for seed, name in enumerate(["gamma", "beta", "mean", "variance"])
}
LAYERS = "conv batch_norm elementwise conv add elementwise max_pool average_pool reshape dense softmax"


def in_qjax():
    def network(p, x):
        x = nn.relu(nn.batch_norm(p["norm"], nn.conv(p["stem"], x)))
        x = nn.relu6(nn.add(x, nn.depthwise_conv(p["depthwise"], x)))
        return nn.softmax(nn.dense(p["head"], nn.flatten(nn.avg_pool(nn.max_pool(x)))))

    return network, {"stem": STEM, "norm": NORM, "depthwise": DEPTHWISE, "head": HEAD}


@loose
def flax_network(x, stem, norm, depthwise, head):
    x = linen.relu(norm(stem(x)))
    x = linen.max_pool(linen.relu6(x + depthwise(x)), (2, 2), (2, 2))
    return linen.softmax(head(linen.avg_pool(x, (2, 2), (2, 2)).reshape(x.shape[0], -1)))


def flax_arrays():
    products = {"stem": STEM, "depthwise": DEPTHWISE, "head": HEAD}
    params = {name: {"kernel": p["weight"], "bias": p["bias"]} for name, p in products.items()}
    params["norm"] = {"scale": NORM["gamma"], "bias": NORM["beta"]}
    return params, {"norm": {"mean": NORM["mean"], "var": NORM["variance"]}}


def in_linen():
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            stem, norm = linen.Conv(4, (3, 3), name="stem"), linen.BatchNorm(True, name="norm")
            depthwise = linen.Conv(4, (3, 3), feature_group_count=4, name="depthwise")
            return flax_network(x, stem, norm, depthwise, linen.Dense(5, name="head"))

    return Network().apply, dict(zip(["params", "batch_stats"], flax_arrays(), strict=True))


def in_nnx():
    nnx = import_nnx()

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.stem = nnx.Conv(3, 4, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
            self.depthwise = nnx.Conv(4, 4, (3, 3), feature_group_count=4, rngs=rngs)
            self.head = nnx.Linear(16, 5, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, deterministic=True)

        def __call__(self, x):
            return flax_network(self.dropout(x), self.stem, self.norm, self.depthwise, self.head)

    network = nnx.eval_shape(lambda: Network(nnx.Rngs(0)))
    for arrays in flax_arrays():
        nnx.update(network, arrays)
    return lambda network, x: network(x), network


def in_equinox():
    class Network(eqx.Module):
        stem: eqx.nn.Conv2d
        norm: eqx.nn.BatchNorm
        depthwise: eqx.nn.Conv2d
        head: eqx.nn.Linear

        def __init__(self, key):
            self.stem = eqx.nn.Conv2d(3, 4, 3, padding=1, key=key)
            self.norm = eqx.nn.BatchNorm(4, "batch", inference=True, mode="ema")
            self.depthwise = eqx.nn.Conv2d(4, 4, 3, padding=1, groups=4, key=key)
            self.head = eqx.nn.Linear(16, 5, key=key)

        def __call__(self, x, state):
            x = jax.nn.relu(self.norm(self.stem(x.transpose(2, 0, 1)), state)[0])
            x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu6(x + self.depthwise(x)))
            return jax.nn.softmax(self.head(eqx.nn.AvgPool2d(2, 2)(x).ravel()))

    network, state = eqx.nn.make_with_state(Network)(jax.random.key(0))
    arrays = [
        *(p["weight"].transpose(3, 2, 0, 1) for p in (STEM, DEPTHWISE)),
        HEAD["weight"].reshape(2, 2, 4, 5).transpose(3, 2, 0, 1).reshape(5, 16),
        NORM["gamma"],
        *(p["bias"].reshape(-1, 1, 1) for p in (STEM, DEPTHWISE)),
        HEAD["bias"],
        NORM["beta"],
    ]
    network = eqx.tree_at(
        lambda n: [
            getattr(m, field) for field in ("weight", "bias") for m in (n.stem, n.depthwise, n.head, n.norm)
        ],
        network,
        arrays,
    )
    state = state.set(network.norm.ema_state_index, (NORM["mean"], NORM["variance"]))
    return lambda pair, x: jax.vmap(pair[0], (0, None), axis_name="batch")(x, pair[1]), (network, state)


def codes(model):
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax"), X))
    assert not integer.float_ops
    return np.asarray(integer(X))


@pytest.fixture(scope="module")
def expected_codes():
    return codes(traced(*in_qjax(), X))


@pytest.mark.long
@pytest.mark.parametrize("write", [in_linen, in_nnx, in_equinox])
def test_one_network_gives_the_same_codes_in_every_library(write, expected_codes):
    fn, params = write()
    model = traced(fn, params, X)
    assert kinds(model) == LAYERS.split()
    assert [node.name for node in model.graph.nodes][:5] == ["stem", "norm", "relu", "depthwise", "add"]
    norm = model.graph.nodes[1]
    assert norm.op.epsilon == 1e-5
    np.testing.assert_array_equal([model.params[name] for name in norm.inputs[1:]], list(NORM.values()))
    np.testing.assert_array_equal(codes(model), expected_codes)


@pytest.mark.long
@pytest.mark.parametrize("write", [in_linen, in_nnx, in_equinox])
def test_weights_go_back_into_the_librarys_pytree(write):
    fn, params = write()
    model = qjax.trace(fn, params, X)
    restored = qjax.read_back(
        model.replace(params={k: 2 * np.asarray(v) for k, v in model.params.items()}), params
    )
    assert jax.tree.structure(restored) == jax.tree.structure(params)
    for got, given in zip(jax.tree.leaves(restored), jax.tree.leaves(params), strict=True):
        np.testing.assert_array_equal(
            got, 2 * given if getattr(given, "dtype", None) == np.float32 else given
        )


def random_variables(module, x):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    return jax.tree.map(lambda spec: normal(*spec.shape) ** 2 / 4, shapes)


@pytest.mark.long
def test_linen_nodes_are_named_after_their_modules():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(True, use_scale=False, use_bias=False)(
                linen.ConvTranspose(2, (2, 2), (2, 2))(x)
            )
            return linen.avg_pool(linen.gelu(x), (3, 3), (2, 2), "SAME", count_include_pad=False)

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.remat(Block)(name="second")(Block(name="first")(x))

    model = traced(Network().apply, random_variables(Network(), X), X, tolerance=1e-4)
    names = ["ConvTranspose_0", "BatchNorm_0", "gelu_tanh", "average_pool"]
    assert [n.name for n in model.graph.nodes] == [
        f"{block}/{name}" for block in ("first", "second") for name in names
    ]


def test_linen_attention_has_four_dense_layers_with_biases():
    attention, x = linen.MultiHeadDotProductAttention(2), normal(3, 5, 4)
    model = traced(attention.apply, random_variables(attention, x), x)
    dense = {node.name: len(node.inputs) for node in model.graph.nodes if node.op.kind == "dense"}
    assert dense == dict.fromkeys(["query", "key", "value", "out"], 3)
    assert [k for k in kinds(model) if k in ("matmul", "softmax", "opaque")] == [
        "matmul",
        "softmax",
        "matmul",
    ]


@pytest.mark.long
def test_linen_recurrent_layer_lowers_with_each_weight_stored_once():
    rnn, x = linen.RNN(linen.SimpleCell(3)), normal(4, 2, 4)
    variables = random_variables(rnn, x)
    model = traced(rnn.apply, variables, x)
    jax.tree.map(np.testing.assert_array_equal, qjax.read_back(model, variables), variables)
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax"), x)
    integer = qjax.lower(sim)
    assert not integer.float_ops
    np.testing.assert_allclose(integer(x), model(x), atol=0.05)


@pytest.mark.long
def test_equinox_mlp_with_functions_among_its_leaves():
    mlp = eqx.nn.MLP(4, 2, 4, 2, use_bias=False, key=jax.random.key(0))
    model = traced(lambda mlp, x: jax.vmap(mlp)(x), mlp, normal(3, 4))
    assert [node.name for node in model.graph.nodes] == ["layers/0", "relu", "layers/1", "relu_1", "layers/2"]


def test_equinox_batch_norm_that_debiases_its_statistics():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")
    apply = jax.vmap(lambda norm, state, x: norm(x, state), (None, None, 0), (0, None), "batch")
    state = jax.jit(lambda: apply(norm, state, X)[1])()
    model = traced(lambda pair, x: apply(*pair, x)[0], (eqx.nn.inference_mode(norm), state), X)
    assert kinds(model) == ["transpose", "batch_norm", "transpose"]


def test_nnx_state_and_embedding():
    nnx = import_nnx()
    layers = nnx.Sequential(
        nnx.Embed(9, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(layers)
    ids = jnp.int32([[1, 8], [0, 3]])

    def fn(state, ids):
        return nnx.merge(graph, state)(ids)

    model = qjax.trace(fn, state, ids[:1])
    assert (kinds(model), list(model.params)) == (["embedding"], ["layers/0/embedding"])
    assert_same(model, fn, state, ids)


@pytest.mark.long
@pytest.mark.parametrize("message", ["sums over its examples", "draws random numbers"])
def test_a_module_in_training_mode_is_noticed(message):
    nnx = import_nnx()
    rngs, x = nnx.Rngs(0), np.ones((4, 3), np.float32)
    module = nnx.BatchNorm(3, rngs=rngs) if "sums" in message else nnx.Dropout(0.5, rngs=rngs)
    with pytest.warns(qjax.QjaxWarning, match=f"{message}.*module.eval"):
        qjax.trace(lambda module, x: module(x), module, x)
    module.eval()
    with warnings.catch_warnings(action="error", category=qjax.QjaxWarning):
        qjax.trace(lambda module, x: module(x), module, x)
