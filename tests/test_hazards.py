"""Ways in which quantizers are known to fail, each on the smallest input that shows it.

They are numbered from 01 to 20: `pytest -k hazard_07` runs one. A test that takes `deploy` or `target` runs
three times: on our own file, in a default session of ONNX Runtime, and in LiteRT's reference kernels.
"""

import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import qjax
from qjax import QjaxError, QjaxWarning, QuantParams, Recipe, Scheme, nn
from qjax.kernels import fixed_point
from qjax.kernels.conv import conv_int8
from qjax.ranges import statistics
from tests.deployed import Deployed
from tests.jaxprs import float_primitives
from tests.loose import loose


def f32(values):
    return np.asarray(values, np.float32)


def affine(params, x):
    return x @ params["w"] + params["b"][None] if "b" in params else x @ params["w"]


@pytest.fixture(
    params=["generic", *(pytest.param(name, marks=pytest.mark.long) for name in ("onnxruntime", "litert"))]
)
def target(request):
    return request.param


@pytest.fixture
def quantize(target):
    def quantize(model, data, **fields):
        return qjax.quantize(model, Recipe(**{"ranges": "minmax", "target": target, **fields}), data)

    return quantize


@pytest.fixture
def deploy(quantize, tmp_path_factory):
    return lambda *args, **fields: Deployed(quantize(*args, **fields), tmp_path_factory.mktemp("deployed"))


def given(**ranges):
    """A range pass that gives each tensor the range under its name, or else that under `others`."""
    return lambda task: {name: ranges.get(name, ranges["others"]) for name in task.activations}


