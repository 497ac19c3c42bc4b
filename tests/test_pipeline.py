import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import qjax
from qjax import QjaxError, Recipe, nn
from qjax.pipeline import prepare
from qjax.targets import get_target
from tests.random_graphs import random_model
from tests.small_models import perceptron


def layer_bits(plan):
    """The widths of each node's input, weight and output."""
    schemes = {node.name: map(plan.scheme, (*node.inputs[:2], node.output)) for node in plan.graph.live_nodes}
    return {name: [scheme and scheme.bits for scheme in own] for name, own in schemes.items()}


def test_edge_bits_widen_the_first_and_last_layers():
    plan = prepare(perceptron()[0], Recipe(weights="int4", activations="uint3", edge_bits=8)).plan
    assert layer_bits(plan) == {"first": [8, 8, 3], "middle": [3, 4, 8], "last": [8, 8, 8]}
    plan = prepare(perceptron()[0], Recipe(activations="int16", edge_bits=8)).plan
    assert layer_bits(plan)["last"] == [16, 8, 16]


def test_overrides_apply_in_order_and_beat_edge_bits():
    overrides = {"*st": {"weights": "int5"}, "la*": {"weights": "int6", "activations": "int16"}}
    plan = prepare(perceptron()[0], Recipe(weights="int4", edge_bits=8, overrides=overrides)).plan
    assert layer_bits(plan) == {"first": [8, 5, 8], "middle": [8, 4, 8], "last": [8, 6, 16]}


@pytest.mark.long
@pytest.mark.parametrize(
    ("fields", "float_ops"),
    [
        ({"overrides": {"middle": {"weights": None, "activations": None}}}, ("middle",)),
        ({"overrides": {"last": {"activations": None}}}, ()),
        ({"activations": None, "weights": "uint4/group8"}, ("first", "middle", "last")),
        ({"activations": "uint8/channel"}, ("first", "middle", "last")),
    ],
)
def test_models_that_are_partly_float_still_agree(fields, float_ops):
    model, data = perceptron()
    sim = qjax.quantize(model, Recipe(**fields), data)
    integer = qjax.lower(sim)
    assert integer.float_ops == float_ops
    np.testing.assert_array_equal(integer(data["x"]), sim(data["x"]))
    assert qjax.evaluate(integer, data) > 0.8


def test_a_node_can_have_its_own_range_pass():
    model, data = perceptron()
    sim = qjax.quantize(
        model,
        Recipe(ranges="minmax", overrides={"middle": {"ranges": "static"}}, input_ranges={"x": (-4, 4)}),
        data,
    )
    first, middle, _ = (float(sim.qparams[node.output].range[1]) for node in sim.graph.nodes)
    assert middle == pytest.approx(15) != first


@pytest.mark.long
@pytest.mark.parametrize("example", range(3))
def test_folding_and_fusion_keep_the_function(seed, example):
    model, inputs = random_model(
        seed, layers=("conv", "depthwise", "batch_norm", "relu", "max_pool", "add"), depth=12
    )
    prepared = prepare(model, Recipe()).model
    assert len(prepared.graph.nodes) < len(model.graph.nodes)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), prepared(inputs), model(inputs))


@pytest.mark.long
def test_a_tensor_that_is_also_an_output_is_not_fused_away():
    def network(params, x):
        y = nn.dense(params, x)
        return y, nn.relu(y)

    model = qjax.trace(network, {"weight": np.eye(2, dtype=np.float32)}, x := np.float32([[-1, 1]]))
    before, after = qjax.lower(qjax.quantize(model, Recipe(), x))(x)
    np.testing.assert_allclose([before[0], after[0]], [[-1, 1], [0, 1]], atol=0.01)


@pytest.mark.long
def test_a_layer_too_wide_for_one_int32_sum():
    x = np.ones((2, 140_000), np.float32)
    model = qjax.trace(lambda w, x: x @ w, jnp.ones((140_000, 1)), x)
    assert qjax.lower(qjax.quantize(model, Recipe(), x))(x)[0, 0] == pytest.approx(140_000)


def test_lower_names_the_layer_that_a_target_cannot_hold():
    model, data = perceptron()
    narrow = type(get_target("generic"))(
        **{**vars(get_target("generic")), "accumulator_bits": lambda site: 16}
    )
    with pytest.raises(QjaxError, match=r"accumulator of 'first'.* has 16"):
        qjax.lower(qjax.quantize(model, Recipe(target=narrow), data))


