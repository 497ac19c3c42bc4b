"""Ways in which quantizers are known to fail, each on the smallest input that shows it.

They are numbered from 01 to 20: `pytest -k hazard_07` runs one.
"""

import warnings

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
from tests.jaxprs import float_primitives


def f32(values):
    return np.asarray(values, np.float32)


def affine(params, x):
    return x @ params["w"] + params["b"] if "b" in params else x @ params["w"]


def both(model, data, **fields):
    sim = qjax.quantize(model, Recipe(**{"ranges": "minmax", **fields}), data)
    return sim, qjax.lower(sim)


def step_of(model, output=0):
    return float(model.qparams[model.outputs[output]].scale)


def test_hazard_01_an_all_zero_channel_has_a_positive_scale_exact_zeros_and_finite_gradients():
    x = f32([[1, 0], [0.5, -1]])
    model = qjax.trace(affine, {"w": f32([[0, 1], [0, -1]]), "b": f32([0, 0])}, x)
    sim, integer = both(model, x)
    assert (sim.qparams["w"].scale > 0).all()
    assert integer(x)[:, 0].tolist() == [0, 0]
    gradients = jax.grad(lambda params: sim.apply(params, x).sum())(sim.params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))

    tiny, scheme = np.full(4, 1e-6, np.float16), Scheme.parse("int8")
    np.testing.assert_allclose(scheme.params(*scheme.observe(tiny)).fake_quantize(tiny), f32(tiny), rtol=1e-6)


@pytest.mark.parametrize("weights", ["int8", "uint8/tensor", "int8/pow2"])
def test_hazard_02_tiny_weights_do_not_clip_the_bias(weights):
    x = f32([[0, 127.5], [127.5, 0]])  # an input scale of 0.5
    model = qjax.trace(affine, {"w": np.full((2, 2), 1e-7, np.float32), "b": f32([5, -4.5])}, x)
    _, integer = both(model, x, weights=weights)
    np.testing.assert_allclose(integer(x), [[5, -4.5]] * 2, atol=step_of(integer))