@pytest.mark.long
def test_hazard_01_an_all_zero_channel_has_a_positive_scale_exact_zeros_and_finite_gradients(target, deploy):
    x = f32([[1, 0], [0.5, -1]])
    model = qjax.trace(affine, {"w": f32([[0, 1], [0, -1]]), "b": f32([0, 0])}, x)
    sim = (deployed := deploy(model, x)).sim
    assert (sim.qparams["w"].scale > 0).all()
    assert deployed(x)[:, 0].tolist() == [0, 0]
    if target != "generic":  # what follows is no matter of the runtime
        return
    gradients = jax.grad(lambda params: sim.apply(params, x).sum())(sim.params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))

    tiny, scheme = np.full(4, 1e-6, np.float16), Scheme.parse("int8")
    np.testing.assert_allclose(scheme.params(*scheme.observe(tiny)).fake_quantize(tiny), f32(tiny), rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("weights", ["int8", "uint8/tensor", "int8/pow2"])
def test_hazard_02_tiny_weights_do_not_clip_the_bias(deploy, weights):
    x = f32([[0, 127.5], [127.5, 0]])  # an input scale of 0.5
    model = qjax.trace(affine, {"w": np.full((2, 2), 1e-7, np.float32), "b": f32([5, -4.5])}, x)
    deployed = deploy(model, x, weights=weights)
    np.testing.assert_allclose(deployed(x), [[5, -4.5]] * 2, atol=deployed.step())


@pytest.mark.long
@pytest.mark.parametrize(("weights", "flattens"), [([1, 1e-10, 1], False), ([1, 1, 1], True)])
def test_hazard_03_folding_a_dead_batch_norm_channel(deploy, weights, flattens):
    x = f32([[1], [-2]])
    norm = {**nn.init_batch_norm(3), "variance": f32([1, 1e-14, 1]), "gamma": f32([1, 1, 0])}
    model = qjax.trace(
        lambda p, x: nn.batch_norm(p["norm"], x @ p["w"]), {"w": f32([weights]), "norm": norm}, x
    )
    folded = qjax.quantize(model, Recipe(weights=None, activations=None, ranges="minmax"), x)
    assert [node.op.kind for node in folded.graph.nodes] == ["dense"]
    np.testing.assert_allclose(folded(x), model(x), rtol=1e-6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", QjaxWarning)
        deployed = deploy(model, x, weights="int8/tensor")
    np.testing.assert_allclose(deployed(x), model(x), atol=2 * deployed.step())
    assert any("flattens" in str(w.message) and "[0]" in str(w.message) for w in caught) == flattens


@pytest.mark.long
def test_hazard_04_a_scale_pushed_past_zero_stays_positive_and_exports(quantize, tmp_path):
    x = f32([[0], [0.255]])
    sim = quantize(qjax.trace(affine, {"w": f32([[1]])}, x), x)
    assert sim.qparams[sim.outputs[0]].scale == pytest.approx(1e-3)
    gradients = {
        "weights": jax.tree.map(jnp.zeros_like, sim.params["weights"]),
        "ranges": jax.tree.map(jnp.ones_like, sim.params["ranges"]),
    }
    updates, _ = optax.sgd(0.1).update(gradients, optax.sgd(0.1).init(sim.params))
    sim = sim.replace(params=optax.apply_updates(sim.params, updates))
    assert all((params.scale > 0).all() for params in sim.qparams.values())
    deployed = Deployed(sim, tmp_path)
    assert deployed.step() == pytest.approx(0.099)
    assert deployed(x).ravel() == pytest.approx([0, 0.255], abs=deployed.step())


@pytest.mark.parametrize("ranges", ["minmax", "percentile"])
def test_hazard_05_a_non_finite_value_in_calibration_is_named_with_its_batch(quantize, ranges):
    """No model comes of it, for any target."""
    model = qjax.trace(lambda _, x: jnp.exp(x), None, f32([[0, 1]]))
    with pytest.raises(QjaxError, match=r"'x' \(batch 1"):
        quantize(model, [f32([[0, 1]]), f32([[np.nan, np.inf]])], ranges=ranges)
    with pytest.raises(QjaxError, match=f"'{model.outputs[0]}'.* batch 2"):
        quantize(model, [f32([[0, 1]]), f32([[0, 1]]), f32([[0, 1000]])], ranges=ranges)


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_hazard_06_a_mask_s_sentinel_sets_no_range(target, deploy, sentinel):
    """The mask is a constant, then an input. A score of 20 would show through one that is clamped gently."""
    mask = f32([[0, 0, sentinel]])
    constant = qjax.trace(lambda _, x: jax.nn.softmax(x + mask), None, mask)
    passed = qjax.trace(lambda _, x, mask: jax.nn.softmax(x + mask), None, mask, mask)
    for scores, shares in [(f32([[1, 2, 3]]), [0.27, 0.73]), (f32([[0, 0, 20]]), [0.5, 0.5])]:
        rows, data = list(deploy(constant, scores)(scores)), {"x": scores, "mask": mask}
        rows.extend(deploy(passed, data)(scores, mask))
        for *kept, masked in rows:
            assert kept == pytest.approx(shares, abs=0.01) and masked == 0


@pytest.mark.long
def test_hazard_07_calibration_streams_with_a_state_of_constant_size(deploy, monkeypatch):
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, 8"), np.float32)
    model = qjax.trace(affine, {"w": np.eye(8, dtype=np.float32)}, example)
    count, sizes, alive, update = 200, [], weakref.WeakValueDictionary(), statistics._update

    def measured(model, state, *rest):
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
        return update(model, state, *rest)

    def batches():
        for index in range(count):
            assert len(sizes) >= index - 1  # each batch is used before the next is made
            assert len(alive) < 20  # and is then let go, but for a few that may serve as examples
            alive[index] = batch = np.full((1, (3, 5)[index % 2], 8), index, np.float32)
            yield batch

    monkeypatch.setattr(statistics, "_update", measured)
    deployed = deploy(model, batches(), ranges="percentile")
    assert (len(sizes), len(set(sizes))) == (count, 1)
    assert deployed.step() == pytest.approx((count - 1) / 255)
    np.testing.assert_allclose(deployed(np.full((2, 4, 8), 50, np.float32)), 50, atol=deployed.step())


@pytest.mark.long
def test_hazard_08_concat_of_different_scales(deploy):
    data = {
        "a": np.linspace(0, 1, 50, dtype=np.float32)[:, None],
        "b": np.linspace(-6, 6, 50, dtype=np.float32)[:, None],
    }
    model = qjax.trace(lambda _, a, b: jnp.concatenate([a, b], -1), None, data["a"], data["b"])
    deployed = deploy(model, data)
    np.testing.assert_allclose(deployed(*data.values()), model(**data), atol=deployed.step())


@pytest.mark.long
def test_hazard_09_a_concat_that_flattens_an_input_is_named(deploy):
    data = {"boxes": f32([[640, 320]]), "scores": f32([[0.9, 0.1]])}
    model = qjax.trace(lambda _, boxes, scores: jnp.concatenate([boxes, scores], -1), None, *data.values())
    with pytest.warns(
        QjaxWarning, match=f"concat '{model.graph.nodes[-1].name}' flattens its input 'scores'"
    ):
        deployed = deploy(model, data, activations="uint8")
    assert not deployed(*data.values())[:, 2:].any()


@pytest.mark.long
def test_hazard_10_a_tied_weight_is_one_parameter_with_a_bias_scale_per_use(target, deploy):
    rng = np.random.default_rng(0)
    x, params = f32(rng.normal(size=(16, 3))), {"w": f32(rng.normal(size=(3, 3))), "b": f32([1, -2, 3])}
    model = qjax.trace(loose(lambda p, x: (x @ p["w"] + p["b"], (100 * x) @ p["w"].T + p["b"])), params, x)
    deployed = deploy(model, x)
    sim, integer = deployed.sim, deployed.integer
    assert sorted(sim.params["weights"]) == ["b", "w"]
    first, second = (
        integer.weights[node.inputs[2]] for node in integer.graph.live_nodes if node.op.kind == "dense"
    )
    assert (np.abs(first) > 20 * np.abs(second)).all()
    for index, (ours, theirs) in enumerate(zip(deployed(x), model(x), strict=True)):
        np.testing.assert_allclose(ours, theirs, atol=3 * deployed.step(index))
    if target != "generic":  # what follows is no matter of the runtime
        return

    def gradient(weights):
        total = lambda p: sum(w * y.sum() for w, y in zip(weights, sim.apply(p, x), strict=True))  # noqa: E731
        return np.asarray(jax.grad(total)(sim.params)["weights"]["w"])

    assert gradient((1.0, 0.0)).all() and gradient((0.0, 1.0)).all()
    np.testing.assert_allclose(gradient((1.0, 1.0)), gradient((1.0, 0.0)) + gradient((0.0, 1.0)), rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("activations", ["uint8", "uint16"])
def test_hazard_11_padding_is_the_zero_point(target, deploy, activations):
    x = np.zeros((1, 4, 4, 1), np.float32)
    model = qjax.trace(
        lambda p, x: nn.conv(p, x, padding="SAME"), {"weight": np.ones((3, 3, 1, 1), np.float32)}, x
    )
    fields = {"ranges": "static", "activations": activations, "input_ranges": {"x": (-1, 3)}}
    refusals = {
        "onnxruntime": "no integer kernels for uint16",
        "litert": "above 8 bits its zero points are 0",
    }
    if activations == "uint16" and target in refusals:
        with pytest.raises(QjaxError, match=refusals[target]):
            deploy(model, None, **fields)
        return
    deployed = deploy(model, None, **fields)
    assert deployed.integer.qparams["x"].zero_point > 0
    assert not deployed(x).any()


@pytest.mark.long
@pytest.mark.parametrize(("terms", "bias", "bits"), [(516, None, 32), (517, None, 33), (517, 1.0, 33)])
def test_hazard_12_a_sum_past_32_bits_is_right(target, deploy, terms, bias, bits):
    x = np.ones((1, terms), np.float32)
    params = {"w": np.ones((terms, 1), np.float32)} | ({"b": f32([bias])} if bias else {})
    model, data = qjax.trace(affine, params, x), np.vstack([x, -x])
    if target == "onnxruntime":
        with pytest.raises(QjaxError, match="no integer kernels for int16"):
            deploy(model, data, activations="int16")
        return
    deployed = deploy(model, data, activations="int16")
    assert list(deployed.integer.accumulator_bits.values()) == [bits]
    assert deployed.integer.qparams["x"].scale == pytest.approx(1 / 32767)
    assert deployed(x).item() == pytest.approx(terms + (bias or 0))


@pytest.mark.long
def test_hazard_13_average_pooling_does_not_overflow(target, deploy):
    x = np.full((1, 17, 17, 1), 32767, np.float32)
    model = qjax.trace(lambda _, x: nn.avg_pool(x, 17), None, x)
    if target == "onnxruntime":
        with pytest.raises(QjaxError, match="no integer kernels for int16"):
            deploy(model, x, activations="int16")
    else:
        assert deploy(model, x, activations="int16")(x).item() == pytest.approx(32767, abs=0.5)


@pytest.mark.long
def test_hazard_13_a_mean_and_an_average_pool_round(target, deploy):
    pairs = f32([[1, 2], [-1, -2], [127, 127]]).reshape(3, 2, 1, 1)
    model = qjax.trace(lambda _, x: (x.mean(axis=1), nn.avg_pool(x, (2, 1))), None, pairs)
    means, pooled = deploy(model, pairs, activations="int8")(pairs)
    assert pooled.ravel().tolist() == [2, -2, 127]
    assert means.ravel().tolist() == [2, -1 if target == "litert" else -2, 127]  # its MEAN takes ties up


def test_hazard_14_rounding_once_and_twice_differ():
    with jax.enable_x64(True):
        accumulator, multiplier, shift = jnp.int32(7984), jnp.int32(1583594044), jnp.int8(31 + 9)
        assert fixed_point.multiply_rounding_twice(accumulator, multiplier, shift) == 12
        assert fixed_point.multiply(accumulator, multiplier, shift, "half_even") == 11


@pytest.mark.long
def test_hazard_14_a_convolution_rounds_as_often_as_its_runtime(target, deploy):
    x, step = np.full((1, 1, 1, 1), 62, np.float32), 2**40 / 1583594044
    model = qjax.trace(nn.conv, {"weight": f32([[[[127]]]]), "bias": f32([7984 - 62 * 127])}, x)
    deployed = deploy(model, None, ranges=given(x=(0, 255), others=(0, 255 * step)))
    assert deployed(x).item() / step == pytest.approx(12 if target == "litert" else 11)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_hazard_15_ties_round_alike_in_training_and_conversion(dtype):
    params, x = QuantParams("uint8", 1.0, 1), jnp.asarray([0.5, 1.5, 2.5, -0.5], dtype)
    assert params.quantize(x).tolist() == (params.fake_quantize(x) + 1).tolist() == [1, 3, 3, 1]


def test_hazard_15_ties_round_as_in_the_runtime(target, deploy):
    """The zero point is odd, so adding it before a rounding to even would show."""
    x = f32([[0.5, 1.5, 2.5, -0.5]])
    deployed = deploy(
        qjax.trace(lambda _, x: x.reshape(-1, 2, 2), None, x), None, ranges=given(others=(-1, 254))
    )
    assert deployed(x).ravel().tolist() == ([1, 2, 3, -1] if target == "litert" else [0, 2, 2, 0])


@pytest.mark.long
def test_hazard_16_thirty_layers_agree_at_every_one(deploy):
    rng = np.random.default_rng(0)
    x, layers = f32(rng.normal(size=(64, 32))), [{"w": f32(rng.normal(0, 0.25, (32, 32)))} for _ in range(30)]

    def deep(layers, x):
        return [x := jax.nn.relu(affine(layer, x)) for layer in layers]

    results = deploy(qjax.trace(deep, layers, x), x)(x)
    assert len(results) == 30 and len(np.unique(results[-1])) > 100


@pytest.mark.long
@pytest.mark.parametrize("terms", [2, 519])
def test_hazard_16_hazard_17_sums_neither_saturate_nor_pass_through_float32(deploy, terms):
    """255 * 127 * 2 is past int16; 255 * 127 * 519 is odd and past 2^24. The bias leaves the last bits."""
    x, total = np.full((1, terms), 255, np.float32), 255 * 127 * terms
    bias = 100 - total + total % 2  # even, so that float32 holds it
    model = qjax.trace(affine, {"w": np.full((terms, 1), 127, np.float32), "b": f32([bias])}, x)
    assert deploy(model, None, ranges=given(others=(0, 255)))(x).item() == total + bias


@pytest.mark.long
def test_hazard_18_a_whole_network_runs_without_floats(target, deploy):
    keys, x = jax.random.split(jax.random.key(0), 2), f32(np.random.default_rng(0).normal(size=(4, 6, 6, 3)))
    params = {
        "conv": nn.init_conv(keys[0], 3, 3, 3),
        "norm": nn.init_batch_norm(3),
        "head": nn.init_dense(keys[1], 3, 2),
    }

    def network(p, x):
        y = nn.add(x, nn.relu(nn.batch_norm(p["norm"], nn.conv(p["conv"], x, padding="SAME"))))
        return nn.softmax(nn.dense(p["head"], nn.global_avg_pool(nn.max_pool(y, 2))))

    integer = (deployed := deploy(qjax.trace(network, params, x), x)).integer
    assert integer.float_ops == ()
    np.testing.assert_allclose(deployed(x).sum(-1), 1, atol=0.01)
    if target == "generic":
        assert float_primitives(integer.run_codes, integer.qparams["x"].quantize(x)) == set()
        assert float_primitives(integer, x)
    else:
        assert not qjax.verify(deployed.path, x, integer).float_nodes


@pytest.mark.parametrize(("kernel", "groups", "interior"), [((3, 3, 4, 2), 1, 36), ((3, 3, 1, 4), 4, 9)])
def test_hazard_19_an_int8_convolution_needs_no_kernel_that_a_gpu_lacks(kernel, groups, interior):
    x, w = np.ones((1, 8, 8, 4), np.int8), np.ones(kernel, np.int8)
    options = {"strides": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1)), "pad_value": np.int8(0)}
    conv = jax.jit(lambda x, w: conv_int8(x, w, groups=groups, **options))
    assert "stablehlo.convolution" not in jax.export.export(conv, platforms=["cuda"])(x, w).mlir_module()
    for device in {jax.devices()[0], jax.devices("cpu")[0]}:
        y = np.asarray(conv(*jax.device_put((x, w), device)))
        assert y.dtype == np.int32 and (y[:, 1:-1, 1:-1] == interior).all()
        assert (9 * y[:, 0, 0] == 4 * interior).all()


@pytest.mark.long
def test_hazard_19_each_runtime_has_both_convolutions(deploy):
    x = np.ones((1, 8, 8, 4), np.float32)
    params = {"full": np.ones((3, 3, 4, 2), np.float32), "depthwise": np.ones((3, 3, 1, 4), np.float32)}

    def both(p, x):
        return nn.conv({"weight": p["full"]}, x), nn.depthwise_conv({"weight": p["depthwise"]}, x)

    results = deploy(qjax.trace(both, params, x), None, ranges=given(others=(0, 255)))(x)
    for y, interior in zip(results, (36, 9), strict=True):
        assert (y[:, 1:-1, 1:-1] == interior).all() and (9 * y[:, 0, 0] == 4 * interior).all()


@pytest.mark.long
def test_hazard_20_a_product_gives_the_same_codes_however_it_is_written(deploy):
    rng = np.random.default_rng(0)
    w, x = f32(rng.normal(size=(4, 4))), f32(rng.normal(size=(6, 4)))
    spellings = [
        lambda w, x: x @ w,
        lambda w, x: jnp.dot(x, w),
        lambda w, x: jnp.einsum("io,bi->bo", w, x),
        jax.jit(lambda w, x: x @ w),
        lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w[None])[0],
        jax.checkpoint(lambda w, x: x @ w),
    ]
    deployed = deploy(qjax.trace(lambda w, x: [spelling(w, x) for spelling in spellings], w, x), x)
    assert deployed.integer.float_ops == ()
    plain, *others = deployed(x)
    np.testing.assert_allclose(plain, x @ w, atol=3 * deployed.step())
    np.testing.assert_array_equal(others, [plain] * 5)
