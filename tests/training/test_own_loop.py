"""`qjax.Training`: the test owns the module, the optimizer and the loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import qjax
from qjax import nn
from tests.flax_nnx import import_nnx
from tests.loose import loose

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 4, 256)
IMAGES = (RANDOM.normal(size=(4, 6, 6, 2))[LABELS] + RANDOM.normal(size=(256, 6, 6, 2))).astype("f")
ROWS = IMAGES.reshape(256, -1)[:32, :8]
W4A4 = qjax.Recipe(weights="int4", activations="uint4", target="onnxruntime", ranges="minmax")


def normal(*shape):
    return (RANDOM.normal(size=shape) / np.sqrt(shape[-2] if shape[1:] else 1)).astype("f")


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def assert_ships(sim, trained_logits, tmp_path):
    integer = qjax.lower(sim)
    qjax.save(integer, tmp_path / "m.onnx")
    assert integer.float_ops == () and qjax.verify(tmp_path / "m.onnx", IMAGES, integer).mismatches == 0
    classes = np.argmax(integer(IMAGES), -1)
    assert np.mean(classes == LABELS) > 0.95 and np.mean(classes == np.argmax(trained_logits, -1)) > 0.97


@loose
def test_an_nnx_model_ends_as_an_exact_onnx_file(tmp_path):
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(2, 8, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(8, momentum=0.8, rngs=rngs)
            self.drop = nnx.Dropout(0.2, rngs=rngs)
            self.head = nnx.Linear(288, 4, rngs=rngs)

        def __call__(self, x):
            return self.head(self.drop(nnx.relu(self.norm(self.conv(x)))).reshape(x.shape[0], -1))

    def call(net, x):
        return net(x)

    net = Net(nnx.Rngs(0))
    net.eval()
    training = qjax.Training(qjax.trace(call, net, IMAGES[:2]), W4A4)
    net.train()
    ranges, state = training.init(call, net, IMAGES)
    quantized, adam = training.wrap(call), optax.adam(0.01)
    optimizer, moments = nnx.Optimizer(net, adam, wrt=nnx.Param), adam.init(ranges)

    @nnx.jit
    def step(net, optimizer, ranges, moments, state):
        def loss(net, ranges):
            logits, after = quantized(net, ranges, state, IMAGES)
            return cross_entropy(logits, LABELS), after

        (by_net, by_ranges), state = nnx.grad(loss, argnums=(0, 1), has_aux=True)(net, ranges)
        optimizer.update(net, by_net)
        updates, moments = adam.update(by_ranges, moments)
        return optax.apply_updates(ranges, updates), moments, state

    for _ in range(40):
        ranges, moments, state = step(net, optimizer, ranges, moments, state)
    assert state.step == net.drop.rngs.count[...] == 40 and np.all(net.norm.var[...] != 1)
    assert all(np.any(offset) for offset in jax.tree.leaves(ranges))
    net.eval()
    sim = training.finish(qjax.trace(call, net, IMAGES[:2]), ranges, state, IMAGES)
    assert_ships(sim, jax.jit(quantized)(net, ranges, state, IMAGES)[0], tmp_path)


class Twin(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key):
        self.conv = eqx.nn.Conv2d(2, 8, 3, padding=1, key=key)
        self.norm = eqx.nn.BatchNorm(8, "batch", momentum=0.8, mode="batch")
        self.drop = eqx.nn.Dropout(0.2)
        self.head = eqx.nn.Linear(288, 4, key=key)

    def __call__(self, x, statistics, key):
        x, statistics = self.norm(self.conv(x.transpose(2, 0, 1)), statistics)
        return self.head(self.drop(jax.nn.relu(x), key=key).ravel()), statistics


@pytest.mark.long
@loose
def test_its_equinox_twin_does_too(tmp_path):
    def forward(both, x, key):
        keys = jax.random.split(key, len(x))
        return jax.vmap(both[0], (0, None, 0), (0, None), axis_name="batch")(x, both[1], keys)

    def predict(both, x):
        return jax.vmap(lambda x: eqx.nn.inference_mode(both[0])(x, both[1], None)[0])(x)

    net, statistics = eqx.nn.make_with_state(Twin)(key := jax.random.key(0))
    training = qjax.Training(qjax.trace(predict, (net, statistics), IMAGES[:2]), W4A4)
    ranges, state = training.init(forward, (net, statistics), IMAGES, key)
    quantized, adam, learned = training.wrap(forward), optax.adam(0.01), (net, ranges)
    moments = adam.init(eqx.filter(learned, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(learned, moments, statistics, state, key):
        def loss(learned):
            (logits, after), later = quantized((learned[0], statistics), learned[1], state, IMAGES, key)
            return cross_entropy(logits, LABELS), (after, later)

        gradients, (statistics, state) = eqx.filter_grad(loss, has_aux=True)(learned)
        updates, moments = adam.update(gradients, moments)
        return eqx.apply_updates(learned, updates), moments, statistics, state

    for own in jax.random.split(key, 40):
        learned, moments, statistics, state = step(learned, moments, statistics, state, own)
    both, ranges = (learned[0], statistics), learned[1]
    sim = training.finish(qjax.trace(predict, both, IMAGES[:2]), ranges, state, IMAGES)
    assert_ships(sim, eqx.filter_jit(training.wrap(predict))(both, ranges, state, IMAGES)[0], tmp_path)


def normed(p, x):
    return nn.relu(nn.batch_norm(p["norm"], nn.dense(p["first"], x))) @ p["last"]


NORMED = {
    "first": {"weight": normal(8, 6), "bias": normal(6)},
    "norm": {
        "gamma": np.float32([1, -2, 0.5, 3, -0.1, 1]),
        "beta": normal(6),
        "mean": normal(6),
        "variance": np.full(6, 0.7, "f"),
    },
    "last": normal(6, 3),
}


@pytest.mark.long
@pytest.mark.parametrize("weights", ["int3", "uint3", "int3/tensor", "int3-full", "int4/group4", "int8"])
def test_the_integer_model_has_the_codes_and_ranges_that_training_used(weights):
    model = qjax.trace(normed, NORMED, ROWS)
    training = qjax.Training(model, qjax.Recipe(weights=weights, activations="uint6", ranges="minmax"))
    ranges, state = training.init(normed, NORMED, ROWS)
    ranges = jax.tree.map(lambda offset: offset + 0.05, ranges)
    integer = qjax.lower(training.finish(model, ranges, state, ROWS))
    expected = jax.jit(training.wrap(normed))(NORMED, ranges, state, ROWS)[0]
    assert np.abs(integer(ROWS) - expected).max() < 0.06 * np.abs(expected).max()

    # The layer is linear in its input, so the gradient to that shows the weight as it was rounded.
    first = training.wrap(
        lambda p, x: (nn.dense(p["first"], x), jnp.zeros_like(x[:, :6]) * x[:, :6] @ p["last"])
    )
    zero = np.zeros((1, 8), "f")
    rounded = jax.jit(jax.jacobian(lambda x: first(NORMED, ranges, state, x)[0][0]))(zero)[0, :, 0].T
    name = integer.graph.live_nodes[0].inputs[1]
    folds = "folded" in name
    assert folds == (weights != "int3-full")  # whose codes cannot be mirrored
    factors = NORMED["norm"]["gamma"] / np.sqrt(NORMED["norm"]["variance"] + 1e-5) if folds else np.ones(6)
    stored = integer.qparams[name].dequantize(integer.weights[name])
    np.testing.assert_allclose(stored, np.asarray(rounded) * factors, rtol=1e-5, atol=1e-7)


STACK = {"layers": normal(3, 8, 8), "hidden": normal(8, 8), "key": normal(8, 8)}


def stacked(p, x, wrap=lambda layer: layer, dtype="float32"):
    p, x = jax.tree.map(lambda array: jnp.asarray(array, dtype), (p, x))
    x = lax.scan(wrap(lambda h, w: (jnp.tanh(h @ w), None)), x, p["layers"])[0]
    x = lax.scan(wrap(lambda h, _: (jnp.tanh(h @ p["hidden"]), None)), x, length=4)[0]
    return jnp.einsum("bi,bj,bj->bi", x, x, jnp.einsum("ji,bi->bj", p["key"], x)).astype("float32")


@pytest.mark.long
def test_it_works_under_jaxs_transformations_and_in_bfloat16():
    recipe = qjax.Recipe(weights="int4", ranges="minmax")
    training = qjax.Training(model := qjax.trace(stacked, STACK, ROWS), recipe)
    ranges, state = training.init(stacked, STACK, ROWS)
    assert len([name for name in ranges["scales"] if name.endswith(":weight")]) == 5

    def gradients(fn, around=lambda quantized: quantized):
        quantized = around(lambda p, x: training.wrap(fn)(p, ranges, state, x)[0])
        return jax.jit(jax.value_and_grad(lambda p: quantized(p, ROWS).sum()))(STACK)

    def by_scan(quantized):
        return lambda p, x: lax.map(lambda part: quantized(p, part), x.reshape(4, 8, 8))

    def by_vmap(quantized):
        return lambda p, x: jax.vmap(quantized, (None, 0))(p, x.reshape(4, 8, 8))

    plain = gradients(stacked)
    inside = gradients(lambda p, x: stacked(p, x, jax.checkpoint))
    for found in (inside, *(gradients(stacked, around) for around in (jax.checkpoint, by_scan, by_vmap))):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), found, plain)
    narrow = gradients(lambda p, x: stacked(p, x, dtype="bfloat16"))[1]["key"]
    assert narrow.dtype == np.float32 and np.std(narrow - plain[1]["key"]) < 0.3 * np.std(narrow)

    later = jax.jit(training.wrap(stacked))(STACK, ranges, state, 3 * ROWS)[1]
    np.testing.assert_allclose(later.bounds["x"][1], (0.99 + 0.01 * 3) * ROWS.max(), rtol=1e-6)
    assert qjax.lower(training.finish(model, ranges, state, ROWS)).float_ops == ()


@pytest.mark.long
@loose
def test_linen_keeps_its_collections_and_statistics_get_no_gradient():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            return linen.Dense(3)(linen.BatchNorm(not train)(linen.Dense(6)(x)))

    variables = Block().init(jax.random.key(0), ROWS)
    recipe = qjax.Recipe(weights="int4", train={"freeze": "Dense_0"})
    training = qjax.Training(qjax.trace(Block().apply, variables, ROWS), recipe)
    ranges, state = training.init(Block().apply, variables, ROWS)
    quantized = training.wrap(Block().apply)
    (_, changed), _ = quantized(variables, ranges, state, ROWS, train=True, mutable="batch_stats")
    assert np.any(changed["batch_stats"]["BatchNorm_0"]["mean"])
    gradients = jax.jit(jax.grad(lambda v: (quantized(v, ranges, state, ROWS)[0] ** 2).sum()))(variables)
    moved = jax.tree.map(lambda g: bool(np.any(g)), gradients)
    assert moved == training.trainable(variables)
    assert moved["params"]["Dense_1"]["kernel"] and not moved["params"]["Dense_0"]["kernel"]
    assert not moved["batch_stats"]["BatchNorm_0"]["var"]


def linear(w, x):
    return x @ w


def started(w, x, fn=linear, **fields):
    training = qjax.Training(qjax.trace(linear, w, x), qjax.Recipe(**fields))
    return training, *training.init(fn, w, x)


@pytest.mark.long
def test_schedules_of_widths_and_of_an_estimator():
    def fading(rounded, step):
        return rounded.value / (1.0 + step.astype("float32"))

    w, x = normal(64, 1), np.eye(64, dtype="f")
    training, ranges, state = started(
        w, x, weights="int2", activations=None, train={"widths": {0: 6, 4: 2}, "estimator": fading}
    )
    quantized = jax.jit(
        jax.value_and_grad(
            lambda w, s: ((y := training.wrap(linear)(w, ranges, s, x)[0]).sum(), y), has_aux=True
        )
    )
    found = [quantized(w, state._replace(step=jnp.int32(step))) for step in (0, 3, 4)]
    assert [len(np.unique(y)) for (_, y), _ in found][1:] == [5, 3] and len(np.unique(found[0][0][1])) > 16
    assert [float(gradient[0, 0]) for _, gradient in found] == pytest.approx([1, 1 / 4, 1 / 5])
    with pytest.raises(qjax.QjaxError, match="still at 6 bits"):
        training.finish(qjax.trace(linear, w, x), ranges, state)


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["int8", "fp8-e5m2", "mxfp4"])
def test_gradients_lie_on_the_grid_and_are_unbiased(scheme):
    """With identities as the input and the weight, both gradients are the rounded one itself."""
    eye, arriving = np.eye(32, dtype="f"), normal(32, 32)
    schemes = {"input_gradients": scheme, "weight_gradients": scheme}
    training, ranges, state = started(eye, eye, weights="int8", activations="uint8", train=schemes)

    def gradients(step):
        def loss(w, x):
            return (training.wrap(linear)(w, ranges, state._replace(step=step), x)[0] * arriving).sum()

        return jax.grad(loss, (0, 1))(eye, eye)

    by_weight, by_input = map(np.asarray, jax.jit(lambda: lax.map(gradients, jnp.arange(200)))())
    levels = np.float64(qjax.Scheme.parse(scheme).levels or range(-127, 128))
    for found, summed in ((by_weight, 0), (by_input, 1)):
        scale = np.abs(arriving).max(summed if scheme == "mxfp4" else None, keepdims=True) / levels.max()
        steps = found[0] / (2 ** np.ceil(np.log2(scale)) if scheme == "mxfp4" else scale)
        assert np.isclose(steps[..., None], levels, rtol=1e-4, atol=1e-9).any(-1).all()
        assert np.std(found.mean(0) - arriving) < 0.15 * np.std(found[0] - arriving)


@pytest.mark.long
def test_a_diverging_run_names_the_step_and_the_first_tensor():
    training = qjax.Training(model := qjax.trace(normed, NORMED, ROWS), qjax.Recipe(weights="int4"))
    ranges, state = training.init(normed, NORMED, ROWS)
    broken = NORMED | {"norm": NORMED["norm"] | {"variance": np.full(6, -1, "f")}}
    quantized = jax.jit(training.wrap(normed))
    for params in (NORMED, NORMED, broken, broken):
        training.check(state) if state.step < 3 else None
        state = quantized(params, ranges, state, ROWS)[1]
    for call in (lambda: training.check(state), lambda: training.finish(model, ranges, state, ROWS)):
        with pytest.raises(qjax.QjaxError, match="at step 2: 'relu' is not finite"):
            call()


def test_what_cannot_be_honoured_is_refused():
    def looping(w, x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, x @ w), (0, x[:, :3]))[1]

    w = normal(8, 3)
    with pytest.raises(qjax.QjaxError, match="never runs the layers"):
        started(w, ROWS, looping)
    with pytest.raises(qjax.QjaxError, match="Unknown layer or weight in freeze"):
        started(w, ROWS, train={"freeze": "nothing*"})
    with pytest.raises(qjax.QjaxError, match="Methods"):
        started(w, ROWS, methods=["gptq"])