@pytest.mark.long
def test_calls_are_checked():
    model, data = perceptron()
    integer = qjax.lower(qjax.quantize(model, Recipe(activations="uint4", preserve_type=False), data))
    codes = integer.qparams["x"].quantize(data["x"])
    assert integer(x=codes).dtype == np.uint8
    for bad, message in [
        (data["x"], "takes uint8 codes"),
        (codes + 9, "from 0 to 15"),
        (codes[:, :3], "shape"),
    ]:
        with pytest.raises(QjaxError, match=message):
            integer(bad)
    with pytest.raises(QjaxError, match="Unknown input 'z'"):
        model(z=data["x"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"wieghts": "int8"}, "Did you mean 'weights'"),
        ({"activations": "unit8"}, "activations: .*Did you mean 'uint8'"),
        ({"ranges": "min-max"}, "Did you mean 'minmax'"),
        ({"ranges": {"learned": {"step": 5}}}, "Did you mean 'steps'"),
        ({"train": {"steps": 0}}, "steps: .*greater than 0"),
        ({"train": {"loss": "distil"}}, "Did you mean 'distill'"),
        ({"train": {"optimizer": optax.adam(1e-3)}}, "optax.adam itself"),
        ({"ranges": qjax.ranges.MinMax}, r"as MinMax\(\)"),
        ({"target": "genric"}, "Did you mean 'generic'"),
        ({"input_ranges": {"image": (0, 1)}}, "Unknown input"),
        ({"input_ranges": {"x": (1, 0)}}, "minimum first"),
        ({"overrides": {"midle": {"weights": "int4"}}}, "Did you mean 'middle'"),
        ({"weights": "int8/token"}, "only weights have groups"),
    ],
)
def test_mistakes_in_a_recipe_are_found_before_any_data_is_needed(fields, message):
    with pytest.raises(QjaxError, match=message):
        prepare(perceptron()[0], Recipe(**fields))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: qjax.quantize(model, seed=-1), "seed must be"),
        (lambda model: qjax.quantize(model, Recipe(ranges=lambda task: None)), "must return"),
        (
            lambda model: qjax.quantize(model, Recipe(ranges=lambda task: dict.fromkeys(task.schemes, 1.0))),
            r"'x' must be \(lo, hi\)",
        ),
        (lambda model: model.apply({"first": {"weight": 0}}, np.ones((1, 8))), "flat dict.*first/weight"),
        (lambda model: qjax.SimulatedModel(prepare(model, Recipe()).plan, {}).apply(np.ones(8)), "structure"),
        (lambda model: qjax.save("model.safetensors", model), "a model and then a path"),
    ],
)
def test_mistaken_arguments_are_named(call, message):
    with pytest.raises(QjaxError, match=message):
        call(perceptron()[0])


def test_one_iterator_can_be_both_calibration_and_training_data():
    model, data = perceptron()
    sizes = []

    def counting(task):
        sizes.extend(batch.size for batch in task.data)
        return dict.fromkeys(task.activations, (-1, 1))

    batches = iter([data["x"][:3], data["x"][:5]])
    qjax.quantize(model, Recipe(ranges=counting), batches, batches)
    assert sizes == [3, 5]


def test_a_deep_copy_keeps_its_target():
    plan = prepare(perceptron()[0], Recipe()).plan
    assert copy.deepcopy(plan) == plan


def test_a_nan_weight_is_named():
    model, data = perceptron()
    broken = model.replace(params={**model.params, "last/bias": jnp.full(5, jnp.nan)})
    with pytest.raises(QjaxError, match="'last/bias' holds NaN"):
        qjax.quantize(broken, Recipe(), data)


def test_a_recipe_round_trips_through_its_config():
    ternary = qjax.Scheme(2, limits=(-1, 1))
    recipe = Recipe(
        weights=ternary, ranges={"learned": {"start": "kl"}}, train=True, overrides={"a*": {"weights": None}}
    )
    assert Recipe(**recipe.to_config()) == recipe
    assert recipe.to_config()["ranges"] == {"learned": {"start": "kl"}}


def test_fractions_for_an_integer_input_are_refused():
    model = qjax.trace(lambda table, ids: table[ids], jnp.eye(3), np.int32([0, 2]))
    for use in (model, lambda ids: qjax.quantize(model, Recipe(), ids)):
        with pytest.raises(QjaxError, match="'ids' takes whole numbers"):
            use(np.float32([0.7, 2]))


def test_training_data_that_the_recipe_does_not_use_is_pointed_out():
    model, x = perceptron()
    with pytest.warns(qjax.QjaxWarning, match=r"Recipe\(train=True\)"):
        qjax.quantize(model, Recipe(ranges="minmax"), x, train=dict(x))


def test_float_is_not_the_name_of_a_scheme():
    with pytest.raises(QjaxError, match="give None, or null"):
        Recipe(weights="float")
