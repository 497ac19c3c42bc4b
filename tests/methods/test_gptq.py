import numpy as np
import pytest

import qjax
from qjax.analysis.im2col import as_matrices, input_rows
from qjax.graph.graph import Node
from qjax.methods.gptq import _round_in_turn
from qjax.ops.conv import Conv
from tests.methods.models import chain, convnet, error, quantized

ROUNDING_ALONE = {"gptq": {"refit": False, "search_scales": False}}


@pytest.mark.long
def test_rounding_equals_the_papers_update_by_the_inverse_hessian():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(300, 151)) + rng.normal(size=(300, 1)), rng.normal(0, 3, (151, 4))
    hessian, remaining, expected = x.T @ x, weights.copy(), np.zeros((151, 4))
    for k in reversed(range(151)):
        inverse = np.linalg.inv(hessian[: k + 1, : k + 1])
        expected[k] = np.clip(np.round(remaining[k]), -7, 7)
        remaining[: k + 1] -= np.outer(inverse[k] / inverse[k, k], remaining[k] - expected[k])
    ones, factor = np.ones((151, 4), np.float32), np.float32(np.linalg.cholesky(hessian))
    found = _round_in_turn(qjax.QuantParams("int4/tensor", 1), np.float32(weights), factor, ones, 0 * ones)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("op", "x_shape", "shape"),
    [
        (Conv((2, 1), "SAME", (1, 2), groups=2), (2, 7, 6, 4), (3, 2, 2, 6)),
        (Conv((1,), ((2, -1),), input_dilation=(2,)), (2, 5, 3), (3, 3, 2)),
    ],
)
def test_rows_times_matrices_is_the_convolution(op, x_shape, shape):
    rng, node = np.random.default_rng(0), Node("conv", op, ("x", "w"), "y")
    x, w = (rng.integers(-4, 5, size).astype(np.float32) for size in (x_shape, shape))
    product = (input_rows(node, shape, x) @ as_matrices(node, w)).swapaxes(0, 1)
    np.testing.assert_array_equal(product.ravel(), op.apply(x, w).ravel())


@pytest.mark.long
def test_it_lowers_the_error_of_plain_depthwise_and_grouped_convolutions():
    fields = {"weights": "int3", "activations": None}
    nearest = error(convnet(), quantized(convnet(), **fields))
    assert error(convnet(), quantized(convnet(), **fields, methods=["gptq"])) < nearest / 4


@pytest.mark.long
@pytest.mark.parametrize(
    "weights", ["uint3/group8/floor", qjax.Scheme(3, levels=(-1, -0.5, -0.2, 0, 0.2, 0.5, 1))], ids=str
)
def test_rounding_alone_helps_groups_and_codebooks(weights):
    fields = {"weights": weights, "activations": None}
    nearest = error(chain(), quantized(chain(), **fields))
    assert error(chain(), quantized(chain(), **fields, methods=[ROUNDING_ALONE])) < nearest / 3


@pytest.mark.long
def test_refitting_makes_up_for_coarse_activations():
    rounded, refitted = (
        error(
            chain(),
            quantized(chain(), activations="uint3", edge_bits=8, methods=[{"gptq": {"refit": refit}}]),
        )
        for refit in (False, True)
    )
    assert refitted < 0.7 * rounded


def test_a_singular_hessian_recovers():
    model, x = chain()
    for data in (x[:2], np.zeros_like(x[:2])):
        fields = {"activations": None, "methods": [{"gptq": {"damping": 1e-20}}]}
        assert error(chain(), quantized((model, data), **fields)) < 0.1 * np.var(model(x))


def test_inputs_that_overflow_are_refused_by_layer():
    model, x = chain()
    with pytest.raises(qjax.QjaxError, match="'first' overflow"):
        quantized((model, x[:2] * 1e30), activations=None, methods=["gptq"])
