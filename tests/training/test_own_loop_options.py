"""What `qjax.Training` is asked for is honoured, or else refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import qjax
from qjax import QjaxError, QjaxWarning, Recipe, Scheme

RANDOM = np.random.default_rng(0)
X, W, V = (RANDOM.normal(size=(8, 8)).astype("f") for _ in range(3))
PAIR = {"first": W, "second": V}


def linear(w, x):
    return x @ w


def two_layers(p, x):
    return jnp.tanh(x @ p["first"]) @ p["second"]


def training_of(fn, params, x=X, **fields):
    recipe = Recipe(**{"weights": "int4", "activations": None, "ranges": "minmax"} | fields)
    return qjax.Training(qjax.trace(fn, params, x), recipe)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train": {"dampening": 1}}, "train.dampening"),
        ({"train": {"batch_norm_batches": 4}}, "train.batch_norm_batches"),
        ({"train": {"keep_codes": True}}, "train.keep_codes"),
        ({"activations": "int8", "accumulator_bits": 12}, "accumulator_bits would change"),
        ({"tensor_ranges": {"params/dense:folded_weight": (-1, 1)}}, "only exists after training"),
    ],
)
def test_what_would_be_ignored_or_would_change_codes_is_refused(fields, message):
    with pytest.raises(QjaxError, match=message):
        training_of(lambda w, x: 4 * (x @ w), W, **fields)


def test_groups_are_refused_where_the_integer_model_permutes_rows():
    def channels_first(p, x):
        return lax.conv(x.transpose(0, 3, 1, 2), p[0], (1, 1), "SAME").reshape(x.shape[0], -1) @ p[1]

    given = channels_first, [W.reshape(2, 8, 2, 2), V], X.reshape(2, 2, 2, 8)
    training_of(*given)
    with pytest.raises(QjaxError, match="other groups"):
        training_of(*given, weights="int4/group4")


def test_a_frozen_weight_s_range_stays_and_other_ranges_or_paths_are_refused():
    training = training_of(two_layers, PAIR, train={"freeze": "first"})
    ranges, state = training.init(two_layers, PAIR, X)
    assert list(ranges["scales"]) == ["second/dense:weight"]
    with pytest.raises(QjaxError, match="not the ranges of this Training"):
        training.wrap(two_layers)(PAIR, ranges | {"scales": {}}, state, X)
    with pytest.raises(QjaxError, match="none of the model's paths"):
        training.trainable({"params": PAIR})


def test_a_part_of_a_stack_cannot_be_frozen():
    def stacked(w, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0]

    stack = np.stack([W, V])
    assert training_of(stacked, stack, train={"freeze": "params"}).trainable(stack) is False
    with pytest.raises(QjaxError, match="only some of the layers"):
        training_of(stacked, stack, train={"freeze": "params:0"})


def test_a_product_in_the_loss_is_not_taken_for_attention():
    def attention(w, x):
        return (x @ w) @ x.swapaxes(1, 2)

    def with_loss(w, x):
        return (y := attention(w, x)) @ y

    x = X.reshape(4, 2, 8)
    training = training_of(attention, W, x, activations="int8")
    ranges, state = training.init(attention, W, x)
    jax.eval_shape(training.wrap(lambda w, x: attention(w, x) + attention(w, -x)), W, ranges, state, x)
    with pytest.raises(QjaxError, match="more products of two activations"):
        jax.eval_shape(training.wrap(with_loss), W, ranges, state, x)


def test_what_training_never_rounds_is_a_warning():
    with pytest.warns(QjaxWarning, match="training only rounds what products read"):
        training_of(two_layers, PAIR, activations="int8", overrides={"first/*": {"activations": "int2"}})
    with pytest.warns(QjaxWarning, match="weights stay in float"):
        training_of(lambda p, i: p[0][i] @ p[1], [np.tile(W, (256, 1)), V], np.arange(4, dtype="i"))


def test_masked_logits_are_no_divergence_and_the_earliest_fault_is_named():
    def masked(w, x):
        return jnp.where(np.eye(8, dtype=bool), -jnp.inf, x @ w)

    training = training_of(linear, W)
    ranges, state = training.init(linear, W, X)
    training.check(jax.jit(training.wrap(masked))(W, ranges, state, X)[1])
    with pytest.raises(QjaxError, match="step 2: the function's output"):
        training.check(state._replace(fault=np.array([[-1, -1], [7, 0], [2, 2]])))
    broken = jax.tree.map(lambda offset: np.full(offset.shape, np.nan, "f"), ranges)
    with pytest.raises(QjaxError, match="the range of 'params/dense:weight'"):
        training.check(jax.jit(training.wrap(linear))(W, broken, state, X)[1])
    with pytest.raises(QjaxError, match="the range of 'params/dense:weight'"):
        training.finish(qjax.trace(linear, W, X), broken, state)


def test_codes_come_from_the_float32_weight_through_any_casts():
    def cast(w, x):
        return x @ w.astype("bfloat16").astype("float32")

    training = training_of(cast, W, weights="int8")
    ranges, state = training.init(cast, W, X)
    plain, found = (jax.jit(training.wrap(fn))(W, ranges, state, X)[0] for fn in (linear, cast))
    assert_allclose(found, plain, atol=1e-6)


def test_freeze_holds_a_computed_weight_by_its_path_and_refuses_its_layer():
    def gained(p, x):
        return jnp.tanh(x @ p["p_first"]) @ (p["p_second"] / jnp.abs(p["p_second"]).max())

    params = {"p_first": W, "p_second": V}
    assert not training_of(gained, params, train={"freeze": "p_*[td]"}).trainable(params)["p_second"]
    with pytest.raises(QjaxError, match="not a parameter as it stands"):
        training_of(gained, params, train={"freeze": "*"})


def test_finish_refuses_a_bias_that_overflows():
    model = qjax.trace(fn := lambda p, x: x @ p[0] + p[1], params := [W, np.full((1, 8), 1e3, "f")], X)
    training = qjax.Training(model, Recipe(ranges="minmax", bias_bits=8))
    with pytest.raises(QjaxError, match="overflows int8"):
        training.finish(model, *training.init(fn, params, X), X)


def test_per_token_activations_follow_the_estimator_and_round_at_random():
    fields = {"weights": None, "activations": "int4/token/stochastic", "train": {"estimator": tripled}}
    training = training_of(linear, W, **fields)
    ranges, state = training.init(linear, W, X)
    sim = training.finish(qjax.trace(linear, W, X), ranges, state)
    for run in (
        lambda x, step: training.wrap(linear)(W, ranges, state._replace(step=step), x)[0],
        lambda x, step: sim.apply(sim.params, x, key=jax.random.key(step)),
    ):
        both = jax.jit(jax.value_and_grad(lambda x, step, run=run: run(x, step).sum()))
        (first, gradient), (second, _) = (both(X, np.int32(step)) for step in (0, 1))
        assert_allclose(gradient, 3 * np.ones_like(X) @ W.T, atol=1e-5)
        assert first != second


def tripled(rounded):
    return 3 * rounded.value


@pytest.mark.parametrize(
    "scheme", ["int8/half_even", "int8", "mxfp4/floor", Scheme.parse("int8"), Scheme(4, limits=(-5, 5))]
)
def test_a_gradient_s_scheme_survives_a_config(scheme):
    recipe = Recipe(train={"input_gradients": scheme})
    assert Recipe(**recipe.to_config()) == recipe