@pytest.mark.parametrize(("weights", "flattens"), [([1, 1e-10, 1], False), ([1, 1, 1], True)])
def test_hazard_03_folding_a_dead_batch_norm_channel(weights, flattens):
    x = f32([[1], [-2]])
    norm = {**nn.init_batch_norm(3), "variance": f32([1, 1e-14, 1]), "gamma": f32([1, 1, 0])}
    model = qjax.trace(
        lambda p, x: nn.batch_norm(p["norm"], x @ p["w"]), {"w": f32([weights]), "norm": norm}, x
    )
    folded, _ = both(model, x, weights=None, activations=None)
    assert [node.op.kind for node in folded.graph.nodes] == ["dense"]
    np.testing.assert_allclose(folded(x), model(x), rtol=1e-6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", QjaxWarning)
        _, integer = both(model, x, weights="int8/tensor")
    assert np.isfinite(integer(x)).all()
    assert any("flattens" in str(w.message) and "[0]" in str(w.message) for w in caught) == flattens


def test_hazard_04_a_scale_pushed_past_zero_stays_positive_and_exports(tmp_path):
    x = f32([[0], [0.255]])
    sim, _ = both(qjax.trace(affine, {"w": f32([[1]])}, x), x)
    assert step_of(sim) == pytest.approx(1e-3)
    gradients = {
        "weights": jax.tree.map(jnp.zeros_like, sim.params["weights"]),
        "ranges": jax.tree.map(jnp.ones_like, sim.params["ranges"]),
    }
    updates, _ = optax.sgd(0.1).update(gradients, optax.sgd(0.1).init(sim.params))
    sim = sim.replace(params=optax.apply_updates(sim.params, updates))
    assert all((params.scale > 0).all() for params in sim.qparams.values())
    qjax.save(qjax.lower(sim), tmp_path / "model.safetensors")
    np.testing.assert_array_equal(qjax.load(tmp_path / "model.safetensors")(x), sim(x))
    with pytest.warns(QjaxWarning, match="arithmetic of the generic target"):
        qjax.save(qjax.lower(sim), tmp_path / "model.onnx")
    assert step_of(qjax.load(tmp_path / "model.onnx")) == step_of(sim)


@pytest.mark.parametrize("ranges", ["minmax", "percentile"])
def test_hazard_05_a_non_finite_value_in_calibration_is_named_with_its_batch(ranges):
    model = qjax.trace(lambda _, x: jnp.exp(x), None, f32([[0, 1]]))
    with pytest.raises(QjaxError, match=r"'x' \(batch 1"):
        both(model, [f32([[0, 1]]), f32([[np.nan, np.inf]])], ranges=ranges)
    with pytest.raises(QjaxError, match=f"'{model.outputs[0]}'.* batch 2"):
        both(model, [f32([[0, 1]]), f32([[0, 1]]), f32([[0, 1000]])], ranges=ranges)


def masked_shares(scores, mask):
    """With the additive mask as a constant, and as an input."""
    constant = qjax.trace(lambda _, x: jax.nn.softmax(x + mask), None, scores)
    given = qjax.trace(lambda _, x, mask: jax.nn.softmax(x + mask), None, scores, mask)
    data = {"x": scores, "mask": mask}
    return [both(constant, scores)[1](scores)[0], both(given, data)[1](data)[0]]


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_hazard_06_a_mask_s_sentinel_sets_no_range(sentinel):
    shares = masked_shares(f32([[1, 2, 3]]), f32([[0, 0, sentinel]]))
    np.testing.assert_allclose(shares, [[0.27, 0.73, 0]] * 2, atol=0.01)
    np.testing.assert_allclose(masked_shares(f32([[0, 20]]), f32([[0, sentinel]])), [[1, 0]] * 2, atol=1e-6)


def test_hazard_07_calibration_streams_with_a_state_of_constant_size(monkeypatch):
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, 8"), np.float32)
    model, sizes, update = (
        qjax.trace(affine, {"w": np.eye(8, dtype=np.float32)}, example),
        [],
        statistics._update,
    )

    def measured(model, state, *rest):
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
        return update(model, state, *rest)

    def batches():
        for index in range(10_000):
            assert len(sizes) >= index - 1  # each batch is used before the next is made
            yield np.full((1, (3, 5)[index % 2], 8), index, np.float32)

    monkeypatch.setattr(statistics, "_update", measured)
    sim, _ = both(model, batches(), ranges="percentile")
    assert (len(sizes), len(set(sizes))) == (10_000, 1)
    assert step_of(sim) == pytest.approx(9_999 / 255)


def test_hazard_08_concat_of_different_scales():
    data = {
        "a": np.linspace(0, 1, 50, dtype=np.float32)[:, None],
        "b": np.linspace(-6, 6, 50, dtype=np.float32)[:, None],
    }
    model = qjax.trace(lambda _, a, b: jnp.concatenate([a, b], -1), None, data["a"], data["b"])
    _, integer = both(model, data)
    np.testing.assert_allclose(integer(**data), model(**data), atol=step_of(integer))


def test_hazard_09_a_concat_that_flattens_an_input_is_named():
    data = {"boxes": f32([[640, 320]]), "scores": f32([[0.9, 0.1]])}
    model = qjax.trace(lambda _, boxes, scores: jnp.concatenate([boxes, scores], -1), None, *data.values())
    with pytest.warns(
        QjaxWarning, match=f"concat '{model.graph.nodes[-1].name}' flattens its input 'scores'"
    ):
        sim = qjax.quantize(model, Recipe(activations="uint8", ranges="minmax"), data)
    assert not np.any(sim(data)[:, 2:])


def test_hazard_10_a_tied_weight_is_one_parameter_with_a_bias_scale_per_use():
    rng = np.random.default_rng(0)
    x, params = f32(rng.normal(size=(16, 3))), {"w": f32(rng.normal(size=(3, 3))), "b": f32([1, -2, 3])}
    model = qjax.trace(lambda p, x: (x @ p["w"] + p["b"], (100 * x) @ p["w"].T + p["b"]), params, x)
    sim, integer = both(model, x)
    assert sorted(sim.params["weights"]) == ["b", "w"]
    first, second = (
        integer.weights[node.inputs[2]] for node in integer.graph.live_nodes if node.op.kind == "dense"
    )
    assert (np.abs(first) > 20 * np.abs(second)).all()
    for index, (ours, theirs) in enumerate(zip(integer(x), model(x), strict=True)):
        np.testing.assert_allclose(ours, theirs, atol=3 * step_of(integer, index))

    def gradient(weights):
        total = lambda p: sum(w * y.sum() for w, y in zip(weights, sim.apply(p, x), strict=True))  # noqa: E731
        return np.asarray(jax.grad(total)(sim.params)["weights"]["w"])

    assert gradient((1.0, 0.0)).all() and gradient((0.0, 1.0)).all()
    np.testing.assert_allclose(gradient((1.0, 1.0)), gradient((1.0, 0.0)) + gradient((0.0, 1.0)), rtol=1e-5)


@pytest.mark.parametrize("activations", ["uint8", "uint16"])
def test_hazard_11_padding_is_the_zero_point(activations):
    x = np.zeros((1, 4, 4, 1), np.float32)
    model = qjax.trace(
        lambda p, x: nn.conv(p, x, padding="SAME"), {"weight": np.ones((3, 3, 1, 1), np.float32)}, x
    )
    _, integer = both(model, None, ranges="static", activations=activations, input_ranges={"x": (-1, 3)})
    assert integer.qparams["x"].zero_point > 0
    assert not np.asarray(integer(x)).any()


@pytest.mark.parametrize(("terms", "bias", "bits"), [(516, None, 32), (517, None, 33), (517, 1.0, 33)])
def test_hazard_12_a_sum_past_32_bits_is_right(terms, bias, bits):
    x = np.ones((1, terms), np.float32)
    params = {"w": np.ones((terms, 1), np.float32)} | ({"b": f32([bias])} if bias else {})
    sim, integer = both(qjax.trace(affine, params, x), np.vstack([x, -x]), activations="int16")
    assert list(integer.plan.accumulator_bits.values()) == [bits]
    assert integer.run_codes(np.full((1, terms), 32767, np.int16)).item() == 32767
    assert integer(x).item() == sim(x).item() == pytest.approx(terms + (bias or 0))


def test_hazard_13_average_pooling_rounds_and_does_not_overflow():
    x = np.full((1, 17, 17, 1), 32767, np.float32)
    model = qjax.trace(lambda _, x: nn.avg_pool(x, 17), None, x)
    assert both(model, x, activations="int16")[1].run_codes(x.astype(np.int16)).item() == 32767

    pairs = f32([[1, 2], [-1, -2], [127, 127]])
    model = qjax.trace(lambda _, x: x.mean(axis=1), None, pairs)
    assert both(model, pairs, activations="int8")[1](pairs).tolist() == [2, -2, 127]


def test_hazard_14_rounding_once_and_twice_differ():
    with jax.enable_x64(True):
        accumulator, multiplier, shift = jnp.int32(7984), jnp.int32(1583594044), jnp.int8(31 + 9)
        assert fixed_point.multiply_rounding_twice(accumulator, multiplier, shift) == 12
        assert fixed_point.multiply(accumulator, multiplier, shift, "half_even") == 11


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_hazard_15_ties_round_alike_in_training_and_conversion(dtype):
    params, x = QuantParams("uint8", 1.0, 1), jnp.asarray([0.5, 1.5, 2.5, -0.5], dtype)
    assert params.quantize(x).tolist() == (params.fake_quantize(x) + 1).tolist() == [1, 3, 3, 1]


def test_hazard_16_thirty_layers_agree_at_every_one():
    rng = np.random.default_rng(0)
    x, layers = f32(rng.normal(size=(64, 32))), [{"w": f32(rng.normal(0, 0.25, (32, 32)))} for _ in range(30)]

    def deep(layers, x):
        for layer in layers:
            x = jax.nn.relu(affine(layer, x))
        return x

    sim, integer = both(qjax.trace(deep, layers, x), x)
    simulated, executed = sim.capture(x), integer.capture(x)
    assert len(executed) == 31 and np.asarray(executed[integer.outputs[0]]).any()
    jax.tree.map(np.testing.assert_array_equal, simulated, executed)


@pytest.mark.parametrize("terms", [2, 519])
def test_hazard_16_hazard_17_sums_neither_saturate_nor_pass_through_float32(terms):
    """255 * 127 * 2 is past int16; 255 * 127 * 519 is odd and past 2^24. The bias leaves the last bits."""
    x, total = np.full((1, terms), 255, np.float32), 255 * 127 * terms
    bias = 100 - total + total % 2  # even, so that float32 holds it
    model = qjax.trace(affine, {"w": np.full((terms, 1), 127, np.float32), "b": f32([bias])}, x)
    sim, integer = both(model, None, ranges=lambda task: dict.fromkeys(task.activations, (0, 255)))
    assert integer(x).item() == sim(x).item() == total + bias


def test_hazard_18_a_whole_network_runs_without_floats():
    keys, x = jax.random.split(jax.random.key(0), 2), f32(np.random.default_rng(0).normal(size=(4, 6, 6, 3)))
    params = {
        "conv": nn.init_conv(keys[0], 3, 3, 3),
        "norm": nn.init_batch_norm(3),
        "head": nn.init_dense(keys[1], 3, 2),
    }

    def network(p, x):
        y = nn.add(x, nn.relu(nn.batch_norm(p["norm"], nn.conv(p["conv"], x, padding="SAME"))))
        return nn.softmax(nn.dense(p["head"], nn.global_avg_pool(nn.max_pool(y, 2))))

    _, integer = both(qjax.trace(network, params, x), x)
    assert integer.float_ops == ()
    assert float_primitives(integer.run_codes, integer.qparams["x"].quantize(x)) == set()
    assert float_primitives(integer, x)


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


def test_hazard_20_a_product_gives_the_same_codes_however_it_is_written():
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
    plain, *others = (both(qjax.trace(fn, w, x), x)[1] for fn in spellings)
    for integer in others:
        assert integer.float_ops == ()
        np.testing.assert_array_equal(integer(x), plain(x))
