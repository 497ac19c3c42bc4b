import numpy as np
import pytest

import qjax
from tests.methods.models import chain, error, quantized

NARROW = {"accumulator_bits": 15, "overrides": {"last": {"accumulator_bits": None}}}


def worst_sum(integer, name):
    """By feeding each channel its two worst inputs."""
    x, weight, *bias = integer.graph.producers[name].inputs
    steps, zero = np.asarray(integer.weights[weight], np.int64), int(integer.qparams[x].zero_point)
    sums = [((255 * (sign * steps > 0) - zero) * steps).sum(axis=0) for sign in (1, -1)]
    return np.abs(np.array(sums) + (np.asarray(integer.weights[bias[0]]) if bias else 0) + 0.5).max()


@pytest.fixture(scope="module")
def projected():
    return quantized(chain(), **NARROW)


@pytest.mark.long
def test_the_limit_holds_tightly_without_training(projected):
    integer, x = qjax.lower(projected), chain()[1]
    for name in ("first", "middle"):
        assert 0.95 * 2**14 < worst_sum(integer, name) < 2**14
        assert integer.plan.accumulator_bits[name] == 15
    assert worst_sum(integer, "last") > 2**15
    np.testing.assert_array_equal(integer(x), projected(x))


@pytest.mark.long
def test_training_under_the_limit_lowers_the_error(projected):
    trained = quantized(chain(), **NARROW, train={"steps": 200, "learning_rate": 0.01})
    assert error(chain(), trained) < 0.5 * error(chain(), projected)
    assert worst_sum(qjax.lower(trained), "middle") < 2**14


def test_the_limit_survives_a_file_and_binds_other_weights(projected, tmp_path):
    qjax.save(projected, tmp_path / "model.safetensors")
    loaded = qjax.load(tmp_path / "model.safetensors")
    larger = {name: 3 * weight for name, weight in loaded.params["weights"].items()}
    assert worst_sum(qjax.lower(loaded.replace(params=loaded.params | {"weights": larger})), "first") < 2**14


def test_the_proof_does_not_rely_on_the_constraint(projected):
    integer = qjax.lower(projected)
    with pytest.raises(qjax.QjaxError, match=r"'last'.*accumulator_bits is 15"):
        qjax.readings.lowering.prove_accumulators(
            integer.plan.replace(accumulator_limits={"last": 15}), integer.qparams, integer.weights
        )


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "'first' no weights.*at least 9"), ({"activations": None}, "integer weights")],
)
def test_a_limit_that_cannot_work_is_refused(fields, message):
    with pytest.raises(qjax.QjaxError, match=message):
        quantized(chain(), accumulator_bits=8, **fields)
