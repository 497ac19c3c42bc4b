"""What a researcher adds from a notebook works end to end, with no change to the package."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import qjax
from qjax import QjaxError, Recipe, Scheme
from qjax.graph.op import AccumulatingOp
from qjax.ops.marked import apply_marked
from qjax.pipeline import prepare
from qjax.targets import get_target
from qjax.targets.generic import FixedPoint
from tests.loose import loose
from tests.small_models import perceptron, squared_error


@dataclass(frozen=True, repr=False)
class Headroom(Scheme):
    """Leaves room for values twice as large as any seen."""

    def params(self, lo, hi):
        return super().params(2 * lo, 2 * hi)


def three_sigma(task):
    tensors = task.model.capture(next(iter(task.data)).inputs)
    return {name: (-3 * tensors[name].std(), 3 * tensors[name].std()) for name in task.activations}


@dataclass(frozen=True)
class Negate(AccumulatingOp):
    kind = "negate"
    pointwise = takes_clip = True

    def apply(self, x):
        return -x

    def accumulate(self, site, constants, x):
        return -x.steps


class Truncating(FixedPoint):
    def apply(self, accumulator, constants, rounding):
        return loose(lambda a, m, n: (a * m) >> n)(
            accumulator.astype("int64"), constants["multiplier"], constants["shift"]
        )


def through_a_file(sim, folder):
    qjax.save(qjax.lower(sim), folder / "model.safetensors")
    loaded = qjax.load(folder / "model.safetensors")
    np.testing.assert_array_equal(loaded(perceptron()[1]["x"]), sim(perceptron()[1]["x"]))
    return loaded


@pytest.mark.long
def test_a_scheme_and_a_range_pass(tmp_path):
    model, data = perceptron()
    recipe = Recipe(weights=Scheme(2, limits=(-1, 1)), activations=Headroom(10), ranges=three_sigma)
    integer = through_a_file(qjax.quantize(model, recipe, data), tmp_path)
    assert integer.float_ops == ()
    assert set(np.unique(integer.weights["middle/weight"])) == {-1, 0, 1}
    assert integer.qparams["x"].scale == pytest.approx(6 * data["x"][:128].std() / 511)


@pytest.mark.long
def test_a_codebook_of_whole_multiples_is_stored_and_runs_in_integers(tmp_path):
    model, data = perceptron()
    powers = Scheme(4, levels=sorted([0, *(sign * 2.0**-k for k in range(7) for sign in (1, -1))]))
    integer = through_a_file(qjax.quantize(model, Recipe(weights=powers), data), tmp_path)
    params = integer.qparams["last/weight"]
    weights = np.asarray(params.dequantize(integer.weights["last/weight"]))
    assert set(np.unique(weights / np.asarray(params.scale))) <= set(powers.levels)
    assert not integer.float_ops
    assert squared_error(integer) < 0.2 * np.square(model(data["x"])).mean()


@pytest.mark.long
def test_an_op_is_traced_laid_out_fused_and_run_on_codes(tmp_path):
    x = perceptron()[1]["x"]
    model = qjax.trace(lambda _, x: jax.nn.relu(apply_marked(Negate(), x.reshape(-1, 2, 4).mT).mT), None, x)
    sim = qjax.quantize(model, Recipe(ranges="minmax"), x)
    integer = qjax.lower(sim)
    assert [node.op.kind for node in integer.graph.nodes] == ["reshape", "negate"]
    assert integer.float_ops == ()
    np.testing.assert_array_equal(integer(x), sim(x))
    np.testing.assert_allclose(integer(x), model(x), atol=float(sim.qparams["x"].scale))
    for suffix in ("onnx", "tflite", "safetensors"):
        with pytest.raises(QjaxError, match="'negate'"):
            qjax.save(integer, tmp_path / f"model.{suffix}")


@pytest.mark.long
def test_a_target_sets_the_arithmetic_of_both_readings():
    x = np.float32([[1, 3], [3, 5], [7, 1]])
    model = qjax.trace(lambda _, x: x[:, :1] * x[:, 1:], None, x)
    ranges = {"x": (0, 255), "output": (0, 4 * 255)}

    def results(target):
        sim = qjax.quantize(model, Recipe(ranges=lambda task: ranges, target=target))
        np.testing.assert_array_equal(qjax.lower(sim)(x), sim(x))
        return sim(x).ravel().tolist()

    assert results("generic") == [4, 16, 8]
    assert results(replace(get_target("generic"), name="truncating", rescaler=Truncating())) == [0, 12, 4]


@pytest.mark.long
@pytest.mark.parametrize("base", ["generic", "litert"])
def test_nothing_about_a_target_hangs_on_its_name(base):
    def network(_, x):
        normalized = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
        return normalized[:, :4] / x[:, 4:]

    model = qjax.trace(network, None, perceptron()[1]["x"])
    theirs, ours = (
        prepare(model, Recipe(target=target)).plan for target in (base, replace(get_target(base), name="own"))
    )
    assert ours.replace(target=theirs.target) == theirs
    assert any(node.op.kind == "rms_norm" for node in ours.graph.nodes) == (base == "generic")
    assert bool(ours.float_ops) == (base == "litert")


def test_a_pass_that_forgets_a_tensor_is_told_which():
    with pytest.raises(QjaxError, match=r"no range for \['x'"):
        qjax.quantize(perceptron()[0], Recipe(ranges=lambda task: {}))


@pytest.mark.long
def test_an_optax_loop(tmp_path):
    model, data = perceptron()
    start = qjax.quantize(model, Recipe(weights="int3", activations="uint4", ranges="minmax"), data)
    optimizer, wanted = optax.adam(3e-3), model(data["x"])

    @jax.jit
    def step(params, state):
        gradients = jax.grad(lambda params: jnp.square(start.apply(params, data["x"]) - wanted).mean())(
            params
        )
        updates, state = loose(optimizer.update)(gradients, state)
        return optax.apply_updates(params, updates), state

    params, state = start.params, optimizer.init(start.params)
    for _ in range(200):
        params, state = step(params, state)
    assert squared_error(through_a_file(start.replace(params=params), tmp_path)) < 0.5 * squared_error(start)
