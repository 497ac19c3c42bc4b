"""Gradients against the formulas of LSQ+ (Bhalgat et al. 2020), whose offset is β = -zero_point * scale."""

import jax
import numpy as np
import pytest

from qjax import QuantParams, Scheme


@pytest.mark.long
@pytest.mark.parametrize(("name", "zero_point"), [("uint4", 5), ("int4", 0), ("int8-asym", -100)])
def test_lsq_plus(name, zero_point):
    scheme, scale = Scheme.parse(name), 0.25
    x = np.random.default_rng(0).uniform(-1.3, 1.3, 500).astype(np.float32) * 2**scheme.bits * scale
    by_params, by_x = jax.vmap(jax.grad(lambda params, x: params.fake_quantize(x), (0, 1)), (None, 0))(
        QuantParams(scheme, scale, zero_point), x
    )

    n, p, v = scheme.qmin, scheme.qmax, (x + zero_point * scale) / scale
    inside = (n < v) & (v < p)
    by_s = np.where(inside, np.round(v) - v, np.where(v <= n, n, p))
    by_beta = np.where(inside, 0.0, 1.0)
    assert 0 < inside.mean() < 1
    np.testing.assert_array_equal(by_x, inside)
    np.testing.assert_allclose(by_params.scale, by_s - zero_point * by_beta, atol=1e-4)
    np.testing.assert_array_equal(by_params.zero_point, -scale * by_beta)


def test_the_largest_weight_gets_its_whole_gradient():
    weight = np.random.default_rng(0).normal(size=(4, 500)).astype(np.float32)
    scheme = Scheme.parse("int8/channel")
    params = scheme.params(*scheme.observe(weight))
    np.testing.assert_array_equal(
        jax.grad(lambda w: params.fake_quantize(w).sum())(weight), np.ones_like(weight)
    )


def test_a_group_s_scale_collects_its_own_rows():
    params = QuantParams("int4/group2", np.ones((2, 1), np.float32))
    x = np.float32([[0.25], [100], [1.75]])
    gradient = jax.grad(lambda params: params.fake_quantize(x).sum())(params)
    assert gradient.scale.tolist() == [[-0.25 + 7], [0.25]]
